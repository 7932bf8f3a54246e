import copy
import pickle
import threading

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Text, Tuple
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from gymnasium.wrappers import FrameStackObservation
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal, assert_equal

import vecprep
from testing.paths import KERNELS
from testing.scripted_env import BOX, MODES, OnPath, Scripted, run, scripted
from testing.simulators import Mjlab, play
from vecprep._arrays import tree
from vecprep.envs._qt import import_envpool
from vecprep.replay import ReplayBuffer
from vecprep.wrappers import FrameStack, RecordTransitions

SAME_STEP = AutoresetMode.SAME_STEP
IMAGE = Box(0, 255, (3, 2, 3), np.uint8)
NESTED = Dict(
    image=IMAGE,
    body=Tuple([Box(1, 2, (), np.float64), Discrete(5, start=3)]),
    keys=MultiBinary(2),
    dials=MultiDiscrete([3, 4]),
)


def gymnasiums(lengths, mode, space, size, padding):
    def make(length):
        return FrameStackObservation(Scripted(length, space), size, padding_type=padding)

    return SyncVectorEnv([lambda n=n: make(n) for n in lengths], autoreset_mode=mode)


def assert_same(ours, theirs):
    ours, theirs = tree.flatten(ours), tree.flatten(theirs)
    assert ours.keys() == theirs.keys()
    for path, leaf in theirs.items():
        assert_array_equal(ours[path], leaf, strict=True)


@pytest.mark.parametrize("mode", MODES)
@settings(max_examples=15)
@given(
    lengths=st.lists(st.integers(1, 6), min_size=1, max_size=3),
    space=st.sampled_from([BOX, IMAGE, NESTED, Discrete(9)]),
    size=st.integers(1, 4),
    padding=st.sampled_from(["reset", "zero"]),
    resets=st.lists(st.sampled_from([0, 0, 0, 0, 1, 2, 5, 7]), min_size=8, max_size=12),
)
def test_it_equals_gymnasiums_step_for_step(path, mode, lengths, space, size, padding, resets):
    count = len(lengths)
    ours = FrameStack(
        OnPath(scripted(lengths, mode, space, copy=False), path), size, padding=padding
    )
    theirs = gymnasiums(lengths, mode, space, size, padding)
    assert ours.single_observation_space == theirs.single_observation_space
    assert ours.observation_space == theirs.observation_space
    assert_same(path.get(ours.reset()[0]), theirs.reset()[0])
    for bits in resets:
        (stacks, *_, info), expected = (envs.step(np.zeros(count, int)) for envs in (ours, theirs))
        assert_same(path.get(stacks), expected[0])
        for env in np.flatnonzero(expected[4].get("_final_obs", [])):
            assert_same(path.get(info["final_obs"][env]), expected[4]["final_obs"][env])
        mask = (bits >> np.arange(count)) % 2 == 1
        if mode is AutoresetMode.DISABLED:
            mask |= expected[2] | expected[3]
        if mask.any():
            stacks = ours.reset(options={"reset_mask": path.put(mask)})[0]
            assert_same(path.get(stacks), theirs.reset(options={"reset_mask": mask})[0])


@pytest.mark.slow
@pytest.mark.parametrize("mode", MODES)
def test_the_fused_kernel_gives_the_same(mode):
    expected = run(gymnasiums([2, 3], mode, IMAGE, 3, "reset"), 4)
    with KERNELS.active():
        found = run(FrameStack(OnPath(scripted([2, 3], mode, IMAGE), KERNELS), 3), 4, KERNELS.put)
    assert_equal([KERNELS.get(step[0]) for step in found], [step[0] for step in expected])


def test_an_env_that_resets_within_the_step_and_gives_no_final_observation():
    class Bare(gym.vector.VectorWrapper):
        def step(self, actions):
            return *self.env.step(actions)[:4], {}

    found = run(FrameStack(Bare(scripted([2, 3], SAME_STEP)), 3, padding="zero"), 7)
    expected = run(gymnasiums([2, 3], SAME_STEP, BOX, 3, "zero"), 7)
    assert_equal([step[0] for step in found], [step[0] for step in expected])


