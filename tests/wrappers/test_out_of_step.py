"""No wrapper joins two episodes, or cuts one, after a failure, a load or a copy."""

import copy
import pickle

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.error import ResetNeeded
from gymnasium.vector import SyncVectorEnv, VectorWrapper

import vecprep
from testing.scripted_env import MODES
from vecprep.augment import Translate
from vecprep.replay import PhasicBuffer, ReplayBuffer, RolloutBuffer
from vecprep.wrappers import (
    AugmentObservation,
    FrameStack,
    NormalizeObservation,
    NormalizeReward,
    RecordTransitions,
)


class Counter(gym.Env):
    """Shows `start + pace * t` in one pixel, and pays 1."""

    observation_space = gym.spaces.Box(0, 255, (2, 2), np.uint8)
    action_space = gym.spaces.Discrete(2)

    def __init__(self, start=1, pace=1, length=99):
        self.start, self.pace, self.length = start, pace, length

    def observe(self):
        return np.uint8([[self.start + self.pace * self.t, 0], [0, 0]])

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return self.observe(), {}

    def step(self, action):
        self.t += 1
        return self.observe(), 1.0, self.t == self.length, False, {}


class Failing(VectorWrapper):
    """Raises `error` once, after the envs have moved."""

    error = None

    def passed(self, result):
        error, self.error = self.error, None
        if error:
            raise error
        return result

    def reset(self, **arguments):
        return self.passed(self.env.reset(**arguments))

    def step(self, actions):
        return self.passed(self.env.step(actions))


def counters(mode="NextStep", **options):
    return Failing(SyncVectorEnv([lambda: Counter(**options)] * 2, autoreset_mode=mode))


def step(envs, times=1):
    return [envs.step(np.zeros(2, int)) for _ in range(times)][-1]


def fail(envs, call=step, error=OSError):
    failing = envs
    while not isinstance(failing, Failing):
        failing = failing.env
    failing.error = error
    with pytest.raises(error):
        call(envs)


def advantages(rollout):
    rollout.finish(lambda obs: np.zeros(len(obs)), gamma=1.0, lambda_=1.0)
    return rollout.advantages.T.tolist()


FOLLOWERS = {
    "replay": lambda envs: RecordTransitions(envs, ReplayBuffer(2, 9)),
    "rollout": lambda envs: RecordTransitions(envs, RolloutBuffer(2, 9)),
    "rewards": NormalizeReward,
    "frames": lambda envs: FrameStack(envs, 2),
    "draws": lambda envs: AugmentObservation(envs, Translate(9), redraw="episode", seed=0),
}
COPIES = {"same": lambda envs: envs, "deepcopy": copy.deepcopy}


@pytest.mark.parametrize("copied", COPIES)
@pytest.mark.parametrize("call", [step, lambda envs: envs.reset()])
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", FOLLOWERS)
def test_after_a_failure_beneath_it_a_wrapper_waits_for_a_reset(name, mode, call, copied):
    envs = FOLLOWERS[name](counters(mode, length=2))
    envs.reset(), step(envs)
    fail(envs, call)
    envs = COPIES[copied](envs)
    for env in range(2):
        with pytest.raises(ResetNeeded, match=rf"raised, so {type(envs).__name__}.*reset\(\)"):
            step(envs)
        envs.reset(env_ids=[env])
    step(envs)
    assert envs.unwrapped.get_attr("t") == (1, 1)


@pytest.mark.parametrize("name", ["rewards", "frames", "draws"])
def test_an_interrupt_needs_a_reset_too(name):
    envs = FOLLOWERS[name](counters())
    envs.reset()
    fail(envs, error=KeyboardInterrupt)
    with pytest.raises(ResetNeeded):
        step(envs)


@pytest.mark.parametrize("how", ["same", "deepcopy", "state_dict"])
@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_a_recorder_leaves_out_the_step_after_an_interrupt(mode, how):
    envs = FOLLOWERS["rollout"](counters(mode))
    envs.reset(), step(envs)
    fail(envs, error=KeyboardInterrupt)
    if how == "state_dict":
        state, envs = vecprep.state_dict(envs), FOLLOWERS["rollout"](envs.env)
        vecprep.load_state_dict(envs, state)
    step(envs := COPIES.get(how, COPIES["same"])(envs), 3)
    assert advantages(envs.buffer) == [[1, 0, 2, 1]] * 2


def test_without_autoreset_an_interrupt_may_have_hidden_an_end():
    envs = FOLLOWERS["replay"](counters("Disabled", length=1))
    envs.reset()
    fail(envs, error=KeyboardInterrupt)
    with pytest.raises(ResetNeeded):
        step(envs)


def test_a_failed_partial_reset_loses_only_its_envs():
    envs = FrameStack(counters(), 2)
    envs.reset(), step(envs)
    fail(envs, lambda envs: envs.reset(env_ids=[0]))
    envs.reset(env_ids=[0])
    assert step(envs)[0][..., 0, 0].tolist() == [[1, 2], [2, 3]]


