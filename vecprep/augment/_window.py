"""Crop and Translate: a window that slides over the image and the space around it."""

import sys
from abc import abstractmethod
from functools import partial
from typing import Any, Literal

import numpy as np

from vecprep._batch.checks import check_choice
from vecprep._ops.numba.jit import inline, kernel
from vecprep.augment._draws import Field
from vecprep.augment._host import Step
from vecprep.augment._layout import ChannelAxis, Layout, check_pixels, check_size
from vecprep.augment._moves import (
    BLOCK,
    BYTE,
    LINE,
    Pixel,
    copy,
    fill,
    is_chosen,
    paint_block,
    pixel_of,
    read_pixel,
)
from vecprep.augment._runs import STRIP, copy_runs, mask_runs
from vecprep.augment._transform import Transform


class _Window(Transform):
    """Pixel `(y, x)` of the result is the input's `(y + sign top - pad, x + sign left - pad)`."""

    _sign = 1
    _pad = 0
    _repeats_edge = False
    _is_centered = False

    @abstractmethod
    def _result(self, layout: Layout) -> Layout: ...

    def _slack(self, layout: Layout, result: Layout) -> tuple[int, int]:
        """Give the largest `top` and `left`."""
        return (
            self._sign * (layout.height + 2 * self._pad - result.height),
            self._sign * (layout.width + 2 * self._pad - result.width),
        )

    def _fields(self, layout: Layout) -> list[Field]:
        slack = zip(("top", "left"), self._slack(layout, self._result(layout)), strict=True)
        if self._is_centered:
            return [Field(name, most // 2, most // 2) for name, most in slack]
        return [Field(name, 0, most) for name, most in slack]

    def _as_center(self) -> Transform:
        self._is_centered = True
        return self

    def _value_range(self, low: float, high: float, layout: Layout) -> tuple[float, float]:
        adds_zeros = not self._repeats_edge and (self._pad > 0 or self._sign < 0)
        return (min(low, 0), max(high, 0)) if adds_zeros else (low, high)

    def _host(self, layout: Layout, column: int) -> Step:
        pixel = pixel_of(layout) if self._repeats_edge else BYTE
        sizes = (layout.planes, *layout.size, *self._result(layout).size, layout.pixel_bytes)
        return partial(_slide, *sizes, pixel, self._sign, self._pad, self._repeats_edge, column)

    def _device(self, images: Any, table: Any, layout: Layout) -> Any:
        torch, device = sys.modules["torch"], images.device
        count, planes, height, width, depth = images.shape
        result = self._result(layout)
        offsets = table.long() * self._sign - self._pad
        rows = offsets[:, :1] + torch.arange(result.height, device=device)
        columns = offsets[:, 1:] + torch.arange(result.width, device=device)
        inner_rows, inner_columns = rows.clamp(0, height - 1), columns.clamp(0, width - 1)

        # Rows, then columns: neither index is as large as the batch.
        starts = torch.arange(count * planes, device=device).reshape(count, planes, 1) * height
        lines = images.reshape(-1, width * depth)
        lines = lines.index_select(0, (starts + inner_rows[:, None]).flatten())
        items = inner_columns[:, :, None] * depth + torch.arange(depth, device=device)
        items = items.reshape(count, 1, 1, -1).expand(-1, planes, result.height, -1)
        window = lines.reshape(count, planes, result.height, -1).gather(3, items)
        if not self._repeats_edge:
            row_is_inside = (rows == inner_rows)[:, None, :, None]
            item_is_inside = (columns == inner_columns).repeat_interleave(depth, 1)[:, None, None]
            if window.is_floating_point():  # a product would keep NaN
                window = torch.where(row_is_inside & item_is_inside, window, 0)
            else:
                window.mul_(row_is_inside.to(window.dtype)).mul_(item_is_inside.to(window.dtype))
        return window.reshape(count, planes, result.height, result.width, depth)


class Crop(_Window):
    """Pad each image and take a window at a random place: the random shift of DrQ and DrAC.

    The parameters `top` and `left` place the window in the padded image. Every place is equally
    likely, so there are `(2 pad + 1)^2` when the size is kept.

    Args:
        pad: Pixels added on each side.
        size: The window's height and width, or one integer for both. None keeps the size.
        fill: "zero", or "edge" to repeat the nearest pixel.
        channel_axis: See `Transform`.
        seed: Repeats the draws.

    Examples:
        >>> image = np.array([[[1, 2], [3, 4]]], np.uint8)
        >>> Crop(1).apply(image, {"top": [1], "left": [2]})
        array([[[2, 0],
                [4, 0]]], dtype=uint8)
        >>> Crop(0, size=84)(np.zeros((8, 9, 100, 100), np.uint8)).shape
        (8, 9, 84, 84)
    """

    def __init__(
        self,
        pad: int = 4,
        *,
        size: int | tuple[int, int] | None = None,
        fill: Literal["zero", "edge"] = "zero",
        channel_axis: ChannelAxis = "auto",
        seed: int | None = None,
    ) -> None:
        super().__init__(channel_axis=channel_axis, seed=seed)
        self.pad = self._pad = check_pixels("pad", pad, 0)
        self.size = None if size is None else check_size("size", size)
        self.fill = check_choice("fill", fill, ("zero", "edge"))
        self._repeats_edge = fill == "edge"

    def _result(self, layout: Layout) -> Layout:
        result = layout if self.size is None else layout.resized(self.size)
        if min(self._slack(layout, result)) < 0:
            raise ValueError(
                f"a window of {result.height} x {result.width} does not fit in images of "
                f"{layout.height} x {layout.width}, which are {layout.height + 2 * self.pad} x "
                f"{layout.width + 2 * self.pad} when padded: pass a smaller size or a larger pad"
            )
        return result

    def _centered(self, channel_axis: ChannelAxis) -> Transform:
        crop = Crop(self.pad, size=self.size, fill=self.fill, channel_axis=channel_axis)
        return crop._as_center()


class Translate(_Window):
    """Put each image at a random place on a larger canvas of zeros, as RAD does.

    The parameters `top` and `left` place the image on the canvas. Every place is equally likely.

    Args:
        size: The canvas's height and width, or one integer for both.
        channel_axis: See `Transform`.
        seed: Repeats the draws.

    Examples:
        >>> Translate(3).center(np.full((1, 1, 1), 9, np.uint8))
        array([[[0, 0, 0],
                [0, 9, 0],
                [0, 0, 0]]], dtype=uint8)
    """

    _sign = -1

    def __init__(
        self,
        size: int | tuple[int, int],
        *,
        channel_axis: ChannelAxis = "auto",
        seed: int | None = None,
    ) -> None:
        super().__init__(channel_axis=channel_axis, seed=seed)
        self.size = check_size("size", size)

    def _result(self, layout: Layout) -> Layout:
        result = layout.resized(self.size)
        if min(self._slack(layout, result)) < 0:
            raise ValueError(
                f"images of {layout.height} x {layout.width} do not fit on a canvas of "
                f"{result.height} x {result.width}: pass a larger size, or use Crop"
            )
        return result

    def _centered(self, channel_axis: ChannelAxis) -> Transform:
        return Translate(self.size, channel_axis=channel_axis)._as_center()


@kernel
def _slide(
    planes: int,
    source_height: int,
    source_width: int,
    height: int,
    width: int,
    size: int,
    pixel: Pixel,
    sign: int,
    pad: int,
    repeats_edge: bool,
    column: int,
    source: np.ndarray,
    target: np.ndarray,
    table: np.ndarray,
    chosen: np.ndarray,
) -> None:
    source_row, row = source_width * size, width * size
    for sample in range(len(source)):
        if not is_chosen(chosen, sample):
            continue
        down = sign * int(table[sample, column]) - pad
        across = sign * int(table[sample, column + 1]) - pad
        if repeats_edge:  # further out, the window looks the same
            down = min(max(down, 1 - height), source_height - 1)
            across = min(max(across, 1 - width), source_width - 1)
        # The part of the window that lies on the image.
        top, bottom = max(0, -down), min(height, source_height - down)
        left, right = max(0, -across), min(width, source_width - across)
        rows, run = bottom - top, (right - left) * size
        if rows <= 0 or run <= 0:
            fill(target, sample * target.shape[1], target.shape[1], 0)
            continue
        for plane in range(sample * planes, (sample + 1) * planes):
            start = (plane * source_height + top + down) * source_row + (left + across) * size
            corner = plane * height * row
            first = corner + top * row
            if not repeats_edge:
                fill(target, corner, top * row, 0)
            origin, before, after = start - left * size, left * size, right * size
            if LINE <= row <= STRIP and 0 <= origin <= source.size - (rows - 1) * source_row - row:
                # Whole rows in one pass: what is read beside the image is masked out.
                mask_runs(source, origin, source_row, target, first, row, rows, row, before, after)
            elif row > STRIP and width == source_width:  # one long copy; clear what wraps around
                copy(source, start, target, first + before, (rows - 1) * row + run)
                for y in range(rows if run < row and not repeats_edge else 0):
                    fill(target, first + y * row + (0 if left else after), row - run, 0)
            else:
                if run < row and not repeats_edge:
                    fill(target, first, rows * row, 0)
                copy_runs(source, start, source_row, target, first + before, row, rows, run)
            last = first + (rows - 1) * row
            if repeats_edge:
                for side in range(2):
                    begin, end = (right, width) if side else (0, left)
                    edge = start + side * (run - size)
                    _repeat_column(
                        source,
                        edge,
                        source_row,
                        target,
                        first,
                        rows,
                        width,
                        begin,
                        end,
                        size,
                        pixel,
                    )
                copy_runs(target, first, 0, target, corner, row, top, row)
                copy_runs(target, last, 0, target, last + row, row, height - bottom, row)
            else:
                fill(target, last + row, (height - bottom) * row, 0)


@inline
def _repeat_column(
    source: np.ndarray,
    edge: int,
    source_row: int,
    target: np.ndarray,
    first: int,
    rows: int,
    width: int,
    begin: int,
    end: int,
    size: int,
    pixel: Pixel,
) -> None:
    row = width * size
    if width < BLOCK or size != len(pixel):
        for x in range(begin, end):
            copy_runs(source, edge, source_row, target, first + x * size, row, rows, size)
        return
    while begin < end:
        block = min(begin, width - BLOCK)
        stop = min(end - block, BLOCK)
        for y in range(rows):
            value = read_pixel(source, edge + y * source_row, pixel)
            paint_block(target, first + y * row + block * size, begin - block, stop, value, pixel)
        begin += BLOCK