def test_what_it_returned_is_the_callers(path):
    envs, plain = FrameStack(OnPath(scripted([9]), path), 3), FrameStack(scripted([9]), 3)
    first = envs.reset()[0]
    kept = path.get(first).copy()
    envs.step(np.zeros(1, int))[0][...] = 0
    assert_array_equal(path.get(envs.step(np.zeros(1, int))[0]), run(plain, 2)[-1][0])
    assert_array_equal(path.get(first), kept)


@pytest.mark.parametrize("keys", [None, "image"])
def test_other_entries_pass_through(keys):
    space = Dict(image=IMAGE, state=BOX, task=Text(4))
    envs = FrameStack(scripted([1, 2], SAME_STEP, space), 5, keys=keys)
    observations, *_, info = run(envs, 1)[0]
    assert observations in envs.observation_space
    assert info["final_obs"][0] in envs.single_observation_space
    assert observations["image"].shape == (2, 5, 3, 2, 3)
    assert observations["state"].shape == ((2, 2) if keys else (2, 5, 2))
    assert info["final_obs"][0]["task"] == envs.unwrapped.envs[0].observations[-2]["task"]


def test_a_text_is_not_taken_for_the_rows_of_a_partial_reset():
    envs = FrameStack(scripted([9, 9, 9], space=Dict(mission=Text(1), state=BOX)), 2)
    before = run(envs, 1)[0][0]["state"]
    after = envs.reset(env_ids=[1])[0]["state"]
    assert (after == before).all(axis=(1, 2)).tolist() == [True, False, True]


def test_envpool_answers_a_partial_reset_with_those_rows():
    envs = FrameStack(import_envpool().make_gymnasium("CartPole-v1", num_envs=3), 2)
    envs.reset()
    before = envs.step(np.zeros(3, int))[0]
    fresh = envs.reset(options={"reset_mask": np.array([False, True, False])})[0]
    assert fresh.shape == (1, 2, 4)
    assert_array_equal(fresh[0, 0], fresh[0, 1])
    assert_array_equal(
        envs.step(np.zeros(3, int))[0][:, 0], [before[0, 1], fresh[0, 1], before[2, 1]]
    )


@pytest.mark.slow
@pytest.mark.parametrize("mode", [AutoresetMode.NEXT_STEP, SAME_STEP])
def test_it_equals_the_stacks_of_real_atari(mode):
    from ale_py.vector_env import AtariVectorEnv

    def atari(frames):
        return AtariVectorEnv(
            "pong", 2, stack_num=frames, max_num_frames_per_episode=80, autoreset_mode=mode
        )

    ours, theirs = run(FrameStack(atari(1), 4, padding="zero"), 45), run(atari(4), 45)
    assert sum(step[3].sum() for step in theirs) >= 2
    for (stacks, *_, info), expected in zip(ours, theirs, strict=True):
        assert_array_equal(stacks[:, :, 0], expected[0])
        if mode is SAME_STEP and (ended := expected[3]).any():
            assert_array_equal(info["final_obs"][ended, :, 0], expected[4]["final_obs"][ended])


@pytest.mark.parametrize("mode", MODES[:2])
@pytest.mark.parametrize("how", ["file", "pickle", "deepcopy"])
@pytest.mark.parametrize("space", [BOX, NESTED], ids=["plain", "nested"])
def test_it_resumes_at_an_episodes_end(path, mode, how, space, tmp_path):
    envs = FrameStack(OnPath(scripted([3, 5], mode, space), path), 3, padding="zero")
    run(envs, 3)
    if how == "file":
        vecprep.save(envs, tmp_path / "state")
        twin = FrameStack(copy.deepcopy(envs.env), 3, padding="zero")
        vecprep.load(twin, tmp_path / "state")
    else:
        import cloudpickle  # for the functions that made the envs

        twin = copy.deepcopy(envs) if how == "deepcopy" else pickle.loads(cloudpickle.dumps(envs))
    for _ in range(3):
        assert_same(*(path.get(each.step(np.zeros(2, int))[0]) for each in (twin, envs)))


