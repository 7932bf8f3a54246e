"""Resizing images on the CPU, one row of the result at a time."""

import numpy as np

from vecprep._arrays.backend import Array, same_kind, to_numpy
from vecprep._arrays.formulas import Constants
from vecprep._ops.numba.jit import kernel
from vecprep._ops.threads import split

_COST = 4  # as a multiple of copying the images


def resize(images: Array, taps: Constants) -> Array:
    source = np.ascontiguousarray(to_numpy(images))
    rows, _, columns, _ = taps.arrays
    target = np.empty((len(source), rows.shape[1], columns.shape[1]), np.uint8)
    split(_resize, len(source), _COST * source.nbytes, source, target, *taps.arrays)
    return same_kind(target, images)


@kernel
def _resize(
    source: np.ndarray,
    target: np.ndarray,
    rows: np.ndarray,
    row_weights: np.ndarray,
    columns: np.ndarray,
    column_weights: np.ndarray,
    start: int,
    stop: int,
) -> None:
    blended, sums = np.empty(source.shape[2], np.float32), np.empty(target.shape[2], np.float32)
    for image in range(start, stop):
        for y in range(target.shape[1]):
            blended[:], sums[:] = 0, 0.5  # the half rounds to the nearest level
            for tap in range(len(rows)):
                row, weight = source[image, rows[tap, y]], row_weights[tap, y]
                for x in range(len(row)):
                    blended[x] += weight * np.float32(row[x])
            for tap in range(len(columns)):
                for x in range(len(sums)):  # an unsigned index needs no test for its sign
                    sums[x] += column_weights[tap, x] * blended[np.uint64(columns[tap, x])]
            for x in range(len(sums)):
                target[image, y, x] = np.int32(sums[x])
