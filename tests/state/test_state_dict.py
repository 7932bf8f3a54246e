"""`vecprep.state_dict` and `load_state_dict`, for all that `save` and `load` take."""

import io

import numpy as np
import pytest
import torch

import vecprep
from testing.subjects import RECIPES
from tests.released.pieces import plain
from tests.state.test_save import cartpole, play, stack, trained
from vecprep import Normalizer, load_state_dict, state_dict
from vecprep.wrappers import NormalizeObservation, NormalizeReward


def through_torch(state):
    torch.save(state, stream := io.BytesIO())
    return torch.load(io.BytesIO(stream.getvalue()), weights_only=True)


@pytest.mark.parametrize("name", RECIPES)
def test_it_loads_what_a_file_loads(tmp_path, name):
    recipe = RECIPES[name]
    used, from_file, from_dict = recipe.used(), recipe.make(), recipe.make()
    vecprep.save({"it": used}, tmp_path / "state")
    state = state_dict({"it": used})
    recipe.use(used)  # the state is a copy
    vecprep.load({"it": from_file}, tmp_path / "state")
    load_state_dict({"it": from_dict}, through_torch(state))
    assert state_dict({"it": from_dict}) == state_dict({"it": from_file})
    np.testing.assert_equal(plain(recipe.use(from_dict)), plain(recipe.use(from_file)))


def test_a_whole_stack_resumes_through_other_libraries_wrappers():
    original, resumed = stack(), stack()
    play(original, 30, seed=0)
    state = state_dict(original)
    load_state_dict(resumed, state)
    load_state_dict(evaluation := NormalizeObservation(cartpole(5)), state)
    assert evaluation.obs_rms.count == original.env.env.env.obs_rms.count > 0
    np.testing.assert_equal(play(resumed, 30, seed=1), play(original, 30, seed=1))


def test_the_methods_of_a_wrapper_cover_those_beneath_it():
    original, resumed, partly = (NormalizeReward(NormalizeObservation(cartpole())) for _ in "abc")
    play(original, 30, seed=0)
    with pytest.raises(ValueError, match="holds no 'NormalizeObservation'"):
        resumed.load_state_dict(NormalizeReward(cartpole()).state_dict())
    resumed.load_state_dict(through_torch(original.state_dict()))
    assert resumed.state_dict() == state_dict(original)
    assert resumed.env.obs_rms.count == 62

    as_released = {"format_version": 1, **state_dict(original)["pieces"]["NormalizeReward"]}
    partly.load_state_dict(as_released)
    assert (partly.return_rms.count, partly.env.obs_rms.count) == (original.return_rms.count, 0)


def test_an_objects_own_state_dict_loads_too_and_the_reverse_says_how():
    load_state_dict(fresh := Normalizer(), trained(3).state_dict())
    assert fresh.stats.mean == 3
    with pytest.raises(ValueError, match=r"vecprep\.load_state_dict"):
        fresh.load_state_dict(state_dict(fresh))


def test_what_does_not_fit_changes_nothing():
    state = state_dict({"a": trained(1), "b": trained(2, clip=3.0)})
    target = {"a": trained(8), "b": trained(9)}
    for wrong, message in [
        (state, r"'b' from the state dict.*clip=3\.0"),
        (state_dict({"a": trained(1)}), "holds no 'b'"),
        ({"weight": 1}, "not from vecprep"),
        ({**state, "format_version": 99}, "upgrade"),
        ({"format_version": 1}, "damaged"),
        ({"format_version": 1, "pieces": {"a": 1}}, "damaged"),
        ({"format_version": 1, "kind": []}, "damaged"),
    ]:
        with pytest.raises(ValueError, match=message):
            load_state_dict(target, wrong)
    with pytest.raises(TypeError, match="object comes first"):
        load_state_dict(state, target)
    assert [obj.stats.mean.item() for obj in target.values()] == [8, 9]
