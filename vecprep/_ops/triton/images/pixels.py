"""Any stages on images of any strides, pixel by pixel, with nothing written in between.

A pixel is traced back to the input, read, and then taken forward through the stages. A frame is
three channels, or one if the images are not RGB; then green and blue are never stored.
"""

from typing import Any

import triton
import triton.language as tl

from vecprep._ops.stage import BLUE_WEIGHT, RED_WEIGHT
from vecprep._ops.triton.images.stages import color_of, converted, covers, inside, is_chosen, trace

BLOCK = tl.constexpr(512)
_RED, _BLUE = map(tl.constexpr, (RED_WEIGHT, BLUE_WEIGHT))


@triton.jit
def map_pixels(
    source: tl.tensor,
    target: tl.tensor,
    drawn: tl.tensor,
    sums: tl.tensor,
    source_step: tl.tensor,
    target_step: tl.tensor,
    STAGES: tl.constexpr,
    SHAPE: tl.constexpr,
    SOURCE: tl.constexpr,
    TARGET: tl.constexpr,
) -> None:
    AREA: tl.constexpr = TARGET("height") * TARGET("width")
    TILES: tl.constexpr = (AREA + BLOCK - 1) // BLOCK
    frame, pixel = tl.program_id(0) // TILES, tl.program_id(0) % TILES * BLOCK + tl.arange(0, BLOCK)
    y, x = pixel // TARGET("width"), pixel % TARGET("width")
    drawn, sums = _of_frame(drawn, sums, frame, STAGES, SHAPE)
    source = _start(source, source_step, frame, SHAPE, SOURCE)
    red, green, blue = _result(source, drawn, sums, y, x, STAGES, STAGES("count"), SHAPE, SOURCE)
    target = _start(target, target_step, frame, SHAPE, TARGET)
    at = target + (y * TARGET("row") + x * TARGET("pixel"))
    DTYPE: tl.constexpr = target.dtype.element_ty
    tl.store(at, converted(red, STAGES, DTYPE), pixel < AREA)
    if SHAPE("colors") == 3:
        tl.store(at + TARGET("channel"), converted(green, STAGES, DTYPE), pixel < AREA)
        tl.store(at + 2 * TARGET("channel"), converted(blue, STAGES, DTYPE), pixel < AREA)


