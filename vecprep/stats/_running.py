"""The running mean and variance that every normaliser is built on."""

from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from vecprep._arrays.types import ArrayLike
from vecprep._core import HasCore, core_of
from vecprep._core.moments import DecayPer, MomentsCore
from vecprep._core.normalizer import NormalizerCore
from vecprep._core.rewards import RewardCore
from vecprep._core.settings import FixedSetting
from vecprep._ops.table import MEAN, MOMENT_ROWS, SKIPPED, VAR, WEIGHT
from vecprep._persistence.interrupts import Commit, run_atomically
from vecprep._persistence.pickling import Pickled
from vecprep._persistence.saved import State
from vecprep._persistence.stateful import Stateful
from vecprep.pickles import Lock

Core = TypeVar("Core", MomentsCore, NormalizerCore, RewardCore)

# The attributes of `MomentsCore` that a pickle keeps, by their names in it.
_PICKLED = {
    "values_per_sample": "values_per_sample",
    "shared": "synced",
    "inherited": "loaded",
    "warns_as": "warns_as",
}


class BackedByCore(HasCore[Core], Stateful, Pickled):
    """A public class of this package, whose engine has all the state."""

    def _locks(self) -> tuple[Lock, ...]:
        return (self._core.lock,)

    def _settings(self) -> dict[str, Any]:
        return self._core.settings()

    def _get_state(self) -> State:
        return self._core.get_state()

    def _prepare_load(self, state: State) -> Commit:
        return self._core.prepare_load(state)


class RunningMeanStd(BackedByCore[MomentsCore]):
    """The mean and population variance of a stream, in float64, with no prior.

    After any data they are those of the data. With `decay`, the old weight is multiplied by
    `decay` before each update, or by `decay ** batch_size`; dividing by the total weight is what
    debiases it. NaN and inf are left out, feature by feature.

    `mean`, `var` and `count` may be assigned. They are read as NumPy on every device, which waits
    for that device.

    Args:
        shape: The shape of one sample. All axes of a batch before these are sample axes.
        decay: From 0 (left out) to 1, or None to weigh all data equally.
        decay_per: `"update"` or `"sample"`.

    Examples:
        >>> stats = RunningMeanStd()
        >>> stats.update([0, 0, 0, 0])
        >>> stats.update([10, 10, 10, 10])
        >>> float(stats.mean), float(stats.var), stats.count
        (5.0, 25.0, 8.0)
    """

    decay = FixedSetting[float | None]()
    decay_per = FixedSetting[DecayPer]()

    def __init__(
        self,
        shape: int | tuple[int, ...] = (),
        *,
        decay: float | None = None,
        decay_per: DecayPer = "update",
    ) -> None:
        self._core = MomentsCore(shape, decay, decay_per)
        self._core.public = self

    def __repr__(self) -> str:
        return f"RunningMeanStd(shape={self._core.shape}, count={self.count:g})"

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of one sample."""
        return self._core.shape

    @property
    def mean(self) -> NDArray[np.float64]:
        """The mean; 0 before any data."""
        return self._core.row(MEAN)

    @mean.setter
    def mean(self, value: ArrayLike) -> None:
        run_atomically(self._core.prepare_assign({MEAN: value}))

    @property
    def var(self) -> NDArray[np.float64]:
        """The population variance; 1 before any data."""
        return self._core.row(VAR)

    @var.setter
    def var(self, value: ArrayLike) -> None:
        run_atomically(self._core.prepare_assign({VAR: value}))

    @property
    def std(self) -> NDArray[np.float64]:
        """The square root of `var`."""
        return np.sqrt(self.var)

    @property
    def count(self) -> float:
        """The number of samples seen, finite or not. With `decay`, their total weight."""
        return self._core.count

    @count.setter
    def count(self, value: ArrayLike) -> None:
        run_atomically(self._core.prepare_assign({WEIGHT: value}))

    @property
    def feature_counts(self) -> NDArray[np.float64]:
        """Like `count`, but of the values that each feature has learned from."""
        return self._core.row(WEIGHT)

    @property
    def skipped(self) -> int:
        """How many non-finite values were left out."""
        return int(self._core.read()[SKIPPED].sum())

    def update(self, batch: ArrayLike, mask: ArrayLike | None = None) -> None:
        """Learn from a batch, or from where `mask` is True. An empty one changes nothing.

        A mask has the batch's sample axes, and perhaps its next axes too, such as one of agents.
        """
        self._core.update(batch, mask)

    def update_from_moments(self, mean: ArrayLike, var: ArrayLike, count: ArrayLike) -> None:
        """Learn from `count` samples with the given mean and population variance."""
        self._core.update_from_moments(mean, var, count)

    def merge(self, other: "RunningMeanStd") -> None:
        """Add all that `other` has seen. Neither side decays, and `other` stays as it is."""
        if not isinstance(other, RunningMeanStd):
            raise TypeError(f"can only merge a vecprep RunningMeanStd, got {type(other).__name__}")
        if other.shape != self.shape:
            raise ValueError(f"cannot merge statistics of shape {other.shape} into {self.shape}")
        self._core.add(core_of(other).table.read()[:MOMENT_ROWS].copy(), None)

    def _contents(self) -> Any:
        with self._core.lock:
            kept = {key: getattr(self._core, name) for key, name in _PICKLED.items()}
            return self._core.table.read().copy(), kept

    def _fill(self, contents: Any) -> None:
        table, kept = contents
        self._core.table.assign(table)
        for key, name in _PICKLED.items():
            setattr(self._core, name, kept[key])


def public_stats(moments: MomentsCore) -> RunningMeanStd:
    """Return the one public object of a normaliser's statistics."""
    if moments.public is None:
        moments.public = RunningMeanStd.__new__(RunningMeanStd)
        moments.public._core = moments  # noqa: SLF001
    return moments.public
