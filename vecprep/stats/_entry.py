"""The normalisation of one array: a plain batch, or one entry of a nested one."""

import math
import sys
from typing import Any

import numpy as np

from vecprep._batch import threads, tree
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
from vecprep.stats import _host, _kernels
from vecprep.stats._moments import FROZEN, LARGEST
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
        # Kernels write float32 or float64; the half-width dtypes are cast from float32.
        self._wide = scaling.dtype == "float64"
        self._casts = scaling.dtype not in ("float32", "float64")
        # One kernel does the whole step, unless threads or wider rows would be faster.
        fuses = self.width > 0 and not self._casts
        unsplit = threads.MIN_BYTES_PER_THREAD // (4 * max(self.width, 1))
        self._few_rows = min(_host.MANY_ROWS, unsplit) if fuses else 0
        self._fuses_many_rows = fuses and not _host.is_narrow(_host.MANY_ROWS, self.width)
        self.skipped = False  # whether a warning is due, once all entries have taken the batch

    def check(self, value: Any) -> tuple[Array, tuple[int, ...]]:
        """Require a batch of samples of this entry, and give it with its sample axes."""
        batch = check_numbers(self.name, value)
        if self.scaling.dtype == "bfloat16" and not is_tensor(batch):
            raise TypeError(f"dtype bfloat16 needs tensors, but {self.name} is a NumPy array")
        return batch, leading_shape(self.name, batch, self.shape)

    def check_out(self, batch: Array, out: Any) -> None:
        """Require an `out` that the result of a checked batch fits in."""
        name = f"out{tree.where(self.path)}"
        if is_tensor(batch) != is_tensor(out) or not (
            is_tensor(out) or isinstance(out, np.ndarray)
        ):
            kind = "a tensor" if is_tensor(batch) else "an array"
            raise TypeError(f"{name} must be {kind} like the batch, got {type(out).__name__}")
        if out.shape != batch.shape or dtype_name(out.dtype) != self.scaling.dtype:
            raise ValueError(
                f"{name} must have shape {tuple(batch.shape)} and dtype {self.scaling.dtype}, "
                f"got {tuple(out.shape)} and {dtype_name(out.dtype)}"
            )
        if not is_tensor(out):
            if not out.flags.writeable:
                raise ValueError(f"{name} is read-only")
        elif out.device != batch.device:
            raise ValueError(f"{name} must be on {batch.device} like the batch, got {out.device}")
        elif out.requires_grad:
            raise ValueError(f"{name} must not require a gradient")
        if not takes_device_path(batch) and np.shares_memory(to_numpy(batch), to_numpy(out)):
            raise ValueError(f"{name} overlaps the batch; pass a separate array")

    def check_finite(self, batch: Array, mask: Array | None) -> None:
        """Require that no value which would be learned is NaN or inf."""
        if 0 in batch.shape or (is_tensor(batch) and batch.is_meta):
            return
        if dtype_name(batch.dtype).startswith(("float", "bfloat")):
            values = batch.detach() if is_tensor(batch) else batch
            if float(values.min()) >= -LARGEST and float(values.max()) <= LARGEST:
                return
            rows = _host.as_rows(to_numpy(batch), self.width)
            flags = None if mask is None else to_numpy(mask)
            trial = RunningMeanStd(self.stats.shape)
            trial._table.write()[FROZEN] = self.stats._table.read()[FROZEN]
            if trial._learn(rows, flags, self.width, self.inner):
                features = name_features(trial._skipped_by_feature() > 0, trial.shape)
                raise ValueError(
                    f"{self.name} holds NaN or inf{features}, and on_nonfinite is 'raise'"
                )

    def learn(self, batch: Array, mask: Array | None, *, tick: bool = True) -> None:
        """Learn from a checked batch."""
        if self.stats._learn(batch, mask, self.width, self.inner, tick=tick):
            self.skipped = True

    def fusable(self, batch: Any) -> np.ndarray | None:
        """View a batch as an array if `fused` can take it; then it needs no other check."""
        array = batch if type(batch) is np.ndarray else host_view(batch)
        if array is None or array.dtype not in _FUSED_DTYPES:
            return None
        shape, flags = array.shape, array.flags
        if not (shape and shape[1:] == self.shape and flags.c_contiguous and flags.aligned):
            return None
        if 0 < shape[0] < self._few_rows:
            return array
        unsplit = not threads.is_worth_splitting(4 * array.size)
        return array if shape[0] and self._fuses_many_rows and unsplit else None

    def fused(self, array: np.ndarray, learn: bool, tick: bool = True) -> np.ndarray:
        """Learn and then normalise in one kernel."""
        stats = self.stats
        out = rows = np.empty(array.shape, _KERNEL_DTYPES[self._wide])
        if array.ndim != 2:
            array, rows = array.reshape(-1, self.width), out.reshape(-1, self.width)
        if not learn:
            table, fade = stats._table.read(), -1.0
        elif stats._decay is None:
            table, fade = stats._table.write(), 1.0
        else:
            table, fade = stats._table.write(), stats._fade(len(array), tick)
        if _kernels.learn_and_apply(array, rows, table, self.inner, self.scaling.packed, fade):
            self.skipped = True
        return out

    def warn(self) -> None:
        """Give the warning that `skipped` stands for."""
        self.skipped = False
        self.stats._read()

    def apply(self, batch: Array, out: Array | None = None, *, inverse: bool = False) -> Array:
        """Normalise a checked batch, or do the inverse."""
        if takes_device_path(batch):
            result = self._apply_on_device(batch, inverse)
        else:
            direct = out is not None and not self._casts and to_numpy(out).flags.carray
            target = to_numpy(out) if direct else np.empty(batch.shape, _KERNEL_DTYPES[self._wide])
            if target.size:
                rows = _host.as_rows(to_numpy(batch), self.width, scratch=target)
                table = self.stats._table.read()
                _host.apply(
                    rows, target.reshape(rows.shape), table, self.inner, self.scaling, inverse
                )
            if direct:
                if is_tensor(out):  # autograd must notice if it had saved the old values
                    sys.modules["torch"].autograd.graph.increment_version(out)
                return out
            result = cast(same_kind(target, batch), self.scaling.dtype)
        if out is None:
            return result
        out[...] = result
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
