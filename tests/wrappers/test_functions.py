"""The wrappers that apply a function, against Gymnasium's around each single env."""

import copy
import pickle
from functools import partial

import cv2
import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.error import InvalidBound
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Sequence, Text, Tuple
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorEnv
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import vecprep
from testing.free_env import FreeEnv
from testing.gpu.watching import recording
from testing.scripted_env import BOX, MODES, OnPath, Scripted, Simulator, run, scripted
from testing.simulators import ManagerBased, ManiSkill, Mjlab, made, play
from vecprep import wrappers
from vecprep._arrays import tree
from vecprep.envs._qt import import_envpool
from vecprep.replay import ReplayBuffer, RolloutBuffer

SAME_STEP, LENGTHS = AutoresetMode.SAME_STEP, [1, 2, 3]
BOUNDED = Box(np.float32([-2, 0, 1]), np.float32([2, 5, 9]))
HALF_BOUNDED = Box(np.float32([-np.inf, 3, -np.inf, 0]), np.float32([np.inf, np.inf, 2, 4]))
NEW_BOUNDS = np.array([-np.inf, 0, -np.inf, -1]), np.array([np.inf, np.inf, 7, 1])
RGB, GRAY = Box(0, 255, (9, 7, 3), np.uint8), Box(0, 255, (9, 7), np.uint8)
PARTS = Tuple([Discrete(3, start=-1), MultiBinary([2, 2]), Box(0, 9, (), np.int16)])
NESTED = Dict(
    [("z", BOUNDED), ("parts", PARTS), ("a", MultiDiscrete([[2, 3]], start=[[5, 0]])), ("i", GRAY)]
)


def split(x):
    return {"first": x[..., :1], "rest": (x[..., 1:] * 2,)}


def double(x):
    return x * 2 + 1


SPLIT = Dict(first=Box(-2, 2, (1,)), rest=Tuple([Box(0, 18, (2,))]))
# The wrapper, the space of observations or actions, and the arguments.
CASES = {
    "function": ("TransformObservation", BOUNDED, split, SPLIT),
    "filter a Dict": ("FilterObservation", NESTED, ["z", "parts"]),
    "filter a Tuple": ("FilterObservation", PARTS, [2, 0]),
    "flatten a nest": ("FlattenObservation", NESTED),
    "flatten an image": ("FlattenObservation", RGB),
    "flatten a Discrete": ("FlattenObservation", Discrete(4)),
    "reshape": ("ReshapeObservation", RGB, (3, 63)),
    "cast": ("DtypeObservation", GRAY, np.float32),
    "cast a Discrete": ("DtypeObservation", Discrete(4), np.int16),
    "rescale": ("RescaleObservation", BOUNDED, -1, 1),
    "rescale half bounded": ("RescaleObservation", HALF_BOUNDED, *NEW_BOUNDS),
    "rescale integers": ("RescaleObservation", Box(0, 1, (3,), np.uint8), 0, 255),
    "gray": ("GrayscaleObservation", RGB),
    "gray with a channel": ("GrayscaleObservation", RGB, True),
    "shrink": ("ResizeObservation", RGB, (4, 5)),
    "enlarge": ("ResizeObservation", GRAY, (13, 8)),
    "function of actions": ("TransformAction", BOUNDED, double, Box(-1, 1, (3,))),
    "clip actions": ("ClipAction", BOUNDED),
    "rescale actions": ("RescaleAction", BOUNDED, -1, 1),
    "rescale half bounded actions": ("RescaleAction", HALF_BOUNDED, *NEW_BOUNDS),
    "function of rewards": ("TransformReward", BOX, double),
    "clip rewards": ("ClipReward", BOX, None, 4),
    "clip rewards above zero": ("ClipReward", BOX, 3, 5.5),
}
each_case = pytest.mark.parametrize("case", CASES.values(), ids=CASES)


class Acting(Scripted):
    """Takes actions of its observations' space, and keeps them."""

    def __init__(self, length, space):
        super().__init__(length, space)
        self.action_space, self.actions = space, []

    def step(self, action):
        self.actions.append(np.array(action.tolist()) if hasattr(action, "shape") else action)
        return super().step(action)


class TakingItsKind(OnPath):
    def step(self, actions):
        return super().step(self.path.get(actions))


