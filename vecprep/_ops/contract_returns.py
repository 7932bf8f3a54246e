"""The operations on rewards."""

from typing import Any, Protocol

from vecprep._batch.backend import Array
from vecprep._batch.resident import Resident
from vecprep._ops.contract_moments import Job
from vecprep._ops.scaler import BoundStep, Scaler, Stepped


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
