"""Train a GRU with PPO on a task that needs memory. It takes some seconds, and writes no file.

An episode shows one of four cues, then nothing for a few steps, and then asks which it was.
With --no-memory the same network loses its state at every step, and can only guess.
"""

import sys
from dataclasses import dataclass

import gymnasium as gym
import numpy as np
import torch
import tyro
from gymnasium.vector import SyncVectorEnv, VectorEnv
from torch import Tensor, nn

from vecprep.nn import entropy, log_prob, sample_actions
from vecprep.replay import RolloutBuffer
from vecprep.wrappers import NumpyToTorch, RecordEpisodeStatistics, RecordTransitions

CUES, SHORTEST_WAIT, LONGEST_WAIT = 4, 2, 6
NUM_ENVS, STEPS, LENGTH, EPOCHS, MINIBATCHES, HIDDEN = 32, 32, 16, 4, 2, 32
LEARNING_RATE, GAMMA, LAMBDA, CLIP = 5e-3, 0.99, 0.95, 0.2
VALUE_WEIGHT, ENTROPY_WEIGHT, MAX_GRAD_NORM = 0.5, 0.01, 0.5
SCORED_EPISODES = 1000


@dataclass(frozen=True)
class Options:
    seed: int = 0  # seeds the network, the envs and the minibatches
    total_steps: int = 60_000  # env steps, rounded up to whole rollouts
    memory: bool = True  # carry the GRU's state from step to step


class Recall(gym.Env):
    """Pays 1 for naming the cue when asked. Earlier actions leave no trace to go by."""

    observation_space = gym.spaces.Box(0, 1, (CUES + 1,))  # a light for each cue, and the question
    action_space = gym.spaces.Discrete(CUES)

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple:
        super().reset(seed=seed)
        self.cue = self.np_random.integers(CUES)
        self.wait = self.np_random.integers(SHORTEST_WAIT, LONGEST_WAIT + 1)
        return self.show(self.cue), {}

    def step(self, action: int) -> tuple:
        self.wait -= 1
        is_answer, is_question = self.wait < -1, self.wait == -1
        reward = float(is_answer and action == self.cue)
        return self.show(CUES if is_question else -1), reward, is_answer, False, {}

    def show(self, light: int) -> np.ndarray:
        return (np.arange(CUES + 1) == light).astype(np.float32)


class Agent(nn.Module):
    def __init__(self, memory: bool) -> None:
        super().__init__()
        self.memory, self.cell = memory, nn.GRUCell(CUES + 1, HIDDEN)
        self.policy, self.critic = nn.Linear(HIDDEN, CUES), nn.Linear(HIDDEN, 1)
        nn.init.normal_(self.cell.weight_ih)  # the default suits inputs as wide as the state

    def remember(self, obs: Tensor, first: Tensor, state: Tensor) -> Tensor:
        """Take one step. An episode's first observation meets a blank state."""
        return self.cell(obs, state * (~first & self.memory)[:, None])

    def heads(self, state: Tensor) -> tuple[Tensor, Tensor]:
        return self.policy(state), self.critic(state).squeeze(-1)

    def loss(self, batch: dict[str, Tensor]) -> Tensor:
        """Replay sequences, [time, sequence, ...], from the states that they began with."""
        states = [batch["state"][0]]
        for obs, first in zip(batch["obs"], batch["first"], strict=True):
            states.append(self.remember(obs, first, states[-1]))
        mask = batch["mask"]  # False where a step only reset its env
        logits, values = self.heads(torch.stack(states[1:])[mask])
        action, old_log_prob, lead, target = (
            batch[name][mask] for name in ("action", "log_prob", "advantage", "return")
        )
        lead = (lead - lead.mean()) / (lead.std() + 1e-8)
        ratio = (log_prob(logits, action) - old_log_prob).exp()
        gain = torch.min(ratio * lead, ratio.clamp(1 - CLIP, 1 + CLIP) * lead)
        error = (values - target).square()
        return (VALUE_WEIGHT * error - gain - ENTROPY_WEIGHT * entropy(logits)).mean()


def train(envs: VectorEnv, options: Options) -> None:
    torch.set_num_threads(1)  # the network is too small to gain from more
    torch.manual_seed(options.seed)
    agent = Agent(options.memory)
    optimizer = torch.optim.Adam(agent.parameters(), LEARNING_RATE, eps=1e-5, fused=True)
    rollout = RolloutBuffer(NUM_ENVS, STEPS, device="cpu", seed=options.seed)
    recorder = RecordTransitions(envs, rollout)
    obs, _ = recorder.reset(seed=options.seed * NUM_ENVS)  # env i gets seed + i
    state = torch.zeros(NUM_ENVS, HIDDEN)
    states = torch.zeros(STEPS, NUM_ENVS, HIDDEN)  # before each step
    values, log_probs = torch.zeros(2, STEPS, NUM_ENVS)

    for _ in range(0, options.total_steps, NUM_ENVS * STEPS):
        rollout.clear()
        with torch.no_grad():
            for t in range(STEPS):
                states[t], state = state, agent.remember(obs, recorder.first, state)
                logits, values[t] = agent.heads(state)
                action = sample_actions(logits)
                log_probs[t] = log_prob(logits, action)
                obs, *_ = recorder.step(action)
            _, last_values = agent.heads(agent.remember(obs, recorder.first, state))
        rollout.finish(values=values, next_values=last_values, gamma=GAMMA, lambda_=LAMBDA)

        extras = {"state": states, "log_prob": log_probs}
        for _ in range(EPOCHS):
            for batch in rollout.sequences(MINIBATCHES, length=LENGTH, extras=extras):
                optimizer.zero_grad()
                agent.loss(batch).backward()
                nn.utils.clip_grad_norm_(agent.parameters(), MAX_GRAD_NORM, foreach=True)
                optimizer.step()


def main(options: Options) -> float:
    if options.total_steps < 1 or options.seed < 0:
        sys.exit("error: --total-steps must be at least 1, and --seed at least 0")
    scored = RecordEpisodeStatistics(SyncVectorEnv([Recall] * NUM_ENVS), SCORED_EPISODES)
    train(NumpyToTorch(scored), options)
    share, count = np.mean(scored.return_queue), len(scored.return_queue)
    print(f"Right in {share:.1%} of the last {count} episodes; chance is {1 / CUES:.0%}.")
    return share


if __name__ == "__main__":
    main(tyro.cli(Options, description=__doc__))
