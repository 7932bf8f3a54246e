"""A call on one stream sees all that earlier calls on another did."""

import copy
from functools import partial

import numpy as np
import pytest
import torch

import vecprep
from testing.free_env import free_simulator
from testing.gpu.streams import lagging_stream
from testing.paths import KERNELS
from vecprep.wrappers import FrameStack, NormalizeReward


@pytest.fixture
def aside():
    with KERNELS.active(), lagging_stream(KERNELS.device) as call_aside:
        yield call_aside


def assigned(normalizer, _):
    normalizer.stats.var = 4.0
    return normalizer.stats.mean


MEANS = {
    "read": lambda normalizer, _: normalizer.stats.mean,
    "step": lambda normalizer, zero: normalizer.denormalize(zero).item(),
    "host": lambda normalizer, _: normalizer.denormalize(np.zeros(1)).item(),
    "copy": lambda normalizer, _: copy.deepcopy(normalizer).stats.mean,
    "assign": assigned,
}


@pytest.mark.parametrize("way", MEANS)
def test_statistics_wait_for_an_update_on_another_stream(aside, way):
    normalizer, (zero, eight) = vecprep.Normalizer(()), KERNELS.put([[0.0], [8.0]])
    normalizer.update(zero)
    normalizer.denormalize(zero)
    aside(lambda: normalizer.update(eight))
    assert MEANS[way](normalizer, zero) == 4


def test_a_write_waits_for_a_read_on_another_stream(aside):
    normalizer, (zero, eight) = vecprep.Normalizer(()), KERNELS.put([[0.0], [8.0]])
    normalizer.update(eight)
    normalizer.denormalize(zero)
    mean = aside(lambda: normalizer.denormalize(zero))
    normalizer.update(zero)
    assert (normalizer.stats.mean, mean.item()) == (4, 8)


@pytest.mark.parametrize("wrap", [NormalizeReward, partial(FrameStack, size=2)])
def test_a_save_waits_for_a_step_on_another_stream(aside, wrap):
    env = free_simulator(KERNELS.put(np.zeros((4, 2), np.float32)))
    stack, twin = wrap(env), wrap(env)
    for envs in stack, twin:
        envs.reset()
        envs.step(None)
    env.result[0].add_(1)
    twin.step(None)
    aside(lambda: stack.step(None))
    assert stack.state_dict() == twin.state_dict()


def test_the_other_stream_does_lag(aside):
    values = torch.zeros(1, device=KERNELS.device)
    aside(lambda: values.add_(1))
    assert values.item() == 0
