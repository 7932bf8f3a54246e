"""Soft Actor-Critic on Pendulum, with n-step replay and optional demonstrations.

    python examples/sac_demos.py --record runs/pendulum.h5
    python examples/sac_demos.py --demos runs/pendulum.h5

The buffer holds raw observations. Each sample is normalised with the current statistics, which
learn from the live envs alone.

Departures from Haarnoja et al. (2018): n-step targets with the entropy bonus of the last step only,
normalised observations, smaller networks and a higher learning rate.
"""

import copy
import functools
import math
import time
from dataclasses import dataclass
from pathlib import Path

import gymnasium as gym
import h5py
import numpy as np
import torch
import tyro
from torch import Tensor, nn
from tqdm import tqdm

from vecprep import Normalizer
from vecprep.replay import DemoBuffer, ReplayBuffer, mix
from vecprep.wrappers import NormalizeObservation, RecordTransitions

ENV_ID, OBS_SIZE, ACTION_SIZE, MAX_TORQUE = "Pendulum-v1", 3, 1, 2.0
EVALUATION_SEED = 1_000_000


@dataclass(frozen=True)
class Options:
    """Train SAC on Pendulum."""

    total_steps: int = 5000
    """Env steps, over all envs."""
    seed: int = 0
    """Seeds the networks, the envs and the samples."""
    demos: Path | None = None
    """A demonstration file to learn from as well."""
    demo_share: float = 0.5
    """The part of each batch that comes from the demonstrations."""
    record: Path | None = None
    """Write the last evaluation's episodes here, as demonstrations."""
    num_envs: int = 4
    """Envs that step together."""
    updates_per_step: int = 2
    """Gradient steps after each step of all envs."""
    random_steps: int = 400
    """Steps with random actions, before learning starts."""
    n_step: int = 3
    """Steps in each n-step return."""
    gamma: float = 0.98
    """The discount."""
    batch_size: int = 256
    """Transitions in each gradient step."""
    learning_rate: float = 2e-3
    """Adam's learning rate."""
    target_rate: float = 0.01
    """How far the target critics move towards the critics at each gradient step."""
    hidden: int = 64
    """Units in each hidden layer."""
    evaluate_every: int = 1000
    """Env steps between evaluations."""
    evaluation_episodes: int = 50
    """Episodes in each evaluation, and so in the file of --record."""

    def __post_init__(self) -> None:
        for name in ("total_steps", "num_envs", "evaluate_every", "evaluation_episodes"):
            if getattr(self, name) < 1:
                raise ValueError(f"{name} must be at least 1, got {getattr(self, name)}")
        if not 0 <= self.demo_share <= 1:
            raise ValueError(f"demo_share must be from 0 to 1, got {self.demo_share}")


def mlp(inputs: int, hidden: int, outputs: int) -> nn.Module:
    layers = nn.Linear(inputs, hidden), nn.ReLU(), nn.Linear(hidden, hidden), nn.ReLU()
    return nn.Sequential(*layers, nn.Linear(hidden, outputs))


class Actor(nn.Module):
    def __init__(self, hidden: int) -> None:
        super().__init__()
        self.net = mlp(OBS_SIZE, hidden, 2 * ACTION_SIZE)

    def forward(self, obs: Tensor) -> tuple[Tensor, Tensor]:
        """Draw from a squashed Gaussian, and give the log-probability too."""
        mean, log_std = self.net(obs).chunk(2, -1)
        log_std, noise = log_std.clamp(-5, 2), torch.randn_like(mean)
        squashed = (mean + log_std.exp() * noise).tanh()
        log_prob = -0.5 * (noise.square() + math.log(2 * math.pi)) - log_std
        return MAX_TORQUE * squashed, (log_prob - (1 + 1e-6 - squashed.square()).log()).sum(-1)

    @torch.no_grad()
    def act(self, obs: np.ndarray, *, explore: bool) -> np.ndarray:
        if explore:
            return self(torch.from_numpy(obs))[0].numpy()
        return (MAX_TORQUE * self.net(torch.from_numpy(obs))[:, :ACTION_SIZE].tanh()).numpy()


class Critics(nn.Module):
    def __init__(self, hidden: int) -> None:
        super().__init__()
        self.nets = nn.ModuleList(mlp(OBS_SIZE + ACTION_SIZE, hidden, 1) for _ in range(2))

    def forward(self, obs: Tensor, action: Tensor) -> Tensor:
        """Return both estimates, [sample, 2]."""
        both = torch.cat([obs, action / MAX_TORQUE], -1)
        return torch.cat([net(both) for net in self.nets], -1)


