"""The tiling and the index arithmetic that replay's kernels share."""

# mypy: allow-untyped-defs

import triton
import triton.language as tl
from torch import Tensor

_TILE_BYTES, _MAX_LANES, _MAX_ROWS = 4096, 1024, 128


def tile(store: Tensor) -> tuple[int, int]:
    """Return the rows and the elements of each that a program moves at a time."""
    lanes = min(1 << (max(store.shape[1], 1) - 1).bit_length(), _MAX_LANES)
    return min(max(_TILE_BYTES // (lanes * store.itemsize), 1), _MAX_ROWS), lanes


@triton.jit
def back(index, distance, size):
    """Go back in a ring, by at most its size."""
    return tl.where(index >= distance, index - distance, index - distance + size)


@triton.jit
def block_of(program, SIZE: tl.constexpr):
    """Return a program's share of a range, in int64."""
    return program.to(tl.int64) * SIZE + tl.arange(0, SIZE)
