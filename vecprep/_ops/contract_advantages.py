"""The operation behind `gae`."""

from typing import Protocol

from vecprep._batch.backend import Array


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
