"""The operations that every implementation has. `tests/ops/` holds all three to this."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, Protocol, TypeAlias

import numpy as np

from vecprep._batch.backend import Array
from vecprep._batch.resident import Resident
from vecprep._ops.ring import Ring, Sequences, Step, Windows
from vecprep._ops.scaler import BoundStep, Scaler, Stepped
from vecprep._ops.stage import Stage
from vecprep._ops.sum_tree import SumTree
from vecprep._ops.table import Decay, Form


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

        `skips` is `real`, or a `Resident` that flags the idle envs and then takes those that ended.
        """

    def bind_step(self, scaler: Scaler, rewards: Array, idle: Resident | None) -> BoundStep:
        """Give a quicker `step` for rewards like these, or `unbound`."""


class Advantages(Protocol):
    """Generalised advantage estimation."""

    def estimate(
        self, rewards: Array, values: Array, next_values: Array, terminated: Array,
        truncated: Array, mask: Array | None, gamma: float, lambda_: float, axis: int,
    ) -> tuple[Array, Array]:  # fmt: skip
        """Give advantages and returns along `axis`, in float64 if `values` are, else in float32.

            error[t]     = reward[t] + gamma next_value[t] (not terminated[t]) - value[t]
            advantage[t] = error[t] + gamma lambda advantage[t + 1] (not ended[t])
            return[t]    = advantage[t] + value[t]

        Where `mask` is 0, so is the advantage. A term that is left out may be NaN. The flags are
        any numbers, and have the first axes of `rewards`, as far as `axis` at least.
        """


Draw = Callable[[Resident, int, Any], Array]
Apply = Callable[[Array, Array, Array | None], Array]


class Images(Protocol):
    """Drawing each sample's parameters, and transforming by them. `stage.py` has the data."""

    def bind_draw(self, rules: np.ndarray) -> Draw:
        """Give `draw(position, count, device)`: float32 parameters, `[sample, column]`.

        It moves SplitMix64's position on by one step a value, column after column. The top 40 bits
        are u, from 0 to 1, and the value is `low` plus, in float64:

            with thresholds   how many of them u reaches
            WHOLE             floor(u (span - the value `minus` columns earlier, if set))
            REAL              u span
            NORMAL            (clip(normal quantile of u, -2, 2) + 2) span / 4
        """

    def bind(self, stage: Stage) -> Apply:
        """Give `apply(images, drawn, out)`, for any strides. Without `out` it gives new memory.

        That is contiguous, unless the images' channels are a transposed view: then so are its own.
        The host trusts the parameters; the others stay in bounds whatever they are.
        """


class Frames(Protocol):
    """Stacks of frames, kept as rows of a ring so that no frame is ever shifted.

    For stacks of `size`, the ring holds `size + 1` batches of frames, and then a blank frame.
    """

    def push(
        self, ring: Array, rows: Array, frames: Array, started: Array | None, repeats: bool
    ) -> tuple[Array, Array]:
        """Give the stacks that end in `frames`, as [env, size, ...], and their rows.

        `rows` are the int64 [env, size] of the stacks so far, for all envs or some. A frame goes to
        the batch after its env's newest, where no stack has a row, so the old `rows` stay valid.
        Where `started`, the older frames are that one if `repeats`, and else the blank.
        """


class Replay(Protocol):
    """A step is written; a sample is picked, expanded to windows or sequences, and fetched."""

    def write(self, ring: Ring, step: Step) -> int:
        """Store the step of each env in its mask, and drop what that overwrites. Give a status.

        A reward that is not finite, or a stack that has not moved on by one frame, makes the host
        refuse the whole step. A device leaves out that env's, and counts it. An interrupt leaves
        all of the step or none.
        """

    def pick(self, ring: Ring, counter: Array, count: int) -> Array:
        """Give the rows of transitions drawn uniformly, and move `counter` on by `count`.

        Draw i takes transition `(splitmix(counter + i) >> 1) % held`, by env and then oldest first.
        """

    def expand(self, ring: Ring, rows: Array, n_step: int, gamma: Array) -> Windows:
        """Follow each transition for k = `n_step` steps, or as far as it is continued.

        reward = r[0] + gamma r[1] + ... + gamma^(k - 1) r[k - 1]; discount = gamma^k, or 0 after a
        termination. `gamma` has one element, so that a captured graph sees it change.
        """

    def unroll(self, ring: Ring, rows: Array, length: int) -> Sequences:
        """List each transition and those that continue it, `length` in all; then rows of -1."""

    def fetch(self, store: Array, rows: Array, frames: int, slots: int, padded: bool) -> Array:
        """Copy out each row, after the `frames - 1` before it in its ring of `slots`, as bits.

        If `padded`, a row of -1 gives zeros.
        """

    def regroup(self, bits: Array, frames: int, runs: int, run: int, apart: bool) -> Array:
        """Copy stacks from [runs, frames, run] to [frames, runs, run] if `apart`, or back."""


class Priorities(Protocol):
    """Drawing in proportion to mass = (|priority| + epsilon)^alpha."""

    def admit(self, tree: SumTree, ring: Ring) -> None:
        """Give the last step's transitions the largest mass, and those it dropped none.

        Calling it again changes nothing.
        """

    def pick(
        self, tree: SumTree, ring: Ring, counter: Array, count: int, beta: float | Array
    ) -> tuple[Array, Array, Array]:
        """Give rows, indices and weights = (least mass drawn / mass)^beta; move `counter` on."""

    def update(self, tree: SumTree, ring: Ring, index: Array, priorities: Array) -> int:
        """Set the masses of those transitions that are still held; of repeats, the last counts.

        The host refuses all if one is at fault, and gives its place, or else -1. A device leaves
        those out, and counts them.
        """
