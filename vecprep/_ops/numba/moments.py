"""Moments on the host: shaping arrays for the kernels, and splitting large ones over threads."""

import math
import sys
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from vecprep._arrays.backend import Array, is_tensor, same_kind, to_numpy
from vecprep._ops.binding import BoundStep
from vecprep._ops.normalization import (
    Leaf,
    LeafStep,
    Normalization,
    Part,
    Scaling,
    bind_leaves,
    update_then_apply,
)
from vecprep._ops.numba import moment_kernels as kernels
from vecprep._ops.numba.moment_steps import CHUNK_VALUES, MANY_ROWS, bind_one_kernel
from vecprep._ops.numba.simd import LANES
from vecprep._ops.table import MOMENT_ROWS, SKIPPED, WEIGHT, FeatureLayout, empty_table
from vecprep._ops.threads import split
from vecprep._persistence.interrupts import Commit

_ALL_ROWS, _NO_DECAY = np.empty(0, np.intp), np.ones(1)
_CHUNK_ROWS = 8


def _kernel_dtype(dtype: np.dtype) -> np.dtype:
    """Return the nearest dtype that kernels can read."""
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
    step = max(1, max(CHUNK_VALUES, _CHUNK_ROWS * width) * len(array) // array.size)
    yield from (slice(start, start + step) for start in range(0, len(array), step))


def _rows(array: np.ndarray, width: int) -> np.ndarray:
    return np.require(array, _kernel_dtype(array.dtype), ("C", "A")).reshape(-1, width)


def _widen(rows: np.ndarray) -> list[np.ndarray]:
    """Join rows that are narrower than a vector into wide ones; the rest make one more row."""
    length, width = rows.shape
    if width >= LANES or length < MANY_ROWS:
        return [rows]
    whole = length - length % (2 * LANES)
    parts = [rows[:whole].reshape(-1, 2 * LANES * width), rows[whole:].reshape(1, -1)]
    return [part for part in parts if part.size]


def update(leaf: Leaf, parts: Sequence[Part], learns: bool = True) -> Commit:
    """Measure batches of any dtype and strides, and return the commit that adds them."""
    table, _, layout, decay = leaf
    found = _measure_chunks(parts, layout)
    moments, joined = next(found, None), None
    if moments is None or not learns:
        return lambda: False
    for more in found:
        if joined is None:
            joined = empty_table(layout.features)
            kernels.absorb(joined, moments, _NO_DECAY)
        kernels.absorb(moments := joined, more, _NO_DECAY)
    factors = _NO_DECAY
    if decay is not None:
        samples = moments[WEIGHT, : layout.features + 1] + moments[SKIPPED, : layout.features + 1]
        samples[:-1] /= layout.values_per_feature() or 1
        factors = decay.factor(samples)
    if table.order.is_captured:  # a CUDA graph must see the change at once
        skipped = kernels.absorb(new := table.read().copy(), moments, factors)
        return lambda: (table.assign(new), skipped)[1]  # type: ignore[func-returns-value]
    return partial(kernels.absorb, table.write(), moments, factors)


def _measure_chunks(parts: Sequence[Part], layout: FeatureLayout) -> Iterator[np.ndarray]:
    for batch, mask in parts:
        array, flags = to_numpy(batch), None if mask is None else to_numpy(mask)
        by_value = flags is not None and flags.size * layout.width > array.size
        whole = _suits_kernels(array) and not by_value
        for chunk in [...] if whole else _chunks(array, layout.width):
            rows, own = _rows(array[chunk], layout.width), None if flags is None else flags[chunk]
            if own is None or own.any():
                yield (_measure_values if by_value else _measure_rows)(rows, own, layout)


def _measure_values(rows: np.ndarray, mask: Any, layout: FeatureLayout) -> np.ndarray:
    """Leave out the masked values as NaN, which then do not count as skipped."""
    taken = np.repeat(mask, rows.size // mask.size).reshape(rows.shape)
    offered = taken.any(1)
    moments = _measure_rows(np.where(taken, rows, np.float32(np.nan)), offered, layout)
    masked = ~taken[offered].reshape(-1, layout.features, layout.inner)
    moments[SKIPPED, : layout.features] -= masked.sum((0, 2))
    return moments


def _measure_rows(rows: np.ndarray, mask: Any, layout: FeatureLayout) -> np.ndarray:
    picked = _ALL_ROWS if mask is None else np.flatnonzero(mask)
    offered = len(picked) or len(rows)
    parts = _widen(rows) if mask is None else [rows]
    chunks = [(x, kernels.count_chunks(len(picked) or len(x), x.shape[1])) for x in parts]
    moments = np.empty((MOMENT_ROWS, sum(count * part.shape[1] for part, count in chunks) + 1))
    offset = 0
    for part, count in chunks:
        items, work = count * -(-part.shape[1] // LANES), 2 * part.size * offered // len(rows)
        split(kernels.measure, items, work, part, picked, moments, offset, count)
        offset += count * part.shape[1]
    kernels.fold(moments, layout.features, layout.inner, float(offered))
    return moments


def apply(x: Array, leaf: Leaf, scaling: Scaling, out: Any, inverse: bool) -> Array:
    """Normalise a batch of any dtype and strides, or do the inverse."""
    if scaling.dtype == "bfloat16":  # NumPy cannot view it
        wide = same_kind(_fill(np.empty(x.shape, np.float32), x, leaf, scaling, inverse), x)
        return wide.bfloat16() if out is None else out.copy_(wide)
    if out is None:
        return same_kind(_fill(np.empty(x.shape, scaling.dtype), x, leaf, scaling, inverse), x)
    _fill(to_numpy(out), x, leaf, scaling, inverse)
    if is_tensor(out):  # autograd must notice if it had saved the old values
        sys.modules["torch"].autograd.graph.increment_version(out)
    return out


def _fill(out: np.ndarray, x: Array, leaf: Leaf, scaling: Scaling, inverse: bool) -> np.ndarray:
    if not out.size:
        return out
    array, values, layout = to_numpy(x), leaf.table.read(), leaf.layout
    limit, direct = math.inf if inverse else scaling.limit, _suits_kernels(out)
    for chunk in [...] if direct and _suits_kernels(array) else _chunks(array, layout.width):
        rows = _rows(array[chunk], layout.width)
        result = out[chunk] if direct else np.empty(out[chunk].shape, _kernel_dtype(out.dtype))
        target = result.reshape(rows.shape)
        terms = kernels.coefficients(rows, target, values, layout.inner, scaling.packed, inverse)
        split(kernels.apply, len(rows), target.nbytes, rows, target, terms, limit)
        if not direct:
            out[chunk] = result
    return out


def bind(state: Normalization, batch: Any, mask: Any, out: Any, finals: Any) -> BoundStep:
    is_plain = "" in state.leaves and finals is None and not (state.learns and state.check_finite)
    if is_plain and (step := bind_one_kernel(state, state.leaves[""], batch, mask, out, None)):
        return step
    return bind_leaves(_bind_leaf, state, batch, mask, out, finals)


def _bind_leaf(state: Normalization, leaf: Leaf, *example: Any) -> LeafStep:
    step = bind_one_kernel(state, leaf, *example)
    return step or update_then_apply(update, apply, state, leaf, *example)
