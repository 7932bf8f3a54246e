import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, Text, Tuple
from gymnasium.vector import AsyncVectorEnv, AutoresetMode
from gymnasium.wrappers.vector import DictInfoToList, NumpyToTorch
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from testing.scripted_env import BOX, MODES, OnPath, Scripted, Simulator, run, scripted
from vecprep import Normalizer, RunningMeanStd
from vecprep.augment import Crop
from vecprep.envs import make_procgen
from vecprep.replay import ReplayBuffer
from vecprep.wrappers import (
    AugmentObservation,
    NormalizeObservation,
    NormalizeReward,
    RecordTransitions,
)

SAME_STEP = AutoresetMode.SAME_STEP
IMAGE = Box(0, 255, (4, 5, 3), np.uint8)
NESTED = Dict(image=IMAGE, body=Tuple([BOX, Discrete(5)]), gear=Discrete(3))


def produced(envs):
    return [observation for env in envs.unwrapped.envs for observation in env.observations]


def assert_counted_once(stats, observations):
    data = np.array(observations, np.float64)
    assert stats.count == len(data)
    assert_allclose([stats.mean, stats.var], [data.mean(0), data.var(0)], rtol=1e-9, atol=1e-12)


def standardized(observation, observations):
    data = np.array(observations, np.float64)
    return (observation - data.mean(0)) / np.sqrt(data.var(0) + 1e-8)


@given(
    mode=st.sampled_from(MODES),
    lengths=st.lists(st.integers(1, 5), min_size=1, max_size=4),
    steps=st.integers(0, 12),
)
def test_every_observation_counts_once(path, mode, lengths, steps):
    envs = NormalizeObservation(OnPath(scripted(lengths, mode), path))
    run(envs, steps, path.put)
    assert_counted_once(envs.obs_rms, produced(envs))


def test_the_same_episodes_give_the_same_statistics_in_all_modes():
    results = []
    for mode in MODES:
        envs = NormalizeObservation(NormalizeReward(scripted([2, 2], mode)))
        run(envs, 9 if mode == AutoresetMode.NEXT_STEP else 6)
        results.append([*envs.obs_rms.var, envs.obs_rms.count, envs.env.return_rms.var])
    assert_allclose(results[1:], [results[0]] * 2, rtol=1e-12)


@pytest.mark.parametrize("update_first", [True, False])
def test_final_observations_are_normalised_like_the_rest(path, update_first):
    inner = scripted([2, 3], SAME_STEP)
    envs = NormalizeObservation(OnPath(inner, path), update_first=update_first)
    run(envs, 1)
    before = produced(envs)
    observations, *_, info = envs.step(np.zeros(2, int))
    seen = produced(envs) if update_first else before
    final, first = inner.envs[0].observations[-2:]
    assert_allclose(path.get(info["final_obs"][0]), standardized(final, seen), atol=1e-5)
    assert_allclose(path.get(observations)[0], standardized(first, seen), atol=1e-5)
    assert info["final_obs"][1] is None
    assert_counted_once(envs.obs_rms, produced(envs))


@pytest.mark.parametrize("update_first", [True, False])
@pytest.mark.parametrize(("per", "fade"), [("update", 0.5), ("sample", 0.5**3)])
def test_a_step_with_final_observations_is_one_update(path, update_first, per, fade):
    inner = OnPath(scripted([1, 9], SAME_STEP), path)
    envs = NormalizeObservation(inner, decay=0.5, decay_per=per, update_first=update_first)
    run(envs, 1)
    weights = [fade, 1, 1, fade, 1]  # env 0: first, final, next first; env 1: first, second
    assert envs.obs_rms.count == sum(weights)
    assert_allclose(envs.obs_rms.mean, np.average(produced(envs), 0, weights), rtol=1e-12)


