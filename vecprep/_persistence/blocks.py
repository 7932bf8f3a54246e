"""Moving large arrays a block at a time, so that none is ever in memory twice."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from vecprep._arrays.backend import Array, is_tensor, to_numpy, to_tensor

BLOCK_ELEMENTS = 1 << 18


def blocks(shape: tuple[int, ...]) -> Iterator[tuple[Any, ...]]:
    """Yield indices that cover a shape in C order: some integers, and then a slice."""
    if math.prod(shape) <= BLOCK_ELEMENTS:
        yield (...,)
        return
    axis = next(a for a in range(len(shape)) if math.prod(shape[a + 1 :]) <= BLOCK_ELEMENTS)
    step = BLOCK_ELEMENTS // math.prod(shape[axis + 1 :])
    for outer in np.ndindex(*shape[:axis]):
        for start in range(0, shape[axis], step):
            yield (*outer, slice(start, start + step))


def copy_saved(target: Array, saved: Any) -> None:
    """Fill an array or tensor from a saved one of its shape, which may still be in its file."""
    for index in blocks(target.shape):
        if is_tensor(target):
            target[index].copy_(to_tensor(saved[index], "cpu", target.dtype))
        else:
            target[index] = to_numpy(saved[index])
