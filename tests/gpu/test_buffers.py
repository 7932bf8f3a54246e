"""Buffers in CUDA graphs and on several streams, and what a device can only count."""

import copy
from functools import partial

import numpy as np
import pytest
import torch

import vecprep
from testing.free_env import FreeEnv
from testing.gpu.host_cost import launches
from testing.gpu.streams import lagging_stream
from testing.gpu.watching import captured
from testing.paths import FUSED, KERNELS
from vecprep.replay import PhasicBuffer, PrioritizedReplayBuffer, ReplayBuffer, RolloutBuffer
from vecprep.wrappers import FrameStack, NormalizeObservation, NormalizeReward, RecordTransitions

DEVICE = KERNELS.device
zeros = partial(torch.zeros, device=DEVICE)


@pytest.fixture(autouse=True)
def _kernels():
    with KERNELS.active():
        yield


class Walk(FreeEnv):
    """Two envs on the device that walk by their actions. One terminates, and one is cut off."""

    def __init__(self, mode="SameStep"):
        super().__init__(np.zeros((2, 1), np.float32))
        self.metadata, self.pay = {"autoreset_mode": mode}, zeros(2) + 1
        self.place, self.time, self.is_first = zeros(2, 1), zeros(2), KERNELS.put([True, False])

    def reset(self, *, seed=None, options=None):
        self.time.zero_()
        return self.place.add_(100), {}

    def step(self, actions):
        final, ended = self.place.add_(actions).clone(), self.time.add_(1).remainder(3) == 0
        self.place.add_(ended[:, None].float(), alpha=10)
        flags = ended & self.is_first, ended & ~self.is_first
        return self.place, self.pay * self.time, *flags, {"final_obs": final}


class Agent:
    """A policy and a stack, whose `step` reads and writes the same tensors every time."""

    def __init__(self, mode="SameStep", steps=4, wrap=lambda envs: envs):
        self.replay = ReplayBuffer(2, 9, n_step=2, device=DEVICE, seed=0)
        self.rollout = RolloutBuffer(2, steps, device=DEVICE, seed=0)
        self.envs = RecordTransitions(
            wrap(RecordTransitions(Walk(mode), self.replay)), self.rollout
        )
        self.obs = self.envs.reset()[0].clone()

    def step(self):
        self.obs.copy_(self.envs.step(self.obs.flatten(1)[:, -1:].sin() + 2)[0])

    def learn(self):
        self.rollout.finish(lambda obs: obs.flatten(1)[:, 0])
        batches = list(self.rollout.minibatches(2)), self.replay.sample(9)
        self.rollout.clear()
        return batches


@pytest.mark.slow
def test_a_whole_stacks_step_is_replayed_for_whole_rollouts():
    def wrap(envs):
        return NormalizeReward(NormalizeObservation(FrameStack(envs, 2)))

    results = []
    for uses_graph in (False, True):
        (agent := Agent("SameStep", 3, wrap)).step()
        step = captured(agent.step, DEVICE) if uses_graph else agent.step
        while not agent.rollout.full:
            step()
        first = agent.learn()
        step()
        agent.obs.copy_(agent.envs.reset()[0])
        step(), agent.step()
        results.append((first, agent.learn()))
    torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize("fused", [True, False])
def test_replaying_too_many_steps_is_an_error_and_overwrites_nothing(fused):
    with vecprep.use_device_path(fused=fused):
        (agent := Agent("NextStep", steps=2)).step()
        step = captured(agent.step, DEVICE)
        step()
        held = agent.rollout.state_dict()
        step(), step()
        assert agent.rollout.state_dict() == held
        with pytest.raises(ValueError, match=r"the rollout was full.*\(2 left out"):
            agent.learn()
        with pytest.raises(ValueError, match="the rollout is full"):
            agent.step()
        agent.learn()
        seen = agent.obs.clone()
        step()
        assert agent.rollout.obs.tolist() == [seen.tolist()]


def test_a_replayed_step_outdates_the_estimates_and_follows_a_load():
    (agent := Agent()).step()
    state, step = agent.rollout.state_dict(), captured(agent.step, DEVICE)
    agent.rollout.finish(lambda obs: obs[:, 0])
    step()
    with pytest.raises(ValueError, match="call finish"):
        agent.rollout.minibatches(1)
    step(), agent.rollout.load_state_dict(state), step()
    assert len(agent.rollout.obs) == 2
    for buffer, new in ((agent.rollout, RolloutBuffer(2, 4)), (agent.replay, ReplayBuffer(2, 9))):
        with pytest.raises(RuntimeError, match="could not follow a state with other shapes"):
            buffer.load_state_dict(new.state_dict())


