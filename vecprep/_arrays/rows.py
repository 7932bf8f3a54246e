"""Copying and choosing rows, alike for arrays and tensors."""

import math
import sys

import numpy as np

from vecprep._arrays.backend import Array, is_tensor, to_numpy, to_tensor


def copy_of(values: Array) -> Array:
    return values.clone() if is_tensor(values) else values.copy()


def own_copy(leaf: Array) -> Array:
    """Return a contiguous copy that can be written, also outside torch's inference mode."""
    if not is_tensor(leaf):
        return leaf.copy()
    torch = sys.modules["torch"]
    with torch.inference_mode(False):
        return leaf.clone(memory_format=torch.contiguous_format)


def with_axes(flags: Array, ndim: int) -> Array:
    """Append axes of length 1, so that flags broadcast over the rows of a batch."""
    return flags.reshape(*flags.shape, *[1] * (ndim - flags.ndim))


def any_from(flags: Array, axis: int) -> Array:
    """Return whether any flag is set, over all axes from one on."""
    return flags.reshape(*flags.shape[:axis], math.prod(flags.shape[axis:])).any(-1)


def pick_rows(flags: Array, new: Array, old: Array) -> Array:
    """Take the flagged rows from `new` and the others from `old`, with the type of `new`."""
    flags = with_axes(flags, new.ndim)
    if is_tensor(new):
        flags, old = to_tensor(flags, new.device), to_tensor(old, new.device)
        return sys.modules["torch"].where(flags, new, old)
    return np.where(to_numpy(flags), new, to_numpy(old))


def move_axis(values: Array, source: int, target: int) -> Array:
    move = np.moveaxis if isinstance(values, np.ndarray) else type(values).movedim
    return values if source == target else move(values, source, target)
