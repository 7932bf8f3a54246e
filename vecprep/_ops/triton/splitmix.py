"""SplitMix64 in kernels, with the host's results: draw i is `mix(i * STEP)`."""

import triton
import triton.language as tl

from vecprep._ops.numba.splitmix import MULTIPLIERS, SHIFTS

STEP, _FIRST_MIX, _SECOND_MIX = map(tl.constexpr, MULTIPLIERS)
_FIRST_SHIFT, _SECOND_SHIFT, _THIRD_SHIFT = map(tl.constexpr, SHIFTS)


@triton.jit
def mix(word: tl.tensor) -> tl.tensor:
    """Turn the generator's state, as uint64, into 64 random bits."""
    word = (word ^ (word >> _FIRST_SHIFT)) * _FIRST_MIX
    word = (word ^ (word >> _SECOND_SHIFT)) * _SECOND_MIX
    return word ^ (word >> _THIRD_SHIFT)
