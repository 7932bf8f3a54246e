"""What a release pickled goes on as it did there, and its seeds give the same draws."""

import pickle
import pkgutil

import pytest
import torch

from tests.released import stored
from tests.released.pieces import RECIPES, begin, plain
from tests.released.results import assert_same, results

PICKLES, MODULES = stored("pickles/*"), stored("modules/*")
each_pickle = pytest.mark.parametrize(("release", "name"), PICKLES)


def released(release, name):
    return pickle.loads(PICKLES[release, name].read_bytes())


def assert_goes_on(made, release, name):
    assert_same(plain(RECIPES[name].use(made)), results(release)[name]["second"])


@each_pickle
def test_a_new_object_gives_the_released_results(release, name):
    made, first = begin(name)
    assert_same(first, results(release)[name]["first"])
    assert_goes_on(made, release, name)


@each_pickle
def test_a_released_pickle_resumes(release, name):
    assert_goes_on(released(release, name), release, name)


@each_pickle
def test_a_released_pickle_resumes_after_being_pickled_again(release, name):
    assert_goes_on(pickle.loads(pickle.dumps(released(release, name))), release, name)


@pytest.mark.parametrize(("release", "name"), MODULES)
def test_a_module_that_torch_saved_whole_resumes(release, name):
    assert_goes_on(torch.load(MODULES[release, name], weights_only=False), release, name)


@pytest.mark.parametrize(
    ("module", "public"),
    [
        ("_batch.backend", "vecprep:use_device_path"),
        ("_ops.numba.threads", "vecprep:set_num_threads"),
        ("envs._sb3", "vecprep.envs:to_sb3"),
        ("nn.categorical", "vecprep.nn:entropy"),
        ("replay._advantages", "vecprep.replay:gae"),
        ("replay._rollout", "vecprep.replay:flatten_rollout"),
        ("replay._rollout_buffer", "vecprep.replay:RolloutBuffer"),
        ("stats._returns", "vecprep.stats:backward_discounted_sum"),
    ],
)
def test_a_function_or_class_that_a_release_pickled_by_name_loads(module, public):
    stored_name = f"cvecprep.{module}\n{public.partition(':')[2]}\n."
    assert pickle.loads(stored_name.encode()) is pkgutil.resolve_name(public)
