"""What the wrappers that apply a function share: their settings, and checks against spaces."""

from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Discrete, MultiDiscrete

from vecprep._arrays import tree
from vecprep._arrays.backend import Batch
from vecprep._arrays.checks import check_numbers
from vecprep._arrays.formulas import Constants
from vecprep._persistence.interrupts import Commit, all_of
from vecprep._persistence.saved import State
from vecprep.wrappers._base import AnyEnv, Wrapper, map_space, nest_of
from vecprep.wrappers._episodes import Reset
from vecprep.wrappers._learning import BoundError


class FunctionWrapper(Wrapper):
    """A wrapper that its arguments describe in full, so that it has nothing to save.

    A constructor begins with `_wrap`, since a subclass takes other arguments than its base.
    """

    _is_stateless = True
    _func: Callable[[Any], Any]

    def _wrap(self, env: AnyEnv, /, **arguments: Any) -> None:
        if not callable(arguments.get("func", callable)):
            raise TypeError(f"func must be a function of a batch, got {arguments['func']!r}")
        self._arguments = dict(arguments)
        Wrapper.__init__(self, env, arguments.pop("autoreset_mode", None), **arguments)

    @property
    def func(self) -> Callable[[Any], Any]:
        """The function that is applied to each batch."""
        return self._func

    @property
    def autoreset_mode(self) -> Any:  # type: ignore[override]
        """The env's mode, or None if nobody has named it."""
        return self._mode

    def _after_reset(self, observations: Batch, reset: Reset) -> Batch:
        return observations

    def _settings(self) -> dict[str, Any]:
        return {"env": self.env, **self._arguments}

    def _get_state(self) -> State:
        return {}

    def _prepare_load(self, state: State) -> Commit:
        return all_of()

    def _require_box(self, space: gym.Space) -> Any:
        if not isinstance(space, Box):
            raise TypeError(f"{type(self).__name__} needs a Box, but the space is {space}")
        return space

    def _declare(self, name: str, batched: gym.Space | None, single: gym.Space | None) -> None:
        """Set the spaces that a user gave as `name` and `single_name`. One implies the other."""
        for space in batched, single:
            if not isinstance(space, gym.Space | None):
                raise TypeError(f"{name} must be a Gymnasium space, got {space!r}")

        def first_row(path: str, space: Any) -> gym.Space:
            if isinstance(space, Box) and space.shape[:1] == (self._num_envs,):
                return Box(space.low[0, ...], space.high[0, ...], dtype=space.low.dtype.type)
            if isinstance(space, MultiDiscrete) and space.shape == (self._num_envs,):
                return Discrete(space.nvec[0], start=space.start[0])
            raise ValueError(
                f"{name} must describe a batch of {self._num_envs}, got {space}"
                f"{tree.where(path)}. Pass one env's space as single_{name}"
            )

        if single is None and batched is not None and batched != getattr(self, name):
            single = map_space(first_row, batched)
        if single is not None:
            setattr(self, f"single_{name}", single)
            setattr(self, name, batched)


def check_fit(what: str, batch: Batch, space: gym.Space, count: int) -> None:
    """Require a batch to have the nesting and the shapes of `count` samples of a space."""
    spaces = tree.flatten(nest_of(space))
    shapeless = [path for path, leaf in spaces.items() if leaf.shape is None]  # such as text
    expected = {path: (count, *x.shape) for path, x in spaces.items() if path not in shapeless}
    found = {
        path: tuple(np.shape(leaf))
        for path, leaf in tree.flatten(batch).items()
        if not any(not key or tree.is_under(path, key) for key in shapeless)
    }
    if found != expected:
        raise ValueError(
            f"{what} have shape {found.get('', found)}, but the space that is declared for them "
            f"promises {expected.get('', expected)}"
        )


def rescaling(space: Any, new_low: Any, new_high: Any, of: str) -> tuple[Box, Constants]:
    """Return a Box with new bounds, and the `scale` and `shift` that take `space` to it.

    A component with an infinite bound has to keep that, and is only shifted.
    """
    names = f"min_{of} and max_{of}"
    given = [np.asarray(check_numbers(names, bound), np.float64) for bound in (new_low, new_high)]
    if any(bound.shape not in ((), space.shape) for bound in given):
        shapes = " and ".join(str(bound.shape) for bound in given)
        raise ValueError(f"{names} must be numbers or have shape {space.shape}, got {shapes}")
    low, high, new_low, new_high = (
        np.broadcast_to(bound, space.shape).astype(np.longdouble)  # a span may overflow float64
        for bound in (space.low, space.high, *given)
    )
    if not (new_low <= new_high).all():
        raise BoundError(f"min_{of} must not exceed max_{of}, got {given[0]} and {given[1]}")
    if (np.isinf([low, high]) != np.isinf([new_low, new_high])).any():
        raise BoundError(
            f"an unbounded component cannot be rescaled: {names} must be infinite exactly where "
            f"the bounds of {space} are, got {given[0]} and {given[1]}"
        )
    dtype: Any = space.dtype if space.dtype.kind == "f" else np.float32
    with np.errstate(all="ignore"):
        scale = (new_high - new_low) / (high - low)
        scale = np.where(np.isfinite(scale), scale, 1).astype(dtype)
        shift = np.where(np.isfinite(low), new_low - scale * low, new_high - high)
        shift = np.where(np.isfinite(shift), shift, 0).astype(dtype)
        # Integers stay integers if that loses nothing.
        exact = [scale, shift, new_low, new_high]
        if all(np.array_equal(x, x.astype(space.dtype)) for x in exact):
            dtype = space.dtype
    low, high, scale, shift = (x.astype(dtype) for x in (new_low, new_high, scale, shift))
    line = [x.ravel()[:1] if (x == x.flat[0]).all() else x for x in (scale, shift)]  # quicker
    return Box(low, high, dtype=dtype), Constants(*line)
