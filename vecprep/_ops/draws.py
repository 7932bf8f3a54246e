"""What the host does with a transform's draws, whichever implementation has made them."""

import numpy as np

from vecprep._ops.generator import Generator
from vecprep._ops.numba.images.draws import find_invalid_index
from vecprep._ops.numba.splitmix import STEP


def skip(generator: Generator, values: int) -> int:
    """Advance a generator by some values, or rewind it. Return the state that it had."""
    state = generator.peek()
    generator.state = state + values * int(STEP)
    return state


def find_invalid(drawn: np.ndarray, rules: np.ndarray) -> tuple[int, int] | None:
    """Return the sample and column of an integer out of its range, or of a float not finite."""
    index = find_invalid_index(drawn.astype(np.float64, order="C"), rules)
    return None if index < 0 else divmod(index, drawn.shape[1])
