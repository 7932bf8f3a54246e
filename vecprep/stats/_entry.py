"""The normalisation of one array, which is a plain batch or one entry of a nested one."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from vecprep._arrays import tree
from vecprep._arrays.backend import Array, dtype_name, is_tensor, refuse_in_capture, to_numpy
from vecprep._ops import implementation_for
from vecprep._ops.contract import Part
from vecprep._ops.table import FROZEN, LARGEST, FeatureLayout
from vecprep.stats._masks import check_part
from vecprep.stats._running import RunningMeanStd, name_features
from vecprep.stats._scaling import Scaling


class Entry:
    """Statistics, and how the values of a sample map to their features.

    Only `check` and its kin raise, so that a nested batch is checked whole before any of it counts.
    """

    def __init__(
        self, path: str, shape: tuple[int, ...], axis: int | None, scaling: Scaling, **decay: Any
    ) -> None:
        self.path, self.shape, self.scaling = path, shape, scaling
        self.name = f"the batch{tree.where(path)}"
        self.stats = RunningMeanStd(shape if axis is None else shape[axis], **decay)
        inner = 1 if axis is None else math.prod(shape[axis + 1 :])
        self.form = FeatureLayout(math.prod(shape), math.prod(self.stats.shape), inner)
        self.stats.values_per_sample = self.form.values_per_feature

    def check(self, value: Any, mask: Any) -> tuple[Part, tuple[int, ...]]:
        """Require a batch of samples of this entry. Give it with its mask, and its sample axes."""
        part, axes = check_part(self.name, value, self.shape, mask)
        if self.scaling.dtype == "bfloat16" and not is_tensor(value):
            raise TypeError(f"dtype bfloat16 needs tensors, but {self.name} is a NumPy array")
        return part, axes

    def check_finite(self, batch: Array, mask: Array | None) -> None:
        """Require that no value which would be learned is NaN or inf."""
        if 0 in batch.shape or (is_tensor(batch) and batch.is_meta):
            return
        if dtype_name(batch.dtype).startswith(("float", "bfloat")):
            refuse_in_capture("on_nonfinite='raise'", "use 'warn', which reads nothing back")
            values = batch.detach() if is_tensor(batch) else batch
            if float(values.min()) >= -LARGEST and float(values.max()) <= LARGEST:
                return
            flags = self.measure(batch, mask).skipped_by_feature().ravel() > 0
            flags &= self.stats.table.read()[FROZEN, :-1] == 0
            if flags.any():
                raise ValueError(
                    f"{self.name} holds NaN or inf{name_features(flags, self.stats.shape)}, "
                    "and on_nonfinite is 'raise'"
                )

    def measure(self, batch: Array, mask: Array | None) -> RunningMeanStd:
        """Give the statistics of a checked batch alone."""
        stats = RunningMeanStd(self.stats.shape)
        stats.prepare_update([(to_numpy(batch), mask)], self.form)()
        return stats

    def apply(self, batch: Array, out: Array | None = None, *, inverse: bool = False) -> Array:
        """Normalise a checked batch, or do the inverse."""
        moments = implementation_for(batch, out).moments
        return moments.apply(batch, self.stats.table, self.form, self.scaling, out, inverse)


Entries = dict[str, Entry]


def pick_features(entries: Entries, features: Any, prefix: str = "") -> list[tuple[Entry, Any]]:
    """Turn the argument of `freeze` into a flag for each feature of the entries it names."""
    if isinstance(features, Mapping):
        named = [(child, tree.join(prefix, key)) for key, child in features.items()]
        return [pick for child, path in named for pick in pick_features(entries, child, path)]
    if not prefix and "" not in entries:
        raise ValueError(f"features must be a dict by key; the keys are {list(entries)}")
    index, picks = to_numpy(features) if hasattr(features, "device") else features, []
    for path in tree.select(entries, [prefix]):
        flags, name = np.zeros(entries[path].stats.shape, np.bool_), f"features={features!r}"
        listed = np.asarray(index if isinstance(index, list | np.ndarray) else 0)
        if listed.dtype.kind in "iu" and len(np.unique(listed)) < listed.size:
            raise ValueError(f"{name}{tree.where(path)} repeats an index; a mask must be boolean")
        try:
            flags[... if index is None else index] = True
        except (IndexError, TypeError) as error:
            what = f"does not index statistics of shape {flags.shape}: {error}"
            raise ValueError(f"{name}{tree.where(path)} {what}") from None
        picks.append((entries[path], flags))
    return picks