@pytest.mark.parametrize("key", ["final_obs", "final_observation"])
def test_final_observations_as_a_whole_batch(path, key):
    envs = NormalizeObservation(Simulator(scripted([2, 3], SAME_STEP), path, key))
    info = run(envs, 4)[-1][-1]
    assert_counted_once(envs.obs_rms, produced(envs))
    expected = standardized(envs.unwrapped.envs[0].observations[-2], produced(envs))
    assert_allclose(path.get(info[key])[0], expected, atol=1e-5)


def test_same_step_with_no_final_observations(path):
    envs = NormalizeObservation(NormalizeReward(Simulator(scripted([2, 3], SAME_STEP), path, None)))
    run(envs, 6)
    assert (envs.obs_rms.count, envs.env.return_rms.count) == (14, 12)


@pytest.mark.parametrize("mode", MODES)
def test_a_partial_reset_counts_only_its_envs(path, mode):
    envs = NormalizeObservation(OnPath(scripted([5, 6], mode), path))
    run(envs, 2)
    observations, _ = envs.reset(options={"reset_mask": path.put([True, False])})
    assert_counted_once(envs.obs_rms, produced(envs))
    expected = standardized(envs.unwrapped.envs[1].observations[-1], produced(envs))
    assert_allclose(path.get(observations)[1], expected, atol=1e-5)


@pytest.mark.parametrize("mode", MODES)
def test_async_envs_match_sync_ones(mode):
    stacks = [
        NormalizeObservation(NormalizeReward(scripted([2, 3], mode, NESTED, **options)))
        for options in ({}, {"kind": AsyncVectorEnv})
    ]
    results = [[step[:2] for step in run(envs, 7)] for envs in stacks]
    stacks[1].close()
    np.testing.assert_equal(*results)
    assert stacks[0].state_dict() == stacks[1].state_dict()


@pytest.mark.parametrize("space", [IMAGE, NESTED], ids=["image", "nested"])
def test_spaces_contain_what_comes_out(path, space):
    envs = NormalizeObservation(OnPath(scripted([2, 3], SAME_STEP, space), path))
    for observations, *_, info in run(envs, 6):
        assert path.get(observations) in envs.observation_space
        for final in info.get("final_obs", []):
            assert final is None or path.get(final) in envs.single_observation_space
    image = (
        envs.single_observation_space if space is IMAGE else envs.single_observation_space["image"]
    )
    assert image == Box(-10, 10, IMAGE.shape, np.float32)


def test_each_box_has_its_statistics_and_discrete_entries_pass(path):
    envs = NormalizeObservation(OnPath(scripted([2, 3], SAME_STEP, NESTED), path))
    observations = path.get(run(envs, 5)[-1][0])
    assert_counted_once(envs.obs_rms["image"], [o["image"] for o in produced(envs)])
    assert_counted_once(envs.obs_rms["body"][0], [o["body"][0] for o in produced(envs)])
    latest = [env.observations[-1] for env in envs.unwrapped.envs]
    assert observations["gear"].tolist() == [o["gear"] for o in latest]
    assert observations["body"][1].tolist() == [o["body"][1] for o in latest]
    assert observations["gear"].dtype == np.int64


def test_keys_and_text():
    space = Dict(image=IMAGE, state=BOX, task=Text(4))
    envs = NormalizeObservation(scripted([1, 2], SAME_STEP, space), keys="state", clip=None)
    observations, *_, info = run(envs, 1)[0]
    assert (observations["image"].dtype, list(envs.obs_rms)) == (np.uint8, ["state"])
    assert info["final_obs"][0]["task"] == envs.unwrapped.envs[0].observations[-2]["task"]
    assert envs.single_observation_space["state"] == BOX


def test_an_env_that_reuses_its_array():
    reusing, copying = (NormalizeObservation(scripted([3, 4], copy=c)) for c in (False, True))
    assert_array_equal([s[0] for s in run(reusing, 5)], [s[0] for s in run(copying, 5)])


