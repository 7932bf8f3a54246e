"""Copies in other processes and in read-only memory, and what a batch was."""

import multiprocessing
import pickle
from collections import namedtuple

import gymnasium as gym
import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal

from tests.augment.cases import every_transform, frames
from tests.wrappers.test_augment_observation import ACTIONS, Still
from vecprep._core.augment import BoundPlans
from vecprep.augment import Compose, Crop
from vecprep.wrappers import AugmentObservation


def read_only_copy(value):
    buffers = []
    data = pickle.dumps(value, 5, buffer_callback=buffers.append)
    return pickle.loads(data, buffers=[bytes(buffer.raw()) for buffer in buffers])


@every_transform
def test_a_transform_and_its_parameters_arrive_in_read_only_memory(path, make):
    transform, images = make(), path.put(frames())
    params = transform.sample(frames())
    arrived, given = read_only_copy((transform, params))
    assert_array_equal(path.get(arrived(images)), path.get(transform(images)))
    assert_array_equal(*(path.get(arrived.apply(images, own)) for own in (given, params)))


def test_a_wrapper_arrives_in_read_only_memory_and_still_shares_its_transforms_generator():
    still = Still(gym.spaces.Box(0, 1, (8, 8, 3)))
    envs = AugmentObservation(still, Crop(seed=0), redraw="episode")
    envs.reset()
    both = [envs, read_only_copy(envs)]
    mask = {"reset_mask": np.array([True, False, True])}
    assert_array_equal(*(each.reset(options=mask)[0] for each in both))
    assert_array_equal(*(each.step(ACTIONS)[0] for each in both))
    assert_array_equal(*(each.transform(frames()) for each in both))


def draws_of(transform):
    return tuple(transform(np.arange(100, dtype=np.uint8).reshape(1, 10, 10).repeat(16, 0)).flat)


class Pictures(torch.utils.data.Dataset):
    def __init__(self, transform, combine):
        self.transform, self.combine = transform, combine

    def __len__(self):
        return 2

    def __getitem__(self, index):
        return str(draws_of(Compose(self.transform) if self.combine else self.transform))


@pytest.mark.slow
@pytest.mark.parametrize(("seed", "combine"), [(None, False), (0, False), (0, True)])
def test_loader_workers_draw_anew_each_epoch_and_a_seeded_run_repeats(seed, combine):
    def run():
        crop = Crop(0, size=1, seed=seed)
        draws_of(crop)
        options = {"num_workers": 2, "generator": torch.Generator().manual_seed(0)}
        loader = torch.utils.data.DataLoader(Pictures(crop, combine), None, **options)
        return [batch for _ in range(3) for batch in loader]

    first = run()
    assert len(set(first)) == 6
    assert (first == run()) == (seed is not None)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_other_children_take_fresh_entropy_unless_there_is_a_seed(method):
    crops = [Crop(0, size=1), Crop(0, size=1, seed=0)]
    with multiprocessing.get_context(method).Pool(1) as pool:
        theirs = pool.map(draws_of, crops)
    assert [own == draws_of(crop) for own, crop in zip(theirs, crops, strict=True)] == [False, True]


def test_named_tuples_and_keys_that_are_no_strings_come_back(path):
    Seen = namedtuple("Seen", "cameras joints")
    batch = Seen({7: path.put(frames())}, np.zeros((8, 2)))
    crop = Crop(0, size=4)
    for result in (crop(batch), crop.center(batch), crop.apply(batch, crop.sample(batch))):
        assert type(result) is Seen
        assert {key: x.shape for key, x in result.cameras.items()} == {7: (8, 4, 4, 3)}


def test_a_masked_array_is_refused_at_every_call():
    crop, masked = Crop(), np.ma.masked_less(frames(), 9)
    for _ in range(2):
        with pytest.raises(TypeError, match="images is a masked array"):
            crop(masked)


@pytest.mark.parametrize("redraw", ["step", "episode"])
def test_an_interrupt_after_the_draw_leaves_the_wrapper_as_it_was(redraw, monkeypatch):
    class Ending(Still):
        def step(self, actions):
            return self.observations, np.zeros(3), np.ones(3, bool), np.zeros(3, bool), {}

    envs = AugmentObservation(Ending(gym.spaces.Box(0, 1, (8, 8, 3))), Crop(), redraw=redraw)
    envs.reset()
    envs.step(ACTIONS)
    before, draw = envs.state_dict(), BoundPlans.draw

    def interrupted(*arguments):
        draw(*arguments)
        raise KeyboardInterrupt

    monkeypatch.setattr(BoundPlans, "draw", interrupted)
    with pytest.raises(KeyboardInterrupt):
        envs.step(ACTIONS)
    assert envs.state_dict() == before