@pytest.mark.parametrize("lengths", [[7, 8], [7]])
def test_a_load_leaves_the_frames_of_envs_that_are_running(lengths):
    saved = FrameStack(scripted([3, 5]), 3)
    run(saved, 3)
    envs, plain = (FrameStack(scripted(lengths), 3) for _ in range(2))
    envs.reset()
    envs.load_state_dict(saved.state_dict())
    assert_equal(envs.step(np.zeros(len(lengths), int))[0], run(plain, 1)[0][0])


@pytest.mark.parametrize(
    ("size", "space", "message"),
    [(2, BOX, "size=3"), (3, IMAGE, r"shape \(1, 3, 2\)"), (3, NESTED, "the state stacks")],
)
def test_a_state_that_does_not_fit(size, space, message):
    saved = FrameStack(scripted([3]), 3)
    saved.reset()
    with pytest.raises(ValueError, match=message):
        FrameStack(scripted([3], space=space), size).load_state_dict(saved.state_dict())


def test_a_state_from_another_thread_is_of_one_step():
    simulator = Mjlab(lengths=(10**6,))
    simulator.obs_buf["copy"] = simulator.obs_buf["policy"]
    simulator.single_observation_space.spaces["copy"] = Box(0, 1, (1,))
    envs, states = FrameStack(simulator, 3), []
    envs.reset()
    saver = threading.Thread(target=lambda: states.extend(envs.state_dict() for _ in range(50)))
    saver.start()
    while saver.is_alive():
        play(envs, 1)
    assert len(states) == 50
    stacks = [state["pieces"]["FrameStack"]["stacks"] for state in states]
    assert all(each["copy"] == each["policy"] for each in stacks)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.int32])
def test_tensors_keep_their_dtype_whichever_way_they_go(dtype):
    simulator = Mjlab(lengths=(9,))
    simulator.obs_buf["policy"] = torch.zeros(1, 1, dtype=dtype)
    envs = FrameStack(simulator, 4)
    with torch.inference_mode(), vecprep.use_device_path():
        envs.reset()
    with vecprep.use_device_path():
        play(envs, 1)
    play(envs, 1)
    with vecprep.use_device_path():
        stacks = play(envs, 1)[0]["policy"]
    assert (stacks.dtype, stacks.flatten().tolist()) == (dtype, [0, 1, 2, 3])


def test_arrays_and_tensors_in_one_batch(path):
    simulator, depth = Mjlab(lengths=(9,)), np.zeros((1, 1), np.uint16)
    simulator.obs_buf |= {"depth": depth, "policy": torch.zeros(1, 1, device=path.device)}
    simulator.single_observation_space.spaces["depth"] = Box(0, 9, (1,), np.uint16)
    envs = FrameStack(simulator, 2)
    envs.reset()
    depth += 1
    stacks = play(envs, 1)[0]
    assert_array_equal(stacks["depth"], np.array([[[0], [1]]], np.uint16), strict=True)
    assert stacks["policy"].flatten().tolist() == [0, 1]


@pytest.mark.parametrize(
    ("name", "value"),
    [("size", 3), ("padding", "zero"), ("keys", ("a",)), ("autoreset_mode", SAME_STEP)],
)
def test_a_setting_is_fixed(name, value):
    with pytest.raises(AttributeError, match=f"{name} is fixed"):
        setattr(FrameStack(scripted([2]), 2), name, value)


