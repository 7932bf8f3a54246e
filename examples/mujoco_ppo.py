"""Train PPO on a MuJoCo task, then score, save and export the policy. It takes a few minutes."""

import json
import sys
from dataclasses import dataclass
from pathlib import Path

import envpool
import numpy as np
import torch
import tyro
from gymnasium.spaces import Box
from gymnasium.vector import VectorEnv
from matplotlib.figure import Figure
from torch import Tensor, nn
from tqdm import trange

import vecprep
from vecprep.nn import Normalize
from vecprep.replay import RolloutBuffer
from vecprep.schedules import Linear
from vecprep.wrappers import (
    ClipAction,
    NormalizeObservation,
    NormalizeReward,
    RecordEpisodeStatistics,
    RecordTransitions,
)

NUM_ENVS, STEPS, EPOCHS, MINIBATCHES, EVALUATION_ENVS = 32, 64, 5, 8, 16
LEARNING_RATE, LAMBDA, CLIP, VALUE_WEIGHT, MAX_GRAD_NORM = 1e-3, 0.95, 0.2, 0.5, 0.5
GAMMA, LAST_GAMMA = 0.99, 0.998  # a short horizon finds a gait, and a long one keeps it upright
OUTPUTS = "checkpoint.pt", "policy.onnx", "learning_curve.png", "scores.json"


@dataclass(frozen=True)
class Options:
    env: str = "Hopper-v4"  # one of EnvPool's MuJoCo tasks
    seed: int = 0  # seeds the network, the envs and the minibatches
    total_steps: int = 1_000_000  # env steps, rounded up to whole rollouts
    out: Path = Path("runs/mujoco")  # the folder for all that the run writes
    normalize_observations: bool = True  # give each feature mean 0 and variance 1
    normalize_rewards: bool = True  # divide by the spread of the discounted return


def make_envs(name: str, num_envs: int, seed: int) -> VectorEnv:
    envs = envpool.make_gymnasium(name, num_envs=num_envs, seed=seed, num_threads=1)
    space, sample = envs.single_action_space, envs.single_observation_space.shape
    if not isinstance(space, Box) or len(sample or ()) != 1:
        sys.exit(f"error: --env needs continuous actions and flat observations, which {name} lacks")
    return RecordEpisodeStatistics(ClipAction(envs))


def network(inputs: int, outputs: int, gain: float) -> nn.Sequential:
    layers = nn.Linear(inputs, 64), nn.Linear(64, 64), nn.Linear(64, outputs)
    for layer, scale in zip(layers, (2**0.5, 2**0.5, gain), strict=True):
        nn.init.orthogonal_(layer.weight, scale)
        nn.init.zeros_(layer.bias)
    return nn.Sequential(layers[0], nn.Tanh(), layers[1], nn.Tanh(), layers[2])


class Agent(nn.Module):
    def __init__(self, inputs: int, actions: int) -> None:
        super().__init__()
        self.actor, self.critic = network(inputs, actions, 0.01), network(inputs, 1, 1.0)
        self.log_std = nn.Parameter(torch.zeros(actions))

    def log_prob(self, obs: Tensor, action: Tensor) -> Tensor:
        deviation = (action - self.actor(obs.float())) / self.log_std.exp()
        return -(deviation.square() / 2 + self.log_std).sum(-1)  # a Gaussian's, less its constant

    def value(self, obs: Tensor) -> Tensor:
        return self.critic(obs.float())[:, 0]

    def loss(self, batch: dict[str, Tensor]) -> Tensor:
        lead = (batch["advantage"] - batch["advantage"].mean()) / (batch["advantage"].std() + 1e-8)
        ratio = (self.log_prob(batch["obs"], batch["action"]) - batch["log_prob"]).exp()
        gain = torch.min(ratio * lead, ratio.clamp(1 - CLIP, 1 + CLIP) * lead).mean()
        return VALUE_WEIGHT * (self.value(batch["obs"]) - batch["return"]).square().mean() - gain


