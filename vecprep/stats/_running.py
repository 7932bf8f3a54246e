"""The running mean and variance that every normaliser is built on."""

import math
import warnings
from collections.abc import Sequence
from typing import Any, Literal, Self, TypeAlias, get_args

import numpy as np
from numpy.typing import NDArray

from vecprep._arrays import tree
from vecprep._arrays.backend import to_numpy
from vecprep._arrays.checks import (
    check_choice,
    check_float,
    check_numbers,
    check_shape,
    listing,
)
from vecprep._arrays.types import ArrayLike
from vecprep._ops import host, implementation_for
from vecprep._ops.contract import Job, Part
from vecprep._ops.exposed import ExposedArray
from vecprep._ops.table import (
    FROZEN,
    LARGEST,
    MEAN,
    MOMENT_ROWS,
    RETAINED,
    SKIPPED,
    TABLE_ROWS,
    VAR,
    WEIGHT,
    Decay,
    FeatureLayout,
    empty_table,
)
from vecprep._persistence.interrupts import Commit, run_atomically
from vecprep._persistence.pickling import Pickled
from vecprep._persistence.saved import State, check_saved_array
from vecprep._persistence.stateful import Stateful, locked, prepare_load
from vecprep.pickles import Lock
from vecprep.stats._masks import check_part

DecayPer: TypeAlias = Literal["update", "sample"]

_ROUNDING = 1e-14  # a standard deviation this far below the mean is float64 rounding
_BOOKS = ("values_per_sample", "shared", "inherited", "warns_as")


