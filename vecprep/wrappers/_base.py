"""What all wrappers share: the autoreset mode, partial resets and spaces."""

import warnings
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv, VectorWrapper
from gymnasium.vector.utils import batch_space

from vecprep._batch import tree
from vecprep._batch.backend import Array, Batch, to_numpy
from vecprep._batch.checks import check_mask

StepResult = tuple[Any, Any, Any, Any, dict[str, Any]]


class _Misplaced:
    """A name that a wrapper lacks, and that Python would let a user assign to no effect."""

    def __init__(self, advice: str) -> None:
        self._advice = advice

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, wrapper: Any, owner: Any = None) -> Any:
        if wrapper is None:
            return self
        raise self._error(wrapper)

    def __set__(self, wrapper: Any, value: Any) -> None:
        raise self._error(wrapper)

    def _error(self, wrapper: Any) -> AttributeError:
        return AttributeError(f"{type(wrapper).__name__} has no {self._name}: {self._advice}")


class Wrapper(VectorWrapper, gym.utils.RecordConstructorArgs):
    """A vector wrapper that knows when its envs reset, and whose batched spaces are batched."""

    training: Any = _Misplaced("set update_running_mean on each normalising wrapper")
    update_running_mean: Any = _Misplaced("set it on each normalising wrapper, such as envs.env")
    obs_rms: Any = _Misplaced("it belongs to NormalizeObservation, which envs.env may be")
    return_rms: Any = _Misplaced("it belongs to NormalizeReward, which envs.env may be")

    def __init__(self, env: VectorEnv, autoreset_mode: AutoresetMode | str | None) -> None:
        _check_env(env, type(self).__name__)
        VectorWrapper.__init__(self, env)
        self._mode = _find_mode(env) if autoreset_mode is None else _parse_mode(autoreset_mode)
        # A copy, because Gymnasium 1.2.2 shares one dict between all envs of a class.
        self.metadata = {**(env.metadata or {}), "autoreset_mode": self._mode}
        self._num_envs = int(env.num_envs)
        # EnvPool gives one env's spaces as the batched ones.
        if env.observation_space == env.single_observation_space:
            self._set_observation_space(env.single_observation_space)
        if env.action_space == env.single_action_space:
            self.action_space = batch_space(env.single_action_space, self._num_envs)

    def _set_observation_space(self, single: gym.Space) -> None:
        self.single_observation_space = single
        self.observation_space = batch_space(single, self._num_envs)

    def _reset_mask(self, options: dict[str, Any] | None) -> Array | None:
        """Give the envs that a reset restarts, or None for all.

        Call it before the inner `reset`, which removes the mask from `options`.
        """
        mask = None if options is None else options.get("reset_mask")
        return None if mask is None else check_mask("reset_mask", mask, (self._num_envs,))

    def _listed_envs(self, mask: Array | None, observations: Batch) -> np.ndarray | None:
        """Give the env of each row if a partial reset returned only its own, as EnvPool's does."""
        if mask is None:
            return None
        rows = len(next(iter(tree.flatten(observations).values())))
        if rows == self._num_envs:
            return None
        envs = np.flatnonzero(to_numpy(mask))
        return envs if rows == len(envs) else None


def map_space(function: Callable[[str, gym.Space], Any], space: gym.Space, path: str = "") -> Any:
    """Build the same Dict and Tuple nesting with `function(path, leaf)` for each other space."""
    if isinstance(space, gym.spaces.Dict):
        pairs = [(k, map_space(function, s, tree.join(path, k))) for k, s in space.spaces.items()]
        return gym.spaces.Dict(pairs)  # pairs keep their order, where a dict would be sorted
    if isinstance(space, gym.spaces.Tuple):
        children = [map_space(function, s, tree.join(path, i)) for i, s in enumerate(space.spaces)]
        return gym.spaces.Tuple(children)
    return function(path, space)


def nest_of(space: gym.Space) -> Any:
    """Turn Dict and Tuple spaces into the dicts and tuples that their batches are made of."""
    if isinstance(space, gym.spaces.Dict):
        return {key: nest_of(child) for key, child in space.spaces.items()}
    if isinstance(space, gym.spaces.Tuple):
        return tuple(nest_of(child) for child in space.spaces)
    return space


def _check_env(env: Any, name: str) -> None:
    if isinstance(env, gym.Env) and not isinstance(env, VectorEnv):
        raise TypeError(
            f"{name} wraps a vector env, but got the single env {env}. Vectorise it first: "
            "gymnasium.make_vec(env_id, num_envs=1) or "
            "gymnasium.vector.SyncVectorEnv([lambda: env])"
        )
    if not isinstance(env, VectorEnv):
        raise TypeError(f"{name} wraps a gymnasium.vector.VectorEnv, got {type(env).__name__}")
    while isinstance(env, VectorWrapper):
        if type(env).__name__ == "DictInfoToList":
            raise TypeError(f"{name} needs infos as a dict: put DictInfoToList outside it")
        env = env.env


def _find_mode(env: VectorEnv) -> AutoresetMode:
    mode = getattr(env.unwrapped, "autoreset_mode", None)
    if mode is None:
        mode = (env.metadata or {}).get("autoreset_mode")
    if mode is None:
        warnings.warn(
            f"{env} does not say how it resets, so NEXT_STEP is assumed; pass autoreset_mode= "
            "to say so",
            stacklevel=4,
        )
        return AutoresetMode.NEXT_STEP
    return _parse_mode(mode)


def _parse_mode(mode: Any) -> AutoresetMode:
    for known in AutoresetMode:
        if getattr(mode, "value", mode) in (known.value, known.name):
            return known
    choices = ", ".join(repr(known.value) for known in AutoresetMode)
    raise ValueError(f"autoreset_mode must be an AutoresetMode or one of {choices}, got {mode!r}")
