import copy
import pickle
from collections import deque
from functools import partial
from unittest import mock

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorWrapper
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

import vecprep
from testing.free_env import FreeEnv
from testing.gpu.streams import lagging_stream
from testing.gpu.watching import recording
from testing.paths import KERNELS
from testing.scripted_env import MODES, OnPath, Scripted, run, scripted
from testing.simulators import ManiSkill, Mjlab, play
from vecprep.wrappers import (
    ClipReward,
    NormalizeReward,
    NumpyToTorch,
    RecordEpisodeStatistics,
    TransformReward,
)

NEXT_STEP, SAME_STEP, DISABLED = map(AutoresetMode, ["NextStep", "SameStep", "Disabled"])
ACTIONS = np.zeros(3, int)


def queues(envs):
    return np.array(envs.return_queue).tolist(), list(envs.length_queue), envs.episode_count


class Objectives(VectorWrapper):
    def step(self, actions):
        observations, rewards, *rest = self.env.step(actions)
        return observations, rewards[:, None, None] * np.float32([[1, 2], [3, 4]]), *rest


@pytest.mark.parametrize("mode", MODES)
@settings(max_examples=10)
@given(
    lengths=st.lists(st.integers(1, 4), min_size=3, max_size=3),
    kept=st.integers(1, 5),
    script=st.lists(st.tuples(*[st.sampled_from([0, 0, 0, 1])] * 4), min_size=6, max_size=12),
)
def test_it_equals_gymnasiums_around_each_env(mode, path, lengths, kept, script):
    """A line of the script says whether the queues are read, and which envs are reset."""
    envs = RecordEpisodeStatistics(OnPath(scripted(lengths, mode), path), kept)
    makers = [lambda n=n: gym.wrappers.RecordEpisodeStatistics(Scripted(n)) for n in lengths]
    reference, returns, steps = SyncVectorEnv(makers, autoreset_mode=mode), [], []
    envs.reset(), reference.reset()
    for reads, *resets in script:
        info, (*_, terminated, truncated, expected) = (
            envs.step(ACTIONS)[-1],
            reference.step(ACTIONS),
        )
        expected, ended = expected.get("final_info", expected), terminated | truncated
        assert ("episode" in info) == (ended.any() or path.name in ("device", "cuda"))
        if "episode" in info:
            found = path.get(info["episode"])
            assert_array_equal(path.get(info["_episode"]), ended, strict=True)
            assert_array_equal(found["t"] > 0, ended)
            expected = expected.get("episode", {"r": np.zeros(3), "l": np.zeros(3, int)})
            assert_array_equal(found["r"], expected["r"], strict=True)
            assert_array_equal(found["l"], expected["l"], strict=True)
            returns += expected["r"][ended].tolist()
            steps += expected["l"][ended].tolist()
        if (mask := np.bool_(resets) | (ended & (mode is DISABLED))).any():
            envs.reset(options={"reset_mask": path.put(mask)})
            reference.reset(options={"reset_mask": mask})
        assert envs.episode_returns.tolist() == [env.episode_returns for env in reference.envs]
        assert envs.episode_lengths.tolist() == [env.episode_lengths for env in reference.envs]
        if reads:
            assert queues(envs) == (returns[-kept:], steps[-kept:], len(returns))
    assert queues(envs) == (returns[-kept:], steps[-kept:], len(returns))
    assert len(envs.time_queue) == len(envs.return_queue)


def test_durations_begin_at_each_envs_own_reset(path):
    with mock.patch("time.perf_counter", return_value=10) as clock:
        envs = RecordEpisodeStatistics(OnPath(scripted([2, 3, 9], SAME_STEP), path))
        envs.reset()
        envs.step(ACTIONS)
        clock.return_value = 12
        envs.reset(options={"reset_mask": path.put([True, False, False])})
        clock.return_value = 17
        envs.step(ACTIONS), envs.step(ACTIONS)
    assert list(envs.time_queue) == [5, 7]


def zero_in_place(rewards):
    rewards *= 0
    return rewards


@pytest.mark.parametrize(
    "wrap",
    [
        NormalizeReward,
        lambda envs: TransformReward(envs, zero_in_place),
        lambda envs: NormalizeReward(ClipReward(envs, -1, 1)),
        lambda envs: ClipReward(VectorWrapper(NormalizeReward(envs)), -1, 1),
        lambda envs: NumpyToTorch(ClipReward(envs, -1, 1)),
    ],
)
def test_returns_are_raw_wherever_it_stands(wrap, path):
    envs = RecordEpisodeStatistics(wrap(OnPath(scripted([2, 3]), path)))
    assert run(envs, 3)[-1][-1]["episode"]["r"].tolist() == [0, 15]
    assert list(envs.return_queue) == [7, 15]