def test_matches_gymnasium_on_its_native_vector_env():
    theirs = gym.wrappers.vector.NormalizeObservation(gym.make_vec("CartPole-v1", 16))
    ours = NormalizeObservation(gym.make_vec("CartPole-v1", 16))
    assert_allclose(run(ours, 200)[-1][0], run(theirs, 200)[-1][0], atol=1e-3)


@pytest.mark.parametrize("inside", [True, False])
def test_with_numpy_to_torch(inside):
    def wrap(env):
        return NormalizeObservation(NormalizeReward(env))

    inner = scripted([2, 3], AutoresetMode.DISABLED)
    envs = wrap(NumpyToTorch(inner)) if inside else NumpyToTorch(wrap(inner))
    results = run(envs, 6, torch.from_numpy, torch.from_numpy)
    expected = run(wrap(scripted([2, 3], AutoresetMode.DISABLED)), 6)
    for got, wanted in zip(results[-1][:2], expected[-1][:2], strict=True):
        assert torch.equal(got, torch.from_numpy(wanted))
    assert torch.is_tensor(results[-1][-1]["raw_reward"])


def test_envpool_as_it_comes():
    make_procgen("maze", 1).close()  # loads the Qt that EnvPool needs
    import envpool

    raw, inner = (envpool.make_gymnasium("CartPole-v1", num_envs=4, seed=0) for _ in range(2))
    envs = NormalizeObservation(NormalizeReward(inner))
    seen, ended, real = [raw.reset()[0]], np.zeros(4, bool), 0
    envs.reset()
    for _ in range(30):
        observations, _, terminated, truncated, _ = raw.step(np.zeros(4, int))
        seen.append(observations)
        real, ended = real + (~ended).sum(), terminated | truncated
        assert envs.step(np.zeros(4, int))[0] in envs.observation_space
    assert_counted_once(envs.obs_rms, np.concatenate(seen))
    assert envs.env.return_rms.count == real < 120
    assert envs.action_space.shape == (4,)


def test_a_partial_reset_of_envpool_gives_only_its_rows():
    make_procgen("maze", 1).close()
    import envpool

    raw, inner = (envpool.make_gymnasium("MazeEasy-v0", num_envs=3, seed=0) for _ in range(2))
    buffer, mask, actions = ReplayBuffer(3, 10), np.array([True, False, True]), np.zeros(3, int)
    augmented = AugmentObservation(RecordTransitions(inner, buffer), Crop(4), redraw="episode")
    envs = NormalizeObservation(augmented)
    raw.reset(), envs.reset()
    expected = raw.reset(options={"reset_mask": mask})[0]
    assert envs.reset(options={"reset_mask": mask})[0].shape == expected.shape == (2, 3, 64, 64)
    assert envs.obs_rms.count == 5
    envs.step(actions)
    stored = {frame.tobytes() for frame in buffer.sample(100)["obs"]}
    assert len(stored) == 3
    assert stored > {frame.tobytes() for frame in expected}


def test_assigned_statistics_keep_the_warning_and_may_not_drop_the_decay():
    envs = NormalizeObservation(scripted([2]))
    envs.obs_rms = RunningMeanStd(2)
    with pytest.warns(RuntimeWarning, match="feature 1"):
        envs.observations(np.array([[0, np.nan]]))
    with pytest.raises(ValueError, match=r"decay=0\.5"):
        NormalizeObservation(scripted([2]), decay=0.5).obs_rms = RunningMeanStd(2)


def test_an_evaluation_env_shares_statistics_and_stops_only_itself():
    training = NormalizeObservation(scripted([3, 4], space=NESTED))
    evaluation = NormalizeObservation(scripted([5], space=NESTED), normalizer=training.normalizer)
    evaluation.update_running_mean = False
    run(training, 4)
    result = run(evaluation, 2)[-1][0]["image"][0]
    images = [o["image"] for o in produced(training)]
    assert_counted_once(training.obs_rms["image"], images)
    expected = standardized(produced(evaluation)[-1]["image"], images)
    assert_allclose(result, expected.clip(-10, 10), atol=1e-5)


