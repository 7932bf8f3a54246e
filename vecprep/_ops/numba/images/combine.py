"""Making the function of a stage, chains and choices included."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from vecprep._ops.numba.images.convolve import convolve
from vecprep._ops.numba.images.cutout import cutout
from vecprep._ops.numba.images.jitter import jitter
from vecprep._ops.numba.images.moves import is_chosen
from vecprep._ops.numba.images.shades import grayscale, intensity
from vecprep._ops.numba.images.stages import StageFunction, chunk_length, chunks
from vecprep._ops.numba.images.turn import copy, flip, rotate
from vecprep._ops.numba.images.window import window
from vecprep._ops.numba.jit import kernel
from vecprep._ops.stage import Stage

_IN_PLACE = {"copy", "cutout", "grayscale", "intensity", "jitter", "chain", "choice"}


def function_of(stage: Stage, column: int) -> StageFunction:
    """Return the function of a stage whose parameters begin at `column`."""
    return _MAKERS[stage.kind](stage, column)


def cost_of(stage: Stage) -> int:
    """Estimate how long a stage takes, as a multiple of copying its result."""
    if not stage.parts:
        return 8 if stage.kind in ("jitter", "convolve") else 1
    return sum(map(cost_of, stage.parts)) // (len(stage.parts) if stage.kind == "choice" else 1)


def _works_in_place(stage: Stage) -> bool:
    return stage.kind in _IN_PLACE and all(map(_works_in_place, stage.parts))


def chain(stage: Stage, column: int) -> StageFunction:
    # Each part reads one buffer and writes the same or the next: source, scratch, target.
    functions: list[tuple[StageFunction, int, int]] = []
    sizes: list[int] = []
    for part, columns in stage.placed(column):
        reads = len(sizes)
        if not (functions and _works_in_place(part)):
            sizes.append(part.result.nbytes)
        functions.append((function_of(part, columns.start), reads, len(sizes)))
    scratch_sizes = sizes[:-1]

    def run_parts(buffers: Sequence[np.ndarray], drawn: np.ndarray, chosen: Any) -> None:
        for function, reads, writes in functions:
            function(buffers[reads], buffers[writes], drawn, chosen)

    def function(source: np.ndarray, target: np.ndarray, drawn: np.ndarray, chosen: Any) -> None:
        if not scratch_sizes:
            run_parts((source, target), drawn, chosen)
            return
        length = chunk_length(target, sum(scratch_sizes))
        scratch = [np.empty((length, size), np.uint8) for size in scratch_sizes]
        for part in chunks(len(source), length):
            if part.stop > len(source):
                scratch = [buffer[: len(source) - part.start] for buffer in scratch]
            run_parts((source[part], *scratch, target[part]), drawn[part], chosen[part])

    return function


def choice(stage: Stage, column: int) -> StageFunction:
    choices = [function_of(part, columns.start) for part, columns in stage.placed(column)]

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


_EXACT = (chain, choice, copy, window, flip, rotate, cutout)
_MAKERS = {make.__name__: make for make in (*_EXACT, grayscale, intensity, jitter, convolve)}
