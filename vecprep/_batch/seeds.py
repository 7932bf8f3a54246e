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


def _note_process() -> None:
    global _process
    _process = os.getpid()


_process = os.getpid()  # kept, since asking costs a system call
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_process)


def this_process() -> int:
    """Give the id of this process."""
    return _process


_COPIES = 128  # of a position: each program of a GPU kernel reads and moves its own


class Stream:
    """A position in SplitMix64's sequence, which kernels draw from and move on."""

    def __init__(self, seed: int | Sequence[int] | None) -> None:
        self._position = Resident(np.zeros(_COPIES, np.int64))
        self.restart(seed)

    def restart(self, seed: int | Sequence[int] | None) -> None:
        """Begin anew from a seed, or from fresh entropy."""
        self.fill((first_state(seed), seed is not None, _process))

    def position(self) -> Resident:
        """Give the position for a draw in this process."""
        if self._process != _process:
            entropy = entropy_in_new_process(
                state := self.get_state(), self.is_seeded, self._process
            )
            self._position = Resident(np.zeros(_COPIES, np.int64))
            self.set_state(state if entropy is None else first_state(entropy))
        return self._position

    def get_state(self) -> int:
        try:
            return int(self._position.read()[0]) % 2**64
        except RuntimeError:
            if self._process == _process:
                raise
            return self._last_set  # a forked process cannot read its parent's GPU

    def set_state(self, state: int) -> None:
        self._position.assign(np.full(_COPIES, state % 2**64, np.uint64).view(np.int64))
        self._last_set, self._process = state % 2**64, _process

    def mark(self) -> int:
        """Give the state from which this process's next draw starts."""
        return self.position().read().item(0) % 2**64

    def prepare_load(self, state: Any) -> Commit:
        if type(state) is not int or not 0 <= state < 2**64:
            raise ValueError(f"the saved random state must be a 64-bit integer, got {state!r}")
        return lambda: self.set_state(state)

    def contents(self) -> tuple[Any, ...]:
        """Give what a pickle keeps, for `fill`."""
        return self.get_state(), self.is_seeded, self._process

    def fill(self, contents: tuple[Any, ...]) -> None:
        self.set_state(contents[0])
        _, self.is_seeded, self._process = contents

    @staticmethod
    def released(record: Any) -> tuple[Any, ...]:
        """Give the contents of a stream that 0.1.0 pickled."""
        return int(record.state[0]), record.is_seeded, _process


def first_state(seed: int | Sequence[int] | None) -> int:
    """Give 64 bits for a seed, or fresh ones for None. Different seeds lie far apart."""
    return int(np.random.SeedSequence(seed).generate_state(1, np.uint64)[0])
