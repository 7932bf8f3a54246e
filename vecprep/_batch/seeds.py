"""Seeds, and the rule by which copies in other processes draw numbers of their own."""

import multiprocessing
import os
import sys
from typing import Any

import numpy as np

from vecprep._batch.checks import check_int


def check_seed(seed: Any) -> int | None:
    """Require None or a whole number that is not negative."""
    return None if seed is None else check_int("seed", seed, 0)


def entropy_in_new_process(position: int, is_seeded: bool, last_process: int) -> int | None:
    """Give what a generator restarts from once its process id has changed, or None to go on.

    Each worker of a torch `DataLoader` restarts from the generator's position and the worker's
    seed. Any other child process takes fresh entropy, unless the generator has a seed. A later
    run that has unpickled it goes on.
    """
    data = sys.modules.get("torch.utils.data")
    if data is not None and (worker := data.get_worker_info()) is not None:
        return (position << 64) + worker.seed % 2**64
    is_child = os.getppid() == last_process or multiprocessing.parent_process() is not None
    return np.random.SeedSequence().entropy if is_child and not is_seeded else None  # type: ignore[return-value]