@triton.jit
def sum_grays(
    source: tl.tensor,
    drawn: tl.tensor,
    sums: tl.tensor,
    source_step: tl.tensor,
    STAGES: tl.constexpr,
    SHAPE: tl.constexpr,
    SOURCE: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    """Write partial sums of each frame's grey, whose mean the jitter at `INDEX` needs."""
    STAGE: tl.constexpr = STAGES(INDEX)
    AREA: tl.constexpr = STAGE("height") * STAGE("width")
    PARTS: tl.constexpr = SHAPE("parts")
    frame, part = tl.program_id(0) // PARTS, tl.program_id(0) % PARTS
    drawn, sums = _of_frame(drawn, sums, frame, STAGES, SHAPE)
    source = _start(source, source_step, frame, SHAPE, SOURCE)
    if is_chosen(drawn, STAGE):
        total = tl.zeros([BLOCK], sums.dtype.element_ty)
        for start in range(0, AREA, PARTS * BLOCK):
            pixel = start + part * BLOCK + tl.arange(0, BLOCK)
            y, x = pixel // STAGE("width"), pixel % STAGE("width")
            red, green, blue = _result(source, drawn, sums, y, x, STAGES, INDEX, SHAPE, SOURCE)
            brightness = tl.load(drawn + STAGE("column"))
            r, g, b = _blend(_wide(red), _wide(green), _wide(blue), brightness, 0, red.dtype)
            total += tl.where(pixel < AREA, _luma(r, g, b), 0)
        tl.store(sums + INDEX * PARTS + part, tl.sum(total))


@triton.jit
def _of_frame(
    drawn: tl.tensor, sums: tl.tensor, frame: tl.tensor, STAGES: tl.constexpr, SHAPE: tl.constexpr
) -> Any:
    SUMS: tl.constexpr = STAGES("count") * SHAPE("parts")
    sample = (frame // SHAPE("frames")).to(tl.int64)
    return drawn + sample * SHAPE("columns"), sums + frame.to(tl.int64) * SUMS


@triton.jit
def _start(
    images: tl.tensor, step: tl.tensor, frame: tl.tensor, SHAPE: tl.constexpr, IMAGES: tl.constexpr
) -> tl.tensor:
    sample, own = (frame // SHAPE("frames")).to(tl.int64), frame % SHAPE("frames")
    stack, channel = own // SHAPE("per_stack"), own % SHAPE("per_stack") * SHAPE("colors")
    return images + sample * step + (stack * IMAGES("stack") + channel * IMAGES("channel"))


@triton.jit
def _result(
    source: tl.tensor,
    drawn: tl.tensor,
    sums: tl.tensor,
    y: tl.tensor,
    x: tl.tensor,
    STAGES: tl.constexpr,
    STOP: tl.constexpr,
    SHAPE: tl.constexpr,
    SOURCE: tl.constexpr,
) -> Any:
    """Return pixels after the stages before `STOP`, of which one may be a convolution."""
    CONV: tl.constexpr = SHAPE("conv")
    if CONV < STOP:
        row, column = trace(y, x, drawn, STAGES, CONV + 1, STOP)
        if is_chosen(drawn, STAGES(CONV)):
            red, green, blue = _convolve(source, drawn, sums, row, column, STAGES, SHAPE, SOURCE)
        else:
            red, green, blue = _read(source, drawn, sums, row, column, STAGES, CONV, SHAPE, SOURCE)
        red, green, blue = _forward(
            red, green, blue, drawn, sums, y, x, STAGES, CONV + 1, STOP, SHAPE
        )
    else:
        red, green, blue = _read(source, drawn, sums, y, x, STAGES, STOP, SHAPE, SOURCE)
    return red, green, blue


@triton.jit
def _read(
    source: tl.tensor,
    drawn: tl.tensor,
    sums: tl.tensor,
    y: tl.tensor,
    x: tl.tensor,
    STAGES: tl.constexpr,
    STOP: tl.constexpr,
    SHAPE: tl.constexpr,
    SOURCE: tl.constexpr,
) -> Any:
    row, column = trace(y, x, drawn, STAGES, 0, STOP)
    row, column = inside(row, SOURCE("height")), inside(column, SOURCE("width"))
    at = source + (row * SOURCE("row") + column * SOURCE("pixel"))
    red = tl.load(at)
    green, blue = red, red
    if SHAPE("colors") == 3:
        green, blue = tl.load(at + SOURCE("channel")), tl.load(at + 2 * SOURCE("channel"))
    return _forward(red, green, blue, drawn, sums, y, x, STAGES, 0, STOP, SHAPE)


@triton.jit
def _convolve(
    source: tl.tensor,
    drawn: tl.tensor,
    sums: tl.tensor,
    y: tl.tensor,
    x: tl.tensor,
    STAGES: tl.constexpr,
    SHAPE: tl.constexpr,
    SOURCE: tl.constexpr,
) -> Any:
    STAGE: tl.constexpr = STAGES(SHAPE("conv"))
    SIDE: tl.constexpr = STAGE("settings")(0)
    TAPS: tl.constexpr = SIDE * SIDE
    DTYPE: tl.constexpr = source.dtype.element_ty
    GRAY: tl.constexpr = 127.5 if tl.uint8 == DTYPE else 0.5
    red = tl.full([BLOCK], GRAY, sums.dtype.element_ty)
    green, blue = red, red
    for down in range(SIDE):
        for across in range(SIDE):
            row, column = y + down - SIDE // 2, x + across - SIDE // 2
            is_on = (row >= 0) & (row < STAGE("height")) & (column >= 0) & (column < STAGE("width"))
            given = _read(source, drawn, sums, row, column, STAGES, SHAPE("conv"), SHAPE, SOURCE)
            for channel in tl.static_range(3):
                value = tl.where(is_on, given[channel].to(red.dtype) - GRAY, 0)
                weights = drawn + STAGE("column") + channel * TAPS + down * SIDE + across
                red += value * tl.load(weights)
                green += value * tl.load(weights + 3 * TAPS)
                blue += value * tl.load(weights + 6 * TAPS)
    red, green, blue = _blend(red, green, blue, 1, 0, DTYPE)
    return _narrow(red, DTYPE), _narrow(green, DTYPE), _narrow(blue, DTYPE)


@triton.jit
def _forward(
    red: tl.tensor,
    green: tl.tensor,
    blue: tl.tensor,
    drawn: tl.tensor,
    sums: tl.tensor,
    y: tl.tensor,
    x: tl.tensor,
    STAGES: tl.constexpr,
    START: tl.constexpr,
    STOP: tl.constexpr,
    SHAPE: tl.constexpr,
) -> Any:
    """Take values through stages, to the pixels `(y, x)` of the last one's result."""
    DTYPE: tl.constexpr = red.dtype
    PARTS: tl.constexpr = SHAPE("parts")
    for index in tl.static_range(START, STOP):
        if STAGES(index)("paints"):
            row, column = trace(y, x, drawn, STAGES, index + 1, STOP)
            rows, columns = covers(row, column, drawn, STAGES(index))
            painted = rows & columns if STAGES(index)("kind") == "cutout" else rows | columns
            red = tl.where(painted, color_of(drawn, STAGES(index), 0, DTYPE), red)
            green = tl.where(painted, color_of(drawn, STAGES(index), 1, DTYPE), green)
            blue = tl.where(painted, color_of(drawn, STAGES(index), 2, DTYPE), blue)
        elif STAGES(index)("recolors"):  # noqa: SIM102 - only this is known when compiling
            if is_chosen(drawn, STAGES(index)):
                own = sums + index * PARTS
                red, green, blue = _recolor(red, green, blue, drawn, own, STAGES(index), PARTS)
    return red, green, blue


@triton.jit
def _recolor(
    red: tl.tensor,
    green: tl.tensor,
    blue: tl.tensor,
    drawn: tl.tensor,
    sums: tl.tensor,
    STAGE: tl.constexpr,
    PARTS: tl.constexpr,
) -> Any:
    DTYPE: tl.constexpr = red.dtype
    own = drawn + STAGE("column")
    r, g, b, first = _wide(red), _wide(green), _wide(blue), tl.load(own)
    if STAGE("kind") == "jitter":
        contrast, saturation = tl.load(own + 1), tl.load(own + 2)
        mean = tl.sum(tl.load(sums + tl.arange(0, PARTS))) / (STAGE("height") * STAGE("width"))
        r, g, b = _blend(r, g, b, first, 0, DTYPE)
        r, g, b = _blend(r, g, b, contrast, (1 - contrast) * mean, DTYPE)
        r, g, b = _blend(r, g, b, saturation, (1 - saturation) * _luma(r, g, b), DTYPE)
        r, g, b = _shift_hue(r, g, b, tl.load(own + 3))
    elif STAGE("kind") == "intensity" and tl.uint8 == DTYPE:
        r, g, b = _blend(r, g, b, first, 0, DTYPE)
    elif STAGE("kind") == "intensity":
        r, g, b = r * first, g * first, b * first
    else:
        gray, is_on = _luma(r, g, b), first != 0
        r, g, b = tl.where(is_on, gray, r), tl.where(is_on, gray, g), tl.where(is_on, gray, b)
    return _narrow(r, DTYPE), _narrow(g, DTYPE), _narrow(b, DTYPE)


@triton.jit
def _shift_hue(red: tl.tensor, green: tl.tensor, blue: tl.tensor, turns: tl.tensor) -> Any:
    """See numba/images/colors.py."""
    most, least = tl.maximum(tl.maximum(red, green), blue), tl.minimum(tl.minimum(red, green), blue)
    chroma = most - least
    angle = tl.where(green == most, blue - red + 2 * chroma, red - green + 4 * chroma)
    angle = tl.where(red == most, green - blue, angle)
    return (
        _shifted(angle, most, least, 6 * turns + 2),
        _shifted(angle, most, least, 6 * turns),
        _shifted(angle, most, least, 6 * turns - 2),
    )


@triton.jit
def _shifted(angle: tl.tensor, most: tl.tensor, least: tl.tensor, sixths: tl.tensor) -> tl.tensor:
    chroma, offset = most - least, sixths - 6 * tl.floor(sixths / 6) - 5
    return _clip(most + chroma - tl.abs(tl.abs(angle + chroma * offset) - 3 * chroma), least, most)


@triton.jit
def _blend(
    red: tl.tensor,
    green: tl.tensor,
    blue: tl.tensor,
    factor: tl.tensor,
    offset: tl.tensor,
    DTYPE: tl.constexpr,
) -> Any:
    WHITE: tl.constexpr = 255 if tl.uint8 == DTYPE else 1
    red, green = _clip(red * factor + offset, 0, WHITE), _clip(green * factor + offset, 0, WHITE)
    return red, green, _clip(blue * factor + offset, 0, WHITE)


@triton.jit
def _luma(red: tl.tensor, green: tl.tensor, blue: tl.tensor) -> tl.tensor:
    return green + (red - green) * _RED + (blue - green) * _BLUE


@triton.jit
def _clip(values: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    """NaN stays NaN."""
    return tl.where(values < low, low, tl.where(values > high, high, values))


@triton.jit
def _wide(values: tl.tensor) -> tl.tensor:
    return values.to(tl.float64 if values.dtype == tl.float64 else tl.float32)


@triton.jit
def _narrow(values: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    if tl.uint8 == DTYPE:  # adding 2^23 leaves the rounded value in the low byte
        values = (values + 2.0**23).to(tl.uint32, bitcast=True)
    return values.to(DTYPE)
