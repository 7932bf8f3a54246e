"""The host path: shaping arrays for the kernels, and splitting large ones over threads."""

import numpy as np

from vecprep._batch.simd import LANES
from vecprep._batch.threads import split
from vecprep.stats import _kernels
from vecprep.stats._moments import MOMENT_ROWS
from vecprep.stats._scaling import Scaling

_ALL_ROWS = np.empty(0, np.intp)
MANY_ROWS = 256


def is_narrow(rows: int, width: int) -> bool:
    """Tell whether rows are too short to fill a vector, and many enough for that to matter."""
    return width < LANES and rows >= MANY_ROWS


def as_rows(array: np.ndarray, width: int, scratch: np.ndarray | None = None) -> np.ndarray:
    """View a batch as C-contiguous rows that kernels can read, converting it only if need be.

    A conversion goes into `scratch`, the output, where that holds the values exactly.
    """
    dtype = array.dtype
    if dtype.kind == "b":
        array = array.view(np.uint8)
    elif dtype.kind == "f" and dtype.itemsize not in (4, 8):
        dtype = np.dtype(np.float32 if dtype.itemsize < 4 else np.float64)
    readable = dtype.kind == "b" or (dtype == array.dtype and dtype.isnative)
    if not (readable and array.flags.c_contiguous and array.flags.aligned):
        exact = array.dtype.itemsize < 4 or array.dtype.kind == "f"
        if scratch is not None and exact and array.dtype.itemsize <= scratch.dtype.itemsize:
            scratch[...] = array
            array = scratch
        else:
            array = np.array(array, dtype.newbyteorder("=") if not readable else None, order="C")
    return array.reshape(-1, width)


def _widen(rows: np.ndarray) -> list[np.ndarray]:
    """Lay narrow rows side by side, with what is left over as one more row."""
    length, width = rows.shape
    if not is_narrow(length, width):
        return [rows]
    whole = length - length % (2 * LANES)
    parts = [rows[:whole].reshape(-1, 2 * LANES * width), rows[whole:].reshape(1, -1)]
    return [part for part in parts if part.size]


def measure(
    rows: np.ndarray, mask: np.ndarray | None, features: int, inner: int
) -> np.ndarray | None:
    """Give the moments of the masked rows in the leading columns, or None if there is no row."""
    picked = _ALL_ROWS if mask is None else np.flatnonzero(mask)
    offered = len(rows) if mask is None else len(picked)
    if not offered:
        return None
    parts = _widen(rows) if mask is None else [rows]
    moments = np.empty((MOMENT_ROWS, sum(part.shape[1] for part in parts) + 1))
    offset = 0
    for part in parts:
        vectors, work = -(-part.shape[1] // LANES), 2 * part.size * offered // len(rows)
        split(_kernels.measure, vectors, work, part, picked, moments, offset)
        offset += part.shape[1]
    _kernels.fold(moments, features, inner, float(offered))
    return moments


def apply(
    rows: np.ndarray,
    out: np.ndarray,
    table: np.ndarray,
    inner: int,
    scaling: Scaling,
    inverse: bool,
) -> None:
    """Normalise rows into `out`, or do the inverse."""
    limit = np.inf if inverse else scaling.limit
    for source, target in zip(_widen(rows), _widen(out), strict=True):
        terms = _kernels.coefficients(source, target, table, inner, scaling.packed, inverse)
        split(_kernels.apply, len(source), target.nbytes, source, target, terms, limit)
