"""Partial resets: read in any spelling, and passed on in the one that the env takes.

Between wrappers a partial reset travels in `options`, which is all that Gymnasium's pass on.
"""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import VectorEnv, VectorWrapper

from vecprep._arrays.backend import Array, is_tensor, to_numpy, to_tensor
from vecprep._arrays.checks import check_flags, check_mask, check_numbers, listing
from vecprep._arrays.rows import copy_of
from vecprep.wrappers._simulators import EnvKind, attribute, beneath, parameters_of

_NAMING = ("reset_mask", "env_idx")  # the options that say which envs to reset


def _noting(method: Any) -> Any:
    """Wrap a method of `dict`, so that it sets `was_read`."""

    def read(self: "_WatchedOptions", *args: Any) -> Any:
        self.was_read |= not args or args[0] in _NAMING
        return method(self, *args)

    return read


class _WatchedOptions(dict[str, Any]):
    """Options that note whether the env read which envs to reset. One that did not resets all."""

    was_read = False
    get, pop, __getitem__ = map(_noting, (dict.get, dict.pop, dict.__getitem__))
    __iter__, keys, items, copy = map(_noting, (dict.__iter__, dict.keys, dict.items, dict.copy))


def prepare_reset(
    env: Any, kind: EnvKind, num_envs: int, seed: Any, env_ids: Any, options: dict[str, Any] | None
) -> tuple[Array | None, Callable[[], Any]]:
    """Return the mask of the envs that are named, or None for all, and the call that resets."""
    options = options if options is None else dict(options)  # the env may remove the mask
    if isinstance(env_ids, slice) and env_ids == slice(None):  # Isaac Lab's default
        env_ids = None
    mask, indices = _named_envs(kind, num_envs, env_ids, options or {})
    if mask is None:
        return None, partial(env.reset, seed=seed, options=options)
    options = options or {}
    rest = {key: x for key, x in options.items() if key not in _NAMING} or None
    if kind.partial_reset is None:
        _require_all(beneath(env)[-1], mask)
        return None, partial(env.reset, seed=seed, options=rest)
    if options.get("reset_mask") is None:
        options["reset_mask"] = mask.copy()
    if kind.partial_reset != "reset_mask":
        options["env_idx"] = _indices_on_device(env, mask, indices)
    if kind.partial_reset == "env_ids":
        reset = _reset_with_env_ids(beneath(env)[0])  # may raise, before any wrapper has changed
        if not isinstance(env, VectorWrapper):
            return mask, partial(reset, seed=seed, env_ids=options["env_idx"], options=rest)
    if kind.has_single_envs:
        return mask, partial(env.reset, seed=seed, options=options)

    def reset_and_check() -> Any:
        result = env.reset(seed=seed, options=(watched := _WatchedOptions(options)))
        if not watched.was_read:
            _require_all(beneath(env)[-1], mask)
        return result

    return mask, reset_and_check


def _named_envs(
    kind: EnvKind, num_envs: int, env_ids: Any, options: dict[str, Any]
) -> tuple[Any, Any]:
    """Return the envs to reset as a mask, and as the indices that were given, if any."""
    mask, indices = options.get("reset_mask"), None
    if mask is not None:
        # A copy, since it may be the env's own buffer, which the reset clears.
        mask = copy_of(check_mask("reset_mask", mask, (num_envs,)))
    env_idx = None if kind.has_single_envs else options.get("env_idx")
    for name, given in ("env_idx", env_idx), ("env_ids", env_ids):
        if given is not None:
            named = np.zeros(num_envs, np.bool_)
            named[_check_indices(name, given, num_envs)] = True
            if mask is not None and (to_numpy(mask) != named).any():
                raise ValueError(f"{name} and the options name different envs: pass one of them")
            mask, indices = named if mask is None else mask, given
    return mask, indices


def _indices_on_device(env: Any, mask: Array, given: Any) -> Array:
    """Return the indices in the order given, on the simulator's device."""
    indices = _check_indices("env_ids", mask if given is None else given, len(mask))
    device = attribute(env, "device", given.device if is_tensor(given) else None)
    torch = sys.modules.get("torch")
    is_torch_device = torch is not None and isinstance(device, str | torch.device)
    return to_tensor(indices, device) if is_torch_device else indices


def _require_all(core: Any, mask: Array) -> None:
    if not mask.all():
        advice = "call reset() without naming any"
        if isinstance(core, VectorEnv):
            advice += ', or make the envs with vectorization_mode="sync"'
        raise ValueError(
            f"{type(core).__name__} has no partial reset, and restarts every env: {advice}"
        )


def _reset_with_env_ids(env: Any) -> Callable[..., Any]:
    """Return the `reset` that takes `env_ids`, skipping wrappers that leave a reset as it is."""
    while isinstance(env, gym.Wrapper):
        if {"env_ids", "**"} & parameters_of(env.reset):
            break
        is_passive = type(env).__name__ in ("OrderEnforcing", "PassiveEnvChecker", "RecordVideo")
        if not is_passive and type(env).reset is not gym.Wrapper.reset:
            raise ValueError(
                f"a partial reset cannot pass {type(env).__name__}, whose reset takes no env_ids"
            )
        env = env.env
    return env.reset


def _check_indices(name: str, given: Any, count: int) -> np.ndarray:
    given = np.arange(count)[given] if isinstance(given, slice) else given
    indices = to_numpy(check_numbers(name, given))
    if indices.dtype == np.bool_:
        return np.flatnonzero(check_flags(name, indices, (count,)))
    if indices.ndim != 1 or (indices.size and indices.dtype.kind == "f"):
        raise ValueError(
            f"{name} must list integers, got shape {indices.shape} and dtype {indices.dtype}"
        )
    if (outside := indices[(indices < 0) | (indices >= count)]).size:
        raise ValueError(f"{name} must be from 0 to {count - 1}, got {listing(outside.tolist())}")
    return indices.astype(np.int64)
