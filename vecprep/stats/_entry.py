"""The normalisation of one array: a plain batch, or one entry of a nested one."""

import math
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from vecprep._batch import tree
from vecprep._batch.backend import (
    Array,
    dtype_name,
    host_view,
    is_compiling,
    is_tensor,
    same_kind,
    takes_device_path,
    to_numpy,
)
from vecprep._batch.checks import check_numbers
from vecprep._ops.numba.simd import LANES
from vecprep._ops.numba.threads import get_num_threads
from vecprep._ops.table import FROZEN, LARGEST
from vecprep.stats import _host, _kernels
from vecprep.stats._scaling import Scaling
from vecprep.stats.running import RunningMeanStd, leading_shape, name_features

_FUSED_DTYPES = frozenset(map(np.dtype, ("float32", "float64", "uint8")))
_KERNEL_DTYPES = np.dtype("float32"), np.dtype("float64")


class Entry:
    """Statistics, and how the values of a sample map to their features.

    Only `check` and its kin raise, so that a nested batch is checked whole before any of it counts.
    """

    def __init__(
        self, path: str, shape: tuple[int, ...], axis: int | None, scaling: Scaling, **decay: Any
    ) -> None:
        self.path, self.shape, self.axis, self.scaling = path, shape, axis, scaling
        self.name = f"the batch{tree.where(path)}"
        self.width = math.prod(shape)
        self.inner = 1 if axis is None else math.prod(shape[axis + 1 :])
        self.stats = RunningMeanStd(shape if axis is None else shape[axis], **decay)
        self.stats._values_per_sample = self.width // max(self.stats._features, 1)
        self._wide = scaling.dtype == "float64"
        self._fuses = self.width > 0 and scaling.dtype in ("float32", "float64")
        self._row_limit = _host.rows_for_one_kernel(self.width) if self._fuses else 0
        self._fused_shape: tuple[int, ...] | None = None  # the last one that was found to fit
        self.skipped = False  # whether a warning is due, once all entries have taken the batch

    def check(self, value: Any) -> tuple[Array, tuple[int, ...]]:
        """Require a batch of samples of this entry, and give it with its sample axes."""
        batch = check_numbers(self.name, value)
        if self.scaling.dtype == "bfloat16" and not is_tensor(batch):
            raise TypeError(f"dtype bfloat16 needs tensors, but {self.name} is a NumPy array")
        return batch, leading_shape(self.name, batch, self.shape)

    def check_finite(self, batch: Array, mask: Array | None) -> None:
        """Require that no value which would be learned is NaN or inf."""
        if 0 in batch.shape or (is_tensor(batch) and batch.is_meta):
            return
        if dtype_name(batch.dtype).startswith(("float", "bfloat")):
            values = batch.detach() if is_tensor(batch) else batch
            if float(values.min()) >= -LARGEST and float(values.max()) <= LARGEST:
                return
            trial = RunningMeanStd(self.stats.shape)
            trial._table.write()[FROZEN] = self.stats._table.read()[FROZEN]
            if trial._learn([(to_numpy(batch), mask)], self.width, self.inner):
                features = name_features(trial._skipped_by_feature() > 0, trial.shape)
                raise ValueError(
                    f"{self.name} holds NaN or inf{features}, and on_nonfinite is 'raise'"
                )

    def learn(self, parts: Sequence[tuple[Array, Array | None]]) -> None:
        """Learn from checked batches, each with its mask, in one update."""
        if self.stats._learn(parts, self.width, self.inner):
            self.skipped = True

    def fusable(self, batch: Any) -> np.ndarray | None:
        """View a batch as an array if `fused` can take it; then it needs no other check."""
        array = batch if type(batch) is np.ndarray else host_view(batch)
        if array is None or array.dtype not in _FUSED_DTYPES or not array.flags.carray:
            return None
        shape = array.shape
        if shape == self._fused_shape:
            return array
        if not (self._fuses and shape and shape[0] and shape[1:] == self.shape):
            return None
        if shape[0] < self._row_limit:
            self._fused_shape = shape
            return array
        return array if self.width >= LANES and get_num_threads() == 1 else None

    def fused(self, array: np.ndarray, learn: bool) -> np.ndarray:
        """Learn and then normalise in one kernel."""
        stats = self.stats
        rows: np.ndarray = np.empty(array.shape, _KERNEL_DTYPES[self._wide])
        out = rows
        if array.ndim != 2:
            array, rows = array.reshape(-1, self.width), out.reshape(-1, self.width)
        if not learn:
            table, fade = stats._table.read(), -1.0
        elif stats._decay is None:
            table, fade = stats._table.write(), 1.0
        else:
            table, fade = stats._table.write(), stats._fade(len(array))
        if _kernels.learn_and_apply(array, rows, table, self.inner, self.scaling.packed, fade):
            self.skipped = True
        return out

    def warn(self) -> None:
        """Give the warning that `skipped` stands for."""
        self.skipped = False
        self.stats._read()

    def apply(self, batch: Array, out: Array | None = None, *, inverse: bool = False) -> Array:
        """Normalise a checked batch, or do the inverse."""
        if takes_device_path(batch) or takes_device_path(out):
            result = self._apply_on_device(batch, inverse)
        elif self.scaling.dtype == "bfloat16":  # NumPy cannot view it
            result = self._apply_on_host(batch, np.empty(batch.shape, np.float32), inverse)
            result = cast(same_kind(result, batch), "bfloat16")
        elif out is None:
            result = np.empty(batch.shape, self.scaling.dtype)
            return same_kind(self._apply_on_host(batch, result, inverse), batch)
        else:
            self._apply_on_host(batch, to_numpy(out), inverse)
            if is_tensor(out):  # autograd must notice if it had saved the old values
                sys.modules["torch"].autograd.graph.increment_version(out)
            return out
        return result if out is None else out.copy_(result)

    def _apply_on_host(self, batch: Array, out: np.ndarray, inverse: bool) -> np.ndarray:
        if out.size:
            table = self.stats._table.read()
            _host.apply(to_numpy(batch), out, self.width, table, self.inner, self.scaling, inverse)
        return out

    def _apply_on_device(self, batch: Any, inverse: bool) -> Any:
        from vecprep.stats import _device

        features = self.stats._features
        if not self.width or (not is_compiling() and not batch.numel()):
            return cast(batch.clone(), self.scaling.dtype)
        x = batch.reshape(-1, self.width // (features * self.inner), features, self.inner)
        table = self.stats._table.on(batch.device)
        return _device.apply(x, table, self.scaling, inverse).reshape(batch.shape)


Entries = dict[str, Entry]


def cast(values: Array, dtype: str) -> Array:
    """Convert an array or tensor to the dtype of that name."""
    if is_tensor(values):
        return values.to(getattr(sys.modules["torch"], dtype))
    return values.astype(dtype, copy=False)
