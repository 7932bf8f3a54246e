"""The kernel that converts images to floats, and moves their channels first."""

from typing import Any

import numpy as np

from vecprep._ops.numba.images.moves import Pixel, StageFunction
from vecprep._ops.numba.jit import inline, kernel
from vecprep._ops.stage import Stage

BITS = {"float16": "uint16", "bfloat16": "int16"}
"""Numba has neither dtype, so these integers hold their bits."""


def function_of(stage: Stage) -> StageFunction:
    layout, (scale, shift, wide) = stage.layout, stage.settings
    depth, dtype = layout.depth // stage.result.depth, stage.result.dtype
    size = layout.height * layout.width * layout.depth
    settings = (0,) * depth if depth <= 4 else (), *np.array([scale, shift], wide)

    def function(source: np.ndarray, target: np.ndarray, drawn: np.ndarray, chosen: Any) -> None:
        planes = source.view(layout.dtype).reshape(-1, size)
        results = target.view(BITS.get(dtype, dtype)).reshape(len(planes), depth, -1)
        if layout.dtype != "float16":
            _convert(*settings, planes, results)
            return
        for index, plane in enumerate(planes):
            _convert(*settings, plane[None].astype(wide), results[index : index + 1])

    return function


@kernel
def _convert(pixel: Pixel, scale: Any, shift: Any, source: np.ndarray, target: np.ndarray) -> None:
    depth = len(pixel) or target.shape[1]  # as a constant, it lets LLVM shuffle whole vectors
    for plane in range(len(source)):
        for channel in range(depth):
            for at in range(target.shape[2]):
                value = type(scale)(source[plane, np.uint64(at * depth + channel)]) * scale + shift
                target[plane, channel, at] = _narrow(value, target.dtype.type(0))


@inline
def _narrow(value: Any, like: Any) -> Any:
    """Return a float as it is or, for one of `BITS`, its bits rounded to nearest, ties to even."""
    if isinstance(like, (np.float32, np.float64)):
        return value
    bits = np.float32(value).view(np.uint32)
    if isinstance(like, np.int16):
        return np.int16((bits + 0x7FFF + (bits >> 16 & 1)) >> 16 if value == value else 0x7FC0)
    size = np.int32(bits & 0x7FFFFFFF)
    normal = np.int32(size - (112 << 23) + 0xFFF + (size >> 13 & 1)) >> 13  # 112 = 127 - 15
    # Floats near 0.5 are 2^-24 apart, as float16's subnormals are, so the sum rounds to those.
    tiny = np.float32(abs(np.float32(value)) + np.float32(0.5)).view(np.uint32) & 0x7FF
    half = np.int32(tiny) if size < 113 << 23 else min(np.int32(normal), np.int32(0x7C00))
    return np.uint16(half | bits >> 16 & 0x8000 if value == value else 0x7E00)
