"""Normalising the targets of a value function."""

from typing import Any

from vecprep._batch.backend import Array
from vecprep._batch.checks import check_float, check_shape
from vecprep._batch.stateful import (
    Commit,
    State,
    Stateful,
    check_same_settings,
    get_state,
    prepare_load,
    reporting_damage,
)
from vecprep.stats import _layout
from vecprep.stats.normalizer import Normalizer
from vecprep.stats.running import RunningMeanStd


class ValueNormalizer(Stateful):
    """Keeps value targets near mean 0 and variance 1 while returns grow.

        normalize(v) = (v - mean) / sqrt(max(var, min_var))

    Nothing is clipped, and only `update` learns. Gradients flow through both directions.

    Args:
        shape: The trailing axes that have statistics of their own, such as outputs or agents. All
            axes before them are sample axes.
        decay: See `RunningMeanStd`.
        decay_per: See `RunningMeanStd`.
        min_var: The floor under the variance.
        dtype: The dtype of the output; None is float32.

    Examples:
        >>> values = ValueNormalizer()
        >>> values.update([100.0, 300.0])
        >>> values.normalize([400.0]), values.denormalize([-1.0])
        (array([2.], dtype=float32), array([100.], dtype=float32))
    """

    def __init__(
        self,
        shape: int | tuple[int, ...] = (),
        *,
        decay: float | None = 0.99999,
        decay_per: str = "update",
        min_var: float = 1e-2,
        dtype: Any = None,
    ) -> None:
        self._normalizer = Normalizer(
            check_shape("shape", shape),
            clip=None,
            epsilon=check_float("min_var", min_var, 0, above=True),
            epsilon_mode="floor",
            decay=decay,
            decay_per=decay_per,
            dtype=dtype,
        )

    @property
    def stats(self) -> RunningMeanStd:
        """The statistics of the targets."""
        return self._normalizer.stats

    def update(self, targets: Array, mask: Array | None = None) -> None:
        """Learn from unnormalised targets, or from those where `mask` is True."""
        self._normalizer.update(targets, mask)

    def normalize(self, values: Array) -> Array:
        """Bring targets to the scale that the network is trained on."""
        return self._normalizer.normalize(values)

    def denormalize(self, values: Array) -> Array:
        """Bring the network's outputs back to the scale of returns."""
        return self._normalizer.denormalize(values)

    def mean_and_spread(self, device: Any) -> tuple[Any, Any]:
        """Internal: give what is subtracted and what is divided by, as new flat float64 tensors."""
        from vecprep.stats._device import mean_and_spread

        return mean_and_spread(self.stats.table.on(device), self._normalizer.scaling)

    def statistics(self) -> dict[str, RunningMeanStd]:
        """Internal: give the statistics by path."""
        return self._statistics()

    @classmethod
    def from_state(cls, state: State) -> "ValueNormalizer":
        """Internal: build a normaliser from a saved state."""
        return cls._from_state(state)

    def _statistics(self) -> dict[str, RunningMeanStd]:
        return self._normalizer._statistics()

    def _get_state(self) -> State:
        inner = self._normalizer._settings()
        settings = {name: inner[name] for name in ("decay", "decay_per", "dtype")}
        return {
            "settings": settings | {"min_var": inner["epsilon"]},
            "stats": get_state(self.stats),
        }

    def _prepare_load(self, state: State) -> Commit:
        check_same_settings(state["settings"], {"min_var": self._normalizer._scaling.epsilon})
        return prepare_load(self.stats, state["stats"])

    @classmethod
    def _from_state(cls, state: State) -> "ValueNormalizer":
        with reporting_damage("the state of the ValueNormalizer"):
            shape = check_shape("the saved shape", state["stats"]["shape"])
            _layout.check_saved_sizes({"": shape}, None, {"": state["stats"]})
            normalizer = cls(shape, **state["settings"])
        prepare_load(normalizer, state)()
        return normalizer
