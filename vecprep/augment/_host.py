"""Running a transform's kernels over arrays, whatever their strides."""

from collections.abc import Callable, Iterator
from typing import TypeAlias

import numpy as np

from vecprep._ops.numba.threads import is_worth_splitting, split

Step: TypeAlias = Callable[[np.ndarray, np.ndarray, np.ndarray, np.ndarray], None]
"""`step(source, target, table, chosen)` transforms the chosen samples on the calling thread.

`source` and `target` are C-contiguous `[sample, byte]`. `chosen` has a flag for each sample.
"""

EVERY_SAMPLE = np.empty(0, np.bool_)
"""Stands for flags that are all True, however it is sliced."""

_SCRATCH_SHARE = 0.05  # of the output's size
_MAX_SCRATCH_BYTES = 1 << 18  # stays in the CPU's cache


def chunk_length(target: np.ndarray, scratch_bytes: int) -> int:
    """Give how many samples to take at a time if each needs this much scratch memory."""
    return max(1, int(min(target.nbytes * _SCRATCH_SHARE, _MAX_SCRATCH_BYTES)) // scratch_bytes)


def chunks(count: int, length: int) -> Iterator[slice]:
    """Cut `range(count)` into slices of at most `length`."""
    return (slice(start, start + length) for start in range(0, count, length))


def run(step: Step, work: int, images: np.ndarray, out: np.ndarray, table: np.ndarray) -> None:
    """Transform a batch that is not empty into `out`; `work` is the cost of one sample."""
    count = len(images)
    if is_worth_splitting(work * count):
        split(_run_part, count, work * count, step, images, out, table)
    else:
        _run(step, images, out, table)


def _run_part(
    step: Step, images: np.ndarray, out: np.ndarray, table: np.ndarray, start: int, stop: int
) -> None:
    _run(step, images[start:stop], out[start:stop], table[start:stop])


def _run(step: Step, images: np.ndarray, out: np.ndarray, table: np.ndarray) -> None:
    if images.flags.c_contiguous and out.flags.c_contiguous:
        step(_as_bytes(images), _as_bytes(out), table, EVERY_SAMPLE)
        return
    scratch_bytes = sum(array[0].nbytes for array in (images, out) if not array.flags.c_contiguous)
    for part in chunks(len(images), chunk_length(out, scratch_bytes)):
        _run_strided(step, images[part], out[part], table[part])


def _run_strided(step: Step, images: np.ndarray, out: np.ndarray, table: np.ndarray) -> None:
    target = out if out.flags.c_contiguous else np.empty(out.shape, out.dtype)
    step(_as_bytes(np.ascontiguousarray(images)), _as_bytes(target), table, EVERY_SAMPLE)
    if target is not out:
        out[...] = target


_BYTE = np.dtype(np.uint8)


def _as_bytes(array: np.ndarray) -> np.ndarray:
    rows = array.reshape(len(array), -1)
    return rows if rows.dtype is _BYTE else rows.view(_BYTE)
