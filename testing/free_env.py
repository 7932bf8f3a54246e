"""Envs that cost nothing, so that a benchmark times the wrapper alone."""

import copy

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from vecprep._arrays import tree
from vecprep._arrays.backend import same_kind, to_numpy

ACTIONS = 12


def _space_of(observations) -> gym.Space:
    if isinstance(observations, dict):
        return gym.spaces.Dict({key: _space_of(value) for key, value in observations.items()})
    sample = to_numpy(observations[0])
    low, high = (0, 255) if sample.dtype == np.uint8 else (-np.inf, np.inf)
    return gym.spaces.Box(low, high, sample.shape, sample.dtype.type)


class FreeEnv(VectorEnv):
    """Returns the same step again and again. With `ending`, that many envs end, under SAME_STEP."""

    def __init__(self, observations, ending: int = 0) -> None:
        first = next(iter(tree.flatten(observations).values()))
        self.num_envs = len(first)
        mode = AutoresetMode.SAME_STEP if ending else AutoresetMode.NEXT_STEP
        self.metadata = {"autoreset_mode": mode}
        self.single_observation_space = _space_of(observations)
        self.single_action_space = gym.spaces.Discrete(2)
        self.observation_space = batch_space(self.single_observation_space, self.num_envs)
        self.action_space = batch_space(self.single_action_space, self.num_envs)
        terminated = np.arange(self.num_envs) < ending
        info = {}
        if ending:
            finals = np.full(self.num_envs, None, object)
            for env in range(ending):
                finals[env] = tree.map_leaves(lambda _, leaf, env=env: leaf[env], observations)
            info = {"final_obs": finals, "_final_obs": terminated}
        rest = (
            np.random.default_rng(0).normal(size=self.num_envs),
            terminated,
            np.zeros_like(terminated),
        )
        self.result = (observations, *(same_kind(x, first) for x in rest), info)

    def reset(self, *, seed=None, options=None):
        return self.result[0], {}

    def step(self, actions):
        return self.result


def free_simulator(observations, finals: bool = False) -> FreeEnv:
    """Return an env that resets within its step, and may give a batch of final observations."""
    env = FreeEnv(observations, ending=1)
    env.single_action_space = gym.spaces.Box(-1, 1, (ACTIONS,))
    env.action_space = batch_space(env.single_action_space, env.num_envs)
    _, rewards, terminated, truncated, _ = env.result
    info = {"final_observation": copy.deepcopy(observations), "_final_observation": terminated}
    rewards = same_kind(to_numpy(rewards).astype(np.float32), rewards)
    env.result = observations, rewards, terminated, truncated, info if finals else {}
    return env
