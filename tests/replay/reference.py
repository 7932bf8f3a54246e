"""What a buffer should hold, worked out from plain lists of episodes."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np


class Window(NamedTuple):
    obs: float
    action: float
    reward: float
    next_obs: float
    terminated: bool
    truncated: bool
    discount: float
    steps: int


@dataclass
class Episode:
    observations: list
    actions: list = field(default_factory=list)
    rewards: list = field(default_factory=list)
    terminated: bool = False
    truncated: bool = False

    def step(self, action, reward, next_obs, terminated=False, truncated=False):
        self.actions.append(action)
        self.rewards.append(reward)
        self.observations.append(next_obs)
        self.terminated, self.truncated = terminated, truncated

    def window(self, start, n_step, gamma):
        rewards = self.rewards[start : start + n_step]
        stop = start + len(rewards)
        at_end = stop == len(self.rewards)
        terminated = at_end and self.terminated
        return Window(
            self.observations[start],
            self.actions[start],
            sum(gamma**k * reward for k, reward in enumerate(rewards)),
            self.observations[stop],
            terminated,
            at_end and self.truncated,
            0.0 if terminated else gamma ** len(rewards),
            len(rewards),
        )


def expected_windows(episodes, n_step=1, gamma=0.5, capacity=None):
    """Give the windows that start at one env's newest `capacity + 1` observations."""
    slots = [(episode, t) for episode in episodes for t in range(len(episode.observations))]
    kept = slots if capacity is None else slots[-capacity - 1 :]
    return {e.window(t, n_step, gamma) for e, t in kept if t < len(e.rewards)}


def windows_in(batch):
    """Give the distinct rows of a batch, with arrays reduced to their first number."""
    columns = [np.asarray(batch[name]).reshape(len(batch["steps"]), -1) for name in Window._fields]
    return {Window(*row) for row in zip(*(c[:, 0].tolist() for c in columns), strict=True)}


def sampled_windows(buffer):
    """Give every window of a small buffer: 30 draws for each miss one with odds of e^-30."""
    batch = buffer.sample(30 * len(buffer))
    return windows_in({k: v.cpu() if hasattr(v, "cpu") else v for k, v in batch.items()})
