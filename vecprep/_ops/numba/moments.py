"""Moments on the host: shaping arrays for the kernels, and splitting large ones over threads."""

import math
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from typing import Any

import numba
import numpy as np

from vecprep._arrays.backend import Array, host_view, is_tensor, same_kind, to_numpy
from vecprep._ops.contract import Job, Part, Scaling
from vecprep._ops.mirrored import MirroredArray
from vecprep._ops.numba import moment_kernels as kernels
from vecprep._ops.numba.simd import LANES
from vecprep._ops.table import MOMENT_ROWS, SKIPPED, WEIGHT, Decay, FeatureLayout, empty_table
from vecprep._ops.threads import get_num_threads, split

_MANY_ROWS = 256
_ALL_ROWS, _NO_FADE = np.empty(0, np.intp), np.ones(1)
_CHUNK_VALUES, _CHUNK_ROWS = 1 << 14, 8
_STEP_DTYPES = frozenset(map(np.dtype, ("float32", "float64", "uint8")))
_empty, _ndarray = np.empty, np.ndarray  # a step is short enough for lookups to show

_Binding = tuple[tuple[int, ...], Any, Any, bool, float]
"""A batch's shape and dtype, its machine code, whether that keeps the GIL, and its fade."""


def _kernel_dtype(dtype: np.dtype) -> np.dtype:
    """Give the nearest dtype that kernels can read."""
    if dtype.kind == "f" and dtype.itemsize not in (4, 8):
        return np.dtype(np.float32 if dtype.itemsize < 4 else np.float64)
    return np.dtype(np.uint8) if dtype.kind == "b" else dtype.newbyteorder("=")


def _suits_kernels(array: np.ndarray) -> bool:
    flags = array.flags
    return flags.c_contiguous and flags.aligned and array.dtype == _kernel_dtype(array.dtype)


