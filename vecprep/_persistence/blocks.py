"""Moving large arrays a block at a time, so that none is ever in memory twice."""

import math
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import numpy as np

from vecprep._arrays.backend import Array, is_tensor, to_numpy, to_tensor

BLOCK_ELEMENTS = 1 << 18

Index: TypeAlias = tuple[Any, ...]
CopyBlock: TypeAlias = Callable[[Array, Index, Array], None]


def blocks(shape: tuple[int, ...]) -> Iterator[Index]:
    """Yield indices that cover a shape in C order: some integers, and then a slice."""
    if math.prod(shape) <= BLOCK_ELEMENTS:
        yield (...,)
        return
    axis = next(a for a in range(len(shape)) if math.prod(shape[a + 1 :]) <= BLOCK_ELEMENTS)
    step = BLOCK_ELEMENTS // math.prod(shape[axis + 1 :])
    for outer in np.ndindex(*shape[:axis]):
        for start in range(0, shape[axis], step):
            yield (*outer, slice(start, start + step))


def blocks_of(array: Any) -> Iterator[np.ndarray]:
    """Yield on the host the blocks of an array, a tensor, or an array that is still in its file."""
    return (to_numpy(array[index]) for index in blocks(tuple(array.shape)))


def copy_block(target: Array, index: Index, block: Array) -> None:
    if is_tensor(target):
        target[index].copy_(to_tensor(block, "cpu", target.dtype))
    else:
        target[index] = to_numpy(block)


def copy_saved(target: Array, saved: Any, copy: CopyBlock = copy_block) -> None:
    """Fill an array or tensor from a saved one of its shape."""
    for index in blocks(target.shape):
        copy(target, index, saved[index])