def train(envs: VectorEnv, options: Options) -> tuple[Agent, dict[int, float]]:
    torch.set_num_threads(1)  # the networks are too small to gain from more
    torch.manual_seed(options.seed)
    agent = Agent(*envs.single_observation_space.shape, *envs.single_action_space.shape)
    optimizer = torch.optim.Adam(agent.parameters(), eps=1e-5, fused=True)
    learning_rate = Linear(LEARNING_RATE, 0.0, options.total_steps)
    discount = Linear(GAMMA, LAST_GAMMA, options.total_steps)
    rollout = RolloutBuffer(NUM_ENVS, STEPS, device="cpu", seed=options.seed)
    recorder = RecordTransitions(envs, rollout)  # outermost, so it holds what the policy saw
    (obs, _), returns, curve = recorder.reset(), [], {}

    for step in (bar := trange(0, options.total_steps, NUM_ENVS * STEPS, unit=" rollouts")):
        gamma = discount(step)
        if options.normalize_rewards:
            envs.gamma = gamma
        with torch.no_grad():
            while not rollout.full:
                mean = agent.actor(torch.from_numpy(obs).float())
                obs, *_, info = recorder.step(torch.normal(mean, agent.log_std.exp()).numpy())
                returns.extend(info["episode"]["r"][info["_episode"]] if "episode" in info else ())
            rollout.finish(agent.value, gamma=gamma, lambda_=LAMBDA)
            extras = {"log_prob": agent.log_prob(rollout.obs, rollout.action)}

        optimizer.param_groups[0]["lr"] = learning_rate(step)
        for _ in range(EPOCHS):
            for batch in rollout.minibatches(MINIBATCHES, extras=extras):
                optimizer.zero_grad()
                agent.loss(batch).backward()
                nn.utils.clip_grad_norm_(agent.parameters(), MAX_GRAD_NORM, foreach=True)
                optimizer.step()
        rollout.clear()
        if returns:
            curve[step + NUM_ENVS * STEPS] = recent = np.mean(returns[-64:]).item()
            bar.set_postfix_str(f"return {recent:.0f}", refresh=False)
    return agent, curve


@torch.no_grad()
def evaluate(policy: nn.Module, options: Options) -> float:
    envs = make_envs(options.env, EVALUATION_ENVS, seed=2**30)
    returns, running = np.zeros(EVALUATION_ENVS), np.ones(EVALUATION_ENVS, bool)
    obs, _ = envs.reset()
    while running.any():  # one episode in each env, since the first to end are the short ones
        obs, reward, terminated, truncated, _ = envs.step(policy(torch.tensor(obs).float()).numpy())
        returns += reward * running
        running &= ~(terminated | truncated)
    return returns.mean()


def report(policy: nn.Module, curve: dict[int, float], options: Options) -> None:
    axes = Figure(layout="constrained").add_subplot(xlabel="env steps", ylabel="raw return")
    axes.plot(list(curve), list(curve.values()))
    axes.figure.savefig(options.out / "learning_curve.png")
    scores = {"return": evaluate(policy, options), "curve": curve}
    (options.out / "scores.json").write_text(json.dumps(scores, indent=2) + "\n")
    print(f"Return of the frozen policy: {scores['return']:.0f}. The run is in {options.out}")


def main(options: Options) -> None:
    if options.env not in envpool.list_all_envs() or options.total_steps < 1 or options.seed < 0:
        sys.exit("error: --env needs one of EnvPool's tasks, --total-steps >= 1 and --seed >= 0")
    if any((options.out / name).exists() for name in OUTPUTS):
        sys.exit(f"error: {options.out} holds an earlier run: choose another --out, or remove it")
    envs = bare = make_envs(options.env, NUM_ENVS, options.seed * NUM_ENVS)  # env i gets seed + i
    options.out.mkdir(parents=True, exist_ok=True)
    front = nn.Identity()
    if options.normalize_observations:
        envs = NormalizeObservation(envs)
        front = Normalize.from_normalizer(envs.normalizer)
    if options.normalize_rewards:
        envs = NormalizeReward(envs, gamma=GAMMA)
    agent, curve = train(envs, options)

    statistics = {} if envs is bare else vecprep.state_dict(envs)
    torch.save({"agent": agent.state_dict(), "envs": statistics}, options.out / "partial.pt")
    (options.out / "partial.pt").replace(options.out / "checkpoint.pt")  # whole, or not at all
    policy = nn.Sequential(front, agent.actor).eval()  # raw observations in; statistics frozen
    example = torch.zeros(2, *bare.single_observation_space.shape)
    torch.onnx.export(
        policy, (example,), options.out / "policy.onnx",
        input_names=["obs"], output_names=["action"], dynamic_shapes=({0: "batch"},),
        dynamo=True, external_data=False, verbose=False,
    )  # fmt: skip
    report(policy, curve, options)


if __name__ == "__main__":
    main(tyro.cli(Options, description=__doc__))
