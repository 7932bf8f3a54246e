"""The host path: shaping arrays for the kernels, and splitting large ones over threads."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from vecprep._ops.numba.simd import LANES
from vecprep._ops.numba.threads import split
from vecprep._ops.table import MOMENT_ROWS, empty_table
from vecprep.stats import _kernels
from vecprep.stats._scaling import Scaling

_MANY_ROWS = 256
_ALL_ROWS = np.empty(0, np.intp)
_CHUNK_VALUES, _CHUNK_ROWS = 1 << 14, 8

Part = tuple[np.ndarray, np.ndarray | None]
"""Samples, and perhaps a flag for each."""


def rows_for_one_kernel(width: int) -> int:
    """Give the length from which a batch is better served by wider rows or by threads."""
    return _MANY_ROWS if width < LANES else _kernels.SPLIT_VALUES // width


def _kernel_dtype(dtype: np.dtype) -> np.dtype:
    """Give the nearest dtype that kernels can read."""
    if dtype.kind == "f" and dtype.itemsize not in (4, 8):
        return np.dtype(np.float32 if dtype.itemsize < 4 else np.float64)
    return np.dtype(np.uint8) if dtype.kind == "b" else dtype.newbyteorder("=")


def _suits_kernels(array: np.ndarray) -> bool:
    return (
        array.flags.c_contiguous
        and array.flags.aligned
        and array.dtype == _kernel_dtype(array.dtype)
    )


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


def measure(parts: Iterable[Part], width: int, features: int, inner: int) -> np.ndarray | None:
    """Give the moments of all flagged samples in the leading columns, or None if there is none."""
    total = joined = None
    for array, mask in parts:
        for chunk in [...] if _suits_kernels(array) else _chunks(array, width):
            flags = None if mask is None else mask[chunk]
            moments = _measure_rows(_rows(array[chunk], width), flags, features, inner)
            if total is None:
                total = moments
            elif moments is not None:
                if joined is None:
                    joined = empty_table(features)
                    _kernels.absorb(joined, total, 1.0)
                _kernels.absorb(joined, moments, 1.0)
    return total if joined is None else joined


def _measure_rows(
    rows: np.ndarray, mask: np.ndarray | None, features: int, inner: int
) -> np.ndarray | None:
    picked = _ALL_ROWS if mask is None else np.flatnonzero(mask)
    offered = len(rows) if mask is None else len(picked)
    if not offered:
        return None
    parts = _widen(rows) if mask is None else [rows]
    pieces = [
        (part, _kernels.count_pieces(len(picked) or len(part), part.shape[1])) for part in parts
    ]
    moments = np.empty((MOMENT_ROWS, sum(count * part.shape[1] for part, count in pieces) + 1))
    offset = 0
    for part, count in pieces:
        items, work = count * -(-part.shape[1] // LANES), 2 * part.size * offered // len(rows)
        split(_kernels.measure, items, work, part, picked, moments, offset, count)
        offset += count * part.shape[1]
    _kernels.fold(moments, features, inner, float(offered))
    return moments


def apply(
    array: np.ndarray,
    out: np.ndarray,
    width: int,
    table: np.ndarray,
    inner: int,
    scaling: Scaling,
    inverse: bool,
) -> None:
    """Normalise a batch that is not empty into `out`, or do the inverse."""
    limit, direct = np.inf if inverse else scaling.limit, _suits_kernels(out)
    for chunk in [...] if direct and _suits_kernels(array) else _chunks(array, width):
        rows = _rows(array[chunk], width)
        result = out[chunk] if direct else np.empty(out[chunk].shape, _kernel_dtype(out.dtype))
        target = result.reshape(rows.shape)
        terms = _kernels.coefficients(rows, target, table, inner, scaling.packed, inverse)
        split(_kernels.apply, len(rows), target.nbytes, rows, target, terms, limit)
        if not direct:
            out[chunk] = result