def test_what_counts_a_rollouts_steps_on_the_host_cannot_be_captured():
    (agent := Agent()).step()
    for call in (agent.rollout.clear, lambda: (agent.step(), agent.rollout.full)):
        with pytest.raises(RuntimeError, match="cannot be captured"):
            captured(call, DEVICE)


def test_a_graph_follows_n_step():
    agent = Agent()
    agent.step(), agent.step(), agent.replay.sample(1)
    sample = captured(partial(agent.replay.sample, 16), DEVICE)
    for n_step, longest in ((1, 1), (10**20, 2)):
        agent.replay.n_step = n_step
        assert sample()["steps"].max() == longest


def wait():
    return DEVICE == "cpu" or torch.cuda.synchronize()


LATER = {
    "step": Agent.step,
    "add": lambda agent: agent.replay.add(*[zeros(2, 1)] * 2, zeros(2), zeros(2, 1), *zeros(2, 2)),
    "sample": lambda agent: agent.replay.sample(1),
    "finish": lambda agent: agent.rollout.finish(lambda obs: obs[:, 0]),
}


@pytest.mark.parametrize("later", LATER)
def test_a_nan_reward_in_a_replay_raises_from_a_later_call(later):
    (agent := Agent()).step()
    step = captured(agent.step, DEVICE)
    agent.envs.unwrapped.pay[1] = torch.nan
    step(), wait()
    before = vecprep.state_dict(agent.envs)
    with pytest.raises(ValueError, match=r"earlier call.*reward must be finite.*\(1 left out"):
        LATER[later](agent)
    assert vecprep.state_dict(agent.envs) == before
    assert agent.rollout.mask.tolist() == [[True, True], [True, False]]


def test_a_bad_beta_on_the_device_raises_from_a_later_call():
    buffer = PrioritizedReplayBuffer(2, 9, device=DEVICE)
    buffer.add(*zeros(6, 2))
    assert buffer.sample(3, zeros(()) + torch.nan)["weight"].tolist() == [1, 1, 1]
    with pytest.raises(ValueError, match="beta must be at least 0"):
        buffer.sample(3)


def rewards_in(buffer):
    if isinstance(buffer, RolloutBuffer):
        buffer.finish(lambda obs: 0 * obs, gamma=0)
        return set(next(buffer.minibatches(1))["return"].tolist())
    return set(buffer.sample(40)["reward"].tolist())


@pytest.mark.parametrize("through", [lambda buffer: buffer, copy.deepcopy])
@pytest.mark.parametrize("kind", [ReplayBuffer, PrioritizedReplayBuffer, RolloutBuffer])
def test_a_read_waits_for_a_write_on_another_stream(kind, through):
    buffer, (zero, one) = kind(2, 4, device=DEVICE, seed=0), KERNELS.put([[0.0] * 2, [1.0] * 2])
    with lagging_stream(DEVICE) as aside:
        buffer.add(zero, zero, zero, zero, zero, zero)
        assert rewards_in(buffer) == {0}
        aside(lambda: buffer.add(zero, zero, one, zero, zero, zero))
        assert rewards_in(through(buffer)) == {0, 1}


def test_a_phase_waits_for_a_write_on_another_stream():
    buffer, ones = PhasicBuffer(2, device=DEVICE), zeros(1, 1) + 1
    with lagging_stream(DEVICE) as aside:
        buffer.add(ones, ones)
        aside(lambda: buffer.add(ones, ones))
        assert next(buffer.minibatches(2))["obs"].tolist() == [1, 1]


@pytest.mark.skipif(not FUSED, reason="Triton's interpreter is off beside a GPU")
def test_a_nested_minibatch_is_one_launch():
    rollout, row = RolloutBuffer(2, 1, device=DEVICE), zeros(2)
    obs = {"a": row, "b": (zeros(2, 3), row.byte())}
    rollout.add(obs, (row, row), row, obs, row, row)
    rollout.finish(lambda obs: obs["a"])
    batches = rollout.minibatches(2, extras={"state": {"h": zeros(1, 2, 5)}})
    next(batches)
    assert launches(partial(next, batches)) == ["fetch"]
