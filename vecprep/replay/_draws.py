"""Where a buffer's random numbers come from.

Draw i is a hash of i (SplitMix64), so the whole generator is one integer: it costs nothing to
advance, is the same on every device, and is trivial to save.
"""

from typing import Any

import numpy as np

from vecprep._batch.checks import check_int


def first_draw(seed: Any) -> int:
    """Give the counter that a seed starts at; different seeds start far apart."""
    entropy = None if seed is None else check_int("seed", seed, 0)
    return int(np.random.SeedSequence(entropy).generate_state(1, np.uint64)[0]) >> 2


def check_saved_count(name: str, value: Any, high: int = 3 << 61) -> int:
    """Require a saved counter from 0 to `high`, which by default leaves an int64 room to grow."""
    if type(value) is not int or not 0 <= value <= high:
        raise ValueError(f"the saved {name} must be an integer from 0 to {high}, got {value!r}")
    return value
