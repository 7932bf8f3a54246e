import inspect

import numpy as np
import pytest
import torch

from tests.augment.cases import frames
from vecprep.augment import (
    ColorJitter,
    Compose,
    Crop,
    Cutout,
    Flip,
    Grayscale,
    Identity,
    OneOf,
    RandomConv,
    Rotate90,
    Translate,
    contact_sheet,
)

ERRORS = (TypeError, ValueError)


def refuse(transform, message, call):
    before = transform.state_dict()
    with pytest.raises(ERRORS, match=message):
        call()
    assert transform.state_dict() == before


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Crop(-1), "pad must be at least 0"),
        (lambda: Crop(1.5), "pad must be an integer"),
        (lambda: Crop(10**9), "pad must be at most"),
        (lambda: Crop(size=(1, 2, 3)), r"\(height, width\)"),
        (lambda: Crop(fill="reflect"), "'zero', 'edge'"),
        (lambda: Crop(seed=-1), "seed must be at least 0"),
        (lambda: Crop(channel_axis=0), "pass -1 for channels last"),
        (lambda: Crop(channel_axis="last"), "pass -1 for channels last"),
        (lambda: Translate(0), "size must be at least 1"),
        (lambda: Cutout(5, 4), "at least min_size"),
        (lambda: Cutout(color="red"), "RGB triple"),
        (lambda: Cutout(color=(1, 2)), "RGB triple"),
        (lambda: Cutout(color=np.nan), "finite"),
        (lambda: Flip(1.5), "at most 1"),
        (lambda: Grayscale(-0.1), "at least 0"),
        (lambda: ColorJitter(hue=0.6), "hue must be .* at most 0.5"),
        (lambda: ColorJitter(contrast=-1), "contrast"),
        (lambda: RandomConv(4), "odd"),
        (lambda: Compose(), "at least one"),
        (lambda: Compose([Crop()]), "separate arguments"),
        (lambda: Compose(Crop), "separate arguments"),
        (lambda: Compose(Crop(channel_axis=-1), Flip(channel_axis=1)), "disagree"),
        (lambda: OneOf(Crop(), weights=[1, 1]), "one a transform"),
        (lambda: OneOf(Crop(), weights=[0]), "above 0"),
        (lambda: OneOf(Crop(), Flip(), weights=[2, -1]), "at least 0"),
        (lambda: contact_sheet(frames(), []), "one or more"),
        (lambda: contact_sheet(frames(0, 9, 9), Flip()), "empty batch"),
        (lambda: contact_sheet(frames(dtype="i4"), Flip()), "uint8 or float"),
        (lambda: Crop()(frames(dtype=">f4")), "byte order"),
        (lambda: Crop()(np.broadcast_to(0, (1, 1, 2**25))), "sides must be at most"),
        (lambda: Crop()("frames"), "real numbers"),
    ],
)
def test_wrong_arguments(make, message):
    with pytest.raises(ERRORS, match=message):
        make()


def test_settings_cannot_be_changed_behind_the_checks():
    with pytest.raises(AttributeError, match="make a new Crop"):
        Crop().pad = 9


@pytest.mark.parametrize(
    ("transform", "images", "message"),
    [
        (Crop(), frames(8, 17), "batch of images"),
        (Crop(), frames(8, 0, 9), "batch of images"),
        (Crop(), frames(2, 8, 8, 8), "pass channel_axis=-1"),
        (Crop(channel_axis=2), frames(2, 3, 8, 8), "pass -1 if"),
        (Crop(channel_axis=7), frames(2, 3, 8, 8), "pass -1 if"),
        (Crop(channel_axis=-1), frames(8, 8, 3), r"images\[None\]"),
        (Crop(2, size=(13, 9)), frames(2, 8, 9), "13 x 9 .* 8 x 9.* 12 x 13"),
        (Translate(8), frames(2, 8, 9), "8 x 9 .* 8 x 8"),
        (Cutout(), frames(2, 20, 64), "30 x 30 .* 20 x 64"),
        (Cutout(2, 4), frames(dtype="i4"), "pass a fixed color"),
        (Cutout(2, 4, color=0.5), frames(), "whole numbers from 0 to 255"),
        (Cutout(2, 4, color=256), frames(), "whole numbers from 0 to 255"),
        (Cutout(2, 4, color=(1, 2, 3)), frames(2, 8, 8), "pass one value"),
        (Rotate90(), frames(2, 8, 9), r"square images, got 8 x 9.*Translate\(9\)"),
        (Grayscale(), frames(2, 8, 8), "needs RGB"),
        (Grayscale(channel_axis=None), frames(2, 3, 8, 8), "needs RGB"),
        (ColorJitter(), frames(2, 4, 8, 8), "needs RGB"),
        (RandomConv(), frames(2, 8, 8, 1), "needs RGB"),
        (RandomConv(), frames(dtype="i4"), "uint8 or float"),
        (Compose(Crop(0, size=8), Cutout(2, 9)), frames(), "9 x 9 .* 8 x 8"),
        (OneOf(Translate(30), Identity()), frames(), "one size"),
        (Crop(), {"state": frames(8, 17)}, "keys="),
        (Crop(), {"a": frames(2, 9, 9), "b": frames(3, 9, 9)}, "equally long"),
        (Cutout(), {"a": {"b": frames()}}, "under key 'a/b'"),
    ],
    ids=lambda value: value if isinstance(value, str) else type(value).__name__,
)
def test_wrong_images(path, transform, images, message):
    for method in (transform, transform.sample, transform.center):
        refuse(transform, message, lambda method=method: method(path.put(images)))