def acting(space, mode=SAME_STEP, **options):
    makers = [partial(Acting, length, space) for length in LENGTHS]
    return SyncVectorEnv(makers, autoreset_mode=mode, **options)


def ours(case, envs):
    name, _, *args = case
    if name in ("TransformObservation", "TransformAction"):
        args.insert(1, None)
    return getattr(wrappers, name)(envs, *args)


def theirs(case, mode):
    name, space, *args = case
    wrap = getattr(gym.wrappers, name)
    makers = [lambda length=length: wrap(Acting(length, space), *args) for length in LENGTHS]
    return SyncVectorEnv(makers, autoreset_mode=mode)


def assert_alike(found, expected, levels=0):
    found, expected = tree.flatten(found), tree.flatten(expected)
    assert found.keys() == expected.keys()
    for key, leaf in expected.items():
        assert_allclose(np.asarray(found[key], np.float64), leaf, rtol=1e-6, atol=levels)
        assert np.shape(found[key]) == np.shape(leaf)


@pytest.mark.filterwarnings("ignore:.*precision lowered")
@pytest.mark.parametrize("mode", MODES)
@each_case
def test_it_equals_gymnasiums_around_each_env(case, mode, path):
    envs, reference = ours(case, TakingItsKind(acting(case[1], mode), path)), theirs(case, mode)
    for name in "observation_space", "action_space":
        assert getattr(envs, name) == getattr(reference, name)
        assert getattr(envs, f"single_{name}") == getattr(reference, f"single_{name}")
    levels = case[0] in ("GrayscaleObservation", "ResizeObservation")

    def compare(found, expected):
        assert_alike(found := path.get(found), expected, levels)
        dtypes = partial(tree.map_leaves, lambda _, leaf: leaf.dtype)
        assert dtypes(found) == dtypes(expected)

    compare(envs.reset(seed=0)[0], reference.reset(seed=0)[0])
    reference.action_space.seed(0)
    for step in range(7):
        actions = reference.action_space.sample()
        *found, info = envs.step(path.put(actions))
        *expected, their_info = reference.step(actions)
        compare(tuple(found), tuple(expected))
        assert info.keys() == their_info.keys()
        for env in np.flatnonzero(their_info.get("_final_obs", ())):
            assert_alike(path.get(info["final_obs"][env]), their_info["final_obs"][env], levels)
        mask = (expected[2] | expected[3]) & (mode is AutoresetMode.DISABLED)
        mask |= [step == 2, False, step == 3]
        if mask.any():
            found = envs.reset(options={"reset_mask": path.put(mask)})[0]
            compare(found, reference.reset(options={"reset_mask": mask})[0])
    for own, other in zip(envs.unwrapped.envs, reference.envs, strict=True):
        assert_alike(tuple(own.actions), tuple(other.unwrapped.actions))


@pytest.mark.filterwarnings("ignore:.*precision lowered")
@each_case
def test_it_is_pickled_and_copied_and_has_no_state_that_a_file_needs(case, tmp_path):
    envs = ours(case, acting(case[1], AutoresetMode.NEXT_STEP))
    envs.reset(seed=0)
    envs.step(actions := envs.action_space.sample())
    copies = [pickle.loads(pickle.dumps(envs)), copy.deepcopy(envs)]
    expected = envs.step(actions)[:4]
    for twin in copies:
        assert twin.single_observation_space == envs.single_observation_space
        assert_alike(twin.step(actions)[:4], expected)

    trained = wrappers.NormalizeReward(scripted(LENGTHS))
    run(trained, 3)
    vecprep.save(trained, file := tmp_path / "state.safetensors")
    vecprep.load(fresh := wrappers.NormalizeReward(envs), file)
    assert fresh.return_rms.count == trained.return_rms.count > 0


@pytest.mark.parametrize(
    "case",
    [
        ("TransformObservation", GRAY, lambda x: x, None),
        ("TransformObservation", GRAY, lambda x: x[:, ::2], Box(0, 255, (5, 7), np.uint8)),
        ("FlattenObservation", GRAY),
        ("ReshapeObservation", GRAY, -1),
        ("DtypeObservation", GRAY, np.uint8),
    ],
)
def test_results_do_not_share_the_memory_that_an_env_reuses(case, path):
    envs = ours(case, Simulator(scripted([9, 9], SAME_STEP, GRAY), path))
    results = [envs.reset()[0], envs.step(np.zeros(2, int))[0]]
    kept = [path.get(result).copy() for result in results]
    envs.step(np.zeros(2, int))
    assert_array_equal([path.get(result) for result in results], kept)


