"""Draws: their ranges, seeds and saved state."""

import copy
import pickle

import numpy as np
import pytest
from scipy import stats

from tests.augment.cases import every_transform, frames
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
)

MANY = np.broadcast_to(np.uint8(0), (20_000, 8, 8, 3))


def assert_uniform(values, expected):
    found, counts = np.unique(values, return_counts=True)
    assert found.tolist() == list(expected)
    assert stats.chisquare(counts).pvalue > 1e-4


def test_all_25_offsets_of_a_crop_occur_equally_often(path):
    marked = np.zeros((5000, 5, 5), np.uint8)
    marked[:, 2, 2] = 1
    cropped = path.get(Crop(pad=2, seed=0)(path.put(marked)))
    assert_uniform(cropped.reshape(5000, 25).argmax(1), range(25))


@every_transform
def test_64_copies_of_one_image_come_out_differently(path, make):
    transform = make(seed=0)
    result = path.get(transform(path.put(frames(1, 20, 20, 3).repeat(64, 0))))
    assert (len(np.unique(result, axis=0)) > 1) != isinstance(transform, Identity)


def test_cutout_draws_size_and_place_apart_and_inside_the_image():
    params = Cutout(2, 5, seed=0).sample(np.broadcast_to(np.uint8(0), (40_000, 8, 11, 3)))
    assert_uniform((params["height"] - 2) * 4 + params["width"] - 2, range(16))
    for side in range(2, 6):
        box = (params["height"] == side) & (params["width"] == side)
        places = params["top"][box] * (12 - side) + params["left"][box]
        assert_uniform(places, range((9 - side) * (12 - side)))
    for channel in params["color"].T:
        assert_uniform(channel, range(256))
    assert np.abs(np.corrcoef(params["color"].T) - np.eye(3)).max() < 0.02


def test_cutout_covers_every_pixel_with_whole_boxes_up_to_255(path):
    cutout = Cutout(3, 3, color=9, seed=0)
    covered = path.get(cutout(path.put(np.zeros((2000, 7, 9), np.uint8)))) == 9
    assert covered.any(0).all()
    assert (covered.sum((1, 2)) == 9).all()
    colored = path.get(Cutout(3, 3, seed=0)(path.put(MANY[:3000])))
    assert colored.max((0, 1, 2)).tolist() == [255] * 3


def test_translations_and_turns_are_uniform():
    params = Translate((10, 12), seed=0).sample(MANY)
    assert_uniform(params["top"] * 5 + params["left"], range(15))
    assert_uniform(Rotate90(seed=0).sample(MANY)["turns"], range(4))


@pytest.mark.parametrize(("kind", "name"), [(Flip, "flip"), (Grayscale, "gray")])
@pytest.mark.parametrize("p", [0, 0.2, 1])
def test_flags_have_their_probability(kind, name, p):
    flags = kind(p, seed=0).sample(MANY)[name]
    assert flags.dtype == bool
    assert stats.binomtest(flags.sum(), len(flags), p).pvalue > 1e-4


def test_real_parameters_are_uniform_over_their_range():
    params = ColorJitter(0.4, 1.5, 0.1, 0.25, seed=0).sample(MANY)
    params |= RandomConv(5, seed=0).sample(MANY[:100])
    ranges = {
        "brightness": (0.6, 1.4),
        "contrast": (0, 2.5),
        "saturation": (0.9, 1.1),
        "hue": (-0.25, 0.25),
        "weights": (-0.2, 0.2),
    }
    for name, (low, high) in ranges.items():
        assert stats.kstest(params[name].ravel(), "uniform", (low, high - low)).pvalue > 1e-4


def test_one_of_follows_its_weights():
    choices = OneOf(*[Identity()] * 4, weights=[1, 0, 3, 0], seed=0).sample(MANY)["choice"]
    assert set(choices) == {0, 2}
    assert np.mean(choices == 0) == pytest.approx(0.25, abs=0.01)
    assert_uniform(OneOf(*[Identity()] * 3, seed=0).sample(MANY)["choice"], range(3))


def test_successive_calls_are_independent():
    crop = Crop(1, seed=0)
    assert_uniform(crop.sample(MANY)["top"] * 3 + crop.sample(MANY)["top"], range(9))


@every_transform
def test_a_call_is_a_draw_and_its_application(path, make):
    images, caller, applier = path.put(frames()), make(seed=5), make(seed=5)
    for _ in range(3):
        applied = applier.apply(images, applier.sample(images))
        np.testing.assert_array_equal(path.get(caller(images)), path.get(applied))


def test_seeds_differ_and_no_seed_is_fresh():
    results = [Crop(seed=seed)(frames()) for seed in (0, 1, None, None)]
    assert len(np.unique(results, axis=0)) == 4


def test_a_combination_takes_its_seed_from_its_parts():
    def make():
        return OneOf(Compose(Crop(seed=1)), Identity())

    np.testing.assert_array_equal(make()(frames()), make()(frames()))
    crop = Crop(seed=1)
    assert not np.array_equal(Compose(crop)(frames()), Compose(crop)(frames()))


@every_transform
def test_state_copies_and_pickles_carry_on_exactly(path, make):
    images, transform, loaded = path.put(frames()), make(), make()
    transform(images)
    transform.center(images)
    loaded.load_state_dict(transform.state_dict())
    twins = [loaded, copy.deepcopy(transform), pickle.loads(pickle.dumps(transform))]
    expected = path.get(transform(images))
    for twin in twins:
        np.testing.assert_array_equal(path.get(twin(images)), expected)


@pytest.mark.parametrize("damage", [{"random": -1}, {"random": "7"}, {"kind": "Flip"}])
def test_a_wrong_state_changes_nothing(damage):
    crop = Crop()
    before = crop.state_dict()
    with pytest.raises(ValueError, match="state"):
        crop.load_state_dict(Crop().state_dict() | damage)
    assert crop.state_dict() == before
