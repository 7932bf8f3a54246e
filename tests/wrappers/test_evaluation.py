"""Evaluating, serving and resuming with the statistics of training."""

import pickle

import cloudpickle
import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

import vecprep
from testing.scripted_env import MODES, run, scripted
from vecprep.nn import Normalize
from vecprep.wrappers import NormalizeObservation, NormalizeReward

ACTIONS = np.zeros(2, int)


def stack(**options):
    return NormalizeReward(NormalizeObservation(scripted([30, 40], MODES[0]), **options))


def count_of(envs):
    return vecprep.normalizer_of(envs).stats.count


@pytest.mark.parametrize(
    "stop",
    [lambda envs: vecprep.set_training(envs, False), lambda envs: envs.env.normalizer.freeze()],
)
def test_a_frozen_wrapper_steps_only_once_it_has_statistics(stop):
    training, evaluation = stack(), stack()
    empty = vecprep.state_dict(training)
    stop(evaluation)
    for _ in range(2):  # and again after it has lost them
        batch = evaluation.reset()[0]
        with pytest.raises(RuntimeError, match="no statistics"):
            evaluation.step(ACTIONS)
        with pytest.raises(RuntimeError, match="no statistics"):
            evaluation.env.observations(batch)
        run(training, 5)
        vecprep.load_state_dict(evaluation, vecprep.state_dict(training))
        evaluation.step(ACTIONS)  # the refused step did not reach the env, so no reset is needed
        assert_allclose(
            evaluation.env.observations(batch), training.env.normalizer.normalize(batch)
        )
        assert count_of(evaluation) == count_of(training)
        vecprep.load_state_dict(evaluation, empty)


def test_a_shared_normalizer_may_fill_after_the_reset():
    training = stack()
    evaluation = stack(normalizer=vecprep.normalizer_of(training), update_running_mean=False)
    evaluation.reset()
    run(training, 5)
    evaluation.step(ACTIONS)
    assert count_of(evaluation) == 12


def test_a_run_that_was_saved_in_evaluation_learns_when_resumed():
    trained, resumed, evaluation = stack(), stack(), stack()
    run(trained, 5)
    for envs in (trained, evaluation):
        vecprep.set_training(envs, False)
    for envs in (resumed, evaluation):
        vecprep.load_state_dict(envs, vecprep.state_dict(trained))
    pickled = cloudpickle.loads(cloudpickle.dumps(trained))
    for envs, counts in [(resumed, (18, 14)), (evaluation, (12, 10)), (pickled, (12, 10))]:
        run(envs, 2)
        assert (count_of(envs), envs.return_rms.count) == counts


def test_a_run_that_was_frozen_stays_so():
    trained, resumed = stack(), stack()
    run(trained, 5)
    trained.env.normalizer.freeze()
    vecprep.load_state_dict(resumed, vecprep.state_dict(trained))
    run(resumed, 2)
    assert count_of(resumed) == 12


@pytest.fixture
def file(tmp_path):
    run(trained := stack(), 5)
    vecprep.save(trained, tmp_path / "run")
    return tmp_path / "run"


def test_calling_a_loaded_normalizer_does_not_learn(file):
    loaded = vecprep.load_normalizer(file)
    batch = loaded.stats.mean[None] + loaded.stats.std
    for served in (loaded, pickle.loads(pickle.dumps(loaded))):
        assert_allclose([served(batch) for _ in range(3)], 1, rtol=1e-6)
    loaded.unfreeze()
    loaded(batch)
    assert loaded.stats.count == 13


def test_a_loaded_normalizer_learns_where_it_is_told_to_and_is_not_saved_frozen(file):
    loaded = vecprep.load_normalizer(file)
    batch = loaded.stats.mean[None]
    vecprep.save(loaded, file)
    loaded.update(batch)
    stack(normalizer=loaded).reset()
    Normalize.from_normalizer(loaded)(torch.tensor(batch))
    assert loaded.stats.count == 12 + 1 + 2 + 1
    vecprep.load(resumed := vecprep.Normalizer(), file)
    resumed(batch)
    assert resumed.stats.count == 13
