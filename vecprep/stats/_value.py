"""Normalising the targets of a value function."""

from typing import Any, overload

from numpy.typing import NDArray

from vecprep._arrays.checks import check_float, check_shape
from vecprep._arrays.types import ArrayLike, ArrayT, DType, Numbers
from vecprep._core import core_of
from vecprep._core.moments import DecayPer
from vecprep._core.normalizer import NormalizerCore
from vecprep._core.settings import FixedSetting
from vecprep._persistence.interrupts import Commit
from vecprep._persistence.saved import State, check_same_settings
from vecprep.stats._normalizer import Normalizer
from vecprep.stats._running import BackedByCore, RunningMeanStd, public_stats


class ValueNormalizer(BackedByCore[NormalizerCore]):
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

    shape = FixedSetting[tuple[int, ...]]()
    decay = FixedSetting[float | None]()
    decay_per = FixedSetting[DecayPer]()
    min_var = FixedSetting[float]()
    dtype = FixedSetting[str]()

    def __init__(
        self,
        shape: int | tuple[int, ...] = (),
        *,
        decay: float | None = 0.99999,
        decay_per: DecayPer = "update",
        min_var: float = 1e-2,
        dtype: DType | None = None,
    ) -> None:
        normalizer = Normalizer(
            check_shape("shape", shape),
            clip=None,
            epsilon=check_float("min_var", min_var, 0, above=True),
            epsilon_mode="floor",
            decay=decay,
            decay_per=decay_per,
            dtype=dtype,
        )
        self._core = core_of(normalizer)

    @property
    def stats(self) -> RunningMeanStd:
        """The statistics of the targets."""
        return public_stats(self._core.statistics()[""])

    def update(self, targets: ArrayLike, mask: ArrayLike | None = None) -> None:
        """Learn from unnormalised targets, or from those where `mask` is True."""
        self._core.update(targets, mask)

    @overload
    def normalize(self, values: ArrayT) -> ArrayT: ...
    @overload
    def normalize(self, values: Numbers) -> NDArray[Any]: ...
    def normalize(self, values: Any) -> Any:
        """Bring targets to the scale that the network is trained on."""
        return self._core.run(values, False)

    @overload
    def denormalize(self, values: ArrayT) -> ArrayT: ...
    @overload
    def denormalize(self, values: Numbers) -> NDArray[Any]: ...
    def denormalize(self, values: Any) -> Any:
        """Bring the network's outputs back to the scale of returns."""
        return self._core.denormalize(values)

    def _settings(self) -> dict[str, Any]:
        inner = self._core.settings()
        same = {name: inner[name] for name in ("decay", "decay_per", "dtype")}
        return {"shape": self.stats.shape, **same, "min_var": inner["epsilon"]}

    def _contents(self) -> Any:
        return self.stats

    def _fill(self, contents: Any) -> None:
        self._core.share_statistics({"": core_of(contents)})

    def _get_state(self) -> State:
        settings = {name: value for name, value in self._settings().items() if name != "shape"}
        return {"settings": settings, "stats": core_of(self.stats).get_state()}

    def _prepare_load(self, state: State) -> Commit:
        check_same_settings(state["settings"], {"min_var": self.min_var})
        return core_of(self.stats).prepare_load(state["stats"])