class Agent:
    def __init__(self, options: Options) -> None:
        self.actor, self.critics = Actor(options.hidden), Critics(options.hidden)
        self.targets = copy.deepcopy(self.critics).requires_grad_(False)
        self.log_alpha = torch.zeros((), requires_grad=True)
        self.target_rate = options.target_rate
        adam = functools.partial(torch.optim.Adam, lr=options.learning_rate, fused=True)
        self.critic_optimizer = adam(self.critics.parameters())
        self.actor_optimizer = adam([*self.actor.parameters(), self.log_alpha])

    def update(self, batch: dict[str, Tensor], normalizer: Normalizer) -> None:
        obs, next_obs = normalizer.normalize(batch["obs"]), normalizer.normalize(batch["next_obs"])
        alpha = self.log_alpha.detach().exp()
        with torch.no_grad():
            next_action, log_prob = self.actor(next_obs)
            next_value = self.targets(next_obs, next_action).amin(-1) - alpha * log_prob
            target = batch["reward"] + batch["discount"] * next_value
        error = self.critics(obs, batch["action"].float()) - target[:, None]
        descend(self.critic_optimizer, error.square().mean())

        action, log_prob = self.actor(obs)
        actor_loss = (alpha * log_prob - self.critics(obs, action).amin(-1)).mean()
        alpha_loss = self.log_alpha * (ACTION_SIZE - log_prob.detach().mean())
        descend(self.actor_optimizer, actor_loss + alpha_loss)

        for slow, fast in zip(self.targets.parameters(), self.critics.parameters(), strict=True):
            slow.lerp_(fast.detach(), self.target_rate)


def descend(optimizer: torch.optim.Optimizer, loss: Tensor) -> None:
    optimizer.zero_grad()
    loss.backward(inputs=optimizer.param_groups[0]["params"])
    optimizer.step()


def play(actor: Actor, normalizer: Normalizer, episodes: int) -> dict[str, np.ndarray]:
    """Play whole episodes without exploring or learning. Arrays are raw, and [time, episode]."""
    envs = gym.make_vec(ENV_ID, episodes, vectorization_mode="sync")
    observations, steps = [envs.reset(seed=EVALUATION_SEED)[0]], []
    for _ in range(gym.spec(ENV_ID).max_episode_steps):  # Pendulum never ends earlier
        action = actor.act(normalizer.normalize(observations[-1]), explore=False)
        obs, reward, terminated, truncated, _ = envs.step(action)
        observations.append(obs)
        steps.append((action, reward, terminated, truncated))
    envs.close()
    names, columns = ("actions", "rewards", "terminated", "truncated"), zip(*steps, strict=True)
    return {"obs": np.stack(observations), **dict(zip(names, map(np.stack, columns), strict=True))}


def write_demos(path: Path, played: dict[str, np.ndarray]) -> None:
    """Write episodes in ManiSkill's layout, which keeps each final observation."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f"{path.name}.partial")  # so that a kill leaves no half file
    with h5py.File(partial, "w") as file:
        for name, values in played.items():
            for episode in range(values.shape[1]):
                file[f"traj_{episode}/{name}"] = values[:, episode]
    partial.replace(path)


def train(options: Options) -> dict[int, float]:
    """Train, and give the mean evaluation return by env steps."""
    if options.record is not None and options.record.exists():
        raise FileExistsError(f"{options.record} exists: choose another --record, or remove it")
    torch.manual_seed(options.seed)
    sampling = {"n_step": options.n_step, "gamma": options.gamma, "device": "cpu"}
    capacity = math.ceil(options.total_steps / options.num_envs)
    buffer = ReplayBuffer(options.num_envs, capacity, seed=options.seed, **sampling)
    buffers, weights = [buffer], [1.0]
    if options.demos is not None:
        buffers.append(DemoBuffer(options.demos, seed=options.seed + 1, **sampling))
        weights = [1 - options.demo_share, options.demo_share]

    envs = gym.make_vec(ENV_ID, options.num_envs, vectorization_mode="sync")
    envs = NormalizeObservation(RecordTransitions(envs, buffer))
    envs.action_space.seed(options.seed)
    obs, _ = envs.reset(seed=options.seed * options.num_envs)
    agent, returns, start = Agent(options), {}, time.process_time()

    counts = range(options.num_envs, capacity * options.num_envs + 1, options.num_envs)
    for steps in tqdm(counts, unit=" steps", unit_scale=options.num_envs, disable=None):
        learns = steps > options.random_steps
        action = agent.actor.act(obs, explore=True) if learns else envs.action_space.sample()
        obs, *_ = envs.step(action)
        for _ in range(options.updates_per_step if learns else 0):
            agent.update(mix(buffers, weights, options.batch_size), envs.normalizer)
        if steps % options.evaluate_every < options.num_envs or steps == counts[-1]:
            played = play(agent.actor, envs.normalizer, options.evaluation_episodes)
            returns[steps] = played["rewards"].sum(0).mean()
            seconds = time.process_time() - start
            tqdm.write(f"{steps:>7} steps   return {returns[steps]:>7.1f}   {seconds:.0f} CPU s")
    envs.close()

    if options.record is not None:
        write_demos(options.record, played)
        print(f"Wrote {options.evaluation_episodes} episodes to {options.record}")
    return returns


if __name__ == "__main__":
    torch.set_num_threads(1)  # the networks are too small to gain from more
    try:
        train(tyro.cli(Options))
    except (ValueError, OSError) as error:
        raise SystemExit(f"error: {error}") from None
