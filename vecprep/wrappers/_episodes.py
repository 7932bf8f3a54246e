"""When episodes end and begin: the one module that knows autoreset modes and partial resets.

An env whose episode ends is reset by its next step (NEXT_STEP), within the step that ends it
(SAME_STEP), or by a partial reset that the user asks for (DISABLED).
"""

import contextlib
import functools
import inspect
import sys
import warnings
from collections.abc import Callable
from typing import Any, Literal, NamedTuple, TypeAlias

import gymnasium as gym
import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv, VectorWrapper

from vecprep._arrays import tree
from vecprep._arrays.backend import Array, Batch, is_tensor, to_numpy, to_tensor
from vecprep._arrays.checks import check_flags, check_mask, check_numbers, listing
from vecprep._arrays.rows import copy_of
from vecprep._core.layers import layers_of
from vecprep._ops.mirrored import MirroredArray
from vecprep._persistence.stateful import is_stateful
from vecprep.wrappers._envs import attribute, beneath

ModeName = Literal["NextStep", "SameStep", "Disabled", "NEXT_STEP", "SAME_STEP", "DISABLED"]
Mode: TypeAlias = AutoresetMode | ModeName | None


class StepFlags(NamedTuple):
    """What one step meant for each env, as boolean flags."""

    terminated: Array
    truncated: Array
    ended: Array
    valid: Array | None
    """Where the step was a transition; None for all envs."""
    started: Array | None
    """Where the step's observation is the first of an episode; None for no env."""


class Reset(NamedTuple):
    """A call of `reset`."""

    mask: Array | None
    """The envs that it restarts; None for all."""
    seed: Any

    def listed(self, observations: Batch) -> np.ndarray | None:
        """Give the env of each row if a partial reset returned only its own, as EnvPool's does."""
        if self.mask is None:
            return None
        arrays = (leaf for leaf in tree.flatten(observations).values() if hasattr(leaf, "shape"))
        rows = len(next(arrays, self.mask))  # the length of a text would say nothing
        if rows == len(self.mask):
            return None
        envs = np.flatnonzero(to_numpy(self.mask))
        return envs if rows == len(envs) else None

    def whole(self, observations: Batch) -> Batch:
        """Give a row for every env. Only those of the restarted envs have a meaning."""
        if self.listed(observations) is None:
            return observations
        rows = (to_numpy(self.mask).cumsum() - 1).clip(0)
        return tree.map_leaves(lambda _, leaf: leaf[rows], observations)


class EpisodeTracker:
    """Where the envs beneath one wrapper are in their episodes.

    Attributes:
        idles: Whether the step after an end only resets the env.
        has_finals: Whether a step that ends an episode gives the next one's first observation.
        waiting: The envs whose episode has ended and that are yet to be reset. Where `idles`, a
            kernel may stand in for `advance`: it skips these envs, then writes the step's ends.
        stepped: Whether `advance` has run since all envs were reset.
    """

    def __init__(self, mode: AutoresetMode, num_envs: int) -> None:
        self.mode, self.shape = mode, (num_envs,)
        self.resets_next_step = mode is AutoresetMode.NEXT_STEP
        self.resets_same_step = mode is AutoresetMode.SAME_STEP
        self.needs_reset = MirroredArray(np.zeros(num_envs, np.bool_))
        self.stepped = False

    def advance(
        self, terminated: Any, truncated: Any, device: Any, *, halts: bool = False
    ) -> StepFlags:
        """Take a step's flags, and give their meaning as arrays, or as tensors on `device`.

        With `halts`, an env that nothing resets has no transitions from its end to its reset.
        """
        terminated = check_flags("terminated", terminated, self.shape)
        truncated = check_flags("truncated", truncated, self.shape)
        if device is None:
            terminated, truncated = to_numpy(terminated), to_numpy(truncated)
        else:
            terminated, truncated = to_tensor(terminated, device), to_tensor(truncated, device)
        ended = terminated | truncated
        if self.resets_same_step or not (self.resets_next_step or halts):
            return StepFlags(
                terminated, truncated, ended, None, ended if self.resets_same_step else None
            )
        waiting: Array = (
            self.needs_reset.write() if device is None else self.needs_reset.on(device, write=True)
        )
        valid = ~waiting if device is None else ~waiting.to(device)
        started = ~valid if self.resets_next_step and self.stepped else None
        waiting[...] = ended if self.resets_next_step else ended | ~valid
        self.stepped = True
        return StepFlags(terminated, truncated, ended, valid, started)

    def starts(self, terminated: Any, truncated: Any, device: Any) -> Array | None:
        """Give what `advance` would as `started`, and change nothing."""
        if not self.resets_next_step:
            return self.advance(terminated, truncated, device).started
        return self.needs_reset.read() if device is None else self.needs_reset.on(device)

    def restart(self, restart: Reset) -> None:
        """Note that a reset has been made."""
        self.needs_reset.clear(restart.mask)
        self.stepped = self.stepped and restart.mask is not None

    def resume(self, waiting: np.ndarray | None) -> None:
        """Take saved flags; None stands for envs that were all just reset."""
        self.needs_reset.assign(np.zeros(self.shape, np.bool_) if waiting is None else waiting != 0)
        self.stepped = waiting is not None


