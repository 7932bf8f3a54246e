"""SplitMix64 as published, in Python's integers."""

STEP = 0x9E3779B97F4A7C15


def mix(position):
    word = position % 2**64
    word = (word ^ word >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    word = (word ^ word >> 27) * 0x94D049BB133111EB % 2**64
    return word ^ word >> 31


def splitmix(draw):
    return mix(draw * STEP)