@pytest.mark.parametrize("mode", MODES)
def test_agents_and_objectives(mode, path):
    envs = RecordEpisodeStatistics(
        NormalizeReward(OnPath(Objectives(scripted([2, 9], mode)), path))
    )
    returns = [[7, 14], [21, 28]]
    found = path.get(run(envs, 2, path.put)[-1][-1]["episode"])
    assert (found["r"].tolist(), found["l"].tolist()) == ([returns, [[0, 0]] * 2], [2, 0])
    assert queues(envs) == queues(copy.deepcopy(envs)) == ([returns], [2], 1)


@pytest.mark.parametrize("wrap", [VectorWrapper, NormalizeReward])
def test_a_masked_reward_is_no_part_of_a_return(wrap):
    masked = scripted([2])
    step = masked.step
    masked.step = lambda x: ((own := step(x))[0], np.ma.masked_equal(own[1], 3), *own[2:])
    run(envs := RecordEpisodeStatistics(wrap(masked)), 2)
    assert list(envs.return_queue) == [4]


def test_a_queue_may_be_cleared(path):
    envs = RecordEpisodeStatistics(OnPath(scripted([1, 2], SAME_STEP), path), stats_key="mine")
    assert run(envs, 2)[-1][-1].keys() >= {"mine", "_mine"}
    envs.return_queue.clear()
    run(envs, 1)
    assert queues(envs) == ([2], [1, 1, 2, 1], 4)


def test_an_env_that_goes_on_after_its_end_counts_once():
    envs = RecordEpisodeStatistics(Mjlab(auto_reset=False))
    envs.reset()
    play(envs, 5)
    assert queues(envs) == ([3, 6], [2, 3], 2)


def test_maniskills_metrics_stay_beside_the_report():
    envs = RecordEpisodeStatistics(ManiSkill(auto_reset=False))
    envs.reset()
    assert play(envs, 2)[-1]["episode"].keys() == {"return", "r", "l", "t"}


def test_steps_on_a_device_can_be_captured():
    class Capturable(Mjlab):
        def step(self, action):
            self.time += 1
            rewards, ended = self.time.clone(), self.time >= self.lengths
            self.time *= ~ended
            return self.obs_buf, rewards, self.terminated, ended, {}

    steps = []
    with vecprep.use_device_path():
        envs = RecordEpisodeStatistics(Capturable(), 4)
        envs.reset()
        envs.step(None)
        with recording(steps):
            info = envs.step(None)[-1]
        for step in steps * 5:
            step()
    assert (info["episode"]["r"].tolist(), info["_episode"].tolist()) == ([3, 6, 0], [1, 1, 0])
    assert queues(envs) == ([6, 3, 3, 6], [3, 2, 2, 3], 5)
    assert np.isnan(envs.time_queue).all()


def test_a_queue_waits_for_a_step_on_another_stream():
    with KERNELS.active(), lagging_stream(KERNELS.device) as call_aside:
        envs = RecordEpisodeStatistics(FreeEnv(KERNELS.put([[0.0], [0.0]]), ending=1))
        envs.step(None)
        call_aside(lambda: envs.step(None))
        assert envs.episode_count == 2


def test_a_step_outside_inference_mode_may_follow_one_inside():
    with vecprep.use_device_path():
        envs = RecordEpisodeStatistics(ClipReward(Mjlab(), 0, 1))
        with torch.inference_mode():
            envs.reset(), play(envs, 2)
        play(envs, 1)
    assert queues(envs) == ([3, 6], [2, 3], 2)


@pytest.mark.parametrize("mode", [NEXT_STEP, SAME_STEP])
@pytest.mark.parametrize("way", ["pickle", "copy", "file", "state_dict"])
def test_it_resumes_in_the_middle_of_episodes(way, mode, path, tmp_path):
    inner = SyncVectorEnv([partial(Scripted, n) for n in (2, 3, 5)], autoreset_mode=mode)
    envs = RecordEpisodeStatistics(OnPath(Objectives(inner), path), 3)
    run(envs, 3)
    twin = RecordEpisodeStatistics(copy.deepcopy(envs.env), 3)
    if way == "file":
        vecprep.save(envs, tmp_path / "state.safetensors")
        vecprep.load(twin, tmp_path / "state.safetensors")
    elif way == "state_dict":
        twin.load_state_dict(envs.state_dict())
    else:
        twin = copy.deepcopy(envs) if way == "copy" else pickle.loads(pickle.dumps(envs))
    assert list(twin.time_queue) == list(envs.time_queue)
    for _ in range(4):
        envs.step(ACTIONS), twin.step(ACTIONS)
        assert queues(twin) == queues(envs)
    assert envs.episode_count > 4


def saved_run():
    envs = NormalizeReward(RecordEpisodeStatistics(scripted([2, 3, 5])))
    run(envs, 4)
    return vecprep.state_dict(envs)


