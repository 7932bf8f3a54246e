"""SplitMix64 on int64 tensors."""

from torch import Tensor

from vecprep._ops.numba.splitmix import MULTIPLIERS, SHIFTS


def random_bits(draws: Tensor, count: int) -> Tensor:
    """Return the `count` highest bits of these draws of SplitMix64."""
    for multiplier, shift in zip(MULTIPLIERS, SHIFTS, strict=True):
        draws = draws * (multiplier - (1 << 64))
        draws = draws ^ _shift_right(draws, shift)
    return _shift_right(draws, 64 - count)


def _shift_right(words: Tensor, bits: int) -> Tensor:
    return (words >> bits) & ((1 << (64 - bits)) - 1)  # as if unsigned, which torch cannot shift
