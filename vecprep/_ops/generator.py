"""The random generator of transforms and buffers: SplitMix64, whose whole state is one integer.

So it costs nothing to advance, gives the same numbers on every device, and is trivial to save.
"""

import multiprocessing
import os
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from vecprep._arrays.checks import check_int
from vecprep._ops.mirrored import MirroredArray
from vecprep._persistence.interrupts import Commit

_COPIES = 128  # of the state: each program of an image kernel on a GPU advances its own


def _remember_pid() -> None:
    global _pid
    _pid = os.getpid()


_pid = os.getpid()  # kept, since asking costs a system call
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_remember_pid)


def check_seed(seed: Any) -> int | None:
    return None if seed is None else check_int("seed", seed, 0)


class Generator:
    """The state that kernels draw from and advance.

    Args:
        seed: Repeats the draws. None takes fresh entropy.
        counts_draws: The state is the index of the next draw, as the kernels of buffers take it.
            Otherwise it is SplitMix64's own state, as those of transforms take it.

    Attributes:
        pid: The process in which the state was last set. See `array` for what others do.
    """

    def __init__(self, seed: int | Sequence[int] | None, *, counts_draws: bool = False) -> None:
        self._counts_draws = counts_draws
        self._array = MirroredArray(np.zeros(1 if counts_draws else _COPIES, np.int64))
        self.reseed(seed)

    def reseed(self, seed: int | Sequence[int] | None) -> None:
        """Start again from a seed, or from fresh entropy."""
        self.state, self.is_seeded = self._first_state(seed), seed is not None

    @property
    def state(self) -> int:
        """The state as an integer. On a GPU, reading it waits for the device."""
        try:
            return self._array.read().item(0) % 2**64
        except RuntimeError:
            if self.pid == _pid:
                raise
            return self._last_set  # a forked process cannot read its parent's GPU

    @state.setter
    def state(self, state: int) -> None:
        self._array.assign(np.full(self._array.shape, state % 2**64, np.uint64).view(np.int64))
        self._last_set, self.pid = state % 2**64, _pid

    def array(self) -> MirroredArray:
        """Return the state for a kernel to draw from. Ask again for each draw.

        Each worker of a torch `DataLoader` starts anew from this state and the worker's seed. Any
        other child process takes fresh entropy, unless there is a seed. A later run that has
        unpickled the generator goes on where it was.
        """
        if self.pid != _pid:
            state, data = self.state, sys.modules.get("torch.utils.data")
            is_child = os.getppid() == self.pid or multiprocessing.parent_process() is not None
            if data is not None and (worker := data.get_worker_info()) is not None:
                state = self._first_state((state << 64) + worker.seed % 2**64)
            elif is_child and not self.is_seeded:
                state = self._first_state(None)
            self._array = MirroredArray(np.zeros(self._array.shape, np.int64))
            self.state = state
        return self._array

    def peek(self) -> int:
        """Return the state from which this process's next draw starts."""
        return self.array().read().item(0) % 2**64

    def prepare_load(self, state: Any) -> Commit:
        """Check a saved `state`, and return the commit that sets it."""
        most = 3 << 61 if self._counts_draws else 2**64 - 1
        if type(state) is not int or not 0 <= state <= most:
            raise ValueError(
                f"the saved random state must be a 64-bit integer from 0 to {most}, got {state!r}"
            )
        return lambda: setattr(self, "state", state)

    def contents(self) -> tuple[int, bool, int]:
        """Return what a pickle keeps, for `fill`."""
        return self.state, self.is_seeded, self.pid

    def fill(self, contents: tuple[int, bool, int]) -> None:
        """Take what `contents` returned."""
        self.state, self.is_seeded, self.pid = contents

    def _first_state(self, seed: int | Sequence[int] | None) -> int:
        state = int(np.random.SeedSequence(seed).generate_state(1, np.uint64)[0])
        return state >> 2 if self._counts_draws else state  # room for an int64 to count on
