"""What goes in and comes out: layouts, nesting, `out`, memory and threads."""

import tracemalloc

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal

from tests.augment.cases import MAKERS, every_transform, frames
from tests.augment.reference import REFERENCES
from vecprep import augment
from vecprep.augment import Compose, Crop, Cutout, Flip, OneOf, Translate, contact_sheet


def test_every_public_transform_is_tested():
    public = {getattr(augment, name) for name in augment.__all__}
    public -= {augment.Transform, augment.Param, contact_sheet}
    public.remove(augment.ToFloat)  # these tests keep the dtype, so test_to_float.py has its own
    assert public == set(REFERENCES) == {type(make()) for make in MAKERS.values()}


@every_transform
def test_one_draw_fits_either_layout_and_either_kind(path, make):
    transform, last = make(seed=0), frames()
    params = transform.sample(path.put(last))
    expected = transform.apply(last, params).astype(int)
    first = path.get(transform.apply(path.put(last.transpose(0, 3, 1, 2).copy()), params))
    assert np.abs(first.transpose(0, 2, 3, 1) - expected).max() <= 1


@pytest.mark.parametrize(
    ("shape", "channel_axis", "expected"),
    [
        ((2, 9, 8), "auto", (2, 5, 6)),
        ((2, 4, 9, 8), "auto", (2, 4, 5, 6)),
        ((2, 9, 8, 1), "auto", (2, 5, 6, 1)),
        ((2, 4, 9, 8, 3), "auto", (2, 4, 5, 6, 3)),
        ((2, 4, 3, 9, 8), "auto", (2, 4, 3, 5, 6)),
        ((2, 12, 9, 8), 1, (2, 12, 5, 6)),
        ((2, 9, 8, 12), 3, (2, 5, 6, 12)),
        ((2, 8, 8, 8), None, (2, 8, 5, 6)),
    ],
)
def test_the_channel_axis(path, shape, channel_axis, expected):
    crop = Crop(0, size=(5, 6), channel_axis=channel_axis)
    assert crop(path.put(frames(*shape))).shape == expected


def test_a_combination_takes_the_channel_axis_that_a_part_names():
    both = Compose(Flip(), OneOf(Crop(0, size=2, channel_axis=-1)))
    assert both(frames(2, 3, 3, 3)).shape == both.center(frames(2, 3, 3, 3)).shape == (2, 2, 2, 3)


def test_read_only_reversed_and_broadcast_images():
    crop, images = Crop(seed=0), frames()
    params = crop.sample(images)
    frozen = images.copy()
    frozen.flags.writeable = False
    views = (frozen, images[::-1, ::-1], np.broadcast_to(images[0], images.shape), images.tolist())
    for view in (*views, np.asfortranarray(images)):
        assert_array_equal(crop.apply(view, params), crop.apply(np.array(view, order="C"), params))


@every_transform
def test_channels_last_memory_is_kept(path, make):
    if path.device is None:
        assert make()(frames().transpose(0, 3, 1, 2)).transpose(0, 2, 3, 1).flags.c_contiguous
        return
    images = path.put(frames(8, 3, 20, 20))
    assert make()(images).is_contiguous()
    result = make()(images.contiguous(memory_format=torch.channels_last))
    assert result.is_contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize("dtype", [bool, np.uint16, np.int64])
def test_masks_and_depth_maps_move_like_images(path, dtype):
    transform = Compose(Crop(), Flip(), augment.Rotate90(), Cutout(2, 6, color=1), seed=0)
    images = frames() // 128
    params = transform.sample(images)
    result = path.get(transform.apply(path.put(images, dtype), params))
    assert_array_equal(result, transform.apply(images, params).astype(dtype), strict=True)


def test_a_fixed_colour_can_be_the_largest_depth(path):
    covered = Cutout(2, 2, color=65535)(path.put(np.zeros((1, 2, 2), np.uint16)))
    assert (path.get(covered) == 65535).all()


def test_padding_is_zero_even_beside_nan(path):
    images = path.put(np.full((1, 2, 2), np.nan, np.float32))
    result = path.get(Crop(1).apply(images, {"top": [0], "left": [0]}))
    assert_array_equal(result, [[[0, 0], [0, np.nan]]])


@every_transform
def test_an_empty_batch(path, make):
    transform, empty = make(), path.put(frames(0, 20, 20, 3))
    before = transform.state_dict()
    results = [transform(empty), transform.center(empty)]
    results.append(transform.apply(empty, transform.sample(empty)))
    assert transform.state_dict() == before
    for result in results:
        assert path.get(result).shape == (0, *transform(frames()).shape[1:])


@every_transform
def test_results_are_new_memory(path, make):
    images = path.put(frames())
    for result in (make()(images), make().center(images)):
        assert not np.shares_memory(path.get(result), path.get(images))


@every_transform
def test_out_takes_the_result_whatever_its_strides(path, make):
    images = path.put(frames())
    expected = path.get(make(seed=0)(images))
    rollout = path.put(np.zeros((len(expected), 2, *expected.shape[1:]), np.uint8))
    for out in (path.put(np.zeros_like(expected)), rollout[:, 1]):
        assert make(seed=0)(images, out=out) is out
        assert_array_equal(path.get(out), expected)
    assert not path.get(rollout)[:, 0].any()


def test_out_may_lie_between_the_images(path):
    both = path.put(frames(8, 2, 20, 20, 3))
    Flip(1.0)(both[:, 0], out=both[:, 1])
    assert_array_equal(path.get(both)[:, 1], path.get(both)[:, 0, :, ::-1])


