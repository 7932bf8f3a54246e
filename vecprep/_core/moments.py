"""The running mean and variance that every normaliser is built on."""

import math
import warnings
from functools import partial
from typing import Any, Literal, TypeAlias, get_args

import numpy as np

from vecprep._arrays import tree
from vecprep._arrays.backend import Batch, to_numpy
from vecprep._arrays.checks import check_choice, check_float, check_numbers, check_shape, listing
from vecprep._core import HasCore, core_of
from vecprep._core.masks import check_samples
from vecprep._ops import implementation_for
from vecprep._ops.binding import BoundStep, StepCache
from vecprep._ops.exposed import ExposedArray
from vecprep._ops.normalization import Leaf, Normalization, Scaling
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
    combine,
    empty_table,
)
from vecprep._persistence.interrupts import Commit, run_atomically
from vecprep._persistence.locks import lock
from vecprep._persistence.saved import State, check_saved_array
from vecprep._persistence.stateful import new_lock
from vecprep.pickles import Lock

DecayPer: TypeAlias = Literal["update", "sample"]

UNSCALED = Scaling(None, 1.0, "var", False, None)
"""For steps that only learn."""

_ROUNDING = 1e-14  # a standard deviation this far below the mean is float64 rounding


def bind_normalization(
    state: Normalization, batch: Batch, mask: Any, out: Any, finals: Any
) -> BoundStep:
    """Bind a step to checked arguments, in the implementation that serves them."""
    given = [tree.flatten(x) for x in (batch, state.output and out, finals) if x is not None]
    arrays = [leaves[path] for leaves in given for path in state.leaves]
    return implementation_for(*arrays).moments.bind(state, batch, mask, out, finals)