def test_a_load_after_a_reset_keeps_the_running_episodes():
    envs = NormalizeReward(statistics := RecordEpisodeStatistics(scripted([2, 3, 5])))
    run(envs, 1)
    vecprep.load_state_dict(envs, saved_run())
    envs.step(ACTIONS)
    assert queues(statistics) == ([7, 15, 7], [2, 3, 2], 3)


@pytest.mark.parametrize("how", ["fewer envs", "switched before", "switched after"])
def test_an_evaluation_reports_none_of_the_trainings_episodes(how):
    statistics = RecordEpisodeStatistics(scripted([1] * (2 if how == "fewer envs" else 3)))
    vecprep.set_training(envs := NormalizeReward(statistics), how != "switched before")
    vecprep.load_state_dict(envs, saved_run())
    vecprep.set_training(envs, how == "fewer envs")
    assert queues(statistics) == ([], [], 0)
    run(envs, 1)
    vecprep.set_training(envs, False)
    assert set(statistics.return_queue) == {2}


@pytest.mark.parametrize("when", ["made", "loaded", "reset"])
@pytest.mark.parametrize("is_outermost", [False, True])
def test_nor_does_one_whose_normalizer_does_not_learn(is_outermost, when):
    normalize = partial(NormalizeReward, update_running_mean=when != "made")
    if is_outermost:
        envs = statistics = RecordEpisodeStatistics(scaler := normalize(scripted([1] * 3)))
    else:
        envs = scaler = normalize(statistics := RecordEpisodeStatistics(scripted([1] * 3)))
    vecprep.load_state_dict(envs, saved_run())
    if when == "reset":
        envs.reset()
    scaler.update_running_mean = False
    run(envs, 1)
    vecprep.load_state_dict(envs, saved_run())  # as for the next checkpoint
    assert queues(statistics) == ([2] * 3, [1] * 3, 3)
    assert queues(copy.deepcopy(statistics)) == queues(statistics)


def test_gymnasiums_attributes_read_and_assign_as_there():
    kinds = RecordEpisodeStatistics, gym.wrappers.vector.RecordEpisodeStatistics
    with mock.patch("time.perf_counter", return_value=10) as clock:
        ours, theirs = both = [kind(scripted([1, 2, 5])) for kind in kinds]
        for envs in both:
            run(envs, 1)
            envs.episode_count, envs.return_queue = 10, deque(maxlen=2)
        clock.return_value = 12
        ours.step(ACTIONS), theirs.step(ACTIONS)
    for name in vars(theirs):
        if name[0] != "_" and name != "env":
            assert_array_equal(getattr(ours, name), getattr(theirs, name), name)


def test_a_state_that_was_saved_beside_gymnasiums_wrapper_loads():
    old = NormalizeReward(gym.wrappers.vector.RecordEpisodeStatistics(scripted([2, 3])))
    run(old, 2)
    new = NormalizeReward(RecordEpisodeStatistics(scripted([2, 3])))
    vecprep.load_state_dict(new, vecprep.state_dict(old))
    assert new.return_rms.count == 4
    with pytest.raises(ValueError, match="holds no 'RecordEpisodeStatistics'"):
        vecprep.load_state_dict(new.env, vecprep.state_dict(old))


def test_a_damaged_state_changes_nothing():
    envs = RecordEpisodeStatistics(scripted([2, 3, 5]))
    state = saved_run()
    own = state["pieces"]["RecordEpisodeStatistics"]
    own["running"]["l"] = own["queues"]["l"]
    with pytest.raises(ValueError, match="the saved running 'l' has shape"):
        vecprep.load_state_dict(envs, state)
    assert queues(envs) == ([], [], 0)


@pytest.mark.parametrize("wrap", [RecordEpisodeStatistics, lambda x: TransformReward(x, np.abs)])
def test_after_an_inner_wrappers_error_it_asks_for_a_reset(wrap):
    envs = wrap(TransformReward(scripted([2, 3, 5]), mock.Mock(side_effect=[KeyError, np.ones(3)])))
    with pytest.raises(KeyError):
        run(envs, 1)
    with pytest.raises(gym.error.ResetNeeded):
        envs.step(ACTIONS)
    assert run(envs, 1)[0][1].tolist() == [1, 1, 1]


def test_bad_input():
    with pytest.raises(ValueError, match="buffer_length must be at least 1"):
        RecordEpisodeStatistics(scripted([2]), 0)
    single = SyncVectorEnv([lambda: gym.wrappers.RecordEpisodeStatistics(Scripted(1))])
    with pytest.raises(ValueError, match="pass another stats_key"):
        run(RecordEpisodeStatistics(single), 1)
    envs = RecordEpisodeStatistics(Mjlab())
    envs.reset(), play(envs, 1)
    envs.unwrapped.rewards = torch.zeros(3, 3)
    with pytest.raises(ValueError, match=r"rewards must have shape \(3,\), got \(3, 3\)"):
        play(envs, 1)
