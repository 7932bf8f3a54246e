"""Part of the contract."""

from typing import Protocol

from vecprep._arrays.backend import Array
from vecprep._ops.ring import Ring, Sequences, Step, Windows
from vecprep._ops.sum_tree import SumTree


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
