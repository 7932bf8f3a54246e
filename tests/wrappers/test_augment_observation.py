import copy
import pickle

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv
from gymnasium.vector.utils import batch_space
from gymnasium.wrappers.vector import NumpyToTorch
from numpy.testing import assert_array_equal

from testing.free_env import free_simulator
from testing.gpu.watching import captured
from testing.paths import KERNELS
from testing.scripted_env import Simulator, run, scripted
from vecprep._arrays.tree import map_leaves
from vecprep.augment import ColorJitter, Compose, Crop, Cutout, Flip, Grayscale, ToFloat, Translate
from vecprep.envs import make_procgen
from vecprep.state import load, save
from vecprep.wrappers import AugmentObservation, NormalizeReward, set_training

LENGTHS = (2, 3, 5)
ACTIONS = np.zeros(3, np.int64)
every_mode = pytest.mark.parametrize("mode", AutoresetMode, ids=lambda mode: mode.name)
either_redraw = pytest.mark.parametrize("redraw", ["step", "episode"])


class Dot(gym.Env):
    """One pixel that tells the episode and the step. Its place on a canvas tells the draw."""

    action_space = gym.spaces.Discrete(2)

    def __init__(self, length, nested=False):
        self.length, self.nested, self.episode = length, nested, 0
        image = gym.spaces.Box(1, 255, (1, 1), np.uint8)
        rest = {"joints": gym.spaces.Box(0, 1, (2, 2)), "phase": gym.spaces.Discrete(9)}
        cameras = gym.spaces.Tuple([image, image])
        self.observation_space = gym.spaces.Dict(cameras=cameras, **rest) if nested else image

    def observe(self):
        image = np.full((1, 1), 10 * self.episode + self.time, np.uint8)
        rest = {"joints": np.ones((2, 2), np.float32), "phase": self.time}
        return {"cameras": (image, image), **rest} if self.nested else image

    def reset(self, *, seed=None, options=None):
        self.episode, self.time = self.episode + 1, 0
        return self.observe(), {}

    def step(self, action):
        self.time += 1
        ended = self.time == self.length
        return self.observe(), 0.0, ended and self.length != 3, ended and self.length == 3, {}


def on_path(env, path):
    """Return arrays as Gymnasium does, and tensors as GPU simulators do."""
    return Simulator(env, path, masked=True) if path.device else env


def dots(mode=AutoresetMode.NEXT_STEP, kind=SyncVectorEnv, nested=False, **options):
    makers = [lambda length=length: Dot(length, nested) for length in LENGTHS]
    return kind(makers, autoreset_mode=mode, **options)


def watch(envs, mode, steps=12, reset=True):
    """List (env, episode, step, place on the canvas) of every observation, final ones included."""
    seen = []

    def note(batch, rows):
        for env in np.flatnonzero(rows):
            image = np.asarray(torch.as_tensor(batch[env]).cpu())
            assert image in envs.single_observation_space
            seen.append((env, *divmod(int(image.max()), 10), image.argmax()))

    if reset:
        note(envs.reset()[0], [True] * 3)
    for _ in range(steps):
        observations, _, terminated, truncated, info = envs.step(ACTIONS)
        ended = np.array((terminated | truncated).tolist())
        if "final_obs" in info:
            note(info["final_obs"], ended)
        note(observations, [True] * 3)
        if mode is AutoresetMode.DISABLED and ended.any():
            after = envs.reset(options={"reset_mask": ended.copy()})[0]
            assert after[~ended].tolist() == observations[~ended].tolist()
            note(after, ended)
    return seen


def assert_one_draw_an_episode(seen):
    episodes = {(env, episode) for env, episode, _, _ in seen}
    draws = {(env, episode, place) for env, episode, _, place in seen}
    assert len(episodes) == len(draws) == len({place for *_, place in draws}) > 6


@every_mode
def test_an_env_keeps_its_draw_to_its_final_observation(path, mode):
    envs = AugmentObservation(on_path(dots(mode), path), Translate(200), redraw="episode", seed=0)
    seen = watch(envs, mode)
    assert_one_draw_an_episode(seen)
    assert all((env, 1, LENGTHS[env]) in [entry[:3] for entry in seen] for env in range(3))


@every_mode
def test_every_observation_gets_its_own_draw(path, mode):
    seen = watch(AugmentObservation(on_path(dots(mode), path), Translate(200), seed=0), mode)
    assert [entry[:3] for entry in seen] == [entry[:3] for entry in watch(dots(mode), mode)]
    assert len({place for *_, place in seen}) == len(seen)


