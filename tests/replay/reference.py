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

    def sequence(self, start, length):
        """Return (obs, action, reward, next_obs, terminated, truncated) of each step."""
        stop = min(start + length, len(self.rewards))
        return [self.window(t, 1, 1)[:6] for t in range(start, stop)]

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


def held(episodes, capacity=None, depth=1):
    """List the episode and step of each of one env's transitions whose frames are all kept.

    An episode's first observation brings `depth` frames and each later one a single frame, of
    which the newest `capacity + depth` are kept.
    """
    frames = [(e, t) for e in episodes for t in range(len(e.observations) + depth - 1)]
    kept = frames if capacity is None else frames[-capacity - depth :]
    return [(episode, t) for episode, t in kept if t < len(episode.rewards)]


def expected_windows(episodes, n_step=1, gamma=0.5, capacity=None, depth=1):
    """Return the windows that start at the transitions which one env holds."""
    return {episode.window(t, n_step, gamma) for episode, t in held(episodes, capacity, depth)}


def expected_sequences(starts, length, ends):
    """Return the sequences that `ends` allows. `starts` has what `held` lists, for each env."""
    sequences = set()
    for own in starts:
        for place, (episode, _) in enumerate(own):
            run = own[place : place + length]
            run = [(e, t) for e, t in run if ends == "cross" or e is episode]
            if ends == "pad" or len(run) == length:
                steps = [(*e.sequence(t, 1)[0], True, t == 0) for e, t in run]
                sequences.add((*steps, *[(0,) * 8] * (length - len(run))))
    return sequences


def sequences_in(batch):
    """Return the distinct sequences of a batch, with arrays reduced to their first number."""
    names, leading = (*Window._fields[:6], "mask", "first"), batch["mask"].shape
    steps = np.stack([batch[name].reshape(*leading, -1)[..., 0] for name in names], -1)
    return {tuple(map(tuple, sequence)) for sequence in steps.tolist()}


def windows_in(batch):
    """Return the distinct rows of a batch, with arrays reduced to their first number."""
    columns = [np.asarray(batch[name]).reshape(len(batch["steps"]), -1) for name in Window._fields]
    return {Window(*row) for row in zip(*(c[:, 0].tolist() for c in columns), strict=True)}


def sampled_windows(buffer):
    """Return every window of a small buffer: 30 draws for each miss one with odds of e^-30."""
    batch = buffer.sample(30 * len(buffer))
    return windows_in({k: v.cpu() if hasattr(v, "cpu") else v for k, v in batch.items()})
