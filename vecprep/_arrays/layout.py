"""Which axes of a batch of images are which."""

import math
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

from vecprep._arrays.backend import dtype_name
from vecprep._arrays.checks import FLOAT_SIZES, check_int

ChannelAxis: TypeAlias = int | Literal["auto"] | None
Size: TypeAlias = tuple[int, int]

_MAX_PIXELS = 1 << 22  # offsets of up to three times this are exact in float32
_SHORTEST_LIKELY_SIDE = 8


@dataclass(frozen=True)
class Layout:
    """One sample, seen as `[planes, height, width, depth]`.

    With channels last, they are the depth. Otherwise the depth is 1 and each is a plane.
    """

    stack: tuple[int, ...]
    """The axes between the sample axis and the image."""
    channels: int
    height: int
    width: int
    channel_axis: int | None
    """-1, -3 or None."""
    dtype: str
    itemsize: int

    @property
    def size(self) -> Size:
        return (self.height, self.width)

    @property
    def depth(self) -> int:
        return self.channels if self.channel_axis == -1 else 1

    @property
    def planes(self) -> int:
        return math.prod(self.stack) * self.channels // self.depth

    @property
    def pixel_bytes(self) -> int:
        return self.depth * self.itemsize

    @property
    def nbytes(self) -> int:
        return self.planes * self.height * self.width * self.pixel_bytes

    @property
    def is_float(self) -> bool:
        return self.dtype in FLOAT_SIZES

    @property
    def is_rgb(self) -> bool:
        return self.channels % 3 == 0

    @property
    def colors(self) -> int:
        """The channels of one frame: three of RGB, and otherwise one."""
        return 3 if self.is_rgb else 1

    @property
    def white(self) -> float:
        """The value of a channel at full intensity."""
        return 1.0 if self.is_float else 255.0

    @property
    def shape(self) -> tuple[int, ...]:
        if self.channel_axis == -1:
            return (*self.stack, self.height, self.width, self.channels)
        if self.channel_axis == -3:
            return (*self.stack, self.channels, self.height, self.width)
        return (*self.stack, self.height, self.width)

    def resized(self, size: Size) -> "Layout":
        return Layout(
            self.stack, self.channels, *size, self.channel_axis, self.dtype, self.itemsize
        )

    @property
    def channel_sides(self) -> tuple[int, int]:
        """The channel axis, and the axis that it has in the transposed layout."""
        return (-3, -1) if self.channel_axis == -3 else (-1, -3)

    def transposed(self) -> "Layout":
        """Return the layout with channels first for channels last, and the reverse."""
        axis = self.channel_sides[1]
        return Layout(self.stack, self.channels, *self.size, axis, self.dtype, self.itemsize)

    def is_transposed_in(self, tensor: Any) -> bool:
        """Return whether a tensor is a view of the transposed layout, as `channels_last` is."""
        if self.channel_axis is None or tensor.is_contiguous():
            return False
        return tensor.movedim(*self.channel_sides).is_contiguous()


def check_channel_axis(value: Any) -> ChannelAxis:
    """Validate a `channel_axis` argument, as far as that is possible without a batch."""
    if value is None:
        return None
    if isinstance(value, str) and value == "auto":
        return "auto"
    advice = "pass -1 for channels last, -3 for channels first, None for none, or 'auto'"
    if isinstance(value, str):
        raise ValueError(f"channel_axis={value!r} is not an axis: {advice}")
    axis = check_int("channel_axis", value)
    if axis <= 0 and axis not in (-1, -3):
        raise ValueError(f"channel_axis={axis} cannot hold the channels of a batch: {advice}")
    return axis


def check_pixels(name: str, value: Any, low: int) -> int:
    pixels = check_int(name, value, low)
    if pixels > _MAX_PIXELS:
        raise ValueError(f"{name} must be at most {_MAX_PIXELS}, got {value}")
    return pixels


def check_size(name: str, value: Any) -> Size:
    """Require a height and a width; one integer stands for both."""
    sides = value if isinstance(value, (tuple, list)) else (value, value)
    if len(sides) != 2:
        raise ValueError(f"{name} must be an integer or (height, width), got {value!r}")
    return (check_pixels(name, sides[0], 1), check_pixels(name, sides[1], 1))


def find_layout(shape: tuple[int, ...], dtype: Any, channel_axis: ChannelAxis) -> Layout:
    if len(shape) < 3 or any(size == 0 for size in shape[1:]):
        raise ValueError(
            "expected a batch of images, such as [sample, height, width, channel], "
            f"got shape {shape}"
        )
    if not getattr(dtype, "isnative", True):
        raise TypeError(f"images must be in this machine's byte order, got dtype {dtype}")
    axis = find_axis(shape, channel_axis)
    if axis is None:
        stack, channels, height, width = shape[1:-2], 1, shape[-2], shape[-1]
    elif axis == -1:
        stack, channels, height, width = shape[1:-3], shape[-1], shape[-3], shape[-2]
    else:
        stack, channels, height, width = shape[1:-3], shape[-3], shape[-2], shape[-1]
    if height > _MAX_PIXELS or width > _MAX_PIXELS:
        raise ValueError(f"an image's sides must be at most {_MAX_PIXELS}, got {height} x {width}")
    return Layout(stack, channels, height, width, axis, dtype_name(dtype), dtype.itemsize)


def find_axis(shape: tuple[int, ...], channel_axis: ChannelAxis) -> int | None:
    """Return the axis of a batch's channels: -1, -3 or None."""
    if channel_axis is None:
        return None
    if channel_axis == "auto" and len(shape) == 3:
        if shape[2] in (1, 3, 4) and shape[1] >= _SHORTEST_LIKELY_SIDE:
            raise ValueError(
                f"shape {shape} looks like one image, not a batch: pass images[None], or "
                f"channel_axis=None if these are grey images of {shape[1]} x {shape[2]}"
            )
        return None
    if isinstance(channel_axis, str):
        if shape[-1] == shape[-3]:
            raise ValueError(
                f"cannot tell which axis of shape {shape} holds the channels: pass "
                "channel_axis=-1 for channels last, -3 for channels first, or None for none"
            )
        return -1 if shape[-1] < shape[-3] else -3
    if len(shape) == 3:
        raise ValueError(
            f"a batch of shape {shape} is [sample, height, width] and has no channel axis "
            f"{channel_axis}: pass channel_axis=None, or images[None] if this is one image"
        )
    axis = channel_axis - len(shape) if channel_axis > 0 else channel_axis
    if axis not in (-1, -3):
        raise ValueError(
            f"channel_axis={channel_axis} cannot hold the channels of shape {shape}: pass -1 if "
            "they come after height and width, or -3 if they come just before"
        )
    return axis


def is_word_aligned(tensor: Any) -> bool:
    """Return whether each sample of a tensor of bytes starts on a multiple of four."""
    return (tensor.data_ptr() | tensor.stride(0)) % 4 == 0


def sample_span(tensor: Any) -> int:
    """Return how many items of memory lie from a sample's first to its last."""
    axes = zip(tensor.shape[1:], tensor.stride()[1:], strict=True)
    return 1 + sum((size - 1) * stride for size, stride in axes)
