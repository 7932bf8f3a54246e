"""The normalisation of one array: a plain batch, or one entry of a nested one."""

import math
import sys
from typing import Any

import numpy as np

from vecprep._batch import threads, tree
from vecprep._batch.backend import (
    Array,
    dtype_name,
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
        self._fused_shape: tuple[int, ...] | None = None
        self._fused_work = 0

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

    def learn(self, batch: Array, mask: Array | None, *, tick: bool = True) -> bool:
        """Learn from a checked batch, and tell whether values are known to have been skipped."""
        return self.stats._learn(batch, mask, self.width, self.inner, tick=tick)

    def fuses(self, batch: Any) -> bool:
        """Tell whether `fused` can take an array, in which case it needs no other check."""
        if batch.shape != self._fused_shape:
            if batch.shape[1:] != self.shape or not batch.ndim or not batch.size or self._casts:
                return False
            if _host.is_narrow(len(batch), self.width):
                return False
            self._fused_shape, self._fused_work = batch.shape, 4 * batch.size
        flags = batch.flags
        return (
            batch.dtype in _FUSED_DTYPES
            and flags.c_contiguous
            and flags.aligned
            and not threads.is_worth_splitting(self._fused_work)
        )

    def fused(self, batch: np.ndarray, learn: bool) -> tuple[np.ndarray, bool]:
        """Learn and then normalise in one kernel; also tell whether values were skipped."""
        stats = self.stats
        out = rows = np.empty(batch.shape, _KERNEL_DTYPES[self._wide])
        if batch.ndim != 2:
            batch, rows = batch.reshape(-1, self.width), out.reshape(-1, self.width)
        if learn:
            table, fade = stats._table.write(), stats._fade(len(batch))
        else:
            table, fade = stats._table.read(), -1.0
        skipped = _kernels.learn_and_apply(
            batch, rows, table, self.inner, self.scaling.packed, fade
        )
        return out, skipped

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


def cast(values: Array, dtype: str) -> Array:
    """Convert an array or tensor to the dtype of that name."""
    if is_tensor(values):
        return values.to(getattr(sys.modules["torch"], dtype))
    return values.astype(dtype, copy=False)
