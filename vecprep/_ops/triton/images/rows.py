"""Crops, flips and cutouts of dense samples in one pass, a tile of rows at a time.

Rows and columns move independently, so their origins are worked out once for each and not for each
pixel. A sample is `[row, item]` here, with the rows of all planes one after another.
"""

from typing import Any

import triton
import triton.language as tl

from vecprep._arrays.layout import Layout
from vecprep._ops.triton.images.stages import color_of, converted, covers, inside, trace
from vecprep._ops.triton.launch import Constants

# How a tile is moved. A GPU needs wide accesses to reach its memory's speed, so uint8 goes by
# words of four: written whole, and also read whole if each row is only shifted.
_ITEMS, _WRITES_WORDS, _READS_WORDS = map(tl.constexpr, range(3))
_TILE = (2048, 1024, 4096)  # the units that one program moves, by mode


def shape_of(
    stages: list[dict[str, Any]], source: Layout, result: Layout, aligned: tuple[bool, bool]
) -> Constants:
    """Return the kernel's `SHAPE`. `aligned` says whether source and target are word-aligned."""
    units, mode = result.width * result.depth, _ITEMS
    if result.dtype in ("uint8", "bool") and aligned[1] and units % 4 == 0:
        bends = any(stage["kind"] == "flip" or stage["repeats_edge"] for stage in stages)
        is_shifted = aligned[0] and source.width * source.depth % 4 == 0 and not bends
        units, mode = units // 4, _READS_WORDS if is_shifted else _WRITES_WORDS
    rows, across = result.planes * result.height, min(triton.next_power_of_2(units), 256)
    down = min(triton.next_power_of_2(rows), _TILE[mode.value] // across)
    return Constants(
        source_height=source.height,
        source_width=source.width,
        height=result.height,
        depth=result.depth,
        colors=result.colors,
        mode=mode.value,
        rows=rows,
        units=units,
        down=down,
        across=across,
        strips=triton.cdiv(units, across),
        tiles=triton.cdiv(units, across) * triton.cdiv(rows, down),
    )


@triton.jit
def move_rows(
    source: tl.tensor,
    target: tl.tensor,
    drawn: tl.tensor,
    source_step: tl.tensor,
    target_step: tl.tensor,
    COLUMNS: tl.constexpr,
    STAGES: tl.constexpr,
    SHAPE: tl.constexpr,
) -> None:
    sample = (tl.program_id(0) // SHAPE("tiles")).to(tl.int64)
    tile = tl.program_id(0) % SHAPE("tiles")
    source, target = source + sample * source_step, target + sample * target_step
    drawn += sample * COLUMNS
    row = tile // SHAPE("strips") * SHAPE("down") + tl.arange(0, SHAPE("down"))[:, None]
    unit = tile % SHAPE("strips") * SHAPE("across") + tl.arange(0, SHAPE("across"))[None, :]
    plane, y = row // SHAPE("height"), row % SHAPE("height")
    is_real = (row < SHAPE("rows")) & (unit < SHAPE("units"))
    source_y, shift = trace(y, tl.zeros([], tl.int32), drawn, STAGES, 0, STAGES("count"))
    line = plane * SHAPE("source_height") + inside(source_y, SHAPE("source_height"))

    if SHAPE("mode") == _READS_WORDS:
        WORDS: tl.constexpr = SHAPE("source_width") * SHAPE("depth") // 4
        word = unit + (shift * SHAPE("depth") >> 2)
        at = source.to(tl.pointer_type(tl.uint32)) + (line * WORDS + word)
        values = tl.load(at, is_real & (word >= 0) & (word < WORDS), 0)
        if SHAPE("depth") % 4 != 0:
            bits = (shift * SHAPE("depth") & 3) * 8
            after = tl.load(at + 1, is_real & (word >= -1) & (word < WORDS - 1), 0)
            pair = after.to(tl.uint64) << 32 | values.to(tl.uint64)
            values = (pair >> bits.to(tl.uint64)).to(tl.uint32)
    elif SHAPE("mode") == _WRITES_WORDS:
        values = tl.zeros([SHAPE("down"), SHAPE("across")], tl.uint32)
        for byte in tl.static_range(4):
            at = _origin(y, line, 4 * unit + byte, drawn, STAGES, SHAPE)
            values |= tl.load(source + at, is_real, 0).to(tl.uint32) << 8 * byte
    else:
        values = tl.load(source + _origin(y, line, unit, drawn, STAGES, SHAPE), is_real)

    for index in tl.static_range(STAGES("count")):
        if STAGES(index)("paints"):
            values = _paint(values, plane, y, unit, drawn, STAGES, index, SHAPE)
    if SHAPE("mode") != _ITEMS:
        target = target.to(tl.pointer_type(tl.uint32))
    values = converted(values, STAGES, target.dtype.element_ty)
    tl.store(target + (row * SHAPE("units") + unit), values, is_real)


@triton.jit
def _origin(
    y: tl.tensor,
    line: tl.tensor,
    item: tl.tensor,
    drawn: tl.tensor,
    STAGES: tl.constexpr,
    SHAPE: tl.constexpr,
) -> tl.tensor:
    _, x = trace(y, item // SHAPE("depth"), drawn, STAGES, 0, STAGES("count"))
    in_line = inside(x, SHAPE("source_width")) * SHAPE("depth") + item % SHAPE("depth")
    return line * (SHAPE("source_width") * SHAPE("depth")) + in_line


@triton.jit
def _paint(
    values: tl.tensor,
    plane: tl.tensor,
    y: tl.tensor,
    unit: tl.tensor,
    drawn: tl.tensor,
    STAGES: tl.constexpr,
    INDEX: tl.constexpr,
    SHAPE: tl.constexpr,
) -> tl.tensor:
    """Put in the zeros of a window or the box of a cutout."""
    STAGE: tl.constexpr = STAGES(INDEX)
    if SHAPE("mode") == _ITEMS:
        rows, columns, color = _cover(plane, y, unit, drawn, STAGES, INDEX, SHAPE, values.dtype)
        is_covered = rows & columns if STAGE("kind") == "cutout" else rows | columns
        painted = tl.where(is_covered, color, values)
    else:
        mask, colors = tl.zeros([], tl.uint32), tl.zeros([], tl.uint32)
        for byte in tl.static_range(4):
            item = 4 * unit + byte
            rows, columns, color = _cover(plane, y, item, drawn, STAGES, INDEX, SHAPE, tl.uint8)
            mask |= columns.to(tl.uint32) * 255 << 8 * byte
            colors |= color.to(tl.uint32) << 8 * byte
        if STAGE("kind") == "cutout":
            painted = tl.where(rows, values ^ ((values ^ colors) & mask), values)
        else:
            painted = tl.where(rows, 0, values ^ (values & mask))
    return painted


@triton.jit
def _cover(
    plane: tl.tensor,
    y: tl.tensor,
    item: tl.tensor,
    drawn: tl.tensor,
    STAGES: tl.constexpr,
    INDEX: tl.constexpr,
    SHAPE: tl.constexpr,
    DTYPE: tl.constexpr,
) -> Any:
    STAGE: tl.constexpr = STAGES(INDEX)
    y, x = trace(y, item // SHAPE("depth"), drawn, STAGES, INDEX + 1, STAGES("count"))
    rows, columns = covers(y, x, drawn, STAGE)
    color = color_of(drawn, STAGE, 0, DTYPE)
    if STAGE("kind") == "cutout":
        for channel in tl.static_range(1, SHAPE("colors")):
            is_own = (plane if SHAPE("depth") == 1 else item) % SHAPE("colors") == channel
            color = tl.where(is_own, color_of(drawn, STAGE, channel, DTYPE), color)
    return rows, columns, color
