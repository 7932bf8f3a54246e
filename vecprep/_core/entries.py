"""The statistics of one array, which is a plain batch or one entry of a nested one."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from vecprep._arrays import tree
from vecprep._arrays.backend import Array, dtype_name, is_tensor, refuse_in_capture, to_numpy
from vecprep._core.masks import check_samples
from vecprep._core.moments import UNSCALED, MomentsCore, bind_normalization, name_features
from vecprep._ops.normalization import Leaf, Normalization
from vecprep._ops.table import FROZEN, LARGEST, FeatureLayout


class Entry:
    """Statistics, and how the values of a sample map to their features.

    Args:
        path: Where the entry is in a batch.
        shape: That of one sample.
        axis: The axis of a sample that has one feature for each index, or None for all axes.
        dtype: That of the output.
        **decay: Passed to `MomentsCore`.

    Attributes:
        broadcast_shape: The shape in which the statistics broadcast against a batch.
    """

    def __init__(
        self, path: str, shape: tuple[int, ...], axis: int | None, dtype: str, **decay: Any
    ) -> None:
        self.shape, self.name, self._dtype = shape, f"the batch{tree.where(path)}", dtype
        self.moments = MomentsCore(shape if axis is None else shape[axis], **decay)
        inner = () if axis is None else shape[axis + 1 :]
        self.broadcast_shape = self.moments.shape + (1,) * len(inner)
        self.layout = FeatureLayout(math.prod(shape), self.moments.features, math.prod(inner))
        self.moments.values_per_sample = self.layout.values_per_feature()

    def leaf(self, moments: MomentsCore | None = None) -> Leaf:
        """Describe the entry for `_ops`, with its own statistics or with others."""
        moments = moments or self.moments
        return Leaf(moments.table, self.shape, self.layout, moments.decay)

    def check(self, value: Any, mask: Any) -> tuple[Array, Array | None, tuple[int, ...]]:
        """Require a batch of samples of this entry. Return it, its mask, and its sample axes."""
        checked = check_samples(self.name, value, self.shape, mask)
        if self._dtype == "bfloat16" and not is_tensor(value):
            raise TypeError(f"dtype bfloat16 needs tensors, but {self.name} is a NumPy array")
        return checked

    def check_finite(self, batch: Array, mask: Array | None) -> None:
        """Require that no value which would be learned is NaN or inf."""
        if 0 in batch.shape or (is_tensor(batch) and batch.is_meta):
            return
        if dtype_name(batch.dtype).startswith(("float", "bfloat")):
            refuse_in_capture("on_nonfinite='raise'", "without the fused kernels, use 'warn'")
            values = batch.detach() if is_tensor(batch) else batch
            if float(values.min()) >= -LARGEST and float(values.max()) <= LARGEST:
                return
            flags = self.measure(batch, mask).skipped_by_feature().ravel() > 0
            flags &= self.moments.table.read()[FROZEN, :-1] == 0
            if flags.any():
                raise ValueError(
                    f"{self.name} holds NaN or inf{name_features(flags, self.moments.shape)}, "
                    "and on_nonfinite is 'raise'"
                )

    def report_nonfinite(self, raises: bool) -> None:
        """Tell of NaN or inf that a device left out in an earlier step, without waiting for it."""
        if not raises:
            self.moments.warn_of_skipped("")
            return
        self.moments.warns_as = None
        raise ValueError(
            f"{self.name} held NaN or inf in an earlier step, and on_nonfinite is 'raise'. Those "
            "values were left out, and stats.skipped counts them; this step changed nothing"
        )

    def measure(self, batch: Array, mask: Array | None) -> MomentsCore:
        """Return the statistics of a checked batch alone."""
        moments = MomentsCore(self.moments.shape)
        state = Normalization({"": self.leaf(moments)}, UNSCALED, True, None, moments.lock)
        arguments = to_numpy(batch), mask, None, None
        bind_normalization(state, *arguments)(*arguments)
        return moments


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
        flags, name = np.zeros(entries[path].moments.shape, np.bool_), f"features={features!r}"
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