def test_wrappers_that_need_no_episodes_go_on_after_a_failure():
    envs = NormalizeObservation(AugmentObservation(counters(), Translate(9)))
    envs = NormalizeReward(envs, update_running_mean=False)
    envs.reset()
    fail(envs)
    step(envs)
    envs.update_running_mean = True
    with pytest.raises(ResetNeeded, match="NormalizeReward"):
        step(envs)


def test_a_refusal_before_the_envs_move_needs_no_reset():
    envs = FrameStack(NormalizeReward(FOLLOWERS["replay"](counters())), 2)
    envs.reset()
    with pytest.raises(ValueError, match="actions"):
        envs.step([0])
    with pytest.raises(ValueError, match="env_ids"):
        envs.reset(env_ids=[5])
    assert step(envs)[0][0, :, 0, 0].tolist() == [1, 2]


@pytest.mark.parametrize("partly", [False, True])
@pytest.mark.parametrize("other", [{"start": 50}, {"pace": 0}])
@pytest.mark.parametrize("name", ["rollout", "replay"])
def test_a_buffer_loaded_after_a_reset_does_not_run_into_the_new_episode(name, other, partly):
    old = FOLLOWERS[name](counters(pace=other.get("pace", 1)))
    envs = FOLLOWERS[name](counters(**other))
    old.reset(), step(old, 2), envs.reset()
    envs.buffer.load_state_dict(old.buffer.state_dict())
    if partly:
        envs.reset(env_ids=[0])
    step(envs, 2)
    if name == "rollout":
        assert advantages(envs.buffer) == [[2, 1, 2, 1]] * 2
    else:
        envs.buffer.n_step = 4
        assert set(envs.buffer.sample(200)["steps"].tolist()) == {1, 2}


@pytest.mark.parametrize("how", ["pickle", "state_dict", "new stack", "buffer alone"])
@pytest.mark.parametrize("device", [None, "cpu"])
def test_a_copy_after_a_partial_reset_cuts_only_the_env_that_was_reset(device, how):
    def stack(envs):
        return RecordTransitions(NormalizeObservation(envs), RolloutBuffer(2, 4, device=device))

    envs = stack(counters())
    envs.reset(), step(envs, 2), envs.reset(env_ids=[0])
    if how == "pickle":
        envs.unwrapped.env_fns = None
        envs = pickle.loads(pickle.dumps(envs))
    elif how == "buffer alone":
        envs.buffer.load_state_dict(envs.buffer.state_dict())
    else:
        state, envs = vecprep.state_dict(envs), stack(envs.env.env) if how == "new stack" else envs
        vecprep.load_state_dict(envs, state)
    step(envs, 2)
    assert advantages(envs.buffer) == [[2, 1, 2, 1], [4, 3, 2, 1]]


@pytest.mark.parametrize("copied", COPIES)
@pytest.mark.parametrize("part", [lambda envs: envs, lambda envs: envs.normalizer])
def test_a_load_after_a_reset_leaves_the_running_returns(part, copied):
    old, envs = (NormalizeReward(counters(length=3), gamma=1.0) for _ in range(2))
    old.reset(), step(old, 3), envs.reset(), step(envs)
    envs = COPIES[copied](envs)
    part(envs).load_state_dict(part(old).state_dict())
    step(envs)
    assert (envs.accumulated_reward.tolist(), envs.return_rms.count) == ([2, 2], 8)


def test_a_load_after_a_reset_leaves_the_episodes_draws():
    old, envs = (FOLLOWERS["draws"](counters(pace=0, length=3)) for _ in range(2))
    old.reset(), old.reset(), step(old, 3)
    first = envs.reset()[0]
    envs.load_state_dict(old.state_dict())
    np.testing.assert_array_equal(step(envs)[0], first)


@pytest.mark.parametrize("loaded", [False, True])
def test_estimates_from_inference_mode_can_be_changed_in_place(path, loaded):
    envs = RecordTransitions(counters(), rollout := RolloutBuffer(2, 2, device=path.device))
    envs.reset(), step(envs, 2)
    with torch.inference_mode():
        advantages(rollout)
        if loaded:
            rollout.load_state_dict(rollout.state_dict())
    rollout.advantages -= 1
    rollout.returns = rollout.returns * 10
    with pytest.raises(ValueError, match=r"returns must have shape \(2, 2\), got \(2,\)"):
        rollout.returns = np.zeros(2)
    batch = next(rollout.minibatches(1))
    found = zip(batch["advantage"].tolist(), batch["return"].tolist(), strict=True)
    assert set(found) == {(1, 20), (0, 10)}


def test_a_phases_value_targets_can_be_changed_in_place():
    (phasic := PhasicBuffer(1)).add(np.zeros((2, 2, 1)), np.ones((2, 2)))
    phasic.value_targets *= 3
    assert next(phasic.minibatches(2))["value_targets"].tolist() == [3] * 4
