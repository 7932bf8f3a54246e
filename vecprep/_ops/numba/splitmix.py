"""SplitMix64, the generator behind transforms and buffers: draw i is `mix(i * STEP)`."""

import numpy as np

from vecprep._ops.numba.jit import inline

MULTIPLIERS = (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB)
SHIFTS = (30, 27, 31)
STEP, _FIRST_MIX, _SECOND_MIX = map(np.uint64, MULTIPLIERS)


@inline
def mix(word: np.uint64) -> np.uint64:
    """Turn the generator's state into 64 random bits."""
    word = (word ^ (word >> np.uint64(SHIFTS[0]))) * _FIRST_MIX
    word = (word ^ (word >> np.uint64(SHIFTS[1]))) * _SECOND_MIX
    return word ^ (word >> np.uint64(SHIFTS[2]))
