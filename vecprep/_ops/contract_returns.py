"""The operations on rewards."""

from typing import Any, Protocol

from vecprep._batch.backend import Array
from vecprep._batch.resident import Resident
from vecprep._ops.scaler import BoundStep, Scaler


class Returns(Protocol):
    """Time-reversed returns, and rewards scaled by their spread.

    Results are of the kind of `rewards`. Flags are of any kind and have its shape, or are None.
    """

    def accumulate(self, rewards: Array, firsts: Array, gamma: float, start: Any) -> Array:
        """Give `R[t] = rewards[t] + gamma * (0 if firsts[t] else R[t - 1])`, from `R[-1] = start`.

        A reward that is not finite adds nothing.
        """

    def advance(self, scaler: Scaler, rewards: Array, firsts: Any, dones: Any, real: Any) -> Array:
        """Run the scaler's returns through `[time, ...]`; give `R`, NaN where a reward is no use.

        `R` also restarts after `dones`. A step that is not `real` neither adds nor discounts.
        """

    def scale(self, scaler: Scaler, rewards: Array, inverse: bool) -> Array:
        """Divide by `sqrt(var + epsilon)` where `var > epsilon` and clip, or multiply back."""

    def bind_step(self, scaler: Scaler, rewards: Array, idle: Resident | None) -> BoundStep:
        """Give what advances, learns and scales one step of such rewards at once, or `unbound`.

        `idle` stands in for `real`: it flags the envs to skip, and then takes those that ended.
        """