class RunningMeanStd(Stateful, Pickled):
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

    def __init__(
        self,
        shape: int | tuple[int, ...] = (),
        *,
        decay: float | None = None,
        decay_per: DecayPer = "update",
    ) -> None:
        self._shape = check_shape("shape", shape)
        # Undocumented attributes are internal.
        self.decay = None if decay is None else check_float("decay", decay, 0, 1, above=True)
        self._decay_per = check_choice("decay_per", decay_per, get_args(DecayPer))
        self._features = math.prod(self._shape)
        self.fading = None if self.decay is None else Decay(self.decay, decay_per == "sample")
        self.table = ExposedArray(empty_table(self._features))
        self.values_per_sample = 1  # more where a feature is a channel of an image
        # For merging between processes: the table that they last agreed on, and the table that
        # was loaded or assigned since then, which they may or may not have in common.
        self.shared: np.ndarray | None = None
        self.inherited: np.ndarray | None = None
        self.warns_as: str | None = None  # the key to name in the one warning about NaN or inf

    def __repr__(self) -> str:
        return f"RunningMeanStd(shape={self._shape}, count={self.count:g})"

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of one sample."""
        return self._shape

    @property
    def mean(self) -> NDArray[np.float64]:
        """The mean; 0 before any data."""
        return self._row(MEAN)

    @mean.setter
    def mean(self, value: ArrayLike) -> None:
        self._assign({MEAN: self._check_row("mean", value, -LARGEST)})

    @property
    def var(self) -> NDArray[np.float64]:
        """The population variance; 1 before any data."""
        return self._row(VAR)

    @var.setter
    def var(self, value: ArrayLike) -> None:
        self._assign({VAR: self._check_row("var", value, 0)})

    @property
    def std(self) -> NDArray[np.float64]:
        """The square root of `var`."""
        return np.sqrt(self.var)

    @property
    def count(self) -> float:
        """The weight of the samples offered, finite or not."""
        return float(self.warn_of_skipped()[WEIGHT, -1])

    @count.setter
    def count(self, value: ArrayLike) -> None:
        self._assign({WEIGHT: self.weights_for(value)})

    @property
    def feature_counts(self) -> NDArray[np.float64]:
        """The weight of the values taken, for each feature."""
        return self._row(WEIGHT)

    @property
    def skipped(self) -> int:
        """How many non-finite values were left out."""
        return int(self.warn_of_skipped()[SKIPPED].sum())

    def update(self, batch: ArrayLike, mask: ArrayLike | None = None) -> None:
        """Learn from a batch, or from where `mask` is True. No samples, no change.

        A mask has the batch's sample axes, and perhaps its next axes too, such as one of agents.
        """
        part, _ = check_part("the batch", batch, self._shape, mask)
        with locked(self._lock):
            self.prepare_update([part], FeatureLayout(self._features, self._features))()

    def update_from_moments(self, mean: ArrayLike, var: ArrayLike, count: ArrayLike) -> None:
        """Learn from `count` samples with the given mean and population variance."""
        moments = np.zeros((MOMENT_ROWS, self._features + 1))
        moments[WEIGHT] = self.weights_for(count)
        moments[MEAN, :-1] = self._check_row("mean", mean, -LARGEST)
        moments[VAR, :-1] = self._check_row("var", var, 0)
        self._absorb(moments, self.fading)

    def merge(self, other: "RunningMeanStd") -> None:
        """Add all that `other` has seen. Neither side decays, and `other` stays as it is."""
        if not isinstance(other, RunningMeanStd):
            raise TypeError(f"can only merge a vecprep RunningMeanStd, got {type(other).__name__}")
        if other.shape != self._shape:
            raise ValueError(f"cannot merge statistics of shape {other.shape} into {self._shape}")
        self._absorb(other.table.read()[:MOMENT_ROWS].copy(), None)

    @property
    def table_lock(self) -> Lock:
        """Internal: is held while the table changes. A normaliser and its statistics share one."""
        return self._lock

    @table_lock.setter
    def table_lock(self, lock: Lock) -> None:
        self._lock = lock

    def prepare_update(self, parts: Sequence[Part], form: FeatureLayout) -> Job:
        """Internal: measure checked batches, and give the job that adds them as one update."""
        parts = [(batch, mask) for batch, mask in parts if 0 not in batch.shape]
        if not parts:
            return lambda: None
        moments = implementation_for(*(batch for batch, _ in parts)).moments
        return moments.update(self.table, parts, form, self.fading)

    def settings(self) -> dict[str, Any]:
        """Internal: give the constructor's keyword arguments."""
        return {"shape": self._shape, "decay": self.decay, "decay_per": self._decay_per}

    def statistics(self) -> dict[str, "RunningMeanStd"]:
        """Internal: give the statistics by path."""
        return {"": self}

    @classmethod
    def from_state(cls, state: State) -> Self:
        """Internal: build statistics from a saved state."""
        stats = cls(check_saved_size(check_shape("the saved shape", state["shape"]), state))
        prepare_load(stats, state)()
        return stats

    def weights_for(self, count: Any) -> np.ndarray:
        """Internal: check a count of samples, and give the table's row of weights for it."""
        given = to_numpy(check_numbers("count", count))
        if given.size != 1:
            raise ValueError(f"count must be one number, got shape {given.shape}")
        count = check_float("count", given.item(), 0, LARGEST)
        return np.append(np.full(self._features, count * self.values_per_sample), count)

    def blank_table(self) -> np.ndarray:
        """Internal: give the table before any data."""
        return empty_table(self._features)

    def base(self) -> np.ndarray:
        """Internal: give the table that was last agreed on, loaded or assigned."""
        known = self.shared if self.inherited is None else self.inherited
        return self.blank_table() if known is None else known

    def is_blank(self) -> bool:
        """Internal: tell whether nothing has been learned or assigned."""
        rows = np.s_[:SKIPPED, :-1]
        return not self.count and (self.table.read()[rows] == self.blank_table()[rows]).all()

    def take_shape(self, shape: tuple[int, ...]) -> None:
        """Internal: give blank statistics another shape, for all who share them."""
        features = math.prod(shape)
        self.table = ExposedArray(empty_table(features))
        self._shape, self._features, self.shared, self.inherited = shape, features, None, None

    def constant_features(self) -> list[Any]:
        """Internal: list the features that never varied."""
        still = (self.feature_counts > 0) & (self.std <= _ROUNDING * np.abs(self.mean))
        return list_features(still, self._shape)

    def replaced_by(self, given: Any) -> tuple["RunningMeanStd", Commit]:
        """Internal: check statistics assigned to a wrapper; give those to hold, and their filling.

        vecprep's are shared from then on, as Gymnasium shares its own. Any others are copied.
        """
        if not isinstance(given, RunningMeanStd):
            if not all(hasattr(given, name) for name in ("mean", "var", "count")):
                found = type(given).__name__
                raise TypeError(f"expected statistics with mean, var and count, got {found}")
            rows = {
                MEAN: self._check_row("mean", given.mean, -LARGEST),
                VAR: self._check_row("var", given.var, 0),
                WEIGHT: self.weights_for(given.count),
            }
            return self, lambda: self._assign(rows)
        if given.shape != self._shape:
            raise ValueError(f"the statistics must have shape {self._shape}, got {given.shape}")
        if self.decay is not None and given.decay is None:
            raise ValueError(
                f"the wrapper has decay={self.decay}, but the given statistics have none"
            )

        def keep_warning() -> None:
            if given.warns_as is None and not given.skipped:
                given.warns_as = self.warns_as

        return given, keep_warning

    def set_frozen(self, flags: np.ndarray | None) -> None:
        """Internal: freeze the flagged features too, or with None unfreeze all."""
        table = self.table.read().copy()
        table[FROZEN, :-1] = 0 if flags is None else np.maximum(table[FROZEN, :-1], flags.ravel())
        self.table.assign(table)

    def skipped_by_feature(self) -> np.ndarray:
        """Internal: count the non-finite values that were left out."""
        return self.table.read()[SKIPPED, :-1].reshape(self._shape).astype(np.int64)

    def warn_of_skipped(self, table: np.ndarray | None = None) -> np.ndarray:
        """Internal: give the table on the host, with the warning that a device had to put off."""
        table = self.table.read() if table is None else table
        if self.warns_as is None or not table[SKIPPED].any():
            return table
        if (new := table[SKIPPED] > self.base()[SKIPPED]).any():
            key, self.warns_as = self.warns_as, None
            features = name_features(new[:-1], self._shape)
            warnings.warn(
                f"NaN or inf{tree.where(key)}{features} was left out of the statistics. "
                "This is said once; stats.skipped keeps count.",
                RuntimeWarning,
                stacklevel=4,
            )
        return table

    def _row(self, row: int) -> np.ndarray:
        return self.warn_of_skipped(self.table.lend())[row, :-1].reshape(self._shape)

    def _absorb(self, moments: np.ndarray, decay: Decay | None) -> None:
        form = FeatureLayout(self._features * self.values_per_sample, self._features)
        with self._lock:
            host.moments.absorb(table := self.table.read().copy(), moments, form, decay)()
            self.table.assign(table)  # where it is, which may be in a captured graph

    def _check_row(self, name: str, value: Any, low: float) -> np.ndarray:
        values = to_numpy(check_numbers(name, value)).astype(np.float64)
        if values.shape != self._shape:
            raise ValueError(f"{name} must have shape {self._shape}, got {values.shape}")
        if not ((values >= low) & (values <= LARGEST * (1 if low else LARGEST))).all():
            raise ValueError(f"{name} must be finite{'' if low else ' and at least 0'}")
        return values.ravel()

    def _assign(self, rows: dict[int, np.ndarray]) -> None:
        """Overwrite rows. The result no longer descends from what processes agreed on."""
        with self._lock:
            table = self.table.read().copy()
            for row, values in rows.items():
                table[row, : len(values)] = values
            run_atomically(lambda: self._inherit(table, None))

    def _inherit(self, table: np.ndarray, shared: np.ndarray | None) -> None:
        self.shared, self.inherited, table = shared, table.copy(), table.copy()
        table[RETAINED] = 1.0
        self.table.assign(table)

    def _settings(self) -> dict[str, Any]:
        return self.settings()

    def _contents(self) -> Any:
        with self._lock:
            return self.table.read().copy(), {name: getattr(self, name) for name in _BOOKS}

    def _fill(self, contents: Any) -> None:
        self.table.assign(contents[0])
        vars(self).update(contents[1])

    def _get_state(self) -> State:
        # `copy` would release the GIL, which is all that guards a small step.
        table = np.frombuffer(bytearray(self.warn_of_skipped().data)).reshape(TABLE_ROWS, -1)
        if self.inherited is not None:
            table[RETAINED] *= self.inherited[RETAINED]
        return {"shape": list(self._shape), "table": table, "shared": self.shared}

    def _prepare_load(self, state: State) -> Commit:
        if tuple(state["shape"]) != self._shape:
            raise ValueError(
                f"the saved statistics have shape {tuple(state['shape'])}, expected {self._shape}"
            )
        table, shared = self._check_table(state["table"]), state["shared"]
        if shared is not None:
            shared = self._check_table(shared)

        def commit() -> None:
            table[FROZEN] = np.maximum(table[FROZEN], self.table.read()[FROZEN])
            self._inherit(table, shared)

        return commit

    def _check_table(self, saved: Any) -> np.ndarray:
        table = check_saved_array("table", saved, (TABLE_ROWS, self._features + 1), np.float64)
        limits = np.array([LARGEST, 2 * LARGEST, 4 * LARGEST**2, LARGEST, 1, 1])[:, None]
        signed = np.arange(TABLE_ROWS)[:, None] == MEAN
        if not ((table <= limits) & (table >= -limits * signed)).all():
            raise ValueError("the saved statistics are damaged: they hold impossible values")
        return np.array(table, order="C")


def check_saved_size(shape: tuple[int, ...], state: State, path: str = "") -> tuple[int, ...]:
    """Require that a saved shape matches its table, before anything of that size is allocated."""
    if state["table"].shape != (TABLE_ROWS, math.prod(shape) + 1):
        raise ValueError(f"the saved statistics{tree.where(path)} do not have shape {shape}")
    return shape


def list_features(flags: np.ndarray, shape: tuple[int, ...]) -> list[Any]:
    """List where flags are set: as numbers for one axis, as index tuples otherwise."""
    found = np.argwhere(flags.reshape(shape)).tolist()
    return [index[0] if len(shape) == 1 else tuple(index) for index in found]


def name_features(flags: np.ndarray, shape: tuple[int, ...]) -> str:
    """Name the first few flagged features for a message; a scalar has none to name."""
    found = list_features(flags, shape)
    return f" in feature{'s' * (len(found) > 1)} {listing(found, 5)}" if shape else ""
