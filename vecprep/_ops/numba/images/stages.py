"""A stage as a function over bytes, and how to run it on arrays of any strides."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from vecprep._arrays.layout import Layout
from vecprep._ops.numba.images.moves import is_chosen

StageFunction: TypeAlias = Callable[[np.ndarray, np.ndarray, np.ndarray, np.ndarray], None]
"""`function(source, target, drawn, chosen)` transforms the chosen samples on the calling thread.

`source` and `target` are C-contiguous `[sample, byte]`. `chosen` has a flag for each sample.
"""

EVERY_SAMPLE = np.empty(0, np.bool_)
"""Stands for flags that are all True, however it is sliced."""

_SCRATCH_SHARE = 0.05  # of the output's size
_MAX_SCRATCH_BYTES = 1 << 18  # stays in the CPU's cache
_BYTE = np.dtype(np.uint8)


def chunk_length(target: np.ndarray, scratch_bytes: int) -> int:
    """Return how many samples to take at a time if each needs this much scratch memory."""
    return max(1, int(min(target.nbytes * _SCRATCH_SHARE, _MAX_SCRATCH_BYTES)) // scratch_bytes)


def chunks(count: int, length: int) -> Iterator[slice]:
    """Cut `range(count)` into slices of at most `length`."""
    return (slice(start, start + length) for start in range(0, count, length))


def run(function: StageFunction, images: np.ndarray, out: np.ndarray, drawn: np.ndarray) -> None:
    """Transform a batch that is not empty into `out`."""
    if images.flags.c_contiguous and out.flags.c_contiguous:
        function(_as_bytes(images), _as_bytes(out), drawn, EVERY_SAMPLE)
        return
    scratch_bytes = sum(array[0].nbytes for array in (images, out) if not array.flags.c_contiguous)
    for part in chunks(len(images), chunk_length(out, scratch_bytes)):
        _run_strided(function, images[part], out[part], drawn[part])


def run_part(
    function: StageFunction,
    images: np.ndarray,
    out: np.ndarray,
    drawn: np.ndarray,
    start: int,
    stop: int,
) -> None:
    """Do one thread's share of `run`."""
    run(function, images[start:stop], out[start:stop], drawn[start:stop])


def _run_strided(
    function: StageFunction, images: np.ndarray, out: np.ndarray, drawn: np.ndarray
) -> None:
    target = out if out.flags.c_contiguous else np.empty(out.shape, out.dtype)
    function(_as_bytes(np.ascontiguousarray(images)), _as_bytes(target), drawn, EVERY_SAMPLE)
    if target is not out:
        out[...] = target


def _as_bytes(array: np.ndarray) -> np.ndarray:
    rows = array.reshape(len(array), -1)
    return rows if rows.dtype is _BYTE else rows.view(_BYTE)


def on_frames(layout: Layout, column: int, kernel: Any, *settings: Any) -> StageFunction:
    """Wrap a kernel that sees a sample as RGB frames."""
    frames = layout.planes * layout.depth // 3
    function = partial(kernel, *settings, frames, *layout.size, layout.depth, column)
    return on_numbers(layout, function)


def on_numbers(layout: Layout, function: StageFunction) -> StageFunction:
    """Wrap a function over uint8, float32 or float64 as one over bytes."""

    def on_floats(source: np.ndarray, target: np.ndarray, drawn: np.ndarray, chosen: Any) -> None:
        source, target = source.view(layout.dtype), target.view(layout.dtype)
        if layout.itemsize > 2:
            function(source, target, drawn, chosen)
            return
        wide, result = np.empty((2, 1, source.shape[1]), np.float32)  # Numba has no float16
        for sample in range(len(source)):
            if is_chosen(chosen, sample):
                wide[0] = source[sample]
                function(wide, result, drawn[sample : sample + 1], EVERY_SAMPLE)
                target[sample] = result[0]

    return function if layout.dtype == "uint8" else on_floats
