"""A release's state files and state dicts load, and give what they gave there."""

from functools import cache

import pytest
import torch

import vecprep
from tests.released import stored
from tests.released.pieces import use_after
from tests.released.results import assert_same, results

FILES = stored("states/*")


@cache
def state_dicts(kind):
    return {
        (release, name): state
        for (release, _), file in stored(f"{kind}.pt").items()
        for name, state in torch.load(file, weights_only=True).items()
    }


@pytest.mark.parametrize(("release", "name"), FILES)
def test_a_released_file_loads(release, name):
    result = use_after(name, lambda new: vecprep.load(new, FILES[release, name]))
    assert_same(result, results(release)[name]["loaded"])


@pytest.mark.parametrize(("release", "name"), state_dicts("state_dicts"))
def test_a_released_state_dict_loads(release, name):
    state = state_dicts("state_dicts")[release, name]
    result = use_after(name, lambda new: vecprep.load_state_dict(new, state))
    assert_same(result, results(release)[name]["loaded"])


@pytest.mark.parametrize(("release", "name"), state_dicts("own_state_dicts"))
def test_what_an_objects_own_method_gave_loads(release, name):
    def load(new):
        options = {"strict": True} if isinstance(new, torch.nn.Module) else {}
        new.load_state_dict(state_dicts("own_state_dicts")[release, name], **options)

    assert_same(use_after(name, load), results(release)[name]["loaded_by_method"])