def test_same_step_without_final_observations(path):
    mode = AutoresetMode.SAME_STEP
    inner = Simulator(dots(mode), path, None)
    envs = AugmentObservation(inner, Translate(200), redraw="episode", seed=0)
    assert_one_draw_an_episode(watch(envs, mode))


def test_a_partial_reset_takes_the_place_of_a_pending_autoreset(path):
    envs = AugmentObservation(on_path(dots(), path), Translate(200), redraw="episode", seed=0)
    seen = watch(envs, AutoresetMode.NEXT_STEP, steps=2)  # env 0 has just ended
    first = path.get(envs.reset(options={"reset_mask": np.array([True, False, False])})[0])
    seen.append((0, 2, 0, first[0].argmax()))
    assert_one_draw_an_episode(seen + watch(envs, AutoresetMode.NEXT_STEP, reset=False))


@every_mode
@pytest.mark.slow
def test_async_envs(mode):
    envs = AugmentObservation(dots(mode, AsyncVectorEnv), Translate(200), redraw="episode", seed=0)
    try:
        assert_one_draw_an_episode(watch(envs, mode))
    finally:
        envs.close()


def test_numpy_to_torch_and_a_reused_array():
    expected = watch(AugmentObservation(dots(), Translate(200), seed=0), None)
    inner = NumpyToTorch(dots(copy=False))
    envs = AugmentObservation(inner, Translate(200), seed=0)
    first = envs.reset()[0]
    kept = first.clone()
    steps = [envs.step(torch.zeros(3, dtype=torch.int64))[0] for _ in range(12)]
    assert torch.equal(first, kept)
    assert [int(x.argmax()) for x in torch.cat([first, *steps])] == [x[3] for x in expected]