@every_transform
def test_center_has_no_randomness_and_the_usual_shape(path, make):
    transform, images = make(), frames()
    before = transform.state_dict()
    centered = path.get(transform.center(path.put(images)))
    assert transform.state_dict() == before
    assert centered.shape == transform(images).shape
    expected = {20: images, 18: images[:, 1:19, 1:18]}
    expected[70] = np.pad(images, ((0, 0), (25, 25), (25, 25), (0, 0)))
    assert_array_equal(centered, expected[centered.shape[1]])


def test_the_center_of_a_chain_loses_what_its_crop_loses(path):
    chain = Compose(Crop(0, size=1), Cutout(1, 1), Translate(3))
    result = path.get(chain.center(path.put(np.arange(9, dtype=np.uint8).reshape(1, 3, 3))))
    assert_array_equal(result, [[[0, 0, 0], [0, 4, 0], [0, 0, 0]]])


def nested():
    camera = {"rgb": frames(), "depth": frames()[..., 0]}
    return {
        "camera": camera,
        "wrist": frames(8, 12, 12, 3),
        "history": frames(8, 4, 17, dtype="f4"),
    }


def test_images_of_a_dict_are_found_and_those_of_one_size_stay_aligned(path):
    batch = path.put(nested())
    result = Crop(seed=0)(batch)
    assert result["history"] is batch["history"]
    result = path.get(result)
    assert_array_equal(result["camera"]["rgb"][..., 0], result["camera"]["depth"])
    assert not np.array_equal(result["camera"]["rgb"], nested()["camera"]["rgb"])
    assert not np.array_equal(result["wrist"], nested()["wrist"])


def test_chosen_keys_with_shared_draws_and_out(path):
    batch, out = path.put(nested()), path.put(nested())
    expected = path.get(Crop(seed=0)(batch["camera"]["rgb"]))
    crop = Crop(seed=0)
    params = crop.sample(batch, keys="camera/rgb")
    results = (crop.apply(batch, params), Crop(seed=0)(batch, out, keys=["camera/rgb"]))
    for result in results:
        assert_array_equal(path.get(result["camera"]["rgb"]), expected)
        assert result["wrist"] is batch["wrist"]
    assert results[1]["camera"]["rgb"] is out["camera"]["rgb"]
    centered = Crop(0, size=4).center((batch["wrist"], batch["history"]))
    assert [tuple(leaf.shape) for leaf in centered] == [(8, 4, 4, 3), (8, 4, 17)]


def test_a_later_call_follows_its_own_keys_and_out(path):
    batch, flip = path.put({"a": frames(), "b": frames()}), Flip(1.0)
    for key in "abab":
        result = flip(batch, keys=key)
        assert [name for name in batch if result[name] is not batch[name]] == [key]
    flip(batch["a"], out=batch["b"])
    with pytest.raises(ValueError, match="overlaps"):
        flip(batch["a"], out=batch["a"])


def test_arrays_and_tensors_in_one_batch_share_their_draw(any_path):
    images = frames(2, 8, 8, 3)
    result = Crop(seed=0)({"array": images, "other": any_path.put(images)})
    assert_array_equal(result["array"], Crop(seed=0)(images), strict=True)
    assert_array_equal(any_path.get(result["other"]), result["array"])


@every_transform
def test_results_do_not_depend_on_the_thread_count(make, set_threads, monkeypatch):
    monkeypatch.setattr("vecprep._ops.threads.MIN_BYTES_PER_THREAD", 1)
    for images in (frames(47, 20, 20, 3), frames(47, 20, 40, 3)[:, :, ::2]):
        set_threads(1)
        expected = make(seed=0)(images)
        set_threads(3)
        assert_array_equal(make(seed=0)(images), expected)


@every_transform
@pytest.mark.parametrize("stride", [1, 2])
def test_peak_memory_is_the_output_and_a_tenth(make, stride):
    transform, images = make(), frames(64, 64, 64 * stride, 3)[:, :, ::stride]
    if transform(images).shape[1] < 64:  # a strided sample is copied whole before it is cropped
        images = frames(256, 20, 20 * stride, 3)[:, :, ::stride]
        transform(images)
    tracemalloc.start()
    try:
        result = transform(images)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert result.nbytes <= peak <= 1.1 * result.nbytes


@pytest.mark.parametrize("dtype", [np.uint8, np.float32])
def test_a_contact_sheet_has_the_originals_and_a_row_for_each_transform(path, dtype):
    images = path.put(frames(2, 6, 8, 10, dtype=dtype))
    sheet = contact_sheet(images, [Flip(1.0), Crop(0, size=(4, 10), seed=0)], gap=1)
    assert (sheet.shape, sheet.dtype) == ((3 * 9 + 1, 2 * 11 + 1, 3), np.uint8)
    second = frames(2, 6, 8, 10)[1, :3].transpose(1, 2, 0)
    assert_array_equal(sheet[1:9, 12:22], second)
    assert_array_equal(sheet[10:18, 12:22], second[:, ::-1])
    assert (sheet[18:21] == 255).all()


def test_a_contact_sheet_of_grey_images():
    sheet = contact_sheet(frames(1, 8, 8), Flip(0.0), gap=0)
    assert_array_equal(sheet, np.tile(frames(1, 8, 8)[0, ..., None], (2, 1, 3)))
