"""Masks with the features' axes, masked arrays, and masks of legal actions."""

import pickle

import gymnasium as gym
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import vecprep
from vecprep import Normalizer, RunningMeanStd, ValueNormalizer
from vecprep.nn import Normalize
from vecprep.wrappers import NormalizeObservation


def test_a_mask_for_each_agent(any_path):
    values = ValueNormalizer(2, decay=None)
    targets = np.array([[[1.0, 10]], [[3, np.nan]]])  # [time, env, agent]; the second agent died
    values.update(any_path.put(targets), mask=any_path.put(~np.isnan(targets)))
    stats = values.stats
    assert (stats.mean.tolist(), stats.feature_counts.tolist()) == ([2, 10], [2, 1])
    assert (stats.count, stats.skipped) == (2, 0)


@pytest.mark.parametrize("decay_per", ["update", "sample"])
def test_each_agent_learns_as_if_it_were_alone(path, decay_per):
    rng, options = np.random.default_rng(0), {"decay": 0.8, "decay_per": decay_per}
    together = Normalizer({"seen": (3, 2), "paid": 3}, **options)
    alone = [RunningMeanStd(2, **options) for _ in range(3)]
    for _ in range(6):
        seen, alive = rng.normal(size=(2, 3, 2)), rng.random((2, 3)) < 0.5
        together(path.put({"seen": seen, "paid": seen[..., 0]}), path.put(alive))
        for agent, stats in enumerate(alone):
            stats.update(seen[alive[:, agent], agent])
    for name in ("mean", "var", "feature_counts"):
        expected = np.array([getattr(stats, name) for stats in alone])
        assert_allclose(getattr(together.stats["seen"], name), expected, 1e-12, 1e-14)
        assert_allclose(getattr(together.stats["paid"], name), expected[:, 0], 1e-12, 1e-14)


@pytest.mark.parametrize("shape", [(4, 1), (4, 2), (3,), (), (4, 3, 2, 1)])
def test_a_mask_of_other_axes_is_refused(shape):
    with pytest.raises(ValueError, match=r"shape \(4,\), or more axes of the batch, \(4, 3, 2\)"):
        RunningMeanStd((3, 2)).update(np.zeros((4, 3, 2)), np.ones(shape, bool))


@pytest.mark.filterwarnings("error")
def test_masked_values_are_not_learned_and_stay_masked():
    batch = np.ma.masked_equal([[0, 1], [2, -99], [4, 3], [50, 50]], -99)
    normalizer, stats = Normalizer(on_nonfinite="raise"), RunningMeanStd(2)
    result = normalizer({"a": batch}, mask=[True, True, True, False])["a"]
    stats.update(batch[:3])
    assert normalizer.stats["a"].mean.tolist() == stats.mean.tolist() == [2, 2]
    assert result[:3, 1].tolist() == [-1, None, 1]
    assert normalizer.denormalize({"a": result})["a"][:3, 1].tolist() == [1, None, 3]
    assert normalizer.report({"a": batch[:3]})["a"].clipped == 0
    assert not np.shares_memory(result.mask, batch.mask)


class Board(gym.Env):
    observation_space = gym.spaces.Dict(
        board=gym.spaces.Box(0, 9, (1,)), action_mask=gym.spaces.Box(0, 1, (3,), np.int8)
    )
    action_space = gym.spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        return {"board": np.float32([1]), "action_mask": np.int8([1, 1, 0])}, {}


BATCH = {"board": np.float32([[0], [2]]), "action_mask": np.int8([[1, 1, 0], [1, 0, 0]])}


@pytest.mark.parametrize("keys", [None, "player"])
@pytest.mark.parametrize("shape", [None, {"player": {"board": 1, "action_mask": 3}}])
def test_an_action_mask_passes_through(shape, keys):
    normalizer = Normalizer(shape, keys=keys)
    for each in (normalizer, normalizer, pickle.loads(pickle.dumps(normalizer))):
        result = each({"player": BATCH})["player"]
        assert result["action_mask"] is BATCH["action_mask"]
        assert result["board"].tolist() == [[-1], [1]]


def test_an_action_mask_that_keys_names_is_normalised():
    assert Normalizer(keys=list(BATCH))(BATCH)["action_mask"][:, 1].tolist() == [1, -1]
    envs = NormalizeObservation(gym.vector.SyncVectorEnv([Board]), keys=list(BATCH))
    assert envs.reset()[0]["action_mask"].tolist() == [[0, 0, 0]]


@pytest.mark.parametrize("given", [False, True])
def test_the_wrapper_leaves_an_action_mask_and_its_space_alone(given):
    normalizer = Normalizer() if given else None
    if given:
        normalizer(BATCH)
    envs = NormalizeObservation(gym.vector.SyncVectorEnv([Board]), normalizer=normalizer)
    assert_array_equal(envs.reset()[0]["action_mask"], np.int8([[1, 1, 0]]), strict=True)
    assert envs.single_observation_space["action_mask"] == Board.observation_space["action_mask"]


def test_statistics_that_were_saved_for_an_action_mask_still_load():
    trained = Normalizer(keys=list(BATCH))
    expected, state = trained(BATCH), trained.state_dict()
    state["settings"]["keys"] = None  # as 0.1.0 wrote it
    served = Normalizer()
    served.load_state_dict(state)
    np.testing.assert_equal(served.normalize(BATCH), expected)
    envs = NormalizeObservation(gym.vector.SyncVectorEnv([Board]), normalizer=served)
    assert envs.reset()[0]["action_mask"].dtype == np.float32


@pytest.mark.parametrize("keys", [None, ["board"]])
@pytest.mark.parametrize("shapes", [None, {"board": 1, "action_mask": 3}])
def test_any_normalizer_takes_over_the_statistics_of_an_action_mask(shapes, keys):
    trained, loaded = Normalizer(keys=list(BATCH)), Normalizer(shapes, keys=keys)
    expected = trained(BATCH)
    loaded.load_state_dict(trained.state_dict())
    for each in (loaded, pickle.loads(pickle.dumps(loaded))):
        np.testing.assert_equal(each.normalize(BATCH), expected)


def test_a_module_takes_over_the_statistics_of_an_action_mask():
    shapes = {"board": 1, "action_mask": 3}
    trained, loaded = Normalize(shapes, keys=list(shapes)), Normalize(shapes).eval()
    expected = trained(BATCH)
    loaded.load_state_dict(trained.state_dict())
    np.testing.assert_equal(loaded(BATCH), expected)


def test_a_wrapper_applies_the_saved_statistics_of_an_action_mask():
    trained = NormalizeObservation(gym.vector.SyncVectorEnv([Board]), keys=list(BATCH))
    trained.normalizer.update(BATCH)
    envs = NormalizeObservation(gym.vector.SyncVectorEnv([Board]), update_running_mean=False)
    vecprep.load_state_dict(envs, vecprep.state_dict(trained))
    trained.update_running_mean = False
    np.testing.assert_equal(envs.reset()[0], trained.reset()[0])
    assert envs.observation_space == trained.observation_space
