"""Each library behind one small interface, with its defaults wherever a case allows.

A library lacks the methods for which it has no counterpart, and those cases do not apply to it.
"""

from importlib.metadata import version

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete
from gymnasium.vector import AutoresetMode, SyncVectorEnv

VECTOR = Box(-np.inf, np.inf, (1,))
NESTED = Dict({"robot": Dict({"joints": VECTOR}), "mode": Discrete(3)})


class Scripted(gym.Env):
    """Plays (reward, terminated, truncated) steps in a loop. Observations count up from 100."""

    action_space = Discrete(1)

    def __init__(self, script=((1.0, False, False),), space=VECTOR):
        self.script, self.observation_space = script, space
        self.steps = self.observations = 0

    def observe(self):
        self.observations += 1
        if isinstance(self.observation_space, Box):
            space = self.observation_space
            return np.full(space.shape, 99 + self.observations, space.dtype)
        return {"robot": {"joints": np.float32([99 + self.observations])}, "mode": 2}

    def reset(self, *, seed=None, options=None):
        return self.observe(), {}

    def step(self, action):
        self.steps += 1
        return self.observe(), *self.script[(self.steps - 1) % len(self.script)], {}


class MomentsInWrapper:
    """For libraries whose statistics are an `obs_rms` with `mean`, `var` and `count`."""

    def moments(self):
        return self.rms.mean, self.rms.var, self.rms.count

    def set_count(self, count):
        self.rms.count = float(count)

    def merge(self, other):
        self.rms.update_from_moments(*other.moments())


class GymnasiumStyle:
    """For vecprep and Gymnasium, whose vector wrappers have the same names and arguments."""

    modes = tuple(AutoresetMode)

    def wrap_rewards(self, envs, mode, gamma):
        env = self.wrappers.NormalizeReward(self._vectorise(envs, mode), gamma=gamma)
        return env, env.return_rms

    def wrap_observations(self, envs, mode):
        env = self.wrappers.NormalizeObservation(self._vectorise(envs, mode))
        return env, env.obs_rms

    def step(self, env):
        """Return the rewards, and the first env's final observation if info has one."""
        _, rewards, _, _, info = env.step(np.zeros(env.num_envs, int))
        return rewards, info.get("final_obs", [None])[0]

    def normalize_nested(self):
        env, _ = self.wrap_observations([Scripted(space=NESTED)], AutoresetMode.NEXT_STEP)
        env.reset()
        return env.step([0])[0]

    def _vectorise(self, envs, mode):
        return SyncVectorEnv([lambda env=env: env for env in envs], autoreset_mode=mode)


class Vecprep(GymnasiumStyle, MomentsInWrapper):
    name, package = "vecprep", "vecprep"

    def __init__(self):
        import vecprep.wrappers

        self.wrappers = vecprep.wrappers

    def start(self, space, decay=None):
        from vecprep import Normalizer

        self.feed = Normalizer(space.shape, decay=decay, decay_per="sample", on_nonfinite="ignore")
        self.rms = self.feed.stats

    start_decayed = start


class Gymnasium(GymnasiumStyle, MomentsInWrapper):
    name, package = "Gymnasium", "gymnasium"
    wrappers = gym.wrappers.vector

    def start(self, space):
        env, self.rms = self.wrap_observations([Scripted(space=space)], AutoresetMode.NEXT_STEP)
        self.feed = env.observations


class StableBaselines3(MomentsInWrapper):
    name, package = "Stable-Baselines3", "stable_baselines3"
    modes = (AutoresetMode.SAME_STEP,)

    def start(self, space):
        self.env, self.rms = self.wrap_observations([Scripted(space=space)], None)

    def feed(self, batch):
        self.rms.update(batch)
        return self.env.normalize_obs(batch)

    def wrap_rewards(self, envs, mode, gamma):
        env = self._wrap(envs, gamma=gamma)
        return env, env.ret_rms

    def wrap_observations(self, envs, mode):
        env = self._wrap(envs)
        return env, env.obs_rms

    def step(self, env):
        _, rewards, _, infos = env.step(np.zeros(env.num_envs, int))
        return rewards, infos[0].get("terminal_observation")

    def normalize_nested(self):
        env = self._wrap([Scripted(space=NESTED)], norm_obs_keys=["robot"])
        env.reset()
        return env.step([0])[0]

    def _wrap(self, envs, **options):
        from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

        return VecNormalize(DummyVecEnv([lambda env=env: env for env in envs]), **options)


class TorchRL:
    name, package = "TorchRL", "torchrl"

    def start(self, space, decay=1.0, key="x"):
        from torchrl.envs.transforms import VecNormV2

        self.transform = VecNormV2([key], decay=decay, reduce_batch_dims=True)

    start_decayed = start

    def feed(self, batch):
        import torch

        # Inside an env, the transform casts integers to float32 by itself.
        return self._call({"x": torch.tensor(batch, dtype=torch.float32)}, len(batch))["x"].numpy()

    def moments(self):
        loc, scale, count = self.transform.loc, self.transform.scale, self.transform._count
        return loc["x"].numpy(), scale["x"].numpy() ** 2, count["x"].item()

    def set_count(self, count):
        self.transform._count["x"].fill_(count)

    def normalize_nested(self):
        self.start(None, key=("robot", "joints"))
        env = Scripted(space=NESTED)
        for obs in (env.observe(), env.observe()):
            result = self._call({"robot": {"joints": obs["robot"]["joints"][None]}, "mode": [2]}, 1)
        return result.numpy()

    def _call(self, data, size):
        from tensordict import TensorDict

        batch = TensorDict(data, [size])
        return self.transform._step(batch, batch)


class RLlib:
    """The filter inside the `MeanStdFilter` connector, which feeds it one sample at a time."""

    name, package = "RLlib", "ray"

    def start(self, space):
        from ray.rllib.connectors.env_to_module import MeanStdFilter

        connector = MeanStdFilter()
        connector.input_observation_space = space
        connector.get_state()  # builds its filters
        self.filter = connector._filters[None]

    def feed(self, batch):
        return np.stack([self.filter(sample) for sample in batch])

    def moments(self):
        stats = self.filter.running_stats
        return stats.mean, stats.var, stats.n

    def set_count(self, count):
        self.filter.running_stats.num_pushes = count

    def merge(self, other):
        self.filter.apply_changes(other.filter)

    def normalize_nested(self):
        self.start(NESTED)
        env = Scripted(space=NESTED)
        self.filter(env.observe())
        return self.filter(env.observe())


LIBRARIES = {cls.package: cls for cls in (Vecprep, Gymnasium, StableBaselines3, TorchRL, RLlib)}


def title(library):
    # Gymnasium's newest release is put in front of the installed one, so ask the module.
    number = gym.__version__ if library is Gymnasium else version(library.package)
    return f"{library.name} {number}"
