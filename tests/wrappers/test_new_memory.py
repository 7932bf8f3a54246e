"""Observations that a wrapper has returned stay as they are, though the env reuses its memory."""

import copy
from functools import partial

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict
from gymnasium.vector import VectorEnv

from testing.scripted_env import BOX, scripted
from vecprep import wrappers
from vecprep._arrays import tree
from vecprep.augment import Flip
from vecprep.replay import ReplayBuffer

SPACE = Dict(image=Box(0, 255, (6, 6, 3), np.uint8), state=BOX, action_mask=Box(0, 1, (4,)))
CHANGING = {
    "normalize": wrappers.NormalizeObservation,
    "frames": partial(wrappers.FrameStack, size=2, keys="state"),
    "augment": partial(wrappers.AugmentObservation, transform=Flip()),
    "filter": partial(wrappers.FilterObservation, filter_keys=["state"]),
    "stack": lambda envs: wrappers.NormalizeObservation(wrappers.NormalizeReward(envs)),
}
PASSING = {
    "rewards": wrappers.NormalizeReward,
    "clipped": partial(wrappers.ClipReward, max_reward=1),
    "actions": partial(wrappers.TransformAction, func=np.abs),
    "statistics": wrappers.RecordEpisodeStatistics,
    "record": lambda envs: wrappers.RecordTransitions(envs, ReplayBuffer(2, 9)),
}


class Reusing(VectorEnv):
    """Has one batch for observations and one for final ones. Every step ends the episodes."""

    def __init__(self, path):
        self.inner, self.num_envs, self.path = scripted([9, 9], space=SPACE), 2, path
        self.metadata = {"autoreset_mode": "SameStep"}
        for name in "observation_space", "action_space":
            setattr(self, name, getattr(self.inner, name))
            setattr(self, f"single_{name}", getattr(self.inner, f"single_{name}"))
        self.obs, self.finals = (path.put(self.observation_space.sample()) for _ in range(2))

    def reset(self, *, seed=None, options=None):
        for batch in self.obs, self.finals:
            for key, values in self.path.put(self.observation_space.sample()).items():
                batch[key][...] = values
        return self.obs, {}

    def step(self, actions):
        rest = self.path.put((np.ones(2), np.ones(2, bool), np.zeros(2, bool)))
        return self.reset()[0], *rest, {"final_obs": self.finals}


class Simulator(Reusing):
    is_vector_env = True


def assert_results_stay(envs, get):
    kept, copies = [], []
    for t in range(4):
        observations, *_, info = envs.step(np.zeros(2, int)) if t else envs.reset()
        kept.append((observations, info.get("final_obs", ())))
        copies.append(copy.deepcopy(tree.map_leaves(lambda _, leaf: get(leaf), kept[-1])))
    for own, expected in zip(kept, copies, strict=True):
        np.testing.assert_equal(tree.map_leaves(lambda _, leaf: get(leaf), own), expected)


@pytest.mark.parametrize("name", CHANGING | PASSING)
def test_gymnasiums_envs_without_copies(name):
    envs = (CHANGING | PASSING)[name](scripted([2, 3], space=SPACE, copy=False))
    assert_results_stay(copy.deepcopy(envs), np.asarray)


@pytest.mark.parametrize("name", CHANGING | PASSING)
def test_a_simulator(name, path):
    assert_results_stay((CHANGING | PASSING)[name](Simulator(path)), path.get)


@pytest.mark.parametrize("name", CHANGING)
def test_any_other_env(name, path):
    assert_results_stay(CHANGING[name](Reusing(path)), path.get)
