"""Gymnasium's spaces as nests of leaves, and what wrappers work out from them."""

from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.error import InvalidBound
from gymnasium.spaces import Box

from vecprep._arrays import tree
from vecprep._arrays.backend import Batch
from vecprep._arrays.checks import check_numbers
from vecprep._arrays.formulas import Constants


class BoundError(InvalidBound, ValueError):
    """A setting out of its range, for code that catches Gymnasium's error or Python's."""


def map_space(function: Callable[[str, gym.Space], Any], space: gym.Space) -> Any:
    """Build the same Dict and Tuple nesting with `function(path, leaf)` for each other space."""
    return space_of(tree.map_leaves(function, nest_of(space)))


def nest_of(space: gym.Space) -> Any:
    """Turn Dict and Tuple spaces into the dicts and tuples that their batches are made of."""
    if isinstance(space, gym.spaces.Dict):
        return {key: nest_of(child) for key, child in space.spaces.items()}
    if isinstance(space, gym.spaces.Tuple):
        return tuple(nest_of(child) for child in space.spaces)
    return space


def space_of(nest: Any) -> gym.Space:
    """Undo `nest_of`."""
    if isinstance(nest, dict):  # pairs keep their order, where a dict would be sorted
        return gym.spaces.Dict([(key, space_of(child)) for key, child in nest.items()])
    return gym.spaces.Tuple(map(space_of, nest)) if isinstance(nest, tuple) else nest


def leaf_spaces(space: gym.Space) -> dict[str, Any]:
    """Return the spaces beneath all Dicts and Tuples, by path."""
    return tree.flatten(nest_of(space))


def open_box(shape: Any, dtype: np.dtype, low: Any = -np.inf, high: Any = np.inf) -> gym.Space:
    """Return a `Box` whose bounds may be infinite, whatever its dtype."""
    if dtype.kind == "b":
        low, high = 0, 1
    elif dtype.kind != "f":
        largest = min(np.iinfo(dtype).max, 2**62)  # 2**63 - 1 would overflow as a float
        low, high = np.maximum(low, np.iinfo(dtype).min), np.minimum(high, largest)
    return Box(np.full(shape, low, dtype), np.full(shape, high, dtype), shape, dtype.type)


def check_fit(what: str, batch: Batch, space: gym.Space, count: int) -> None:
    """Require a batch to have the nesting and the shapes of `count` samples of a space."""
    spaces = leaf_spaces(space)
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
