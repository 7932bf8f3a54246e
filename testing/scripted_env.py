"""Envs whose every observation and reward is known in advance."""

import copy

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorWrapper

MODES = list(AutoresetMode)
BOX = gym.spaces.Box(-np.inf, np.inf, (2,), np.float32)


class Scripted(gym.Env):
    """Episodes of a fixed length, that end by termination and by truncation in turn."""

    action_space = gym.spaces.Discrete(2)

    def __init__(self, length, space=BOX):
        self.length, self.observation_space = length, space
        self.samples = copy.deepcopy(space)
        self.samples.seed(length)
        self.episodes, self.time = 0, 0
        self.observations, self.rewards = [], []

    def observe(self):
        self.observations.append(self.samples.sample())
        return self.observations[-1]

    def reset(self, *, seed=None, options=None):
        self.episodes, self.time = self.episodes + 1, 0
        self.rewards.append([])
        return self.observe(), {}

    def step(self, action):
        self.time += 1
        self.rewards[-1].append(float(self.time + self.length))
        done, odd = self.time == self.length, self.episodes % 2 == 1
        return self.observe(), self.rewards[-1][-1], done and odd, done and not odd, {}


def scripted(lengths, mode=AutoresetMode.NEXT_STEP, space=BOX, kind=SyncVectorEnv, **options):
    makers = [lambda length=length: Scripted(length, space) for length in lengths]
    return kind(makers, autoreset_mode=mode, **options)


class OnPath(VectorWrapper):
    """Returns everything, final observations too, as a path's kind of batch."""

    def __init__(self, env, path):
        super().__init__(env)
        self.path = path

    def reset(self, *, seed=None, options=None):
        if options:
            options = {"reset_mask": self.path.get(options["reset_mask"])}
        observations, info = self.env.reset(seed=seed, options=options)
        return self.path.put(observations), info

    def step(self, actions):
        *values, info = self.env.step(actions)
        for env in np.flatnonzero(info.get("_final_obs", [])):
            info["final_obs"][env] = self.path.put(info["final_obs"][env])
        return (*self.path.put(tuple(values)), info)


class Simulator(VectorWrapper):
    """Acts as GPU simulators do: it reuses its output, and changes the actions in place.

    Final observations are a whole batch under `key`, with junk in the other rows, or are absent.
    If `masked`, they come only where an env has ended, and with Gymnasium's mask.
    """

    def __init__(self, env, path, key="final_obs", masked=False):
        super().__init__(env)
        self.path, self.key, self.masked, space = path, key, masked, env.observation_space
        self.out = path.put(np.zeros(space.shape, space.dtype))

    def show(self, observations):
        self.out[...] = self.path.put(observations)
        return self.out

    def reset(self, **arguments):
        return self.show(self.env.reset(**arguments)[0]), {}

    def step(self, actions):
        observations, *scalars, info = self.env.step(actions)
        actions[...] = 0
        whole, ended = np.full_like(observations, 199), info.get("_final_obs")
        for env in np.flatnonzero(ended):
            whole[env] = info["final_obs"][env]
        info = {self.key: self.path.put(whole)} if self.key else {}
        if self.masked:
            info = {} if ended is None else {**info, f"_{self.key}": self.path.put(ended)}
        return self.show(observations), *self.path.put(tuple(scalars)), info


def run(envs, steps, put=np.asarray, put_actions=np.asarray):
    """Reset and step, resetting by hand under DISABLED; return what each step returned."""
    envs.reset(seed=0)
    results = []
    for _ in range(steps):
        results.append(envs.step(put_actions(np.zeros(envs.num_envs, np.int64))))
        done = np.array((results[-1][2] | results[-1][3]).tolist())
        if envs.metadata["autoreset_mode"] == AutoresetMode.DISABLED and done.any():
            envs.reset(options={"reset_mask": put(done)})
    return results