def test_obs_rms_reads_and_assigns_as_in_gymnasium():
    theirs = gym.wrappers.vector.NormalizeObservation(scripted([3, 4]))
    run(theirs, 5)
    copied, by_field, shared = (NormalizeObservation(scripted([5])) for _ in range(3))
    copied.obs_rms = theirs.obs_rms
    for name in ("mean", "var", "count"):
        setattr(by_field.obs_rms, name, getattr(theirs.obs_rms, name))
    shared.obs_rms = copied.obs_rms
    batch = np.ones((2, 2), np.float32)
    for envs in (theirs, copied, by_field, shared):
        envs.update_running_mean = False
        assert_allclose(envs.observations(batch), theirs.observations(batch), rtol=1e-6)
        assert envs.obs_rms.count == theirs.obs_rms.count
    assert shared.obs_rms is copied.obs_rms
    theirs.obs_rms = copied.obs_rms
    assert_allclose(theirs.observations(batch), copied.observations(batch), rtol=1e-6)


def test_the_mode_is_this_envs_own():
    first = scripted([2], SAME_STEP)
    scripted([2], AutoresetMode.NEXT_STEP)  # Gymnasium 1.2.2 writes this into a shared dict
    assert NormalizeObservation(first).metadata["autoreset_mode"] == SAME_STEP


def test_an_env_that_names_no_mode():
    inner = gym.make_vec("CartPole-v1", 2)
    inner.metadata = {}
    with pytest.raises(ValueError, match="autoreset_mode="):
        NormalizeReward(NormalizeObservation(inner))
    outer = NormalizeReward(NormalizeObservation(inner, autoreset_mode="SameStep"))
    assert outer.metadata["autoreset_mode"] == SAME_STEP


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: NormalizeObservation(Scripted(2)), TypeError, "make_vec"),
        (lambda: NormalizeReward(Scripted(2)), TypeError, "SyncVectorEnv"),
        (lambda: NormalizeReward(DictInfoToList(scripted([2]))), TypeError, "outside"),
        (lambda: NormalizeObservation(scripted([2], space=Discrete(3))), TypeError, "needs a Box"),
        (lambda: NormalizeObservation(scripted([2], space=NESTED), keys="x"), ValueError, "'gear'"),
        (lambda: NormalizeObservation(scripted([2]), autoreset_mode="soon"), ValueError, "soon"),
        (lambda: NormalizeObservation(scripted([2]), normalizer=Normalizer(3)), ValueError, "3,"),
        (lambda: NormalizeObservation(scripted([2]), normalizer=3), TypeError, "Normalizer"),
        (
            lambda: NormalizeObservation(scripted([2]), normalizer=Normalizer(), clip=5),
            ValueError,
            "leave out clip",
        ),
        (
            lambda: NormalizeObservation(scripted([2])).reset(options={"reset_mask": [1, 0]}),
            ValueError,
            "reset_mask must have shape",
        ),
        (lambda: setattr(NormalizeObservation(scripted([2])), "obs_rms", 3), TypeError, "mean"),
    ],
)
def test_bad_input(make, error, message):
    with pytest.raises(error, match=message):
        make()


def test_a_wrapper_may_start_without_learning():
    envs = NormalizeObservation(gym.make_vec("CartPole-v1", 2), update_running_mean=False)
    envs.obs_rms.mean = np.ones(4)
    envs.reset(seed=0)
    envs.step(envs.action_space.sample())
    assert (envs.update_running_mean, envs.obs_rms.count) == (False, 0)


@pytest.mark.parametrize("error", [gym.error.InvalidBound, ValueError])
def test_a_bad_epsilon_is_also_gymnasiums_error(error):
    with pytest.raises(error, match="epsilon"):
        NormalizeObservation(gym.make_vec("CartPole-v1", 2), epsilon=0)
