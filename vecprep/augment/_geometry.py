"""Transforms that move or cover pixels, and so are exact in every dtype."""

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from vecprep._arrays.checks import check_choice, check_float, check_int
from vecprep._arrays.layout import ChannelAxis, Layout, Size, check_pixels, check_size
from vecprep._core.augment.plan import Param
from vecprep.augment._transform import Transform

_WHOLE_RANGES = {
    "bool": (0, 1),
    **{f"uint{bits}": (0, 2**bits - 1) for bits in (8, 16, 32, 64)},
    **{f"int{bits}": (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1) for bits in (8, 16, 32, 64)},
}


class _KeepsValues(Transform):
    def output_bounds(self, image: Layout, low: float, high: float) -> tuple[float, float]:
        return low, high


def _offsets(most_top: int, most_left: int) -> list[Param]:
    return [Param("top", 0, most_top, "int64"), Param("left", 0, most_left, "int64")]


class Identity(_KeepsValues):
    """Copy the images unchanged, as one choice of a `OneOf` or to switch augmentation off.

    Examples:
        >>> Identity()(np.full((1, 1, 2), 7, np.uint8))
        array([[[7, 7]]], dtype=uint8)
    """

    _operation = ("copy",)


class Crop(Transform):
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
        self.pad = check_pixels("pad", pad, 0)
        self.size = None if size is None else check_size("size", size)
        self.fill = check_choice("fill", fill, ("zero", "edge"))

    @property
    def _operation(self) -> tuple[Any, ...]:
        return "window", 1, self.pad, self.fill == "edge"

    def parameters(self, image: Layout) -> Sequence[Param]:
        height, width = self.size or image.size
        return _offsets(image.height + 2 * self.pad - height, image.width + 2 * self.pad - width)

    def output_size(self, image: Layout) -> Size:
        height, width = self.size or image.size
        if height > image.height + 2 * self.pad or width > image.width + 2 * self.pad:
            raise ValueError(
                f"a window of {height} x {width} does not fit in images of "
                f"{image.height} x {image.width}, which are {image.height + 2 * self.pad} x "
                f"{image.width + 2 * self.pad} when padded: pass a smaller size or a larger pad"
            )
        return height, width

    def output_bounds(self, image: Layout, low: float, high: float) -> tuple[float, float]:
        return (min(low, 0), max(high, 0)) if self.pad and self.fill == "zero" else (low, high)


class Translate(Transform):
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

    _operation = ("window", -1, 0, False)

    def __init__(
        self,
        size: int | tuple[int, int],
        *,
        channel_axis: ChannelAxis = "auto",
        seed: int | None = None,
    ) -> None:
        super().__init__(channel_axis=channel_axis, seed=seed)
        self.size = check_size("size", size)

    def parameters(self, image: Layout) -> Sequence[Param]:
        return _offsets(self.size[0] - image.height, self.size[1] - image.width)

    def output_size(self, image: Layout) -> Size:
        if image.height > self.size[0] or image.width > self.size[1]:
            raise ValueError(
                f"images of {image.height} x {image.width} do not fit on a canvas of "
                f"{self.size[0]} x {self.size[1]}: pass a larger size, or use Crop"
            )
        return self.size

    def output_bounds(self, image: Layout, low: float, high: float) -> tuple[float, float]:
        return min(low, 0), max(high, 0)


class Flip(_KeepsValues):
    """Mirror images left to right. The parameter `flip` says which.

    Args:
        p: The probability that a sample is mirrored.
        channel_axis: See `Transform`.
        seed: Repeats the draws.

    Examples:
        >>> Flip(1.0)(np.array([[[1, 2, 3]]]))
        array([[[3, 2, 1]]])
    """

    _operation = ("flip",)

    def __init__(
        self, p: float = 0.5, *, channel_axis: ChannelAxis = "auto", seed: int | None = None
    ) -> None:
        super().__init__(channel_axis=channel_axis, seed=seed)
        self.p = check_float("p", p, 0, 1)

    def parameters(self, image: Layout) -> Sequence[Param]:
        return [Param("flip", 0, 1, "bool", weights=(1 - self.p, self.p))]


class Rotate90(_KeepsValues):
    """Turn square images anticlockwise by 0, 1, 2 or 3 quarters, the parameter `turns`.

    Args:
        channel_axis: See `Transform`.
        seed: Repeats the draws.

    Examples:
        >>> Rotate90().apply(np.array([[[1, 2], [3, 4]]]), {"turns": [1]})
        array([[[2, 4],
                [1, 3]]])
    """

    _operation = ("rotate",)

    def parameters(self, image: Layout) -> Sequence[Param]:
        return [Param("turns", 0, 3, "int64")]

    def output_size(self, image: Layout) -> Size:
        if image.height != image.width:
            raise ValueError(
                f"Rotate90 needs square images, got {image.height} x {image.width}: pass "
                f"Compose(Translate({max(image.size)}), Rotate90()), or crop them first"
            )
        return image.size


class Cutout(Transform):
    """Cover a random box of each image with one colour.

    The parameters `height` and `width` are drawn first, then `top` and `left` so that the box lies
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
        self._core.assumes_pixel_range = not self._fixed

    def output_size(self, image: Layout) -> Size:
        if self.max_size > min(image.size):
            raise ValueError(
                f"a box of up to {self.max_size} x {self.max_size} does not fit in images of "
                f"{image.height} x {image.width}: pass a smaller max_size"
            )
        if not self._fixed:
            if not (image.is_float or image.dtype == "uint8"):
                raise TypeError(
                    f"a random colour needs uint8 or float images, got {image.dtype}: "
                    "pass a fixed color"
                )
            return image.size
        if not image.is_rgb and min(self._fixed) != max(self._fixed):
            raise ValueError(
                f"color={self.color} needs RGB images, but these have {image.channels} "
                "channel(s): pass one value"
            )
        if image.dtype in _WHOLE_RANGES:
            low, high = _WHOLE_RANGES[image.dtype]
            if not all(level == int(level) and low <= level <= high for level in self._fixed):
                raise ValueError(
                    f"color={self.color} does not fit {image.dtype} images: "
                    f"pass whole numbers from {low} to {high}"
                )
        return image.size

    def parameters(self, image: Layout) -> Sequence[Param]:
        box = [
            Param("height", self.min_size, self.max_size, "int64"),
            Param("width", self.min_size, self.max_size, "int64"),
            Param("top", 0, image.height, "int64", minus="height"),
            Param("left", 0, image.width, "int64", minus="width"),
        ]
        return box if self._fixed else [*box, Param("color", 0, 255, "int64", (3,))]

    def output_bounds(self, image: Layout, low: float, high: float) -> tuple[float, float]:
        levels = self._fixed or (0, image.white)
        return min(low, *levels), max(high, *levels)

    @property
    def _operation(self) -> tuple[Any, ...]:
        return "cutout", *self._fixed


def _check_color(color: Any) -> tuple[float, ...]:
    if isinstance(color, str) and color == "random":
        return ()
    if isinstance(color, str) or np.shape(color) not in ((), (3,)):
        raise ValueError(f"color must be 'random', one value or an RGB triple, got {color!r}")
    return tuple(check_float("color", level) for level in np.broadcast_to(color, 3).tolist())
