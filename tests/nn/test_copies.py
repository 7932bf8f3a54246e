"""Target networks and averaged models, which copy a module's buffers or its `running_` entries."""

import copy
import pickle
from multiprocessing.reduction import ForkingPickler

import gymnasium as gym
import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from stable_baselines3.common.utils import get_parameters_by_name, polyak_update
from torch.optim.swa_utils import AveragedModel
from torch.testing import assert_close

import vecprep
from vecprep.nn import Normalize, PopArt, SkrlScaler
from vecprep.wrappers import NormalizeObservation

DATA = 1000 + 2 * torch.randn(50, 4, generator=torch.Generator().manual_seed(0))

pytestmark = pytest.mark.filterwarnings("error", "ignore::DeprecationWarning")


def by_buffers(online, target):
    """As rsl_rl's SAC does."""
    for own, source in zip(target.buffers(), online.buffers(), strict=True):
        own.copy_(source)


def by_running_entries(online, target):
    polyak_update(*(get_parameters_by_name(each, ["running_"]) for each in (online, target)), 1.0)


def assert_applies(module, data):
    """Calls, the normaliser, a saved state and an export all have the statistics of `data`."""
    exact = data.double()
    expected = (exact - exact.mean(0)) / (exact.var(0, correction=0) + 1e-8).sqrt()
    loaded = Normalize(4)
    loaded.load_state_dict(module.state_dict())
    for each in (module.eval(), module.normalizer.normalize, loaded.eval()):
        assert_close(each(data).double(), expected, rtol=0, atol=2e-3)
    assert_close(torch.jit.script(module)(data).double(), expected, rtol=0, atol=2e-3)
    assert_allclose(module.normalizer.stats.mean, exact.mean(0), rtol=1e-12)
    assert loaded.normalizer.stats.count == len(data)


@pytest.mark.parametrize("give", [by_buffers, by_running_entries])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_a_copy_carries_the_statistics(give, dtype, path):
    online = Normalize(4).to(dtype)
    target = copy.deepcopy(online)
    for end in (25, 50):
        online(DATA[end - 25 : end])
        give(online, target)
        assert_applies(target, DATA[:end])


def test_tensors_that_were_taken_once_serve_for_good():
    online, target = Normalize(4), Normalize(4)
    lists = [get_parameters_by_name(each, ["running_"]) for each in (online, target)]
    online(DATA)
    polyak_update(*lists, 1.0)
    assert_applies(target, DATA)


@pytest.mark.parametrize("give", [by_buffers, by_running_entries])
def test_a_copy_follows_a_wrapper_that_shares_the_normalizer(give):
    envs = NormalizeObservation(gym.make_vec("CartPole-v1", 50))
    online, target = Normalize.from_normalizer(envs.normalizer), Normalize(4)
    give(online, target)
    envs.obs_rms = vecprep.RunningMeanStd(4)  # other memory than the first copy read
    envs.reset(seed=0)
    give(online, target)
    assert_applies(target, torch.tensor(gym.make_vec("CartPole-v1", 50).reset(seed=0)[0]))


@pytest.mark.parametrize(("use_buffers", "mean"), [(False, 10), (True, 7)])
def test_an_averaged_model_treats_them_as_it_does_batch_norms(use_buffers, mean):
    model = torch.nn.ModuleDict({"inputs": Normalize({"a.b": 1, "c": {"d": 1}}), "head": PopArt(1)})
    averaged = AveragedModel(model, use_buffers=use_buffers)
    for value in (4.0, 16.0):
        x = torch.tensor([[value]])
        model["inputs"]({"a.b": x, "c": {"d": -x}})
        model["head"].update(x)
        averaged.update_parameters(model)
    stats = averaged.module["inputs"].normalizer.stats
    assert np.ravel([stats["a.b"].mean, stats["c"]["d"].mean]).tolist() == [mean, -mean]
    assert_allclose(averaged.module["head"].stats.mean, mean, atol=0.01)  # it decays a little


def test_a_subclass_keeps_buffers_of_its_own():
    class Offset(Normalize):
        def __init__(self):
            super().__init__(4)
            self.register_buffer("offset", torch.ones(4))

    module = Offset().half()
    assert module.state_dict()["offset"].dtype == torch.float16
    assert {buffer.dtype for buffer in module.buffers()} == {torch.float16, torch.float64}


@pytest.mark.parametrize("make", [Normalize, PopArt])
def test_shared_memory_is_refused(make):
    with pytest.raises(RuntimeError, match=r"vecprep\.sync"):
        torch.nn.Sequential(make(4)).share_memory()


def test_a_module_that_was_sent_to_another_process_goes_on_as_before():
    module, target = Normalize(4), Normalize(4)
    module.update(DATA[:10])
    by_buffers(module, target)
    sent = pickle.loads(ForkingPickler.dumps(module))
    module.update(DATA[10:])
    by_buffers(module, target)
    assert_applies(module, DATA)
    assert_applies(target, DATA)
    assert_applies(sent, DATA[:10])


def test_a_copy_keeps_the_slots_of_a_trainers_module():
    class Named(SkrlScaler):
        __slots__ = ("name",)

    (scaler := Named(4, "cpu")).name = "actor"
    assert copy.deepcopy(scaler).name == "actor"
