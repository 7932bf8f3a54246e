"""Both paths against the references, over shapes, layouts and dtypes.

test_bounds.py runs this file again with bounds checks on.
"""

from dataclasses import dataclass

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import vecprep
from tests.augment import reference
from tests.augment.cases import ROUNDED, combinations, frames
from vecprep import augment

pytestmark = pytest.mark.slow

# Around the widths of the kernels' blocks and bands.
SIDES = st.sampled_from([1, 2, 5, 15, 16, 17, 31, 32, 33, 48, 70])


@dataclass
class Images:
    """A batch as `[sample, stack, height, width, channel]`, and how it is handed over."""

    canonical: np.ndarray
    channel_axis: int | None
    has_stack_axis: bool
    memory: str

    def arrange(self, canonical):
        images = canonical if self.has_stack_axis else canonical[:, 0]
        if self.channel_axis is None:
            return images[..., 0]
        return np.moveaxis(images, -1, self.channel_axis)

    def given(self):
        images = self.arrange(self.canonical)
        if self.memory == "transposed":  # for channels first, torch's channels_last
            return images
        if self.memory == "strided":
            return np.repeat(images, 2, axis=-2)[..., ::2, :]
        return np.ascontiguousarray(images)


@st.composite
def batches(draw, *, rgb=False, square=False, dtypes=("uint8", "uint8", "float32", "float16")):
    channels = draw(st.sampled_from([3, 3, 6] if rgb else [1, 3, 3, 4, 6]))
    stack, height = draw(st.sampled_from([0, 0, 1, 2])), draw(SIDES)
    shape = (draw(st.integers(1, 5)), stack or 1, height, height if square else draw(SIDES))
    dtype = draw(st.sampled_from(dtypes))
    canonical = frames(*shape, channels, dtype=dtype, seed=draw(st.integers(0, 99)))
    canonical[:, :, 0, 0] = canonical[:, :, 0, 0, :1]  # a grey pixel, which has no hue
    return Images(
        canonical,
        draw(st.sampled_from([-1, -3, None] if channels == 1 else [-1, -3])),
        stack > 0,
        draw(st.sampled_from(["contiguous", "contiguous", "transposed", "strided"])),
    )


def check(kind, images, *args, levels=0, **options):
    """Require that both paths are within some grey levels of the reference."""
    given = images.given()
    before = given.copy()
    transform = kind(*args, channel_axis=images.channel_axis, seed=given.size, **options)
    params = transform.sample(given)
    host = transform.apply(given, params)
    with vecprep.use_device_path():
        device = transform.apply(torch.from_numpy(given), params).numpy()

    white = 1 if given.dtype.kind == "f" else 255
    expected = images.arrange(reference.expected_batch(transform, images.canonical, params))
    rounding = {"float16": 2e-3, "float32": 1e-5, "float64": 1e-5}.get(given.dtype.name)
    tolerance = 1e-9 + (levels if rounding is None else rounding)
    for result in (host, device):
        assert (result.dtype, result.shape) == (given.dtype, expected.shape)
        np.testing.assert_allclose(result, expected, rtol=0, atol=tolerance)
    assert np.abs(host.astype(np.float64) - device).max() <= white / 255
    np.testing.assert_array_equal(given, before)


@pytest.mark.parametrize("fill", ["zero", "edge"])
@pytest.mark.parametrize("keeps_size", [True, False])
@given(batches(), st.sampled_from([0, 1, 4, 12, 40]), st.data())
def test_crop(fill, keeps_size, images, pad, data):
    sides = [st.integers(1, side + 2 * pad) for side in images.canonical.shape[2:4]]
    size = None if keeps_size else data.draw(st.tuples(*sides))
    check(augment.Crop, images, pad, size=size, fill=fill)


@pytest.mark.parametrize("pad", [3, 70])
def test_crop_at_every_length_of_row(pad):
    for width in range(60, 600):
        images, crop = frames(4, 11, width), augment.Crop(pad, channel_axis=None, seed=width)
        params = {"top": [pad - 1, pad + 2, pad, pad + 1], "left": crop.sample(images)["left"]}
        padded = np.pad(images, ((0, 0), (pad, pad), (pad, pad)))
        corners = zip(padded, params["top"], params["left"], strict=True)
        expected = [image[y : y + 11, x : x + width] for image, y, x in corners]
        np.testing.assert_array_equal(crop.apply(images, params), expected)


@given(batches(dtypes=("uint8", "float64", "int32")), st.integers(0, 20), st.integers(0, 20))
def test_translate(images, taller, wider):
    height, width = images.canonical.shape[2:4]
    check(augment.Translate, images, (height + taller, width + wider))


@given(batches(dtypes=("uint8", "uint8", "float16", "float32", "float64")), st.data())
def test_cutout(images, data):
    largest = data.draw(st.integers(1, min(images.canonical.shape[2:4])))
    colors = ["random", "random", 1] + [(0, 1, 1)] * (images.canonical.shape[4] % 3 == 0)
    color = data.draw(st.sampled_from(colors))
    check(augment.Cutout, images, data.draw(st.integers(0, largest)), largest, color=color)


@pytest.mark.parametrize("dtype", ["uint8", "float16", "float32"])
@given(st.data())
def test_flip_and_rotation(dtype, data):
    check(augment.Flip, data.draw(batches(dtypes=[dtype])), 0.8)
    check(augment.Rotate90, data.draw(batches(square=True, dtypes=[dtype])))


@given(batches(rgb=True, dtypes=("uint8", "uint8", "float16", "float32", "float64")))
def test_grayscale(images):
    check(augment.Grayscale, images, 0.8, levels=ROUNDED)


@given(batches(dtypes=("uint8", "uint8", "float16", "float32", "float64")), st.floats(0, 0.7))
def test_intensity(images, scale):
    check(augment.Intensity, images, scale, levels=ROUNDED)


@given(batches(rgb=True), st.sampled_from([0, 0.4, 1.5]), st.sampled_from([0, 0.1, 0.5]))
def test_color_jitter(images, spread, hue):
    check(augment.ColorJitter, images, spread, spread, spread, hue, levels=ROUNDED)


@given(batches(rgb=True), st.data())
def test_random_conv(images, data):
    # Each side compiles anew for each dtype.
    side = data.draw(st.sampled_from([1, 3, 5])) if images.canonical.dtype == np.uint8 else 3
    check(augment.RandomConv, images, side, levels=ROUNDED)


# These keep the size. They only move pixels, so that the result is exact.
PARTS = combinations([augment.Crop(2), augment.Cutout(1, 1), augment.Flip(), augment.Identity()])


@given(batches(dtypes=("uint8", "float32")), st.lists(PARTS, min_size=1, max_size=3))
def test_nested_combinations(images, transforms):
    check(augment.OneOf, images, *transforms)
    check(augment.Compose, images, augment.Translate(72), *transforms, augment.Crop(0, size=40))


@pytest.mark.parametrize("last", [augment.Grayscale(), augment.ColorJitter(), augment.RandomConv()])
@pytest.mark.parametrize("channel_axis", [-1, -3])
def test_colour_after_another_transform_in_many_chunks(last, channel_axis):
    images = Images(frames(131, 1, 9, 18, 6), channel_axis, False, "contiguous")
    check(augment.Compose, images, augment.Crop(2), augment.Flip(), last, levels=ROUNDED)
