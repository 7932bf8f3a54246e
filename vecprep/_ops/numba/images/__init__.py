"""Image transforms on the CPU: a stage's function over bytes, run on arrays of any strides."""

import sys
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache, partial
from typing import Any

import numpy as np

from vecprep._arrays.backend import Array, to_numpy
from vecprep._ops.contract import ImageSteps
from vecprep._ops.numba.images import colors, floats, geometry
from vecprep._ops.numba.images.draws import draw
from vecprep._ops.numba.images.moves import EVERY_SAMPLE, StageFunction, is_chosen
from vecprep._ops.numba.jit import kernel
from vecprep._ops.stage import RECOLORS, Stage
from vecprep._ops.threads import is_worth_splitting, split

_IN_PLACE = {"copy", "cutout", "grayscale", "intensity", "jitter", "chain", "choice"}
_SCRATCH_SHARE = 0.05  # of the output's size
_MAX_SCRATCH_BYTES = 1 << 18  # stays in the CPU's cache
_BYTE = np.dtype(np.uint8)


def bind(
    stages: Sequence[Stage], rules: Mapping[Any, np.ndarray], images: Sequence[Array]
) -> ImageSteps:
    return ImageSteps(partial(draw, rules, len(images[0])), list(map(make_apply, stages)), None)


@lru_cache(maxsize=256)  # each new batch size is bound anew
def make_apply(stage: Stage) -> Callable[..., Array]:
    """Return the function that transforms one leaf, an array or a CPU tensor."""
    function, shape = _function_of(stage, 0), stage.result.shape
    work = _cost_of(stage) * stage.result.nbytes
    axis, other = stage.layout.channel_sides
    is_bfloat16 = stage.result.dtype == "bfloat16"
    dtype = np.dtype(floats.BITS["bfloat16"] if is_bfloat16 else stage.result.dtype)

    def apply(images: Array, drawn: Array, out: Array | None, as_bits: bool = False) -> Array:
        if not isinstance(images, np.ndarray):
            torch = sys.modules["torch"]
            if out is None:
                result = torch.from_numpy(apply(images.numpy(), drawn, None, True))
                return result.view(torch.bfloat16) if is_bfloat16 else result
            memory = out.view(torch.int16) if is_bfloat16 else out
            apply(images.numpy(), drawn, memory.numpy(), True)
            torch.autograd.graph.increment_version(out)  # lets autograd notice the write
            return out
        if is_bfloat16 and not as_bits:
            raise TypeError("NumPy has no bfloat16: pass tensors, or give ToFloat another dtype")
        if not images.flags.c_contiguous and stage.result.channel_axis == axis:
            moved = np.moveaxis(images, axis, other)
            if moved.flags.c_contiguous:
                target = None if out is None else np.moveaxis(out, axis, other)
                result = make_apply(stage.transposed())(moved, drawn, target, True)
                return np.moveaxis(result, other, axis) if out is None else out
        count = len(images)
        if out is None:
            out = np.empty((count, *shape), dtype)
        if is_worth_splitting(work * count):
            split(_run_range, count, work * count, function, images, out, to_numpy(drawn))
        elif count:
            _run(function, images, out, to_numpy(drawn))
        return out

    return apply


def _run(function: StageFunction, images: np.ndarray, out: np.ndarray, drawn: np.ndarray) -> None:
    """Transform a batch that is not empty. Strided memory is copied, a few samples at a time."""
    if images.flags.c_contiguous and out.flags.c_contiguous:
        function(_as_bytes(images), _as_bytes(out), drawn, EVERY_SAMPLE)
        return
    scratch_bytes = sum(array[0].nbytes for array in (images, out) if not array.flags.c_contiguous)
    length = _chunk_length(out, scratch_bytes)
    for start in range(0, len(images), length):
        part = slice(start, start + length)
        _run_strided(function, images[part], out[part], drawn[part])


def _run_strided(function: StageFunction, images: Array, out: Array, drawn: Array) -> None:
    target = out if out.flags.c_contiguous else np.empty(out.shape, out.dtype)
    _run(function, np.ascontiguousarray(images), target, drawn)
    if target is not out:
        out[...] = target


def _run_range(
    function: StageFunction, images: Array, out: Array, drawn: Array, start: int, stop: int
) -> None:
    _run(function, images[start:stop], out[start:stop], drawn[start:stop])


def _as_bytes(array: np.ndarray) -> np.ndarray:
    rows = array.reshape(len(array), -1)
    return rows if rows.dtype is _BYTE else rows.view(_BYTE)


def _chunk_length(target: np.ndarray, scratch_bytes: int) -> int:
    """Return how many samples to take at a time if each needs this much scratch memory."""
    return max(1, int(min(target.nbytes * _SCRATCH_SHARE, _MAX_SCRATCH_BYTES)) // scratch_bytes)


def _function_of(stage: Stage, column: int) -> StageFunction:
    """Return the function of a stage whose parameters begin at `column`."""
    if stage.parts:
        return _chain(stage, column) if stage.kind == "chain" else _choice(stage, column)
    if stage.kind == "convert":
        return floats.function_of(stage)
    return (colors if stage.kind in RECOLORS else geometry).function_of(stage, column)


def _cost_of(stage: Stage) -> int:
    """Estimate how long a stage takes, as a multiple of copying its result."""
    if not stage.parts:
        return 8 if stage.kind in ("jitter", "convolve") else 1
    return sum(map(_cost_of, stage.parts)) // (len(stage.parts) if stage.kind == "choice" else 1)


def _works_in_place(stage: Stage) -> bool:
    return stage.kind in _IN_PLACE and all(map(_works_in_place, stage.parts))


def _chain(stage: Stage, column: int) -> StageFunction:
    # Each part reads one buffer and writes the same or the next: source, scratch, target.
    functions: list[tuple[StageFunction, int, int]] = []
    sizes: list[int] = []
    for part, columns in stage.placed(column):
        reads = len(sizes)
        if not (functions and _works_in_place(part)):
            sizes.append(part.result.nbytes)
        functions.append((_function_of(part, columns.start), reads, len(sizes)))
    scratch_sizes = sizes[:-1]

    def run_all(buffers: Sequence[np.ndarray], drawn: np.ndarray, chosen: Any) -> None:
        for function, reads, writes in functions:
            function(buffers[reads], buffers[writes], drawn, chosen)

    def function(source: np.ndarray, target: np.ndarray, drawn: np.ndarray, chosen: Any) -> None:
        if not scratch_sizes:
            run_all((source, target), drawn, chosen)
            return
        length = _chunk_length(target, sum(scratch_sizes))
        scratch = [np.empty((length, size), np.uint8) for size in scratch_sizes]
        for start in range(0, len(source), length):
            part = slice(start, start + length)
            if part.stop > len(source):
                scratch = [buffer[: len(source) - start] for buffer in scratch]
            run_all((source[part], *scratch, target[part]), drawn[part], chosen[part])

    return function


def _choice(stage: Stage, column: int) -> StageFunction:
    choices = [_function_of(part, columns.start) for part, columns in stage.placed(column)]

    def function(source: np.ndarray, target: np.ndarray, drawn: np.ndarray, chosen: Any) -> None:
        flags = np.zeros((len(choices), len(source)), np.bool_)
        _sort_samples(drawn, column, chosen, flags)
        for index, choice in enumerate(choices):
            choice(source, target, drawn, flags[index])

    return function


@kernel
def _sort_samples(drawn: np.ndarray, column: int, chosen: np.ndarray, flags: np.ndarray) -> None:
    for sample in range(len(drawn)):
        flags[int(drawn[sample, column]), sample] = is_chosen(chosen, sample)