@pytest.mark.parametrize("key", ["final_obs", "final_observation"])
def test_a_whole_batch_of_final_observations(key, path):
    inner = scripted(LENGTHS, SAME_STEP, RGB)
    info = run(wrappers.FlattenObservation(Simulator(inner, path, key)), 2)[-1][-1]
    assert_array_equal(path.get(info[key])[1], inner.envs[1].observations[2].ravel())


def test_a_function_may_hold_a_value_for_each_env(path):
    inner, offsets = scripted(LENGTHS, SAME_STEP), path.put([[10], [20], [30]], np.float32)
    envs = wrappers.TransformObservation(OnPath(inner, path), lambda x: x + offsets)
    finals = run(envs, 3)[-1][-1]["final_obs"]
    assert finals[1] is None
    assert_allclose(path.get(finals[2]), inner.envs[2].observations[3] + 30)


def test_text_is_filtered_transformed_and_flattened():
    space = Dict(mission=Text(4), state=BOUNDED, other=BOX)
    cases = [
        ("FilterObservation", space, ["mission", "state"]),
        ("TransformObservation", space, dict, None),
        ("FlattenObservation", space),
    ]
    for case in cases:
        found = run(ours(case, scripted(LENGTHS, SAME_STEP, space)), 2)[-1]
        (reference := theirs(case, SAME_STEP)).reset()
        expected = [reference.step(reference.action_space.sample()) for _ in range(2)][-1]
        np.testing.assert_equal(found[0], expected[0])
        np.testing.assert_equal([*found[-1]["final_obs"]], [*expected[-1]["final_obs"]])


@given(*[st.integers(5, 40)] * 2, *[st.integers(1, 60)] * 2, st.sampled_from([(), (1,), (3,)]))
def test_resizing_is_opencvs_at_any_size(path, height, width, new_height, new_width, channels):
    images = np.random.default_rng(0).integers(0, 256, (2, height, width, *channels), np.uint8)
    envs = wrappers.ResizeObservation(FreeEnv(path.put(images)), (new_height, new_width))
    expected = [
        cv2.resize(x, (new_width, new_height), interpolation=cv2.INTER_AREA) for x in images
    ]
    expected = np.reshape(expected, (2, new_height, new_width, *channels))
    assert_alike(path.get(envs.reset()[0]), expected, levels=1)


def test_gray_at_the_extremes_and_of_gray_pixels(path):
    levels = np.arange(0, 256, 5, dtype=np.uint8)
    images = np.stack(np.meshgrid(levels, levels, levels), -1)
    found = path.get(wrappers.GrayscaleObservation(FreeEnv(path.put(images))).reset()[0])
    assert_alike(found, (images @ [0.2125, 0.7154, 0.0721]).astype(int), levels=1)
    assert_array_equal(np.einsum("iii->i", found), levels)


def test_an_empty_group_is_flattened_to_nothing():
    envs = wrappers.FlattenObservation(FreeEnv({"agent": np.ones((2, 3)), "extra": {}}))
    assert envs.reset()[0].shape == envs.observation_space.shape == (2, 3)


def test_bytes_are_rescaled_to_floats(path):
    envs = wrappers.RescaleObservation(FreeEnv(path.put([[0, 51, 255]], np.uint8)), 0, 1)
    assert envs.single_observation_space == Box(0, 1, (3,), np.float32)
    rescaled = path.get(envs.reset()[0])
    assert (rescaled.dtype, rescaled.shape) == (np.float32, (1, 3))
    assert_allclose(rescaled, np.float32([[0, 0.2, 1]]), rtol=1e-6)


def test_each_objective_has_its_own_bounds(path):
    envs = wrappers.ClipReward(scripted([2]), np.array([-1, 0]), 2.0)
    assert_array_equal(path.get(envs.rewards(path.put([[-5.0, -5], [1, 9]]))), [[-1, 0], [1, 2]])


def test_a_batched_space_implies_the_single_one():
    space = Dict(x=Box(0, 1, (3, 2)), n=MultiDiscrete([4, 4, 4], start=[1, 1, 1]))
    envs = wrappers.TransformObservation(scripted(LENGTHS), dict, space)
    assert envs.single_observation_space == Dict(x=Box(0, 1, (2,)), n=Discrete(4, start=1))
    assert envs.observation_space == space