@every_mode
@either_redraw
def test_disabled_centres_and_enabled_carries_on(path, mode, redraw):
    envs = AugmentObservation(on_path(dots(mode), path), Translate(201), redraw=redraw, seed=0)
    envs.enabled = False
    assert {place for *_, place in watch(envs, mode, steps=4)} == {201 * 201 // 2}
    envs.enabled = True
    seen = watch(envs, mode, reset=False)
    if redraw == "episode":
        assert_one_draw_an_episode(seen)
    else:
        assert len({place for *_, place in seen}) == len(seen)


@either_redraw
@pytest.mark.parametrize(
    ("keys", "sides"), [(None, (9, 9)), ("cameras", (9, 9)), ("cameras/1", (1, 9))]
)
def test_chosen_keys_of_a_nested_space(keys, sides, redraw):
    inner = dots(AutoresetMode.SAME_STEP, nested=True)
    envs = AugmentObservation(inner, Translate(9), keys=keys, redraw=redraw, seed=0)
    space = envs.single_observation_space
    assert tuple(camera.shape[0] for camera in space["cameras"]) == sides
    assert space["joints"] == inner.single_observation_space["joints"]
    assert envs.reset()[0] in envs.observation_space
    envs.step(ACTIONS)
    observations, *_, info = envs.step(ACTIONS)
    assert observations in envs.observation_space
    assert observations["phase"].tolist() == [0, 2, 2]
    assert info["final_obs"][0] in space
    assert info["final_obs"][0]["phase"] == 2
    assert info["final_obs"][1] is None
    if sides[0] == sides[1]:
        assert_array_equal(*observations["cameras"])


class Still(VectorEnv):
    def __init__(self, space, observations=None):
        self.num_envs, self.metadata = 3, {"autoreset_mode": AutoresetMode.NEXT_STEP}
        self.single_observation_space, self.single_action_space = space, gym.spaces.Discrete(2)
        self.observation_space = batch_space(space, 3)
        self.action_space = batch_space(self.single_action_space, 3)
        self.observations = (
            self.observation_space.sample() if observations is None else observations
        )

    def reset(self, *, seed=None, options=None):
        self.restarted = (options or {}).get("reset_mask")  # an env that ignores it is refused
        return self.observations, {}

    def step(self, actions):
        return self.observations, np.zeros(3), np.zeros(3, bool), np.zeros(3, bool), {}


@pytest.mark.parametrize(
    ("transform", "bounds"),
    [
        (Flip(), (0.25, 0.5)),
        (Grayscale(), (0.25, 0.5)),
        (Crop(fill="edge"), (0.25, 0.5)),
        (Crop(), (0, 0.5)),
        (Cutout(2, 4, color=-1), (-1, 0.5)),
        (Compose(Flip(), Cutout(2, 4)), (0, 1)),
        (ColorJitter(), (0, 1)),
    ],
    ids=repr,
)
def test_the_space_holds_what_comes_out(transform, bounds):
    envs = AugmentObservation(Still(gym.spaces.Box(0.25, 0.5, (8, 8, 3))), transform)
    assert envs.single_observation_space == gym.spaces.Box(*bounds, (8, 8, 3))
    assert envs.reset()[0] in envs.observation_space


def test_seeds():
    def first(transform, seed=None, reset=None):
        return AugmentObservation(dots(), transform, seed=seed).reset(seed=reset)[0].tobytes()

    shared = Translate(200)
    assert first(shared, seed=1) == first(shared, seed=1) != first(shared, seed=2)
    assert first(shared, reset=1) == first(shared, reset=1) != first(shared, reset=2)
    assert first(shared, seed=1, reset=0) != first(shared, seed=2, reset=0)
    assert first(shared) != first(shared)
    assert first(Translate(200, seed=1)) == first(Translate(200, seed=1))


@every_mode
@either_redraw
def test_a_saved_run_carries_on_exactly(path, mode, redraw, tmp_path):
    envs = AugmentObservation(on_path(dots(mode), path), Translate(200), redraw=redraw)
    watch(envs, mode, steps=3)  # env 1 has just ended
    save(envs, tmp_path / "state")
    resumed = AugmentObservation(copy.deepcopy(envs.env), Translate(200), redraw=redraw)
    load(resumed, tmp_path / "state")
    twin = copy.deepcopy(envs)
    expected = watch(envs, mode, reset=False)
    assert watch(resumed, mode, reset=False) == watch(twin, mode, reset=False) == expected


def test_pickling():
    envs = AugmentObservation(Still(gym.spaces.Box(0, 1, (8, 8, 3))), Compose(Crop(), Flip()))
    envs.step(ACTIONS)
    assert_array_equal(pickle.loads(pickle.dumps(envs)).step(ACTIONS)[0], envs.step(ACTIONS)[0])


def test_an_evaluation_env_of_another_size_loads_and_stays_disabled():
    training = AugmentObservation(dots(), Translate(3), redraw="episode")
    watch(training, None)
    evaluation = AugmentObservation(SyncVectorEnv([lambda: Dot(2)]), Translate(3), redraw="episode")
    evaluation.enabled = False
    evaluation.load_state_dict(training.state_dict())
    assert evaluation.reset()[0].argmax() == 4


@pytest.mark.parametrize(
    ("transform", "message"), [(Translate(2), "whole number from 0 to 1"), (Flip(), "shape")]
)
def test_saved_draws_that_do_not_fit_are_refused(transform, message):
    saved = AugmentObservation(dots(), Translate(200), redraw="episode", seed=0)
    saved.reset()
    envs = AugmentObservation(dots(), transform, redraw="episode")
    before = envs.state_dict()
    with pytest.raises(ValueError, match=message):
        envs.load_state_dict(saved.state_dict())
    assert envs.state_dict() == before


@pytest.mark.slow
def test_procgen_and_envpool_as_it_comes():
    clean = make_procgen("starpilot", 3, seed=0, channels_first=True)
    import envpool  # make_procgen has loaded the Qt that it needs

    raw = envpool.make_gymnasium("StarpilotEasy-v0", num_envs=3, seed=0)
    for inner in (raw, make_procgen("starpilot", 3, seed=0, channels_first=True)):
        envs = AugmentObservation(inner, Crop(0, size=56), redraw="episode")
        assert envs.observation_space.shape == (3, 3, 56, 56)
        first = envs.reset()[0]
        assert envs.step(ACTIONS)[0] in envs.observation_space
    windows = np.lib.stride_tricks.sliding_window_view(clean.reset()[0], (3, 56, 56), (1, 2, 3))
    assert (windows == first[:, None, None, None]).all((4, 5, 6)).any((1, 2, 3)).all()


@either_redraw
def test_a_step_on_a_device_reads_nothing_back(redraw):
    class OnMeta(Still):
        def step(self, actions):
            *result, _ = super().step(actions)
            *result, finals = map_leaves(
                lambda _, leaf: torch.as_tensor(leaf, device="meta"), (*result, result[0])
            )
            return *result, {"final_obs": finals}

    for mode in AutoresetMode:
        inner = OnMeta(gym.spaces.Box(0, 1, (8, 8, 3)))
        envs = AugmentObservation(inner, Translate(9), redraw=redraw, autoreset_mode=mode)
        for _ in range(3):
            observations = envs.step(ACTIONS)[0]
            assert (observations.is_meta, observations.shape) == (True, (3, 9, 9, 3))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: AugmentObservation(Dot(2), Flip()), "Vectorise"),
        (lambda: AugmentObservation(dots(), Flip), "vecprep one"),
        (lambda: AugmentObservation(dots(), Flip(), redraw="never"), "'step', 'episode'"),
        (lambda: AugmentObservation(dots(), Flip(), keys="image"), "no keys"),
        (lambda: AugmentObservation(dots(), Cutout()), "30 x 30"),
        (lambda: AugmentObservation(dots(nested=True), Grayscale()), "RGB.*'cameras/0'"),
        (lambda: AugmentObservation(dots(nested=True), Flip(), keys="phase"), "Box.*'phase'"),
        (lambda: AugmentObservation(gym.make_vec("CartPole-v1"), Flip()), "batch of images"),
        (lambda: AugmentObservation(Still(gym.spaces.Discrete(2)), Flip()), "must be a Box"),
        (lambda: setattr(AugmentObservation(dots(), Flip()), "enabled", "no"), "True or False"),
    ],
)
def test_wrong_arguments(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()


@pytest.mark.parametrize(
    ("name", "value"), [("transform", Flip()), ("keys", "a"), ("redraw", "episode"), ("seed", 1)]
)
def test_assigning_a_setting_raises(name, value):
    with pytest.raises(AttributeError, match=name):
        setattr(AugmentObservation(dots(), Flip()), name, value)


@pytest.mark.parametrize("shape", [(4, 8, 8), (3, 8, 7)])
def test_observations_that_break_the_space_are_refused(shape):
    envs = AugmentObservation(Still(gym.spaces.Box(0, 1, (8, 8)), np.zeros(shape, "f4")), Crop())
    before = envs.state_dict()
    with pytest.raises(ValueError, match=r"promises observations of shape \(3, 8, 8\)"):
        envs.step(ACTIONS)
    assert envs.state_dict() == before


@either_redraw
@pytest.mark.parametrize("enabled", [True, False])
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_to_float_converts_the_space_and_every_observation(path, redraw, enabled, dtype):
    def observed(*last):
        env = scripted(
            LENGTHS, AutoresetMode.SAME_STEP, gym.spaces.Box(9, 255, (8, 6, 3), np.uint8)
        )
        transform = Compose(Crop(1, size=(7, 5)), *last)
        envs = AugmentObservation(on_path(env, path), transform, redraw=redraw, seed=0)
        envs.enabled, seen = enabled, []
        for observations, *_, info in run(envs, 6):
            ended = np.flatnonzero(path.get(info["_final_obs"])) if info else []
            seen += [*observations, *(info["final_obs"][env] for env in ended)]
        return envs.single_observation_space, np.array([path.get(x) for x in seen])

    space, found = observed(ToFloat(-2 / 255, 1, dtype=dtype, channels_first=True))
    expected = (observed()[1] * np.float32(-2 / 255) + 1).astype(dtype).transpose(0, 3, 1, 2)
    assert len(found) > 6 * len(LENGTHS)
    assert_array_equal(found, expected, strict=True)
    assert space == gym.spaces.Box(-1, 1, (3, 7, 5), dtype)
    assert all(x in space for x in found)


def test_no_space_has_bfloat16():
    with pytest.raises(ValueError, match="no Gymnasium space has dtype bfloat16"):
        AugmentObservation(dots(), ToFloat(dtype=torch.bfloat16))


@pytest.mark.parametrize("enabled", [True, False])
def test_a_change_that_a_captured_graph_could_not_follow_raises_and_changes_nothing(enabled):
    frames = torch.arange(60, dtype=torch.uint8, device=KERNELS.device).view(2, 5, 6)
    inner = AugmentObservation(free_simulator(frames), Crop(1), seed=0)
    envs = AugmentObservation(NormalizeReward(inner), Flip())
    with KERNELS.active():
        envs.reset()
        set_training(envs, enabled)
        inner.step(None)
        replay = captured(lambda: inner.step(None), KERNELS.device)
        set_training(envs, enabled)
        with pytest.raises(RuntimeError, match="CUDA graph could not follow a change of Augment"):
            set_training(envs, not enabled)
        assert envs.enabled == envs.env.update_running_mean == inner.enabled == enabled
        assert torch.equal(replay()[0], frames) != enabled
