"""Playing the envs for a while, and the advantages of what happened."""

from dataclasses import dataclass

import numpy as np
import torch
from gymnasium.vector import VectorEnv
from torch import Tensor

from common.networks import Agent
from vecprep.nn import log_prob, sample_actions


@dataclass
class Rollout:
    """Tensors of shape [time, env, ...], and the episodes that ended meanwhile."""

    frames: Tensor
    actions: Tensor
    log_probs: Tensor
    values: Tensor
    """In units of return, and one step longer than the rest: the last is for the next frame."""
    rewards: Tensor
    terminated: Tensor
    is_transition: Tensor
    """False where the frame is an episode's last: the env ignored the action, and reset."""
    episodes: list[tuple[float, int]]
    """The raw return and the length of each."""


class Collector:
    """Keeps the envs going from one rollout to the next. They must autoreset by NEXT_STEP."""

    def __init__(self, env: VectorEnv, agent: Agent, device: torch.device, seed: int) -> None:
        self.env, self.agent, self.device = env, agent, device
        self.frames = torch.as_tensor(env.reset(seed=seed)[0], device=device)
        self.ended = np.zeros(env.num_envs, bool)

    @torch.no_grad()
    def collect(self, steps: int) -> Rollout:
        frames = self.frames.new_empty(steps, *self.frames.shape)
        decisions, outcomes, episodes = [], [], []
        for step in range(steps):
            frames[step] = self.frames
            logits, values = self.agent(self.frames)
            actions = sample_actions(logits)
            decisions.append((logits, actions, values))

            following, rewards, terminated, truncated, info = self.env.step(actions.cpu().numpy())
            outcomes.append((rewards.astype(np.float32), terminated, ~self.ended))
            self.frames = torch.as_tensor(following, device=self.device)
            self.ended = terminated | truncated
            for env in np.flatnonzero(self.ended):
                episodes.append((float(info["episode"]["r"][env]), int(info["episode"]["l"][env])))

        logits, actions, values = map(torch.stack, zip(*decisions, strict=True))
        values = self.agent.to_returns(torch.cat([values, self.agent(self.frames)[1][None]]))
        rewards, terminated, is_transition = (
            torch.as_tensor(np.stack(column), device=self.device)
            for column in zip(*outcomes, strict=True)
        )
        log_probs = log_prob(logits, actions)
        return Rollout(
            frames, actions, log_probs, values, rewards, terminated, is_transition, episodes
        )


def estimate_advantages(rollout: Rollout, gamma: float, gae_lambda: float) -> Tensor:
    """Give generalised advantage estimates, and 0 for the steps that are no transition.

    The step after an episode's end holds its final frame. So a truncated episode bootstraps from
    the next value as any step does, and that step's 0 keeps the next episode out of the sum.
    """
    next_values = rollout.values[1:].masked_fill(rollout.terminated, 0)
    errors = rollout.rewards + gamma * next_values - rollout.values[:-1]
    advantages, later = torch.empty_like(errors), 0
    for step in reversed(range(len(errors))):
        later = (errors[step] + gamma * gae_lambda * later) * rollout.is_transition[step]
        advantages[step] = later
    return advantages