@pytest.mark.parametrize("make", [Mjlab, partial(made, ManagerBased), ManiSkill])
def test_simulators_and_their_partial_resets(make):
    envs = wrappers.FlattenObservation(wrappers.ClipAction(make()))
    envs.reset()
    assert play(envs, 1)[0].tolist() == [[1], [101], [201]]
    assert envs.reset(env_ids=torch.tensor([2]))[0].tolist() == [[1], [101], [200]]


def test_a_pool_answers_a_partial_reset_with_those_rows():
    def pool():
        return import_envpool().make_gymnasium("CartPole-v1", num_envs=3, seed=0)

    envs, bare = wrappers.TransformObservation(pool(), lambda x: x + np.c_[1:4]), pool()
    envs.reset(), bare.reset()
    expected = bare.reset(options={"reset_mask": np.array([True, False, True])})[0] + np.c_[[1, 3]]
    assert_array_equal(envs.reset(env_ids=[0, 2])[0], expected)


@pytest.mark.filterwarnings("error")
def test_a_wrapper_without_state_needs_no_autoreset_mode():
    env = FreeEnv(np.ones((2, 2, 2), np.float32))
    env.metadata = {}
    envs = wrappers.ClipReward(wrappers.FlattenObservation(env), -1, 1)
    assert "autoreset_mode" not in envs.metadata
    assert wrappers.NormalizeReward(envs, autoreset_mode="SameStep").reset()[0].shape == (2, 4)


def test_a_step_on_a_device_can_be_captured():
    class Camera(VectorEnv):
        num_envs, metadata = 2, {"autoreset_mode": AutoresetMode.NEXT_STEP}
        single_observation_space, single_action_space = RGB, BOUNDED
        observation_space = action_space = None
        images, ended = torch.zeros(2, *RGB.shape, dtype=torch.uint8), torch.tensor([True, False])

        def step(self, actions):
            return self.images, actions.sum(1), self.ended, self.ended, {"final_obs": self.images}

    def stack():
        envs = wrappers.RescaleAction(wrappers.ClipAction(Camera()), -np.inf, np.inf)
        envs = wrappers.ResizeObservation(wrappers.GrayscaleObservation(envs), (3, 3))
        envs = wrappers.FlattenObservation(wrappers.RescaleObservation(envs, -1, 1))
        envs = wrappers.TransformReward(wrappers.ClipReward(envs, 0, 9), double)
        envs.step(actions)
        return envs

    actions, steps = torch.ones(2, 3), []
    with vecprep.use_device_path():
        envs, eager = stack(), stack()
        with recording(steps):
            captured = envs.step(actions)
        Camera.images += 51
        actions *= 3
        for step in steps:
            step()
        torch.testing.assert_close(captured, eager.step(actions))
    assert captured[1].tolist() == [0, 17]


@pytest.mark.parametrize("buffer", [ReplayBuffer, RolloutBuffer])
@pytest.mark.parametrize("outside", [0, 1, 2])
def test_a_buffer_holds_the_action_that_the_policy_sent(buffer, outside, path):
    def halve_in_place(actions):
        actions /= 2
        return actions

    buffer = buffer(3, 3 if buffer is ReplayBuffer else 1, device=path.device)
    layers = [
        partial(wrappers.RescaleAction, min_action=-1, max_action=1),
        partial(wrappers.TransformAction, func=halve_in_place),
    ]
    layers.insert(2 - outside, partial(wrappers.RecordTransitions, buffer=buffer))
    envs = TakingItsKind(acting(Box(-8, 8, (1,))), path)
    for wrap in layers:
        envs = wrap(envs)
    envs.reset()
    envs.step(path.put([[0.5]] * 3, np.float32))
    held = buffer.sample(3)["action"] if isinstance(buffer, ReplayBuffer) else buffer.action[0]
    assert (held.tolist(), envs.unwrapped.envs[0].actions) == ([[0.5]] * 3, [2])


def test_a_buffer_holds_actions_of_another_space_than_the_envs():
    envs = wrappers.RecordTransitions(acting(BOUNDED), buffer := ReplayBuffer(3, 9))
    space = Dict(choice=Discrete(3))
    envs = wrappers.TransformAction(envs, lambda x: np.eye(3)[x["choice"]], None, space)
    envs.reset()
    envs.step({"choice": np.array([2, 2, 2])})
    assert buffer.sample(2)["action"]["choice"].tolist() == [2, 2]


