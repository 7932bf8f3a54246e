"""Transforms and images that many tests share."""

import numpy as np
import pytest
from hypothesis import strategies as st

from vecprep._core import core_of
from vecprep.augment import (
    ColorJitter,
    Compose,
    Crop,
    Cutout,
    Flip,
    Grayscale,
    Identity,
    Intensity,
    OneOf,
    RandomConv,
    Rotate90,
    Translate,
)

MAKERS = {
    "Crop": lambda **options: Crop(3, **options),
    "Crop-edge": lambda **options: Crop(3, size=(18, 17), fill="edge", **options),
    "Translate": lambda **options: Translate(70, **options),
    "Cutout": lambda **options: Cutout(2, 6, **options),
    "Cutout-fixed": lambda **options: Cutout(2, 6, color=(1, 0, 1), **options),
    "Flip": Flip,
    "Rotate90": Rotate90,
    "Grayscale": Grayscale,
    "ColorJitter": ColorJitter,
    "RandomConv": RandomConv,
    "Intensity": Intensity,
    "Identity": Identity,
    "Compose": lambda **options: Compose(Crop(2), Cutout(2, 6), Flip(), Grayscale(), **options),
    "OneOf": lambda **options: OneOf(
        Compose(Flip(), Crop(2)), OneOf(ColorJitter(), Identity()), Cutout(2, 6), **options
    ),
}

ROUNDED = 0.501

every_transform = pytest.mark.parametrize("make", MAKERS.values(), ids=MAKERS)


def frames(*shape, dtype=np.uint8, seed=0):
    levels = np.random.default_rng(seed).integers(0, 256, shape or (8, 20, 20, 3), np.uint8)
    return (levels / 255).astype(dtype) if np.dtype(dtype).kind == "f" else levels.astype(dtype)


def plan_of(transform, images):
    return core_of(transform).bind(images)[0].plans[""]


@st.composite
def combinations(draw, leaves, depth=2):
    if depth == 0 or draw(st.booleans()):
        return draw(st.sampled_from(leaves))
    parts = draw(st.lists(combinations(leaves, depth - 1), min_size=1, max_size=3))
    return draw(st.sampled_from([Compose, OneOf]))(*parts)