def _chunks(array: np.ndarray, width: int) -> Iterator[Any]:
    """Cut a batch along its first axis, so that converting it never copies the whole."""
    if array.size == width:  # that axis may belong to the one sample
        yield ...
        return
    step = max(1, max(_CHUNK_VALUES, _CHUNK_ROWS * width) * len(array) // array.size)
    yield from (slice(start, start + step) for start in range(0, len(array), step))


def _rows(array: np.ndarray, width: int) -> np.ndarray:
    return np.require(array, _kernel_dtype(array.dtype), ("C", "A")).reshape(-1, width)


def _widen(rows: np.ndarray) -> list[np.ndarray]:
    """Lay narrow rows side by side, with what is left over as one more row."""
    length, width = rows.shape
    if width >= LANES or length < _MANY_ROWS:
        return [rows]
    whole = length - length % (2 * LANES)
    parts = [rows[:whole].reshape(-1, 2 * LANES * width), rows[whole:].reshape(1, -1)]
    return [part for part in parts if part.size]


def update(
    table: MirroredArray, parts: Sequence[Part], form: FeatureLayout, decay: Decay | None
) -> Job:
    """See `Moments.update`."""
    found = _measure_chunks(parts, form)
    moments, joined = next(found, None), None
    if moments is None:
        return bool
    for more in found:
        if joined is None:
            joined = empty_table(form.features)
            kernels.absorb(joined, moments, _NO_FADE)
        kernels.absorb(moments := joined, more, _NO_FADE)
    return absorb(table.write(), moments, form, decay)


def absorb(table: np.ndarray, moments: np.ndarray, form: FeatureLayout, decay: Decay | None) -> Job:
    """Give the job that fades a table and adds the moments in the leading columns."""
    if decay is None:
        return partial(kernels.absorb, table, moments, _NO_FADE)
    samples = moments[WEIGHT, : form.features + 1] + moments[SKIPPED, : form.features + 1]
    samples[:-1] /= form.values_per_feature or 1
    return partial(kernels.absorb, table, moments, decay.fade(samples))


def _measure_chunks(parts: Sequence[Part], form: FeatureLayout) -> Iterator[np.ndarray]:
    for batch, mask in parts:
        array, flags = to_numpy(batch), None if mask is None else to_numpy(mask)
        by_value = flags is not None and flags.size * form.width > array.size
        whole = _suits_kernels(array) and not by_value
        for chunk in [...] if whole else _chunks(array, form.width):
            rows, own = _rows(array[chunk], form.width), None if flags is None else flags[chunk]
            if own is None or own.any():
                yield (_measure_values if by_value else _measure_rows)(rows, own, form)


def _measure_values(rows: np.ndarray, mask: Any, form: FeatureLayout) -> np.ndarray:
    """Leave out the masked values as NaN, which then do not count as skipped."""
    taken = np.repeat(mask, rows.size // mask.size).reshape(rows.shape)
    offered = taken.any(1)
    moments = _measure_rows(np.where(taken, rows, np.float32(np.nan)), offered, form)
    masked = ~taken[offered].reshape(-1, form.features, form.inner)
    moments[SKIPPED, : form.features] -= masked.sum((0, 2))
    return moments


def _measure_rows(rows: np.ndarray, mask: Any, form: FeatureLayout) -> np.ndarray:
    picked = _ALL_ROWS if mask is None else np.flatnonzero(mask)
    offered = len(picked) or len(rows)
    parts = _widen(rows) if mask is None else [rows]
    pieces = [(x, kernels.count_pieces(len(picked) or len(x), x.shape[1])) for x in parts]
    moments = np.empty((MOMENT_ROWS, sum(count * part.shape[1] for part, count in pieces) + 1))
    offset = 0
    for part, count in pieces:
        items, work = count * -(-part.shape[1] // LANES), 2 * part.size * offered // len(rows)
        split(kernels.measure, items, work, part, picked, moments, offset, count)
        offset += count * part.shape[1]
    kernels.fold(moments, form.features, form.inner, float(offered))
    return moments


def apply(
    x: Array, table: MirroredArray, form: FeatureLayout, scaling: Scaling, out: Any, inverse: bool
) -> Array:
    """See `Moments.apply`."""
    if scaling.dtype == "bfloat16":  # NumPy cannot view it
        wide = _fill(np.empty(x.shape, np.float32), x, table, form, scaling, inverse)
        return same_kind(wide, x).bfloat16() if out is None else out.copy_(same_kind(wide, x))
    target = np.empty(x.shape, scaling.dtype) if out is None else to_numpy(out)
    _fill(target, x, table, form, scaling, inverse)
    if is_tensor(out):  # autograd must notice if it had saved the old values
        sys.modules["torch"].autograd.graph.increment_version(out)
    return same_kind(target, x) if out is None else out


def _fill(
    out: np.ndarray,
    x: Array,
    table: MirroredArray,
    form: FeatureLayout,
    scaling: Scaling,
    inverse: bool,
) -> np.ndarray:
    if not out.size:
        return out
    array, values = to_numpy(x), table.read()
    limit, direct = math.inf if inverse else scaling.limit, _suits_kernels(out)
    for chunk in [...] if direct and _suits_kernels(array) else _chunks(array, form.width):
        rows = _rows(array[chunk], form.width)
        result = out[chunk] if direct else np.empty(out[chunk].shape, _kernel_dtype(out.dtype))
        target = result.reshape(rows.shape)
        terms = kernels.coefficients(rows, target, values, form.inner, scaling.packed, inverse)
        split(kernels.apply, len(rows), target.nbytes, rows, target, terms, limit)
        if not direct:
            out[chunk] = result
    return out


@cache
def _compiled(lean: bool, source: np.dtype, target: np.dtype) -> Any:
    """Give a step's machine code, which unlike the kernel does not look at its arguments' types."""
    x, out = (numba.from_dtype(dtype)[:, ::1] for dtype in (source, target))
    rest = numba.float64[:, ::1], numba.intp, numba.float64[::1], numba.float64
    return (kernels.step_by_columns if lean else kernels.learn_and_apply).compile((x, out, *rest))


class Step:
    """A step as one kernel, for the batches that gain nothing from threads or wider rows."""

    def __init__(
        self,
        table: MirroredArray,
        shape: tuple[int, ...],
        form: FeatureLayout,
        scaling: Scaling,
        decay: Decay | None,
        lock: Any,
        warn: Callable[[], object],
    ) -> None:
        self._table, self._sample, self._form, self._decay = table, shape, form, decay
        self._inner, self._packed, self._lock, self._warn = form.inner, scaling.packed, lock, warn
        self._serves = form.width > 0 and scaling.dtype in ("float32", "float64")
        self._dtype = np.dtype(scaling.dtype if self._serves else None)
        self._known: dict[Any, _Binding] = {}
        self._last: _Binding = (), None, None, False, 1.0

    def _bind(self, x: np.ndarray) -> _Binding | None:
        if not (self._serves and x.ndim and len(x) and x.shape[1:] == self._sample):
            return None
        rows, (width, features, _) = len(x), self._form
        is_small = rows < (_MANY_ROWS if width < LANES else kernels.SPLIT_VALUES // width)
        is_alone = width >= LANES and get_num_threads() == 1
        if x.dtype not in _STEP_DTYPES or not (is_small or is_alone):
            return None
        itemsize = max(x.itemsize, self._dtype.itemsize)
        lean = width == features and kernels.suits_columns(rows, width, itemsize)
        code, fade = _compiled(lean, x.dtype, self._dtype), self._fade(rows)
        binding = x.shape, x.dtype, code, lean, fade
        if is_small:  # the number of threads may change
            self._last = self._known[x.shape, x.dtype] = binding
        return binding

    def _fade(self, samples: int) -> float:
        return self._decay.fade(samples) if self._decay else 1.0

    def run(
        self, batch: Any, learn: bool, jobs: list[Job] | None = None, fade: float | None = None
    ) -> Array | None:
        x = batch if type(batch) is _ndarray else host_view(batch)
        if x is None:
            return None
        if not x.flags.carray:
            if x.size > _CHUNK_VALUES:
                return None
            x = x.copy()  # Gymnasium's own vector envs give their state transposed
        shape, dtype, code, lean, usual_fade = self._last
        if x.shape != shape or x.dtype is not dtype:
            if not (binding := self._known.get((x.shape, x.dtype)) or self._bind(x)):
                return None
            shape, dtype, code, lean, usual_fade = binding
        rows = out = _empty(shape, self._dtype)
        result = out if x is batch else same_kind(out, batch)
        if len(shape) != 2:
            x, rows = x.reshape(shape[0], -1), out.reshape(shape[0], -1)
        if not lean and learn and jobs is None:
            with self._lock:  # which a kernel that keeps the GIL can do without
                if code(x, rows, self._table.write(), self._inner, self._packed, usual_fade):
                    self._warn()
            return result
        table = self._table.writable
        if table is None:
            table = self._table.write() if learn else self._table.read()
        if fade is None:
            fade = usual_fade if learn else -1.0
        if jobs is not None:
            jobs.append(partial(code, x, rows, table, self._inner, self._packed, fade))
        elif code(x, rows, table, self._inner, self._packed, fade):
            self._warn()
        return result

    def run_with_finals(
        self, batch: Any, finals: Any, mask: Array | None, jobs: list[Job]
    ) -> tuple[Array, Array] | None:
        # Two updates are as good as one if only the first fades.
        later: list[Job] = []
        result = self.run(batch, True, later, 1.0) if mask is None else None
        if result is None or (last := self.run(finals, False, later)) is None:
            return None
        self.run(finals, True, jobs, self._fade(len(result) + len(last)))
        jobs += later
        return result, last
