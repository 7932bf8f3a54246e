"""Turning observed images grey, and resizing them."""

from typing import Any

import numpy as np
from gymnasium.spaces import Box

from vecprep._arrays.backend import Array
from vecprep._arrays.checks import check_bool, check_int
from vecprep._arrays.formulas import Constants, as_dtype
from vecprep._core.settings import fixed_settings
from vecprep._ops import implementation_for
from vecprep.wrappers._base import AnyEnv
from vecprep.wrappers._order import frames_in
from vecprep.wrappers._transform_observation import TransformObservation

_MOST_CHANNELS = 4  # of one frame


@fixed_settings(["keep_dim"])
class GrayscaleObservation(TransformObservation):
    """Turns uint8 RGB images, [height, width, 3], grey. `keep_dim` keeps one channel.

    A pixel may differ from Gymnasium's by one level.
    """

    def __init__(self, env: AnyEnv, keep_dim: bool = False) -> None:
        self._wrap(env, keep_dim=keep_dim)
        space = self._require_box(self.single_observation_space)
        if space.dtype != np.uint8 or space.shape[2:] != (3,):
            raise ValueError(
                f"GrayscaleObservation needs uint8 images of shape (height, width, 3), got {space}"
            )
        if frames_in(env, "") == 3:
            raise ValueError("GrayscaleObservation would take 3 frames for RGB: stack outside it")
        shape = space.shape[:2] + (1,) * check_bool("keep_dim", keep_dim)

        def gray(images: Array) -> Array:
            red, green, blue = (as_dtype(images[..., i], np.int16) for i in range(3))
            # Rec. 709's weights, in 256ths. In this form, a grey pixel keeps its level.
            level = green + (((red - green) * 54 + (blue - green) * 19) >> 8)
            return as_dtype(level.reshape(len(level), *shape), np.uint8)

        self._apply(gray, Box(0, 255, shape, np.uint8))


@fixed_settings(["shape"])
class ResizeObservation(TransformObservation):
    """Resizes uint8 images, grey or with their channels last, to `shape`: (height, width).

    Each pixel is the mean of the area that it covers, as with OpenCV's `INTER_AREA`. It may differ
    from Gymnasium's by one level.
    """

    def __init__(self, env: AnyEnv, shape: tuple[int, int]) -> None:
        self._wrap(env, shape=shape)
        space = self._require_box(self.single_observation_space)
        old, depth = space.shape, int(np.prod(space.shape[2:]))
        has_channels_first = old[:1] <= (_MOST_CHANNELS * frames_in(env, ""),) < old[2:]
        if space.dtype != np.uint8 or len(old) not in (2, 3) or has_channels_first:
            raise ValueError(
                "ResizeObservation needs uint8 images of shape (height, width) or (height, width, "
                f"channels), got {space}"
            )
        if not isinstance(shape, tuple | list) or len(shape) != 2:
            raise TypeError(f"shape must be (height, width), got {shape!r}")
        height, width = (check_int("each size in shape", size, 1) for size in shape)
        new, grows = (height, width, *old[2:]), height > old[0] or width > old[1]
        taps = Constants(*_taps(old[0], height, 1, grows), *_taps(old[1], width, depth, grows))

        def resize(images: Array) -> Array:
            if images.shape[1:] != old:  # the kernel checks no bounds
                raise ValueError(f"expected images of shape {old}, got {tuple(images.shape[1:])}")
            rows = images.reshape(len(images), old[0], old[1] * depth)
            return implementation_for(rows).resizing.resize(rows, taps).reshape(len(rows), *new)

        self._apply(resize, Box(0, 255, new, np.uint8))


def _taps(old: int, new: int, depth: int, grows: bool) -> tuple[Any, Any]:
    """Return which items of an axis make up each new one, and their weights, as [tap, new item].

    A pixel is `depth` items. If either axis of an image `grows`, OpenCV blends only two pixels.
    """
    zoom, pixels = new / old, np.arange(new)
    starts, stops = pixels * (1 / zoom), (pixels + 1) * (1 / zoom)
    picks = np.floor(starts) + np.arange(2 if grows else int(np.ceil(old / new)) + 1)[:, None]
    if grows:
        second = (pixels + 1 - picks[1] * zoom).astype(np.float32).clip(0) % 1
        weights = np.array([1 - second, second])
    else:
        weights = (np.minimum(picks + 1, stops) - np.maximum(picks, starts)).clip(0) * zoom
    used = (weights > 1e-6).any(1)
    items = picks[used].clip(max=old - 1).astype(np.int64)[..., None] * depth + np.arange(depth)
    return items.reshape(len(items), -1), weights[used].repeat(depth, 1).astype(np.float32)
