"""The step of any stage, chains and choices included."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from vecprep._ops.numba.images.convolve import convolve
from vecprep._ops.numba.images.cutout import cutout
from vecprep._ops.numba.images.jitter import jitter
from vecprep._ops.numba.images.moves import is_chosen
from vecprep._ops.numba.images.shades import grayscale, intensity
from vecprep._ops.numba.images.steps import Step, chunk_length, chunks
from vecprep._ops.numba.images.turn import copy, flip, rotate
from vecprep._ops.numba.images.window import window
from vecprep._ops.numba.jit import kernel
from vecprep._ops.stage import Stage

_IN_PLACE = {"copy", "cutout", "grayscale", "intensity", "jitter", "chain", "choice"}


def step_of(stage: Stage, column: int) -> Step:
    """Give the step of a stage whose parameters begin at `column`."""
    return _STEPS[stage.kind](stage, column)


def cost_of(stage: Stage) -> int:
    """Give the time of a stage's step, in plain copies."""
    if not stage.parts:
        return 8 if stage.kind in ("jitter", "convolve") else 1
    return sum(map(cost_of, stage.parts)) // (len(stage.parts) if stage.kind == "choice" else 1)


def _works_in_place(stage: Stage) -> bool:
    return stage.kind in _IN_PLACE and all(map(_works_in_place, stage.parts))


def chain(stage: Stage, column: int) -> Step:
    # Each part reads one buffer and writes the same or the next: source, scratch, target.
    steps: list[tuple[Step, int, int]] = []
    sizes: list[int] = []
    for part, columns in stage.placed(column):
        reads = len(sizes)
        if not (steps and _works_in_place(part)):
            sizes.append(part.result.nbytes)
        steps.append((step_of(part, columns.start), reads, len(sizes)))
    scratch_sizes = sizes[:-1]

    def run_steps(buffers: Sequence[np.ndarray], table: np.ndarray, chosen: Any) -> None:
        for step, reads, writes in steps:
            step(buffers[reads], buffers[writes], table, chosen)

    def step(source: np.ndarray, target: np.ndarray, table: np.ndarray, chosen: Any) -> None:
        if not scratch_sizes:
            run_steps((source, target), table, chosen)
            return
        length = chunk_length(target, sum(scratch_sizes))
        scratch = [np.empty((length, size), np.uint8) for size in scratch_sizes]
        for part in chunks(len(source), length):
            if part.stop > len(source):
                scratch = [buffer[: len(source) - part.start] for buffer in scratch]
            run_steps((source[part], *scratch, target[part]), table[part], chosen[part])

    return step


def choice(stage: Stage, column: int) -> Step:
    choices = [step_of(part, columns.start) for part, columns in stage.placed(column)]

    def step(source: np.ndarray, target: np.ndarray, table: np.ndarray, chosen: Any) -> None:
        flags = np.zeros((len(choices), len(source)), np.bool_)
        _sort_samples(table, column, chosen, flags)
        for index, choice in enumerate(choices):
            choice(source, target, table, flags[index])

    return step


@kernel
def _sort_samples(table: np.ndarray, column: int, chosen: np.ndarray, flags: np.ndarray) -> None:
    for sample in range(len(table)):
        flags[int(table[sample, column]), sample] = is_chosen(chosen, sample)


_MOVES = (chain, choice, copy, window, flip, rotate, cutout)
_STEPS = {step.__name__: step for step in (*_MOVES, grayscale, intensity, jitter, convolve)}
