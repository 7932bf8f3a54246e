"""Seeds, and the rule by which copies in other processes draw numbers of their own."""

import multiprocessing
import os
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from vecprep._batch.checks import check_int
from vecprep._batch.resident import Resident
from vecprep._batch.stateful import Commit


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


class Stream:
    """A position in SplitMix64's sequence, which kernels draw from and move on."""

    def __init__(self, seed: int | Sequence[int] | None) -> None:
        self.position = Resident(np.zeros(1, np.int64))
        self.restart(seed)

    def restart(self, seed: int | Sequence[int] | None) -> None:
        """Begin anew from a seed, or from fresh entropy."""
        self.fill(
            (int(np.random.SeedSequence(seed).generate_state(1, np.uint64)[0]), seed is not None)
        )

    def get_state(self) -> int:
        return int(self.position.read()[0]) % 2**64

    def set_state(self, state: int) -> None:
        self.position.assign(np.full(1, state % 2**64, np.uint64).view(np.int64))

    def prepare_load(self, state: Any) -> Commit:
        if type(state) is not int or not 0 <= state < 2**64:
            raise ValueError(f"the saved random state must be a 64-bit integer, got {state!r}")
        return lambda: self.set_state(state)

    def contents(self) -> tuple[Any, ...]:
        """Give what a pickle keeps, for `fill`."""
        return self.get_state(), self.is_seeded

    def fill(self, contents: tuple[Any, ...]) -> None:
        state, self.is_seeded = contents
        self.set_state(state)

    @staticmethod
    def released(record: Any) -> tuple[Any, ...]:
        """Give the contents of a stream that 0.1.0 pickled."""
        return int(record.state[0]), record.is_seeded
