"""Stand-ins for simulators that need a GPU, with the classes, spaces and resets of the real ones.

Env `i` times out after `lengths[i]` steps. Its observation is `100 * i` plus its episode's step,
and its reward is that step. Every tensor and dict that they return is reused.
"""

from dataclasses import dataclass, field
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import torch
from gymnasium.spaces import Box, Dict
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

STATE, ACTION = Box(-np.inf, np.inf, (1,)), Box(-1, 1, (1,))


class Physics:
    device, render_mode, max_episode_length = "cpu", None, 99
    compute_final_obs = False

    def __init__(self, lengths=(2, 3, 99), auto_reset=True):
        self.lengths, self.resets_itself = torch.tensor(lengths), auto_reset
        self.time = torch.zeros(len(lengths))
        self.obs_buf = {"policy": torch.zeros(len(lengths), 1)}
        self.rewards, self.extras = torch.zeros(len(lengths)), {}
        self.terminated, self.timed_out = torch.zeros(2, len(lengths), dtype=torch.bool)

    @property
    def num_envs(self):
        return len(self.lengths)

    def observe(self):
        self.obs_buf["policy"][:, 0] = self.time + 100 * torch.arange(self.num_envs)
        return self.obs_buf

    def restart(self, env_ids):
        self.last_ids = env_ids
        self.time[slice(None) if env_ids is None else env_ids] = 0
        self.timed_out.zero_()
        return self.observe(), self.extras

    def step(self, action):
        self.actions = action.to(self.device)
        self.time += 1
        self.rewards[:], self.timed_out[:] = self.time, self.time >= self.lengths
        if self.compute_final_obs and self.timed_out.any():  # it stays there in later steps
            self.extras["final_obs"] = {key: x.clone() for key, x in self.observe().items()}
        if self.resets_itself:
            self.time[self.timed_out] = 0
        return self.observe(), self.rewards, self.terminated, self.timed_out, self.extras

    def close(self):
        self.was_closed = True


class IsaacLab(Physics, gym.Env):
    is_vector_env, metadata = True, {"autoreset_mode": AutoresetMode.SAME_STEP, "render_modes": []}

    def __init__(self, compute_final_obs=False, **options):
        super().__init__(**options)
        self.compute_final_obs = compute_final_obs
        self.cfg = SimpleNamespace(is_finite_horizon=False, compute_final_obs=compute_final_obs)
        self.single_observation_space, self.single_action_space = Dict(policy=STATE), ACTION
        self.observation_space = batch_space(self.single_observation_space, self.num_envs)
        self.action_space = batch_space(ACTION, self.num_envs)


class ManagerBased(IsaacLab):
    def reset(self, env_ids=slice(None), *, seed=None, options=None):
        return self.restart(env_ids)


class ManagerBased2(IsaacLab):
    """Isaac Lab 2.3, which names no autoreset mode, and takes `seed` first."""

    is_vector_env, metadata = True, {"render_modes": [None]}

    def reset(self, seed=None, env_ids=None, options=None):
        return self.restart(env_ids)


class Direct(IsaacLab):
    """Its spaces come from numbers in its config, whatever its observations are."""

    def __init__(self, observation_space=1, state_space=0, **options):
        super().__init__(**options)
        self.cfg.observation_space, self.cfg.state_space = observation_space, state_space
        for key, size in ("policy", observation_space), ("critic", state_space):
            if size:
                self.single_observation_space[key] = Box(-np.inf, np.inf, (size,))
        self.observation_space = batch_space(self.single_observation_space["policy"], self.num_envs)

    def reset(self, seed=None, options=None):
        return self.restart(None)


def made(kind, **options):
    """Build one as `gymnasium.make` does, inside single-env wrappers."""
    spec = gym.envs.registration.EnvSpec("Isaac-v0", kind, disable_env_checker=True)
    return gym.make(spec, **options)


@dataclass
class OwnBox:
    shape: tuple = ()
    dtype: str = "float32"
    low: float = -np.inf
    high: float = np.inf


@dataclass
class OwnDict:
    spaces: dict = field(default_factory=dict)
    shape: tuple = ()
    dtype: str = "float32"


class Mjlab(Physics):
    is_vector_env, metadata = True, {"render_modes": [None]}

    def __init__(self, **options):
        super().__init__(**options)
        self.cfg = SimpleNamespace(auto_reset=self.resets_itself)
        self.single_observation_space = OwnDict({"policy": OwnBox((1,))})
        self.observation_space = OwnDict({"policy": OwnBox((self.num_envs, 1))})
        self.single_action_space, self.action_space = OwnBox((1,)), OwnBox((self.num_envs, 1))

    @property
    def unwrapped(self):
        return self

    def reset(self, *, seed=None, env_ids=None, options=None):
        return self.restart(env_ids)


class ManiSkillTask(Physics, gym.Env):
    def __init__(self, **options):
        super().__init__(**options, auto_reset=False)
        self.single_observation_space, self.single_action_space = Dict(policy=STATE), ACTION

    def reset(self, seed=None, options=None):
        return self.restart((options or {}).get("env_idx"))


class ManiSkill(VectorEnv):
    def __init__(self, auto_reset=True, **options):
        self._env, self.auto_reset = ManiSkillTask(**options), auto_reset
        self.num_envs, self.device = self._env.num_envs, torch.device("cpu")
        self.metadata = {"autoreset_mode": AutoresetMode.SAME_STEP}
        self.single_observation_space, self.single_action_space = Dict(policy=STATE), ACTION
        self.observation_space = batch_space(self.single_observation_space, self.num_envs)
        self.action_space = batch_space(ACTION, self.num_envs)

    @property
    def unwrapped(self):
        return self._env

    def reset(self, *, seed=None, options=None):
        return self._env.reset(seed=seed, options=options)

    def step(self, actions):
        observations, rewards, terminated, truncated, _ = self._env.step(actions)
        truncated, info = truncated.clone(), {"episode": {"return": rewards.clone()}}
        if truncated.any() and self.auto_reset:
            final = {"policy": observations["policy"].clone()}
            observations, _ = self.reset(options={"env_idx": truncated.nonzero()[:, 0]})
            info = {"final_observation": final, "_final_observation": truncated}
        return observations, rewards, terminated, truncated, info

    def close_extras(self):
        self._env.close()


def play(envs, steps):
    return [envs.step(torch.zeros(envs.num_envs, 1)) for _ in range(steps)][-1]
