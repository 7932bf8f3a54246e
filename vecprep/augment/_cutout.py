"""Cutout: a box of one colour."""

import sys
from collections.abc import Sequence
from functools import partial
from typing import Any, Literal

import numpy as np

from vecprep._batch.checks import check_float, check_int
from vecprep._ops.numba.jit import kernel
from vecprep.augment._draws import Field
from vecprep.augment._host import Step
from vecprep.augment._layout import ChannelAxis, Layout
from vecprep.augment._moves import copy_sample, fill, is_chosen
from vecprep.augment._runs import copy_runs
from vecprep.augment._transform import Transform

_WHOLE_RANGES = {
    "bool": (0, 1),
    **{f"uint{bits}": (0, 2**bits - 1) for bits in (8, 16, 32, 64)},
    **{f"int{bits}": (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1) for bits in (8, 16, 32, 64)},
}


class Cutout(Transform):
    """Cover a random box of each image with one colour.

    The parameters `height` and `width` are drawn apart, then `top` and `left` so that the box lies
    inside the image. A random `color` is three levels from 0 to 255, which float images take as
    0 to 1. Images whose channels are not a multiple of three take the first level in all of them.

    Args:
        min_size: The shortest side of a box.
        max_size: The longest side, included.
        color: "random", or a fixed value or RGB triple in the images' own units.
        channel_axis: See `Transform`.
        seed: Repeats the draws.

    Examples:
        >>> covered = Cutout(2, 2, color=0)(np.ones((1, 8, 8), np.uint8))
        >>> int((covered == 0).sum())
        4
    """

    _works_in_place = True

    def __init__(
        self,
        min_size: int = 10,
        max_size: int = 30,
        *,
        color: Literal["random"] | float | Sequence[float] = "random",
        channel_axis: ChannelAxis = "auto",
        seed: int | None = None,
    ) -> None:
        super().__init__(channel_axis=channel_axis, seed=seed)
        self.min_size = check_int("min_size", min_size, 0)
        self.max_size = check_int("max_size", max_size)
        if self.max_size < self.min_size:
            raise ValueError(f"max_size must be at least min_size, {min_size}, got {max_size}")
        self._fixed = _check_color(color)
        self.color = self._fixed if np.ndim(color) else color

    def _result(self, layout: Layout) -> Layout:
        if self.max_size > min(layout.size):
            raise ValueError(
                f"a box of up to {self.max_size} x {self.max_size} does not fit in images of "
                f"{layout.height} x {layout.width}: pass a smaller max_size"
            )
        if self._fixed is None:
            if not (layout.is_float or layout.dtype == "uint8"):
                raise TypeError(
                    f"a random colour needs uint8 or float images, got {layout.dtype}: "
                    "pass a fixed color"
                )
            return layout
        if not layout.is_rgb and min(self._fixed) != max(self._fixed):
            raise ValueError(
                f"color={self.color} needs RGB images, but these have {layout.channels} "
                "channel(s): pass one value"
            )
        if layout.dtype in _WHOLE_RANGES:
            low, high = _WHOLE_RANGES[layout.dtype]
            if not all(level == int(level) and low <= level <= high for level in self._fixed):
                raise ValueError(
                    f"color={self.color} does not fit {layout.dtype} images: "
                    f"pass whole numbers from {low} to {high}"
                )
        return layout

    def _fields(self, layout: Layout) -> list[Field]:
        box = [
            Field("height", self.min_size, self.max_size),
            Field("width", self.min_size, self.max_size),
            Field("top", 0, layout.height, minus=2),
            Field("left", 0, layout.width, minus=2),
        ]
        return box if self._fixed else [*box, Field("color", 0, 255, shape=(3,))]

    def _value_range(self, low: float, high: float, layout: Layout) -> tuple[float, float]:
        levels = self._fixed or (0, layout.white)
        return min(low, *levels), max(high, *levels)

    def _host(self, layout: Layout, column: int) -> Step:
        levels = np.array(self._fixed) if self._fixed else np.arange(256) / (255 / layout.white)
        palette = levels.astype(layout.dtype).view(np.uint8).reshape(len(levels), -1)
        sizes = (layout.planes, *layout.size, layout.depth, 3 if layout.is_rgb else 1)
        return partial(_cover, *sizes, palette, self._fixed is None, column)

    def _device(self, images: Any, table: Any, layout: Layout) -> Any:
        torch, device = sys.modules["torch"], images.device
        count, planes, height, width, depth = images.shape
        if self._fixed:
            dtype = getattr(torch, layout.dtype)
            parts = [images.new_full((1,), level, dtype=dtype) for level in self._fixed]
            color = torch.stack(parts, 1).view(images.dtype)
        else:
            levels = table[:, 4:].double() if layout.dtype == "float64" else table[:, 4:]
            color = (levels / (255 / layout.white)).to(images.dtype)
        # Rows of width x depth items keep the innermost loop long.
        items = torch.arange(width * depth, device=device)
        channel = torch.arange(planes, device=device)[:, None] * depth + items % depth
        color = color[:, channel % (3 if layout.is_rgb else 1)][:, :, None]
        rows = torch.arange(height, device=device) - table[:, 2:3]
        columns = items // depth - table[:, 3:4]
        in_rows = ((rows >= 0) & (rows < table[:, 0:1]))[:, None, :, None]
        in_columns = ((columns >= 0) & (columns < table[:, 1:2]))[:, None, None]
        lines = images.reshape(count, planes, height, width * depth)
        if images.dtype is not torch.uint8:
            return torch.where(in_rows & in_columns, color, lines).reshape(images.shape)
        # Sums of bytes wrap around exactly, and on a CPU they are far faster than `where`.
        in_box = in_rows.to(images.dtype) * in_columns.to(images.dtype)
        return (color - lines).mul_(in_box).add_(lines).reshape(images.shape)


def _check_color(color: Any) -> tuple[float, ...] | None:
    if isinstance(color, str) and color == "random":
        return None
    if isinstance(color, str) or np.shape(color) not in ((), (3,)):
        raise ValueError(f"color must be 'random', one value or an RGB triple, got {color!r}")
    return tuple(check_float("color", level) for level in np.broadcast_to(color, 3).tolist())


@kernel
def _cover(
    planes: int,
    height: int,
    width: int,
    depth: int,
    colors: int,
    palette: np.ndarray,
    is_random: bool,
    column: int,
    source: np.ndarray,
    target: np.ndarray,
    table: np.ndarray,
    chosen: np.ndarray,
) -> None:
    itemsize = palette.shape[1]
    size = depth * itemsize
    row = width * size
    for sample in range(len(source)):
        if not is_chosen(chosen, sample):
            continue
        copy_sample(source, target, sample)
        box_height, box_width = int(table[sample, column]), int(table[sample, column + 1])
        if box_height == 0:
            continue
        corner = int(table[sample, column + 2]) * row + int(table[sample, column + 3]) * size
        color = 0
        for plane in range(sample * planes, (sample + 1) * planes):
            first = plane * height * row + corner
            for channel in range(depth):  # paint the box's first row, and copy it to the others
                level = int(table[sample, column + 4 + color]) if is_random else color
                color = color + 1 if color + 1 < colors else 0
                for byte in range(itemsize):
                    at, value = first + channel * itemsize + byte, palette[level, byte]
                    for x in range(box_width):
                        fill(target, at + x * size, 1, value)
            copy_runs(target, first, 0, target, first + row, row, box_height - 1, box_width * size)
