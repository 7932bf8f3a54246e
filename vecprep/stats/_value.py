"""Normalising the targets of a value function."""

from typing import Any, Self, TypedDict, overload

from numpy.typing import NDArray

from vecprep._arrays.checks import check_float, check_shape
from vecprep._arrays.types import ArrayLike, ArrayT, DType, Numbers, Tensor, TorchDevice
from vecprep._persistence.interrupts import Commit
from vecprep._persistence.pickling import Pickled
from vecprep._persistence.saved import State, check_same_settings, reporting_damage
from vecprep._persistence.stateful import Stateful, get_state, prepare_load
from vecprep.stats._normalizer import Normalizer
from vecprep.stats._running import DecayPer, RunningMeanStd, check_saved_size


class ValueNormalizerOptions(TypedDict, total=False):
    """The keyword arguments of `ValueNormalizer`."""

    decay: float | None
    decay_per: DecayPer
    min_var: float
    dtype: DType | None


class ValueNormalizer(Stateful, Pickled):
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
        decay_per: DecayPer = "update",
        min_var: float = 1e-2,
        dtype: DType | None = None,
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
        return self._normalizer.statistics()[""]

    def update(self, targets: ArrayLike, mask: ArrayLike | None = None) -> None:
        """Learn from unnormalised targets, or from those where `mask` is True."""
        self._normalizer.update(targets, mask)

    @overload
    def normalize(self, values: ArrayT) -> ArrayT: ...
    @overload
    def normalize(self, values: Numbers) -> NDArray[Any]: ...
    def normalize(self, values: Any) -> Any:
        """Bring targets to the scale that the network is trained on."""
        return self._normalizer.normalize(values)

    @overload
    def denormalize(self, values: ArrayT) -> ArrayT: ...
    @overload
    def denormalize(self, values: Numbers) -> NDArray[Any]: ...
    def denormalize(self, values: Any) -> Any:
        """Bring the network's outputs back to the scale of returns."""
        return self._normalizer.denormalize(values)

    def mean_and_spread(self, device: TorchDevice) -> tuple[Tensor, Tensor]:
        """Internal: give what is subtracted and what is divided by, as new flat float64 tensors."""
        from vecprep._ops.torch.moments import mean_and_spread

        return mean_and_spread(self.stats.table.on(device), self._normalizer.scaling)

    @property
    def normalizer(self) -> Normalizer:
        """Internal: what does the work."""
        return self._normalizer

    def statistics(self) -> dict[str, RunningMeanStd]:
        """Internal: give the statistics by path."""
        return self._normalizer.statistics()

    def settings(self) -> dict[str, Any]:
        """Internal: give the constructor's keyword arguments but `shape`."""
        inner = self._normalizer.settings()
        same = {name: inner[name] for name in ("decay", "decay_per", "dtype")}
        return same | {"min_var": inner["epsilon"]}

    @classmethod
    def from_state(cls, state: State) -> Self:
        """Internal: build a normaliser from a saved state."""
        with reporting_damage("the state of the ValueNormalizer"):
            shape = check_shape("the saved shape", state["stats"]["shape"])
            normalizer = cls(check_saved_size(shape, state["stats"]), **state["settings"])
        prepare_load(normalizer, state)()
        return normalizer

    def _settings(self) -> dict[str, Any]:
        return {"shape": self.stats.shape, **self.settings()}

    def _contents(self) -> Any:
        return self.stats

    def _fill(self, contents: Any) -> None:
        self._normalizer.take_statistics({"": contents})

    def _get_state(self) -> State:
        return {"settings": self.settings(), "stats": get_state(self.stats)}

    def _prepare_load(self, state: State) -> Commit:
        check_same_settings(state["settings"], {"min_var": self._normalizer.scaling.epsilon})
        return prepare_load(self.stats, state["stats"])