REFUSED = [
    (("RescaleAction", BOX, -1, 1), InvalidBound, "unbounded component cannot be rescaled"),
    (("RescaleAction", BOUNDED, 1, 1), InvalidBound, "bounds of an action are equal"),
    (("RescaleAction", BOUNDED, 1, -1), ValueError, "must not exceed"),
    (("RescaleAction", GRAY, -1, 1), TypeError, "fractions"),
    (("RescaleObservation", BOUNDED, np.zeros(2), 1), ValueError, r"shape \(3,\)"),
    (("RescaleObservation", BOUNDED, 0, np.inf), ValueError, "infinite exactly where"),
    (("RescaleObservation", NESTED, 0, 1), TypeError, "needs a Box"),
    (("ClipAction", Discrete(2)), TypeError, "needs a Box"),
    (("GrayscaleObservation", Box(0, 255, (4, 4, 1), np.uint8)), ValueError, "width, 3"),
    (("GrayscaleObservation", Box(0, 1, (4, 4, 3))), ValueError, "uint8"),
    (("ResizeObservation", Box(0, 255, (3, 8, 8), np.uint8), (4, 4)), ValueError, "channels"),
    (("ResizeObservation", RGB, 4), TypeError, "height, width"),
    (("ResizeObservation", RGB, (4, 0)), ValueError, "at least 1"),
    (("ReshapeObservation", RGB, (5, 5)), ValueError, "cannot reshape"),
    (("DtypeObservation", NESTED, np.float32), TypeError, "space of arrays"),
    (("FlattenObservation", Sequence(BOX)), TypeError, "of one size"),
    (("FilterObservation", BOX, ["a"]), ValueError, "Dict or a Tuple"),
    (("FilterObservation", NESTED, ["b"]), ValueError, "some of 'z', 'parts'"),
    (("FilterObservation", NESTED, "z"), TypeError, "a list"),
    (("FilterObservation", PARTS, []), ValueError, "some of"),
    (("ClipReward", BOX), InvalidBound, "min_reward, max_reward or both"),
    (("ClipReward", BOX, 1, -1), InvalidBound, "order of size"),
    (("TransformReward", BOX, 2.0), TypeError, "func must be a function"),
    (("TransformAction", BOX, double, (3,)), TypeError, "Gymnasium space"),
]


@pytest.mark.parametrize(("case", "error", "message"), REFUSED)
def test_a_constructor_says_what_it_cannot_take(case, error, message):
    with pytest.raises(error, match=message):
        ours(case, acting(case[1]))


def test_one_envs_space_in_the_place_of_the_batchs():
    with pytest.raises(ValueError, match="as single_observation_space"):
        wrappers.TransformObservation(scripted(LENGTHS), double, BOX)


@pytest.mark.parametrize(
    ("func", "space"),
    [(lambda x: x[:, 1:], None), (lambda x: x[0], None), (split, None), (double, SPLIT)],
)
def test_observations_that_do_not_fit_their_space_fail_at_the_first_reset(func, space, path):
    envs = wrappers.TransformObservation(OnPath(acting(BOUNDED), path), func, None, space)
    with pytest.raises(ValueError, match="space that is declared for them promises"):
        envs.reset()


@pytest.mark.parametrize(
    ("case", "width", "message"),
    [
        (("TransformAction", BOUNDED, lambda x: x, BOX), 2, r"promises \(3, 3\)"),
        (("ClipAction", BOUNDED), 1, r"must have shape \(3, 3\)"),
    ],
)
def test_actions_that_do_not_fit_fail_before_the_envs_move(case, width, message):
    envs = wrappers.NormalizeReward(ours(case, acting(BOUNDED)))
    envs.reset()
    with pytest.raises(ValueError, match=message):
        envs.step(np.zeros((3, width)))
    assert envs.unwrapped.envs[0].actions == []
    assert envs.step(np.zeros((3, 3)))[-1]["raw_reward"].tolist() == [2, 3, 4]


def test_rewards_that_do_not_fit():
    with pytest.raises(ValueError, match=r"result of func must have shape \(3, ...\)"):
        run(wrappers.TransformReward(scripted(LENGTHS), np.sum), 1)