class Resetter:
    """Reads a partial reset in any spelling, and passes it on in the one that the env reads.

    Gymnasium and EnvPool read `options["reset_mask"]`, ManiSkill `options["env_idx"]`, and mjlab
    and Isaac Lab's manager-based envs `env_ids=`. Between wrappers it travels in `options`, which
    is all that Gymnasium's pass on.
    """

    def __init__(self, env: Any, num_envs: int) -> None:
        self._count, layers = num_envs, beneath(env)
        core = layers[-1]
        # To these, "env_idx" is an option for their single envs, like any other.
        self._is_gymnasiums = isinstance(core, SyncVectorEnv | AsyncVectorEnv)
        self._way: str | None = "reset_mask"
        if "env_ids" in _parameters(core.reset):
            self._way = "env_ids"
        elif _is_like_maniskill(layers[0]):
            self._way = "env_idx"
        elif type(core).__module__.startswith("gymnasium.envs.") or not any(
            isinstance(layer, VectorEnv) for layer in layers
        ):
            self._way = None

    def prepare(
        self, env: Any, seed: Any, env_ids: Any, options: dict[str, Any] | None
    ) -> tuple[Reset, Callable[[], Any]]:
        """Check a reset's arguments; give its meaning, and the call that makes it."""
        options = options if options is None else dict(options)  # the env may remove the mask
        mask, indices = self._read(env_ids, options or {})
        call = functools.partial(env.reset, seed=seed)
        if mask is None:
            return Reset(None, seed), functools.partial(call, options=options)
        options = options or {}
        rest = {key: x for key, x in options.items() if key not in ("reset_mask", "env_idx")}
        if self._way is None:
            _check_whole(beneath(env)[-1], mask, indices)
            return Reset(None, seed), functools.partial(call, options=rest or None)
        if options.get("reset_mask") is None:
            options["reset_mask"] = mask.copy()
        if self._way != "reset_mask":
            options["env_idx"] = self._beside_env(env, mask, indices)
        if self._way == "env_ids" and not isinstance(env, VectorWrapper):
            reset = _reset_with_env_ids(env)
            call, options = functools.partial(reset, seed=seed, env_ids=options["env_idx"]), rest
        return Reset(mask, seed), functools.partial(call, options=options or None)

    def _read(self, env_ids: Any, options: dict[str, Any]) -> tuple[Any, Any]:
        """Give the envs to reset as a mask, and as the indices that were given, if any."""
        mask, indices = options.get("reset_mask"), None
        if mask is not None:
            mask = check_mask("reset_mask", mask, (self._count,))
            mask = copy_of(mask)  # the env's own may be cleared
        env_idx = None if self._is_gymnasiums else options.get("env_idx")
        for name, given in ("env_idx", env_idx), ("env_ids", env_ids):
            if given is not None:
                named = np.zeros(self._count, np.bool_)
                named[_check_indices(name, given, self._count)] = True
                if mask is not None and (to_numpy(mask) != named).any():
                    raise ValueError(
                        f"{name} and the options name different envs: pass one of them"
                    )
                mask, indices = named if mask is None else mask, given
        return mask, indices

    def _beside_env(self, env: Any, mask: Array, given: Any) -> Array:
        """Give the indices in the order given, on the simulator's device."""
        indices = _check_indices("env_ids", mask if given is None else given, self._count)
        device = attribute(env, "device", given.device if is_tensor(given) else None)
        torch = sys.modules.get("torch")
        is_torchs = torch is not None and isinstance(device, str | torch.device)
        return to_tensor(indices, device) if is_torchs else indices


