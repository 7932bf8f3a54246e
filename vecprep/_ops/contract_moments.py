"""The operations on running moments. `table.py` has their layout and formulas."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeAlias

from vecprep._batch.backend import Array
from vecprep._batch.resident import Resident
from vecprep._ops.table import Decay, Form

Part: TypeAlias = tuple[Array, Array | None]
"""Samples, and perhaps a mask: a flag for each sample, or for each of its equal runs of values."""
Job: TypeAlias = Callable[[], object]
"""Writes a table, and gives True if values are known to have been skipped.

It is one call of compiled code, or else running it again does no harm.
"""


class Scaling(Protocol):
    """The settings of a normalisation."""

    terms: tuple[float, ...]  # of `table.spread`
    center: bool
    limit: float
    dtype: str
    numbers: tuple[float, ...]  # the terms, center and limit
    packed: Any  # the same as an array


class Step(Protocol):
    """`update` and then `apply` for one table, with less work for each call.

    The methods take anything, and give None unless it is a batch that they know to be good. With
    `jobs`, the work is listed there, and the results are empty until it has been done.
    """

    def run(self, batch: Any, learn: bool, jobs: list[Job] | None = None) -> Array | None: ...

    def run_with_finals(
        self, batch: Any, finals: Any, mask: Array | None, jobs: list[Job]
    ) -> tuple[Array, Array] | None:
        """Learn from a batch and the flagged rows of another in one update, and normalise both."""


class Moments(Protocol):
    """Learning moments, and normalising by them."""

    Step: Callable[..., Step] | None
    """Takes a table, a sample's shape, a form, a scaling, a decay, a lock and what warns."""

    def update(
        self, table: Resident, parts: Sequence[Part], form: Form, decay: Decay | None
    ) -> Job:
        """Measure batches that are not empty, and give the job that adds them as one update.

        Each feature that is not frozen fades by the samples that offer it, and then takes their
        values by `table.combine`. Values beyond `LARGEST` only count as skipped.
        """

    def apply(
        self, x: Array, table: Resident, form: Form, scaling: Scaling, out: Any, inverse: bool
    ) -> Array:
        """Give `clip((x - mean) / spread)`, or the inverse `x spread + mean`, in `out` if given."""
