"""PPO on MuJoCo, from a bare env to a saved and exported policy. It takes minutes on one core.

python examples/mujoco_ppo.py --env Hopper-v4
"""

import json
import sys
from collections import deque
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

import envpool
import numpy as np
import torch
import tyro
from gymnasium.vector import VectorEnv
from gymnasium.wrappers.vector import RecordEpisodeStatistics, TransformAction
from matplotlib.figure import Figure
from torch import Tensor, nn
from tqdm import tqdm

import vecprep
from vecprep.nn import Normalize
from vecprep.replay import RolloutBuffer
from vecprep.schedules import Linear
from vecprep.wrappers import NormalizeObservation, NormalizeReward, RecordTransitions

NUM_ENVS, STEPS, EPOCHS, MINIBATCHES = 32, 64, 5, 8
LEARNING_RATE, GAMMA, LAMBDA, CLIP, VALUE_WEIGHT, MAX_GRAD_NORM = 1e-3, 0.99, 0.95, 0.2, 0.5, 0.5
EVALUATION_ENVS = 16


@dataclass(frozen=True)
class Options:
    """Train an agent with PPO, then score it, save it and export it to ONNX."""

    env: str = "Hopper-v4"
    """One of EnvPool's MuJoCo tasks."""
    seed: int = 0
    total_steps: int = 1_000_000
    """Env steps, rounded up to whole rollouts."""
    out: Path = Path("runs/mujoco")
    """The folder for everything that the run writes."""
    normalize_observations: bool = True
    """Give each feature mean 0 and variance 1."""
    normalize_rewards: bool = True
    """Divide rewards by the running standard deviation of the discounted return."""


def make_envs(name: str, num_envs: int, seed: int) -> VectorEnv:
    envs = envpool.make_gymnasium(name, num_envs=num_envs, seed=seed, num_threads=1)
    space = envs.single_action_space
    envs = TransformAction(envs, lambda x: x.clip(space.low, space.high), single_action_space=space)
    return RecordEpisodeStatistics(envs)  # inside the normalisers, so its returns are raw


def network(inputs: int, outputs: int, gain: float) -> nn.Sequential:
    layers = nn.Linear(inputs, 64), nn.Linear(64, 64), nn.Linear(64, outputs)
    for layer, scale in zip(layers, (2**0.5, 2**0.5, gain), strict=True):
        nn.init.orthogonal_(layer.weight, scale)
        nn.init.zeros_(layer.bias)
    return nn.Sequential(layers[0], nn.Tanh(), layers[1], nn.Tanh(), layers[2])


class Agent(nn.Module):
    """A Gaussian policy and a critic."""

    def __init__(self, inputs: int, actions: int) -> None:
        super().__init__()
        self.actor, self.critic = network(inputs, actions, 0.01), network(inputs, 1, 1.0)
        self.log_std = nn.Parameter(torch.zeros(actions))

    def act(self, obs: Tensor) -> Tensor:
        mean = self.actor(obs.float())
        return mean + self.log_std.exp() * torch.randn_like(mean)

    def log_prob(self, obs: Tensor, action: Tensor) -> Tensor:
        """Leaves out the Gaussian's constant, which cancels in PPO's ratio."""
        deviation = (action - self.actor(obs.float())) / self.log_std.exp()
        return -(deviation.square() / 2 + self.log_std).sum(-1)

    def value(self, obs: Tensor) -> Tensor:
        return self.critic(obs.float()).squeeze(-1)


def ppo_loss(agent: Agent, batch: dict[str, Tensor]) -> Tensor:
    advantage = (batch["advantage"] - batch["advantage"].mean()) / (batch["advantage"].std() + 1e-8)
    ratio = (agent.log_prob(batch["obs"], batch["action"]) - batch["log_prob"]).exp()
    gain = torch.min(ratio * advantage, ratio.clamp(1 - CLIP, 1 + CLIP) * advantage).mean()
    return VALUE_WEIGHT * nn.functional.mse_loss(agent.value(batch["obs"]), batch["return"]) - gain


