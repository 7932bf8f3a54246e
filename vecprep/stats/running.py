"""The running mean and variance that every normaliser is built on."""

import math
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from vecprep._batch import tree
from vecprep._batch.backend import Array, takes_device_path, to_numpy, to_tensor
from vecprep._batch.checks import check_choice, check_float, check_mask, check_numbers, check_shape
from vecprep._batch.resident import Resident
from vecprep._batch.stateful import Commit, State, Stateful, check_saved_array, prepare_load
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
    empty_table,
)
from vecprep.stats import _host, _kernels


class RunningMeanStd(Stateful):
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
        decay_per: str = "update",
    ) -> None:
        self._shape = check_shape("shape", shape)
        self._decay = None if decay is None else check_float("decay", decay, 0, 1, above=True)
        self._decay_per = check_choice("decay_per", decay_per, ("update", "sample"))
        self._features = math.prod(self._shape)
        self._table = Resident(empty_table(self._features))
        self._values_per_sample = 1  # more where a feature is a channel of an image
        # For merging between processes: the table that they last agreed on, and the table that
        # was loaded or assigned since then, which they may or may not have in common.
        self._shared: np.ndarray | None = None
        self._inherited: np.ndarray | None = None
        self._warns_as: str | None = None  # the key to name in the one warning about NaN or inf

    def __repr__(self) -> str:
        return f"RunningMeanStd(shape={self._shape}, count={self.count:g})"

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of one sample."""
        return self._shape

    @property
    def mean(self) -> np.ndarray:
        """The mean; 0 before any data."""
        return self._row(MEAN)

    @mean.setter
    def mean(self, value: Any) -> None:
        self._assign({MEAN: self._check_row("mean", value, -LARGEST)})

    @property
    def var(self) -> np.ndarray:
        """The population variance; 1 before any data."""
        return self._row(VAR)

    @var.setter
    def var(self, value: Any) -> None:
        self._assign({VAR: self._check_row("var", value, 0)})

    @property
    def std(self) -> np.ndarray:
        """The square root of `var`."""
        return np.sqrt(self.var)

    @property
    def count(self) -> float:
        """The weight of the samples offered, finite or not."""
        return float(self._read()[WEIGHT, -1])

    @count.setter
    def count(self, value: Any) -> None:
        self._assign({WEIGHT: self._check_count(value)})

    @property
    def feature_counts(self) -> np.ndarray:
        """The weight of the values taken, for each feature."""
        return self._row(WEIGHT)

    @property
    def skipped(self) -> int:
        """How many non-finite values were left out."""
        return int(self._read()[SKIPPED].sum())

    def update(self, batch: Array, mask: Array | None = None) -> None:
        """Learn from a batch, or from the samples where `mask` is True. No samples, no change."""
        batch = check_numbers("the batch", batch)
        sample_axes = leading_shape("the batch", batch, self._shape)
        if mask is not None:
            mask = check_mask("mask", mask, sample_axes)
        self._learn([(batch, mask)], self._features)

    def update_from_moments(self, mean: Any, var: Any, count: Any) -> None:
        """Learn from `count` samples with the given mean and population variance."""
        moments = np.zeros((MOMENT_ROWS, self._features + 1))
        moments[WEIGHT] = self._check_count(count)
        moments[MEAN, :-1] = self._check_row("mean", mean, -LARGEST)
        moments[VAR, :-1] = self._check_row("var", var, 0)
        if moments[WEIGHT, -1]:
            self._absorb(moments)

    def merge(self, other: "RunningMeanStd") -> None:
        """Add all that `other` has seen. Neither side decays, and `other` stays as it is."""
        if not isinstance(other, RunningMeanStd):
            raise TypeError(f"can only merge a vecprep RunningMeanStd, got {type(other).__name__}")
        if other.shape != self._shape:
            raise ValueError(f"cannot merge statistics of shape {other.shape} into {self._shape}")
        _kernels.absorb(self._table.write(), other._table.read()[:MOMENT_ROWS].copy(), 1.0)

    @property
    def table(self) -> Resident:
        """Internal: the numbers, laid out as `_ops.table` says."""
        return self._table

    @property
    def decay(self) -> float | None:
        """The factor on the old weight, or None."""
        return self._decay

    def settings(self) -> dict[str, Any]:
        """Internal: give the constructor's keyword arguments."""
        return {"shape": self._shape, "decay": self._decay, "decay_per": self._decay_per}

    def statistics(self) -> dict[str, "RunningMeanStd"]:
        """Internal: give the statistics by path."""
        return {"": self}

    @classmethod
    def from_state(cls, state: State) -> "RunningMeanStd":
        """Internal: build statistics from a saved state, whose size is checked first."""
        shape = check_shape("the saved shape", state["shape"])
        if state["table"].shape != (TABLE_ROWS, math.prod(shape) + 1):
            raise ValueError(f"the saved statistics do not have shape {shape}")
        stats = cls(shape)
        prepare_load(stats, state)()
        return stats

    def weights_for(self, count: Any) -> np.ndarray:
        """Internal: check a count of samples, and give the table's row of weights for it."""
        return self._check_count(count)

    def constant_features(self) -> list[Any]:
        """Internal: list the features that never varied."""
        still = (self.feature_counts > 0) & (self.std <= 1e-14 * np.abs(self.mean))
        return list_features(still, self._shape)

    def replaced_by(self, given: Any) -> tuple["RunningMeanStd", Commit]:
        """Internal: check statistics assigned to a wrapper; give those to hold, and their filling.

        vecprep's are shared from then on, as Gymnasium shares its own. Any others are copied.
        """
        if not isinstance(given, RunningMeanStd):
            rows = self._check_foreign(given)
            return self, lambda: self._assign(rows)
        if given.shape != self._shape:
            raise ValueError(f"the statistics must have shape {self._shape}, got {given.shape}")
        if self._decay is not None and given.decay is None:
            raise ValueError(
                f"the wrapper has decay={self._decay}, but the given statistics have none"
            )

        def keep_warning() -> None:
            if given._warns_as is None and not given.skipped:
                given._warns_as = self._warns_as

        return given, keep_warning

    def _learn(self, parts: Sequence[tuple[Array, Any]], width: int, inner: int = 1) -> bool:
        """Learn from checked batches in one update; tell if values are known to have been skipped.

        Args:
            parts: Batches of samples of `width` values, each with a flag a sample or with None.
            width: A multiple of the number of features.
            inner: How many neighbouring values belong to the same feature.
        """
        parts = [(batch, mask) for batch, mask in parts if 0 not in batch.shape]
        if parts and takes_device_path(parts[0][0]):
            from vecprep.stats import _device

            device = parts[0][0].device
            shape = (-1, width // (self._features * inner), self._features, inner)
            tensors = [
                (to_tensor(x, device).reshape(shape), _column(mask, device)) for x, mask in parts
            ]
            self._absorb_on_device(_device.measure(tensors))
            return False
        arrays = [(to_numpy(x), None if mask is None else to_numpy(mask)) for x, mask in parts]
        moments = _host.measure(arrays, width, self._features, inner)
        return moments is not None and self._absorb(moments)

    def _fade(self, offered: Any) -> Any:
        """Give the factor on the old weight in an update with `offered` samples."""
        if self._decay is None:
            return 1.0
        if self._decay_per == "sample":
            return self._decay**offered
        # 1 if there are samples and 0 if not, in a form that keeps a tensor in float64.
        return self._decay ** (offered / (offered + 1e-300))

    def _absorb(self, moments: np.ndarray) -> bool:
        fade = self._fade(float(moments[WEIGHT, self._features]))
        return _kernels.absorb(self._table.write(), moments, fade)

    def _absorb_on_device(self, moments: Any) -> None:
        from vecprep.stats import _device

        fade = None if self._decay is None else self._fade(moments[WEIGHT, -1])
        _device.absorb(self._table.on(moments.device, write=True), moments, fade)

    def _freeze(self, flags: np.ndarray | None) -> None:
        """Freeze the flagged features too, or with None unfreeze all."""
        table = self._table.read().copy()
        table[FROZEN, :-1] = 0 if flags is None else np.maximum(table[FROZEN, :-1], flags.ravel())
        self._table.assign(table)

    def _read(self) -> np.ndarray:
        """Give the table on the host, with the warning that a device had to put off."""
        table = self._table.read()
        self._warn_of_skipped(table)
        return table

    def _row(self, row: int) -> np.ndarray:
        table = self._table.lend()
        self._warn_of_skipped(table)
        return table[row, :-1].reshape(self._shape)

    def _skipped_by_feature(self) -> np.ndarray:
        return self._table.read()[SKIPPED, :-1].reshape(self._shape).astype(np.int64)

    def _warn_of_skipped(self, table: np.ndarray) -> None:
        if self._warns_as is None:
            return
        known = self._inherited if self._inherited is not None else self._shared
        new = table[SKIPPED] > (0 if known is None else known[SKIPPED])
        if new.any():
            key, self._warns_as = self._warns_as, None
            warnings.warn(
                f"NaN or inf{tree.where(key)}{name_features(new[:-1], self._shape)} was left out "
                "of the statistics. This is said once; stats.skipped keeps count.",
                RuntimeWarning,
                stacklevel=4,
            )

    def _check_row(self, name: str, value: Any, low: float) -> np.ndarray:
        values = to_numpy(check_numbers(name, value)).astype(np.float64)
        if values.shape != self._shape:
            raise ValueError(f"{name} must have shape {self._shape}, got {values.shape}")
        if not ((values >= low) & (values <= LARGEST * (1 if low else LARGEST))).all():
            raise ValueError(f"{name} must be finite{'' if low else ' and at least 0'}")
        return values.ravel()

    def _check_count(self, value: Any) -> np.ndarray:
        given = to_numpy(check_numbers("count", value))
        if given.size != 1:
            raise ValueError(f"count must be one number, got shape {given.shape}")
        count = check_float("count", given.item(), 0, LARGEST)
        return np.append(np.full(self._features, count * self._values_per_sample), count)

    def _assign(self, rows: dict[int, np.ndarray]) -> None:
        """Overwrite rows. The result no longer descends from what processes agreed on."""
        table = self._table.read().copy()
        for row, values in rows.items():
            table[row, : len(values)] = values
        self._inherit(table, None)

    def _check_foreign(self, other: Any) -> dict[int, np.ndarray]:
        """Check another library's statistics, and give the rows for `_assign`."""
        if not all(hasattr(other, name) for name in ("mean", "var", "count")):
            raise TypeError(
                f"expected statistics with mean, var and count, got {type(other).__name__}"
            )
        return {
            MEAN: self._check_row("mean", other.mean, -LARGEST),
            VAR: self._check_row("var", other.var, 0),
            WEIGHT: self._check_count(other.count),
        }

    def _inherit(self, table: np.ndarray, shared: np.ndarray | None) -> None:
        self._shared, self._inherited = shared, table.copy()
        table[RETAINED] = 1.0
        self._table.assign(table)

    def _statistics(self) -> dict[str, "RunningMeanStd"]:
        return {"": self}

    def _get_state(self) -> State:
        table = self._read().copy()
        if self._inherited is not None:
            table[RETAINED] *= self._inherited[RETAINED]
        return {"shape": list(self._shape), "table": table, "shared": self._shared}

    def _prepare_load(self, state: State) -> Commit:
        if tuple(state["shape"]) != self._shape:
            raise ValueError(
                f"the saved statistics have shape {tuple(state['shape'])}, expected {self._shape}"
            )
        table, shared = self._check_table(state["table"]), state["shared"]
        if shared is not None:
            shared = self._check_table(shared)

        def commit() -> None:
            table[FROZEN] = np.maximum(table[FROZEN], self._table.read()[FROZEN])
            self._inherit(table, shared)

        return commit

    def _check_table(self, saved: Any) -> np.ndarray:
        table = check_saved_array("table", saved, (TABLE_ROWS, self._features + 1), np.float64)
        limits = np.array([LARGEST, 2 * LARGEST, 4 * LARGEST**2, LARGEST, 1, 1])[:, None]
        signed = np.arange(TABLE_ROWS)[:, None] == MEAN
        if not ((table <= limits) & (table >= -limits * signed)).all():
            raise ValueError("the saved statistics are damaged: they hold impossible values")
        return np.array(table, order="C")


def _column(mask: Array | None, device: Any) -> Any:
    return None if mask is None else to_tensor(mask, device).reshape(-1, 1)


def leading_shape(name: str, batch: Array, shape: tuple[int, ...]) -> tuple[int, ...]:
    """Require that a batch ends in the shape of a sample, and give its sample axes."""
    cut = batch.ndim - len(shape)
    if cut < 0 or batch.shape[cut:] != shape:
        raise ValueError(
            f"{name} must hold samples of shape {shape}, got shape {tuple(batch.shape)}"
        )
    return tuple(batch.shape[:cut])


def list_features(flags: np.ndarray, shape: tuple[int, ...]) -> list[Any]:
    """List where flags are set: as numbers for one axis, as index tuples otherwise."""
    found = np.argwhere(flags.reshape(shape)).tolist()
    return [index[0] if len(shape) == 1 else tuple(index) for index in found]


def name_features(flags: np.ndarray, shape: tuple[int, ...], most: int = 5) -> str:
    """Name the first few flagged features for a message; a scalar has none to name."""
    if not shape:
        return ""
    found = list_features(flags, shape)
    more = f" and {len(found) - most} more" if len(found) > most else ""
    return f" in feature{'s' * (len(found) > 1)} {', '.join(map(str, found[:most]))}{more}"
