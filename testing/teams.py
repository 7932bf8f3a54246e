"""A vector env of several agents, which logs its steps in plain lists."""

import itertools
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
from gymnasium.vector.utils import batch_space

MODES = ("NextStep", "SameStep", "Disabled")


class Teams(gym.vector.VectorEnv):
    """Ends agents at random, and never shows an observation twice.

    `flags` is "once" to flag an agent as it ends, "held" to do so from then on, and "env" to flag
    whole envs. Rewards and the "cost" in `info` are not zero, even after an agent's end.
    """

    num_envs, single_action_space = 3, gym.spaces.Discrete(2)

    def __init__(self, path, mode, flags="once", agents=2, *, finals=True, images=False, seed=0):
        self.path, self.metadata, self.flags = path, {"autoreset_mode": mode}, flags
        self.finals, self.images, self.random = finals, images, np.random.default_rng(seed)
        high, *kind = (255, (4, 4, 3), np.uint8) if images else (1e4, (1,), np.float32)
        self.single_observation_space = gym.spaces.Box(0, high, *kind)
        self.observation_space = batch_space(self.single_observation_space, 3)
        self.action_space = batch_space(self.single_action_space, 3)
        self.codes, self.log = itertools.count(1), []
        self.obs, self.first, self.waits = [0] * 3, [False] * 3, np.zeros(3, bool)
        self.ends = np.zeros((3, 2, agents), bool)

    def start(self, env):
        self.obs[env], self.first[env] = next(self.codes), True
        self.waits[env], self.ends[env] = False, False

    def show(self, codes):
        if self.images:
            return self.path.put(np.outer(codes, range(48)).reshape(3, 4, 4, 3).astype(np.uint8))
        return self.path.put(np.float32(codes)[:, None])

    def reset(self, *, seed=None, options=None):
        for env in np.flatnonzero(np.array((options or {}).get("reset_mask", [True] * 3))):
            self.start(env)
        return self.show(self.obs), {}

    def advance(self, env):
        mode, waited = self.metadata["autoreset_mode"], self.waits[env]
        alive = ~self.ends[env].any(0) & ~waited
        ends = (self.random.random(self.ends[env].shape) < 0.25) & alive
        self.ends[env] |= ends
        ended = not waited and self.ends[env].any(0).all()
        step = SimpleNamespace(obs=self.obs[env], first=self.first[env], alive=alive, ended=ended)
        step.terminated, step.truncated = ends
        step.reward = self.random.integers(1, 4, len(alive)) * (1.0 - waited)
        step.shown = self.ends[env] & ~waited if self.flags == "held" else ends
        if self.flags == "env":
            is_cut = (alive & ~ends[0]).any()
            step.shown = [ended and not is_cut, ended and is_cut]
        self.first[env], self.waits[env] = False, waited or ended
        if not waited:
            self.obs[env] = next(self.codes)
        step.next_obs = self.obs[env]
        if (waited and mode == "NextStep") or (ended and mode == "SameStep"):
            self.start(env)
        return step

    def step(self, actions):
        self.log.append(steps := [self.advance(env) for env in range(3)])
        put, cost = self.path.put, np.float32([-step.obs for step in steps])
        info = {"cost": put(cost)} if any(step.alive.any() for step in steps) else {}
        ended = np.array([step.ended for step in steps])
        if self.metadata["autoreset_mode"] == "SameStep" and ended.any():
            info = {"cost": put(cost * ~ended), "final_info": {"cost": put(cost * ended)}}
            if self.finals:
                info["final_obs"] = self.show([step.next_obs for step in steps])
        flags = np.array([step.shown for step in steps]).swapaxes(0, 1)
        return self.show(self.obs), put([step.reward for step in steps]), *map(put, flags), info


def play(envs, steps):
    """Step wrapped `Teams`, reset those that need it, and list all that they return."""
    env, results = envs.unwrapped, []
    for _ in range(steps):
        results.append(envs.step(env.path.put(np.zeros(3, int))))
        if env.metadata["autoreset_mode"] == "Disabled" and env.waits.any():
            results.append(envs.reset(options={"reset_mask": env.waits.copy()}))
    return results