def _check_whole(core: Any, mask: Array, indices: Any) -> None:
    """Refuse a partial reset of an env that has none; warn where Gymnasium's own accept one."""
    if mask.all():
        return
    problem = f"{type(core).__name__} has no partial reset, and restarts every env"
    if not isinstance(core, VectorEnv):
        raise ValueError(f"{problem}: call reset() without naming any")
    problem += ': make the envs with vectorization_mode="sync"'
    if indices is not None:
        raise ValueError(problem)
    warnings.warn(problem, stacklevel=4)


def _is_like_maniskill(env: Any) -> bool:
    is_simulator = getattr(env, "is_vector_env", False) and not hasattr(env, "is_async")  # EnvPool
    is_named = any("ManiSkill" in cls.__name__ for cls in type(env).__mro__)
    return isinstance(env, VectorEnv) and (is_named or is_simulator or hasattr(env, "auto_reset"))


def _parameters(method: Callable[..., Any]) -> set[str]:
    with contextlib.suppress(ValueError):  # a compiled method has no signature
        parameters = inspect.signature(method).parameters.values()
        return {"**" if each.kind is each.VAR_KEYWORD else each.name for each in parameters}
    return set()


def _reset_with_env_ids(env: Any) -> Callable[..., Any]:
    """Find the `reset` that takes `env_ids`, past single-env wrappers that add nothing to one."""
    while isinstance(env, gym.Wrapper):
        if {"env_ids", "**"} & _parameters(env.reset):
            break
        is_passive = type(env).__name__ in ("OrderEnforcing", "PassiveEnvChecker", "RecordVideo")
        if not is_passive and type(env).reset is not gym.Wrapper.reset:
            raise ValueError(
                f"a partial reset cannot pass {type(env).__name__}, whose reset takes no env_ids"
            )
        env = env.env
    return env.reset


def _check_indices(name: str, given: Any, count: int) -> np.ndarray:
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


def _own_mode(env: Any) -> Any:
    declared = (getattr(env, "metadata", None) or {}).get("autoreset_mode")
    if declared and any(map(is_stateful, layers_of(env))):  # a vecprep wrapper has settled it
        return declared
    # ManiSkill's switch and mjlab's, which change nothing of what they declare.
    switches = (
        attribute(env, "auto_reset", 1),
        getattr(attribute(env, "cfg", None), "auto_reset", 1),
    )
    if any(switch is False for switch in switches):
        return AutoresetMode.DISABLED
    layers = beneath(env)
    mode = getattr(layers[-1], "autoreset_mode", None) or declared
    is_simulator = not any(isinstance(layer, VectorEnv) for layer in layers)
    return mode or (AutoresetMode.SAME_STEP if is_simulator else None)


def find_mode(env: Any, given: Mode) -> AutoresetMode:
    """Give the mode that the user named, or else the env's own."""
    mode = _own_mode(env) if given is None else given
    if mode is None:
        warnings.warn(
            f"{env} does not say how it resets, so NEXT_STEP is assumed; pass autoreset_mode= "
            "to say so",
            stacklevel=4,
        )
        return AutoresetMode.NEXT_STEP
    for known in AutoresetMode:
        if getattr(mode, "value", mode) in (known.value, known.name):
            return known
    choices = ", ".join(repr(known.value) for known in AutoresetMode)
    raise ValueError(f"autoreset_mode must be an AutoresetMode or one of {choices}, got {mode!r}")