def train(envs: VectorEnv, options: Options) -> tuple[Agent, dict[int, float]]:
    """Give the agent, and by step the mean raw return of the last 64 episodes."""
    torch.set_num_threads(1)  # the networks are too small to gain from more
    torch.manual_seed(options.seed)
    agent = Agent(*envs.single_observation_space.shape, *envs.single_action_space.shape)
    parameters = list(agent.parameters())
    optimizer = torch.optim.Adam(parameters, eps=1e-5, fused=True)
    learning_rate = Linear(LEARNING_RATE, 0.0, options.total_steps)
    rollout = RolloutBuffer(NUM_ENVS, STEPS, device="cpu", seed=options.seed)
    envs = RecordTransitions(envs, rollout)  # outermost, so it holds what the policy saw
    recent, curve = deque(maxlen=64), {}

    obs, _ = envs.reset()
    progress = tqdm(range(0, options.total_steps, NUM_ENVS * STEPS), options.env, unit=" rollouts")
    for step in progress:
        with torch.no_grad():
            while not rollout.full:
                obs, _, _, _, info = envs.step(agent.act(torch.from_numpy(obs)).numpy())
                if "episode" in info:
                    recent.extend(info["episode"]["r"][info["_episode"]])
            rollout.finish(agent.value, gamma=GAMMA, lambda_=LAMBDA)
            extras = {"log_prob": agent.log_prob(rollout.obs, rollout.action)}

        optimizer.param_groups[0]["lr"] = learning_rate(step)
        for _ in range(EPOCHS):
            for batch in rollout.minibatches(MINIBATCHES, extras=extras):
                optimizer.zero_grad()
                ppo_loss(agent, batch).backward()
                nn.utils.clip_grad_norm_(parameters, MAX_GRAD_NORM, foreach=True)
                optimizer.step()
        rollout.clear()
        if recent:
            curve[step + NUM_ENVS * STEPS] = fmean(recent)
            progress.set_postfix_str(f"return {fmean(recent):.0f}", refresh=False)
    return agent, curve


@torch.no_grad()
def evaluate(policy: nn.Module, options: Options) -> float:
    """Give the mean raw return of each env's first episode: the first to end are the short ones."""
    envs = make_envs(options.env, EVALUATION_ENVS, seed=2**30)
    returns, running = np.zeros(EVALUATION_ENVS), np.ones(EVALUATION_ENVS, bool)
    obs, _ = envs.reset()
    while running.any():
        obs, reward, terminated, truncated, _ = envs.step(policy(torch.tensor(obs).float()).numpy())
        returns += reward * running
        running &= ~(terminated | truncated)
    return returns.mean()


def report(policy: nn.Module, curve: dict[int, float], options: Options) -> None:
    figure = Figure(figsize=(6, 4), layout="constrained")
    axes = figure.subplots(subplot_kw={"xlabel": "env steps", "ylabel": "raw return"})
    axes.plot(list(curve), list(curve.values()))
    figure.savefig(options.out / "learning_curve.png")
    scores = {"return": evaluate(policy, options), "curve": curve}
    (options.out / "scores.json").write_text(json.dumps(scores, indent=2) + "\n")
    print(f"Return of the frozen policy: {scores['return']:.0f}. The run is in {options.out}")


def main(options: Options) -> None:
    if options.env not in envpool.list_all_envs() or options.total_steps < 1 or options.seed < 0:
        sys.exit("error: --env needs one of EnvPool's tasks, --total-steps >= 1 and --seed >= 0")
    options.out.mkdir(parents=True, exist_ok=True)
    envs = bare = make_envs(options.env, NUM_ENVS, options.seed * NUM_ENVS)  # env i gets seed + i
    front = nn.Identity()
    if options.normalize_observations:
        envs = NormalizeObservation(envs)
        front = Normalize.from_normalizer(envs.normalizer)
    if options.normalize_rewards:
        envs = NormalizeReward(envs, gamma=GAMMA)
    agent, curve = train(envs, options)

    # One file, so that the weights are never parted from their statistics.
    statistics = {} if envs is bare else vecprep.state_dict(envs)
    torch.save({"agent": agent.state_dict(), "envs": statistics}, options.out / "partial.pt")
    (options.out / "partial.pt").replace(options.out / "checkpoint.pt")

    # Raw observations in, mean actions out. In eval() the statistics are frozen.
    policy = nn.Sequential(front, agent.actor).eval()
    example = (torch.zeros(2, *bare.single_observation_space.shape),)
    torch.onnx.export(
        policy, example, options.out / "policy.onnx",
        input_names=["obs"], output_names=["action"], dynamic_shapes=({0: "batch"},),
        dynamo=True, external_data=False, verbose=False,
    )  # fmt: skip
    report(policy, curve, options)


if __name__ == "__main__":
    main(tyro.cli(Options))
