"""How a rollout is laid out, in every implementation."""

from typing import Any, NamedTuple

from vecprep._arrays.backend import Array
from vecprep._ops.columns import Columns

ROLLOUT = ("obs", "action", "reward", "terminated", "truncated", "mask", "first")
"""The stores of a rollout that have a row for each step of each env."""
UNKNOWN = -1  # is stored as `first` if that was not given, so the observations must be compared


class RolloutState(NamedTuple):
    """Arrays if the buffer has no device, and otherwise tensors. Rows lie as [step, env]."""

    cursors: Array  # int64 [env]: the steps held, once for each program of a kernel to advance
    steps: int
    observations: Columns
    actions: Columns
    next_observations: Columns  # a ring, which may have room for fewer steps
    numbers: list[Columns]  # the last five of `ROLLOUT`
    faults: Any  # `DeviceFaults`, with tensors

    @property
    def reward_shape(self) -> tuple[int, ...]:
        return self.numbers[0].columns[""].shape

    def columns(self) -> list[Any]:
        """List all columns, in the order of the fields."""
        stores = self.observations, self.actions, self.next_observations, *self.numbers
        return [column for store in stores for column in store.columns.values()]

    def leaves(self, obs: Any, action: Any, next_obs: Any) -> tuple[Array, ...]:
        """List the leaves of a step's batches, in the same order."""
        observations, actions = self.observations.leaves(obs), self.actions.leaves(action)
        return observations + actions + self.next_observations.leaves(next_obs)
