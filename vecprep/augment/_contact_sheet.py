"""A picture of what transforms do."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from vecprep._arrays.backend import to_numpy
from vecprep._arrays.checks import check_int, check_numbers, require
from vecprep._arrays.layout import Layout
from vecprep._arrays.types import AnyArray
from vecprep._core import core_of
from vecprep.augment._transform import Transform


def contact_sheet(
    images: AnyArray, transforms: Transform | Iterable[Transform], *, gap: int = 2
) -> NDArray[np.uint8]:
    """Lay out images as one picture: a row of the originals, then a row for each transform.

    A stack shows its first frame. The transforms draw as in any call. Needs the `viz` extra.

    Args:
        images: A batch in any layout, uint8 or floats from 0 to 1.
        transforms: One transform or several.
        gap: White pixels between the images. Smaller images are centred on white.

    Returns:
        An RGB picture, `[height, width, 3]` of uint8.

    Examples:
        >>> from vecprep.augment import Crop, Flip
        >>> contact_sheet(np.zeros((5, 64, 64, 3), np.uint8), [Crop(), Flip()]).shape
        (200, 332, 3)
    """
    util = require("skimage.util", "viz")
    gap = check_int("gap", gap, 0)
    listed = list(transforms) if isinstance(transforms, Iterable) else [transforms]
    if not listed or not all(isinstance(transform, Transform) for transform in listed):
        raise TypeError(f"transforms must be one or more vecprep transforms, got {transforms!r}")
    images = to_numpy(check_numbers("images", images))
    plans = [core_of(transform).bind(images)[0].plans[""] for transform in listed]
    layout = plans[0].layout
    if len(images) == 0:
        raise ValueError("a contact sheet needs at least one image, got an empty batch")
    if not (layout.is_float or layout.dtype == "uint8"):
        raise TypeError(f"a contact sheet needs uint8 or float images, got {layout.dtype}")

    rows = [_first_frames(images, layout)]
    for transform, plan in zip(listed, plans, strict=True):
        rows.append(_first_frames(transform(images), plan.result))
    height, width = (max(row.shape[axis] for row in rows) for axis in (1, 2))
    cells = np.full((len(rows), len(images), height, width, 3), 255, np.uint8)
    for cell, row in zip(cells, rows, strict=True):
        top, left = (height - row.shape[1]) // 2, (width - row.shape[2]) // 2
        shown = row if row.dtype == np.uint8 else util.img_as_ubyte(np.nan_to_num(row).clip(0, 1))
        cell[:, top : top + row.shape[1], left : left + row.shape[2]] = shown
    return util.montage(
        cells.reshape(-1, height, width, 3),
        fill=(255, 255, 255),
        grid_shape=cells.shape[:2],
        padding_width=gap,
        channel_axis=-1,
    )


def _first_frames(images: np.ndarray, layout: Layout) -> np.ndarray:
    """Return `[sample, height, width, channel]` with three channels, or one for grey."""
    planes = images.reshape(len(images), layout.planes, *layout.size, layout.depth)
    channels = np.moveaxis(planes, 1, 3).reshape(len(images), *layout.size, -1)
    return channels[..., : layout.colors]
