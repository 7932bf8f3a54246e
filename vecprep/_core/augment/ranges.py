"""Whether the parts of a transform get floats in the range that they take them to have."""

from typing import Any

from vecprep._arrays.layout import Layout
from vecprep._core import core_of


def parts_of(transform: Any) -> list[Any]:
    """List the transforms and functions that a transform is made of, in order."""
    if getattr(transform, "_operation", None) == ("parts",):
        return [part for child in transform.transforms for part in parts_of(child)]
    return [transform]


def range_mistake(
    transform: Any, image: Layout, low: float, high: float, most: float = 1e30
) -> str:
    """Say if floats with other bounds would be taken as 0 to 1. Bounds past `most` tell nothing."""
    is_float = image.is_float
    for part in parts_of(transform):
        if not type(part).__module__.startswith("vecprep."):
            break  # a user's code may give any range
        if core_of(part).converts:
            (low, high), is_float = part.output_bounds(image, low, high), True
        is_outside = -most <= float(low) < -1e-3 or 1 + 1e-3 < float(high) < most
        if is_float and is_outside and core_of(part).assumes_pixel_range:
            return (
                f"{part} takes floats as colours from 0 to 1, but these range from {low:g} to "
                f"{high:g}: augment the images as uint8, or scale them to 0 to 1 first"
            )
    return ""