def test_the_newest_frame_keeps_its_gradient():
    simulator, weight = Mjlab(lengths=(9,)), torch.ones((), requires_grad=True)
    simulator.observe = lambda: {"policy": weight * (1 + simulator.time[:, None])}
    envs = FrameStack(simulator, 2)
    envs.reset()
    play(envs, 2)[0]["policy"].sum().backward()
    assert weight.grad == 3


def test_a_device_is_never_read():
    simulator, flags = Mjlab(), torch.zeros(3, dtype=torch.bool, device="meta")
    observations = {"policy": torch.zeros(3, 1, device="meta")}
    info = {"final_observation": observations}
    simulator.step = lambda _: (observations, flags, flags, flags, info)
    simulator.observe = lambda: observations
    envs = FrameStack(simulator, 2, padding="zero")
    envs.reset()
    stacks, *_, info = play(envs, 2)
    assert stacks["policy"].is_meta
    assert stacks["policy"].shape == info["final_observation"]["policy"].shape == (3, 2, 1)


@pytest.mark.parametrize(
    ("space", "arguments", "error", "message"),
    [
        (BOX, {"size": 0}, ValueError, "size must be at least 1"),
        (BOX, {"size": 2.0}, TypeError, "size"),
        (BOX, {"size": 2, "padding": "same"}, ValueError, "'reset', 'zero'"),
        (NESTED, {"size": 2, "keys": "camera"}, ValueError, "no entry has the key 'camera'"),
        (Text(3), {"size": 2}, TypeError, "stacks arrays"),
        (Dict(a=BOX, b=Text(3)), {"size": 2, "keys": ["a", "b"]}, TypeError, "key 'b'"),
    ],
)
def test_bad_arguments(space, arguments, error, message):
    with pytest.raises(error, match=message):
        FrameStack(scripted([2], space=space), **arguments)


def test_calls_out_of_order_and_observations_that_break_their_space():
    envs = FrameStack(simulator := Mjlab(), 2)
    with pytest.raises(gym.error.ResetNeeded):
        play(envs, 1)
    envs.reset()
    before, simulator.obs_buf["policy"] = envs.state_dict(), torch.zeros(3, 2)
    with pytest.raises(ValueError, match=r"\(3, 1\) under key 'policy', got \(3, 2\)"):
        play(envs, 1)
    assert envs.state_dict() == before


@pytest.mark.parametrize("axis", [1, -1])
@pytest.mark.parametrize("mode", MODES)
def test_frames_are_joined_along_an_axis(path, mode, axis):
    def joined(stacks, first=1):
        def join(_, x):
            frames = list(np.moveaxis(x, first, 0))
            return np.concatenate(frames, first if axis == 1 else -1) if x.ndim > first + 1 else x

        return tree.map_leaves(join, stacks)

    ours = FrameStack(OnPath(scripted([1, 3], mode, NESTED), path), 2, axis=axis)
    ours, theirs = copy.deepcopy(ours), gymnasiums([1, 3], mode, NESTED, 2, "reset")
    for found, expected in zip(run(ours, 4, path.put), run(theirs, 4), strict=True):
        assert_same(path.get(found[0]), joined(expected[0]))
        assert path.get(found[0]) in ours.observation_space
        for env in np.flatnonzero(expected[4].get("_final_obs", [])):
            final = path.get(found[4]["final_obs"][env])
            assert_same(final, joined(expected[4]["final_obs"][env], 0))
    assert_same(path.get(ours.reset()[0]), joined(theirs.reset()[0]))


@pytest.mark.parametrize("axis", [1, -1])
def test_replay_stores_each_joined_frame_once(axis):
    buffer = ReplayBuffer(1, 9, frame_stack=2, stack_axis=axis)
    envs = RecordTransitions(FrameStack(scripted([9], space=IMAGE), 2, axis=axis), buffer)
    assert_array_equal(run(envs, 1)[0][0], buffer.sample(1)["next_obs"])
    with pytest.raises(ValueError, match="axis must be one of None, 1, -1"):
        FrameStack(scripted([9]), 2, axis=0)
