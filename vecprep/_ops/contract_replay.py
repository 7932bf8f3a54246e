"""Replay's operations, on the layout that `ring` describes."""

from typing import Protocol

from vecprep._batch.backend import Array
from vecprep._ops.ring import Ring, Step, Windows


class Replay(Protocol):
    """A step is written; a sample is picked, expanded to windows, and fetched."""

    def write(self, ring: Ring, step: Step) -> int:
        """Store the step of each env in its mask, and drop what that overwrites. Give a status."""

    def pick(self, ring: Ring, counter: Array, count: int) -> Array:
        """Give the rows of transitions drawn uniformly, and move `counter` on by `count`.

        Draw i takes transition `(splitmix(counter + i) >> 1) % held`, by env and then oldest first.
        """

    def expand(self, ring: Ring, rows: Array, n_step: int, gamma: float) -> Windows:
        """Follow each transition for `n_step` steps, or as far as it is continued."""

    def fetch(self, store: Array, rows: Array) -> Array:
        """Copy out rows, as bits."""
