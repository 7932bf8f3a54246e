"""Stages as constants of a kernel, and where in the input a pixel of their result comes from.

Chains and choices become one flat list, in which a stage lists the choices that it depends on.
A stage that a sample did not choose leaves its pixels where and as they are.
"""

from typing import Any

import triton
import triton.language as tl

from vecprep._ops.stage import RECOLORS, Stage
from vecprep._ops.triton.launch import Constants

MOVES = ("window", "flip", "cutout", "convert")
"""The kinds under which rows stay rows, and each channel is worked out by itself."""


def flatten(
    stage: Stage, column: int = 0, choices: tuple[Constants, ...] = ()
) -> list[dict[str, Any]]:
    """List the stages that change anything, in order. Height and width are the input's."""
    if stage.parts or stage.kind == "copy":
        flat = []
        for index, (part, columns) in enumerate(stage.placed(column)):
            own = (Constants(column=column, index=index),) if stage.kind == "choice" else ()
            flat += flatten(part, columns.start, choices + own)
        return flat
    sign, pad, repeats_edge = stage.settings if stage.kind == "window" else (0, 0, False)
    described = {
        "kind": stage.kind,
        "column": column,
        "height": stage.layout.height,
        "width": stage.layout.width,
        "choices": Constants(*choices),
        "settings": Constants(*stage.settings),
        "sign": sign,
        "pad": pad,
        "repeats_edge": repeats_edge,
        "paints": stage.kind == "cutout" or (stage.kind == "window" and not repeats_edge),
        "recolors": stage.kind in RECOLORS,
    }
    return [described]


@triton.jit
def is_chosen(drawn: tl.tensor, STAGE: tl.constexpr) -> tl.tensor:
    chosen = tl.full([], 1, tl.int1)
    for level in tl.static_range(STAGE("choices")("count")):
        choice = tl.load(drawn + STAGE("choices")(level)("column"))
        chosen = chosen & (choice == STAGE("choices")(level)("index"))
    return chosen


@triton.jit
def _whole(drawn: tl.tensor, STAGE: tl.constexpr, index: tl.tensor) -> tl.tensor:
    """Read a parameter as an integer, or as 0 if it is NaN or too large."""
    value = tl.load(drawn + STAGE("column") + index)
    return tl.where(tl.abs(value) <= 2**24, value, 0).to(tl.int32)


@triton.jit
def inside(index: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    return tl.minimum(tl.maximum(index, 0), SIZE - 1)


@triton.jit
def _step_back(y: tl.tensor, x: tl.tensor, drawn: tl.tensor, STAGE: tl.constexpr) -> Any:
    row, column = y, x
    if STAGE("kind") == "window":
        row = y + (_whole(drawn, STAGE, 0) * STAGE("sign") - STAGE("pad"))
        column = x + (_whole(drawn, STAGE, 1) * STAGE("sign") - STAGE("pad"))
        if STAGE("repeats_edge"):
            row, column = inside(row, STAGE("height")), inside(column, STAGE("width"))
    elif STAGE("kind") == "flip":
        column = tl.where(_whole(drawn, STAGE, 0) != 0, -x + (STAGE("width") - 1), x)
    elif STAGE("kind") == "rotate":
        turns, last = _whole(drawn, STAGE, 0), STAGE("width") - 1
        row, column = tl.where(turns % 2 == 1, x, y), tl.where(turns % 2 == 1, last - y, x)
        row = tl.where(turns >= 2, last - row, row)
        column = tl.where(turns >= 2, last - column, column)
    if STAGE("choices")("count") > 0:
        chosen = is_chosen(drawn, STAGE)
        row, column = tl.where(chosen, row, y), tl.where(chosen, column, x)
    return row, column


@triton.jit
def trace(
    y: tl.tensor,
    x: tl.tensor,
    drawn: tl.tensor,
    STAGES: tl.constexpr,
    START: tl.constexpr,
    STOP: tl.constexpr,
) -> Any:
    """Follow pixels back through the stages from `STOP` to `START`. They may end off the image."""
    for index in tl.static_range(STOP - 1, START - 1, -1):
        y, x = _step_back(y, x, drawn, STAGES(index))
    return y, x


@triton.jit
def covers(y: tl.tensor, x: tl.tensor, drawn: tl.tensor, STAGE: tl.constexpr) -> Any:
    """Flag rows and columns of a stage's result. A cutout paints where both flags are set.

    A window of zeros paints where either is.
    """
    if STAGE("kind") == "window":
        row, column = _step_back(y, x, drawn, STAGE)
        rows = (row < 0) | (row >= STAGE("height"))
        columns = (column < 0) | (column >= STAGE("width"))
    else:
        row, column = y - _whole(drawn, STAGE, 2), x - _whole(drawn, STAGE, 3)
        rows = (row >= 0) & (row < _whole(drawn, STAGE, 0))
        columns = (column >= 0) & (column < _whole(drawn, STAGE, 1))
    chosen = is_chosen(drawn, STAGE)
    return rows & chosen, columns & chosen


@triton.jit
def color_of(
    drawn: tl.tensor, STAGE: tl.constexpr, CHANNEL: tl.constexpr, DTYPE: tl.constexpr
) -> tl.tensor:
    """Return the red, green or blue that a stage paints."""
    if STAGE("kind") == "window":
        level = tl.zeros([], tl.float32)
    elif STAGE("settings")("count") > 0:
        level = tl.full([], STAGE("settings")(CHANNEL), tl.float64)
    elif tl.uint8 == DTYPE:
        level = _whole(drawn, STAGE, 4 + CHANNEL)
    elif tl.float64 == DTYPE:
        level = _whole(drawn, STAGE, 4 + CHANNEL).to(tl.float64) / 255
    else:
        level = _whole(drawn, STAGE, 4 + CHANNEL).to(tl.float32)
        level = tl.div_rn(level, tl.full([], 255, tl.float32))
    return level.to(DTYPE)


@triton.jit
def converted(values: tl.tensor, STAGES: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    """Return values as the target holds them, which only a last stage "convert" changes."""
    for index in tl.static_range(STAGES("count")):
        if STAGES(index)("kind") == "convert":
            values = _to_float(values, STAGES(index)("settings"), DTYPE)
    return values


@triton.jit
def _to_float(values: tl.tensor, SETTINGS: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    values = values.to(tl.float64 if SETTINGS(2) == "float64" else tl.float32)
    scale, shift = tl.full([], SETTINGS(0), values.dtype), tl.full([], SETTINGS(1), values.dtype)
    # A plain product would be fused with the sum, and so not be rounded as it is on the host.
    values = tl.fma(values, scale, tl.zeros_like(values)) + shift
    if tl.float64 != DTYPE:
        values = values.to(tl.float32)
    if tl.bfloat16 == DTYPE:  # to nearest, ties to even, where the interpreter would truncate
        bits = values.to(tl.uint32, bitcast=True)
        bits = tl.where(values == values, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16, 0x7FC0)
        values = bits.to(tl.uint16).to(DTYPE, bitcast=True)
    return values.to(DTYPE)