class MomentsCore:
    """The engine of `RunningMeanStd`.

    Attributes:
        table: See `_ops/table.py`.
        leaf: These statistics for `_ops`, with a feature for each value of a sample.
        lock: Held while the table changes. A normaliser and its statistics share one.
        values_per_sample: Of each feature; more than 1 where a feature is a channel of an image.
        synced: The table that all processes had after the last sync.
        loaded: The table that was loaded or assigned since then, perhaps in all processes.
        warns_as: The key to name in the one warning about NaN or inf; None for no warning.
        public: The `RunningMeanStd` that users know these statistics as, once there is one.
    """

    def __init__(
        self, shape: Any = (), decay: float | None = None, decay_per: DecayPer = "update"
    ) -> None:
        shape = check_shape("shape", shape)
        rate = None if decay is None else check_float("decay", decay, 0, 1, above=True)
        self._decay_per = check_choice("decay_per", decay_per, get_args(DecayPer))
        self.decay = None if rate is None else Decay(rate, decay_per == "sample")
        self.lock, self.values_per_sample = new_lock(), 1
        self.warns_as: str | None = None
        self.public: Any = None
        self.reshape(shape)

    def reshape(self, shape: tuple[int, ...]) -> None:
        """Start again with no data, in this shape, for all who share these statistics."""
        self._steps = StepCache()
        self.table = ExposedArray(empty_table(math.prod(shape)))
        self.shape, self.features = shape, math.prod(shape)
        self.leaf = Leaf(self.table, shape, FeatureLayout(self.features, self.features), self.decay)
        self.synced: np.ndarray | None = None
        self.loaded: np.ndarray | None = None

    def settings(self) -> dict[str, Any]:
        rate = self.decay and self.decay.rate
        return {"shape": self.shape, "decay": rate, "decay_per": self._decay_per}

    def statistics(self) -> dict[str, "MomentsCore"]:
        """Return the statistics by path, as the engines of all normalisers do."""
        return {"": self}

    # Learning

    def update(self, batch: Any, mask: Any) -> None:
        steps, args = self._steps, (batch, mask, None, None)
        if steps.last(*args) is None and steps.lookup(*args) is None:
            batch, mask, _ = check_samples("the batch", batch, self.shape, mask)
            state = Normalization({"": self.leaf}, UNSCALED, True, None, self.lock)
            steps.bind(partial(bind_normalization, state), batch, mask, None, None)

    def use_lock(self, lock: Lock) -> None:
        self.lock, self._steps = lock, StepCache()

    def update_from_moments(self, mean: Any, var: Any, count: Any) -> None:
        moments = np.zeros((MOMENT_ROWS, self.features + 1))
        moments[WEIGHT] = self.check_row(WEIGHT, count)
        moments[MEAN, :-1] = self.check_row(MEAN, mean)
        moments[VAR, :-1] = self.check_row(VAR, var)
        self.add(moments, self.decay)

    def add(self, moments: np.ndarray, decay: Decay | None) -> None:
        """Decay the table as for an update, and add moments to the features that are not frozen."""
        with self.lock:
            table = self.table.read().copy()
            learning = table[FROZEN] == 0
            if decay is not None:
                samples = moments[WEIGHT] + moments[SKIPPED]
                samples[:-1] /= self.values_per_sample or 1
                table[[WEIGHT, RETAINED]] *= np.where(learning, decay.factor(samples), 1.0)
            merged = combine(*table[:SKIPPED], *moments[:SKIPPED])
            np.copyto(table[:SKIPPED], merged, where=learning & (moments[WEIGHT] > 0))
            table[SKIPPED] += moments[SKIPPED] * learning
            run_atomically(lambda: self.table.assign(table))

    def freeze(self, flags: np.ndarray | None) -> None:
        """Freeze the flagged features too, or with None unfreeze all."""
        table = self.table.read().copy()
        table[FROZEN, :-1] = 0 if flags is None else np.maximum(table[FROZEN, :-1], flags.ravel())
        self.table.assign(table)

    # Reading

    def row(self, row: int) -> np.ndarray:
        """Return one row of the table for a user, in the shape of a sample."""
        return self.read(self.table.lend())[row, :-1].reshape(self.shape)

    def read(self, table: np.ndarray | None = None) -> np.ndarray:
        """Return the table on the host, and warn of NaN or inf that a device left out earlier."""
        table = self.table.read() if table is None else table
        if self.warns_as is None or not table[SKIPPED].any():
            return table
        if (new := table[SKIPPED] > self.baseline()[SKIPPED]).any():
            self.warn_of_skipped(name_features(new[:-1], self.shape))
        return table

    def warn_of_skipped(self, features: str) -> None:
        key, self.warns_as = self.warns_as, None
        if key is not None:
            warnings.warn(
                f"NaN or inf{tree.where(key)}{features} was left out of the statistics. This is "
                "said once; stats.skipped keeps count.",
                RuntimeWarning,
                stacklevel=6,
            )

    @property
    def count(self) -> float:
        return float(self.read()[WEIGHT, -1])

    def baseline(self) -> np.ndarray:
        """Return the table as it was last synced, loaded or assigned."""
        known = self.synced if self.loaded is None else self.loaded
        return empty_table(self.features) if known is None else known

    def is_empty(self) -> bool:
        """Return whether nothing has been learned or assigned."""
        rows = np.s_[:SKIPPED, :-1]
        return (
            not self.count and (self.table.read()[rows] == empty_table(self.features)[rows]).all()
        )

    def constant_features(self) -> list[Any]:
        weight, mean, var = self.read()[:SKIPPED, :-1]
        return list_features((weight > 0) & (np.sqrt(var) <= _ROUNDING * np.abs(mean)), self.shape)

    def skipped_by_feature(self) -> np.ndarray:
        return self.table.read()[SKIPPED, :-1].reshape(self.shape).astype(np.int64)

    # Assigning

    def check_row(self, row: int, value: Any) -> np.ndarray:
        """Check a user's mean, variance or count, and return it as that row of the table."""
        name = {MEAN: "mean", VAR: "var", WEIGHT: "count"}[row]
        values = to_numpy(check_numbers(name, value))
        if row == WEIGHT:
            if values.size != 1:
                raise ValueError(f"count must be one number, got shape {values.shape}")
            count = check_float("count", values.item(), 0, LARGEST)
            return np.append(np.full(self.features, count * self.values_per_sample), count)
        if values.shape != self.shape:
            raise ValueError(f"{name} must have shape {self.shape}, got {values.shape}")
        low, high = (0, LARGEST**2) if row == VAR else (-LARGEST, LARGEST)
        values = values.astype(np.float64)
        if not ((values >= low) & (values <= high)).all():
            raise ValueError(f"{name} must be finite{'' if low else ' and at least 0'}")
        return values.ravel()

    def prepare_assign(self, rows: dict[int, Any]) -> Commit:
        """Check a user's values for some rows. Assigning them forgets the last sync."""
        checked = {row: self.check_row(row, value) for row, value in rows.items()}

        def commit() -> None:
            with self.lock:
                table = self.table.read().copy()
                for row, values in checked.items():
                    table[row, : len(values)] = values
                self._load(table, None)

        return commit

    def prepare_replace(self, given: Any) -> tuple["MomentsCore", Commit]:
        """Check statistics that are assigned to a wrapper. Return those to use, and a commit.

        vecprep's are shared from then on, as Gymnasium shares its own. Any others are copied.
        """
        given = unwrap(given)
        if not isinstance(given, MomentsCore):
            if not all(hasattr(given, name) for name in ("mean", "var", "count")):
                found = type(given).__name__
                raise TypeError(f"expected statistics with mean, var and count, got {found}")
            return self, self.prepare_assign(
                {MEAN: given.mean, VAR: given.var, WEIGHT: given.count}
            )
        if given.shape != self.shape:
            raise ValueError(f"the statistics must have shape {self.shape}, got {given.shape}")
        if given is not self:
            self.table.order.refuse_change("other statistics", "assign their mean, var and count")
        if self.decay is not None and given.decay is None:
            raise ValueError(
                f"the wrapper has decay={self.decay.rate}, but the given statistics have none"
            )

        def keep_warning() -> None:
            if given.warns_as is None and not given.read()[SKIPPED].any():
                given.warns_as = self.warns_as

        return given, keep_warning

    # Saving

    def _locks(self) -> tuple[Lock, ...]:
        return (self.lock,)

    def get_state(self) -> State:
        lock(self)
        # `copy` would release the GIL, which is all that guards a short kernel.
        table = np.frombuffer(bytearray(self.read().data)).reshape(TABLE_ROWS, -1)
        if self.loaded is not None:
            table[RETAINED] *= self.loaded[RETAINED]
        state = {"shape": list(self.shape), "table": table, "shared": self.synced}
        return {"kind": "RunningMeanStd", **state}

    def prepare_load(self, state: State) -> Commit:
        lock(self)
        if tuple(state["shape"]) != self.shape:
            raise ValueError(
                f"the saved statistics have shape {tuple(state['shape'])}, expected {self.shape}"
            )
        table = self._check_table(state["table"])
        synced = None if state["shared"] is None else self._check_table(state["shared"])

        def commit() -> None:
            table[FROZEN] = np.maximum(table[FROZEN], self.table.read()[FROZEN])
            self._load(table, synced)

        return commit

    def _load(self, table: np.ndarray, synced: np.ndarray | None) -> None:
        self.synced, self.loaded, table = synced, table.copy(), table.copy()
        table[RETAINED] = 1.0
        self.table.assign(table)

    def _check_table(self, saved: Any) -> np.ndarray:
        table = check_saved_array("table", saved, (TABLE_ROWS, self.features + 1), np.float64)
        limits = np.array([LARGEST, 2 * LARGEST, 4 * LARGEST**2, LARGEST, 1, 1])[:, None]
        signed = np.arange(TABLE_ROWS)[:, None] == MEAN
        if not ((table <= limits) & (table >= -limits * signed)).all():
            raise ValueError("the saved statistics are damaged: they hold impossible values")
        return np.array(table, order="C")


def unwrap(stats: Any) -> Any:
    """Return the `MomentsCore` of a `RunningMeanStd`, and anything else as it is."""
    core = core_of(stats) if isinstance(stats, HasCore) else None
    return core if isinstance(core, MomentsCore) else stats


def check_saved_shape(shape: Any, state: State, path: str = "") -> tuple[int, ...]:
    """Require that a saved shape matches its table, before anything of that size is allocated."""
    shape = check_shape("the saved shape", shape)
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
