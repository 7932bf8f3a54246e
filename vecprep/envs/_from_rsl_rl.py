"""An env with rsl_rl's interface as a vector env."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from vecprep._arrays import tree
from vecprep._arrays.backend import Array, Batch, to_numpy, to_tensor
from vecprep.wrappers._spaces import open_box, space_of


class FromRslRl(VectorEnv):
    """See `from_rsl_rl`."""

    def __init__(self, env: Any) -> None:
        needed = ("num_envs", "num_actions", "get_observations", "step")
        if missing := [name for name in needed if not hasattr(env, name)]:
            raise TypeError(f"from_rsl_rl takes a VecEnv, but {type(env).__name__} lacks {missing}")
        self._env, self.num_envs, self._has_stepped = env, env.num_envs, False
        self.metadata = {"autoreset_mode": AutoresetMode.SAME_STEP}
        observations = _with_extras(env.get_observations())[0]  # the one way to know their shapes
        self.device = next(iter(tree.flatten(observations).values())).device
        self.single_observation_space = space_of(tree.map_leaves(_box_of, observations))
        self.single_action_space = open_box((env.num_actions,), np.dtype(np.float32))
        self.observation_space = batch_space(self.single_observation_space, self.num_envs)
        self.action_space = batch_space(self.single_action_space, self.num_envs)

    @property
    def unwrapped(self) -> Any:
        return self._env

    def reset(self, *, seed: Any = None, options: Any = None) -> tuple[Batch, dict[str, Any]]:
        env = self._env
        if options:
            raise ValueError(f"rsl_rl's envs reset together and take no options, got {[*options]}")
        if self._has_stepped and not hasattr(env, "reset"):
            raise ValueError(f"{type(env).__name__} has no reset, so it cannot start again")
        if seed is not None and callable(getattr(env, "seed", None)):
            env.seed(seed)
        return _with_extras(getattr(env, "reset", env.get_observations)())

    def step(self, actions: Any) -> tuple[Batch, Any, Any, Any, dict[str, Any]]:
        self._has_stepped = True
        observations, rewards, dones, extras = self._env.step(to_tensor(actions, self.device))
        dones, info = dones != 0, dict(extras)
        truncated = dones & (info.pop("time_outs", 0) != 0)
        if "final_obs" in info:
            info["final_obs"] = _plain(info["final_obs"])
        return _plain(observations), rewards, dones & ~truncated, truncated, info

    def __del__(self) -> None:
        """Leave the env open: Gymnasium 1.2 would close it."""

    def close_extras(self, **options: Any) -> None:
        if hasattr(self._env, "close"):
            self._env.close()


def _with_extras(result: Any) -> tuple[Batch, dict[str, Any]]:
    """Read what `reset` or `get_observations` returns: observations, perhaps with extras."""
    observations, extras = result if isinstance(result, tuple) else (result, None)
    return _plain(observations), dict(extras) if isinstance(extras, Mapping) else {}


def _plain(batch: Any) -> Batch:
    """Turn TensorDicts into dicts."""
    return {key: _plain(x) for key, x in batch.items()} if isinstance(batch, Mapping) else batch


def _box_of(path: str, batch: Array) -> spaces.Space:
    return open_box(tuple(batch.shape[1:]), to_numpy(batch[:0]).dtype)