def test_wrong_keys():
    crop = Crop()
    refuse(crop, "the keys are", lambda: crop({"a": frames()}, keys="b"))
    refuse(crop, "plain array", lambda: crop(frames(), keys="b"))
    batch = {"a": frames(), "b": frames()}
    params, plain = crop.sample(batch, keys="a"), crop.sample(frames())
    refuse(crop, "no entry 'b'", lambda: crop.apply(batch, params, keys="b"))
    refuse(crop, "by key", lambda: crop.apply(batch, plain))
    refuse(crop, "entry 'b'", lambda: crop(batch, out={"a": frames()}))
    refuse(crop, "overlaps", lambda: crop(batch, out={"a": batch["b"], "b": frames()}))
    refuse(crop, "overlaps", lambda: crop(batch, out=dict.fromkeys(batch, frames())))


@pytest.mark.parametrize(
    ("params", "message"),
    [
        (Crop().sample(frames(7, 20, 20, 3)), r"\(7,\), but a batch of 8"),
        (Crop().sample(frames(8, 20, 21, 3)), r"size \(20, 21\), not \(20, 20\)"),
        (Flip().sample(frames()), "expected the parameters"),
        (None, "must be a dict"),
        ({"top": [0] * 8, "left": [0] * 7 + [9]}, "'left' .* 0 to 8, got 9 for sample 7"),
        ({"top": [-1] * 8, "left": [0] * 8}, "'top' .* 0 to 8, got -1"),
        ({"top": [0.5] * 8, "left": [0] * 8}, "whole number"),
        ({"top": [np.nan] * 8, "left": [0] * 8}, "got nan"),
        ({"top": ["0"] * 8, "left": [0] * 8}, "real numbers"),
    ],
)
def test_wrong_parameters(path, params, message):
    crop = Crop()
    refuse(crop, message, lambda: crop.apply(path.put(frames()), params))


@pytest.mark.parametrize(
    ("transform", "edits", "message"),
    [
        (Cutout(2, 6), {"height": 6, "top": 15}, "'top' .* 0 to 14"),
        (Compose(Flip(), Cutout(2, 6)), {"1/width": 3, "1/left": 18}, "'1/left' .* 0 to 17"),
        (Cutout(2, 6), {"color": 256}, "0 to 255"),
        (OneOf(Flip(), Crop()), {"choice": 2}, "0 to 1"),
        (Rotate90(), {"turns": 4}, "0 to 3"),
        (RandomConv(), {"weights": np.inf}, "finite"),
    ],
)
def test_edited_parameters_are_checked(path, transform, edits, message):
    images = path.put(frames())
    params = transform.sample(images)
    for name, value in edits.items():
        params[name][3] = value
    if path.name == "cuda":  # reading them there would stall the GPU
        params = path.get(dict(params))
    refuse(transform, message, lambda: transform.apply(images, params))


def test_a_wrong_out(path):
    crop, longer = Crop(), path.put(frames(9, 20, 20, 3))
    images, one = longer[:8], path.put(frames(1, 20, 20, 3))
    repeated = one.expand(8, -1, -1, -1) if path.device else np.broadcast_to(one, images.shape)
    for out, message in [
        (path.put(frames(8, 20, 20, 4)), r"shape \(8, 20, 20, 3\)"),
        (path.put(frames(dtype="f4")), "dtype uint8"),
        (frames() if path.device else torch.from_numpy(frames()), "out must be"),
        (images, "overlaps"),
        (longer[1:], "overlaps"),
        (repeated, "read-only or broadcast"),
    ]:
        refuse(crop, message, lambda out=out: crop(images, out=out))
    np.testing.assert_array_equal(path.get(longer), frames(9, 20, 20, 3))


@pytest.mark.parametrize("channels", [1, 3, 4])
def test_one_image_is_not_taken_for_a_batch_of_narrow_ones(channels):
    image = np.arange(8 * 8 * channels, dtype=np.uint8).reshape(8, 8, channels)
    with pytest.raises(ValueError, match=r"one image.*images\[None\]"):
        Flip(1.0)(image)
    np.testing.assert_array_equal(Flip(1.0)(image[None])[0], image[:, ::-1])
    np.testing.assert_array_equal(Flip(1.0, channel_axis=None)(image), image[:, :, ::-1])


@pytest.mark.parametrize("kind", [Identity, Rotate90])
def test_a_transform_with_no_constructor_shows_its_arguments(kind):
    assert list(inspect.signature(kind).parameters) == ["channel_axis", "seed"]
