"""The operations that every implementation has. `tests/ops/` holds all three to this."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, Protocol, TypeAlias

from vecprep._arrays.backend import Array
from vecprep._ops.contract_frames import Frames
from vecprep._ops.contract_images import Images
from vecprep._ops.contract_replay import Advantages, Priorities, Replay, Rollouts, Writing
from vecprep._ops.mirrored import MirroredArray
from vecprep._ops.scaler import BoundStep, Scaler, Stepped
from vecprep._ops.table import Decay, FeatureLayout


class Implementation(Protocol):
    """One of the folders `numba`, `torch` and `triton`, which has a module for each area."""

    @property
    def moments(self) -> "Moments": ...
    @property
    def returns(self) -> "Returns": ...
    @property
    def advantages(self) -> "Advantages": ...
    @property
    def images(self) -> "Images": ...
    @property
    def frames(self) -> "Frames": ...
    @property
    def replay(self) -> "Replay": ...
    @property
    def priorities(self) -> "Priorities": ...
    @property
    def writing(self) -> "Writing": ...
    @property
    def rollouts(self) -> "Rollouts": ...


Part: TypeAlias = tuple[Array, Array | None]
"""Samples, and perhaps a mask: a flag for each sample, or for each of its equal runs of values."""
Job: TypeAlias = Callable[[], object]
"""Writes a table, and gives True if values are known to have been skipped.

It is one call of compiled code, or else running it again does no harm.
"""


class Scaling(Hashable, Protocol):
    """The settings of a normalisation."""

    terms: tuple[float, ...]  # of `table.spread`
    center: bool
    limit: float
    dtype: str
    numbers: tuple[float, ...]  # the terms, center and limit
    packed: Any  # the same as an array


class NormalizingStep(Protocol):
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
    """Learning moments, and normalising by them. `table.py` has their layout and formulas."""

    @property
    def Step(self) -> Callable[..., NormalizingStep] | None:
        """Takes a table, a sample's shape, a form, a scaling, a decay, a lock and what warns."""

    def update(
        self, table: MirroredArray, parts: Sequence[Part], form: FeatureLayout, decay: Decay | None
    ) -> Job:
        """Measure batches that are not empty, and give the job that adds them as one update.

        Each feature that is not frozen fades by the samples that offer it, and then takes their
        values by `table.combine`. Values beyond `LARGEST` only count as skipped.
        """

    def apply(
        self,
        x: Array,
        table: MirroredArray,
        form: FeatureLayout,
        scaling: Scaling,
        out: Any,
        inverse: bool,
    ) -> Array:
        """Give `clip((x - mean) / spread)`, or the inverse `x spread + mean`, in `out` if given."""


class Returns(Protocol):
    """Time-reversed returns, and rewards scaled by their spread.

    Results are of the kind of `rewards`. Flags, of any kind, have its leading axes or are None.
    """

    def accumulate(self, rewards: Array, firsts: Array, gamma: float, start: Any) -> Array:
        """Give `R[t] = rewards[t] + gamma * (0 if firsts[t] else R[t - 1])`, from `R[-1] = start`.

        A reward that is not finite adds nothing.
        """

    def advance(
        self, scaler: Scaler, rewards: Array, firsts: Any, dones: Any, real: Any
    ) -> tuple[Array, Job]:
        """Give `R` for `[time, ...]`, NaN where a reward is no use, and the job that keeps its end.

        `R` also restarts after `dones`. A step that is not `real` neither adds nor discounts.
        """

    def scale(self, scaler: Scaler, rewards: Array, inverse: bool) -> Array:
        """Divide by `sqrt(var + epsilon)` where `var > epsilon` and clip, or multiply back."""

    def step(
        self, scaler: Scaler, rewards: Array, ends: Array, cuts: Array, skips: Any, learn: bool
    ) -> Stepped:
        """Advance by one checked step, learn and scale, as one change.

        `skips` is `real`, or a `MirroredArray` that flags the idle envs and then takes the ends.
        """

    def bind_step(self, scaler: Scaler, rewards: Array, idle: MirroredArray | None) -> BoundStep:
        """Give a quicker `step` for rewards like these, or `unbound`."""
