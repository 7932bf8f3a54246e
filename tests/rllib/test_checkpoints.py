import os
import pickle
import subprocess
import sys
from functools import partial
from pathlib import Path

import msgpack
import numpy as np
import pytest
from ray import tune
from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.callbacks.callbacks import RLlibCallback

from tests.rllib.support import (
    BATCH,
    GAE_TARGETS,
    assert_pooled,
    gamma_in_targets,
    logged,
    moved,
    scale_of,
    switching,
    tiny,
    value_targets,
    weights,
)
from vecprep.rllib import (
    AdaptiveDiscountCallback,
    NormalizeCallback,
    ScheduleCallback,
    normalizer_from_checkpoint,
    normalizer_of,
)
from vecprep.schedules import Linear

# Episodes of 4 steps pull gamma halfway to 0.75 at each iteration.
GAMMAS = [0.25, 0.5, 0.625, 0.6875, 0.71875]


def everything(log, *more, runners=0, clip=10.0):
    schedules = ScheduleCallback.of(
        lr=switching(0.01, 0, at=2 * BATCH), clip_param=Linear(0.5, 0.1, 4 * BATCH)
    )
    callbacks = NormalizeCallback.of(observations={"clip": clip}), schedules
    discount = AdaptiveDiscountCallback.of(momentum=0.5)
    config = tiny("PPO", *callbacks, discount, *more, runners=runners, log=str(log))
    return config.training(gamma=GAMMAS[0])


@pytest.fixture
def saved(build, tmp_path):
    """A checkpoint after two iterations."""
    algorithm = build(everything(tmp_path))
    for _ in range(2):
        algorithm.train()
    algorithm.save_to_path(tmp_path / "checkpoint")
    return tmp_path / "checkpoint"


def assert_carries_on(algorithm, log):
    restored = weights(algorithm)
    assert_pooled(normalizer_of(algorithm).stats, logged(log))
    assert gamma_in_targets(algorithm) == pytest.approx(GAMMAS[2])
    result = algorithm.train()
    assert result["vecprep"] == pytest.approx(
        {"lr": 0, "clip_param": 0.2, "gamma": GAMMAS[3], "horizon": 4}
    )
    assert not moved(restored, weights(algorithm))
    assert_pooled(normalizer_of(algorithm).stats, logged(log))
    (episode,) = algorithm.env_runner_group.foreach_env_runner(
        lambda runner: runner.sample(num_timesteps=4),
        local_env_runner=not algorithm.config.num_env_runners,
    )[0]
    runs = [(gamma, 4) for gamma in GAMMAS[:3]]
    assert episode.get_rewards(-1) == pytest.approx(scale_of(*runs, (GAMMAS[3], 1)))


def restoring(path):
    class Restores(RLlibCallback):
        def on_algorithm_init(self, *, algorithm, **kwargs):
            algorithm.restore_from_path(path)

    return Restores


@pytest.mark.parametrize("way", ["from_checkpoint", "an earlier callback", "restore"])
def test_a_restored_algorithm_carries_on(build, saved, way):
    if way == "from_checkpoint":
        algorithm = build(Algorithm, saved)
    elif way == "restore":
        algorithm = build(everything(saved.parent))
        algorithm.restore(str(saved))
    else:
        config = everything(saved.parent)
        algorithm = build(config.callbacks([restoring(saved), *config.callbacks_class]))
    assert_carries_on(algorithm, saved.parent)


def test_the_number_of_runners_may_change_both_ways(build, saved):
    remote = build(everything(saved.parent, runners=2))
    remote.restore_from_path(saved)
    remote.save_to_path(saved.parent / "again")
    before = logged(saved.parent)
    assert_carries_on(remote, saved.parent)
    for name in logged(saved.parent).keys() - before.keys():
        (saved.parent / name).unlink()
    local = build(everything(saved.parent))
    local.restore_from_path(saved.parent / "again")
    assert_carries_on(local, saved.parent)


def test_scheduled_gamma_and_lambda_carry_on(build, tmp_path):
    schedules = ScheduleCallback.of(gamma=switching(1, 0.5), lambda_=switching(1, 0.25))
    algorithm = build(tiny("PPO", schedules))
    algorithm.train()
    restored = build(Algorithm, algorithm.save_to_path(tmp_path))
    assert value_targets(restored) == GAE_TARGETS


def test_the_window_of_episodes_carries_on(build):
    discount = AdaptiveDiscountCallback.of(quantile=1.0)
    first = build(tiny("PPO", discount, episodes=[(8, 1.0)]))
    first.train()
    second = build(tiny("PPO", discount))
    second.set_state(first.get_state())
    assert second.train()["vecprep"]["horizon"] == 8


def test_restoring_only_the_learners_brings_no_old_rate(build, tmp_path):
    build(tiny("PPO").training(lr=0.1)).save_to_path(tmp_path)
    algorithm = build(tiny("PPO", ScheduleCallback.of(lr=0)))
    algorithm.restore_from_path(tmp_path / "learner_group", component="learner_group")
    restored = weights(algorithm)
    algorithm.train()
    assert not moved(restored, weights(algorithm))


class CrashOnce(RLlibCallback):
    """Ends the trial's process before its third iteration samples anything."""

    def on_algorithm_init(self, *, algorithm, **kwargs):
        marker, step = Path(algorithm.config.env_config["log"], "crashed"), algorithm.step

        def step_or_crash():
            if algorithm.iteration == 2 and not marker.exists():
                marker.touch()
                os._exit(1)
            return step()

        algorithm.step = step_or_crash


def test_a_tune_experiment_resumes(tmp_path):
    run_config = tune.RunConfig(
        name="run",
        storage_path=str(tmp_path),
        stop={"training_iteration": 4},
        checkpoint_config=tune.CheckpointConfig(checkpoint_frequency=1),
        verbose=0,
    )
    config = everything(tmp_path, CrashOnce)
    assert tune.Tuner("PPO", param_space=config, run_config=run_config).fit().errors
    (result,) = tune.Tuner.restore(str(tmp_path / "run"), "PPO", resume_errored=True).fit()
    assert result.error is None
    assert result.metrics["iterations_since_restore"] == 2
    assert result.metrics["vecprep"] == pytest.approx(
        {"lr": 0, "clip_param": 0.1, "gamma": GAMMAS[4], "horizon": 4}
    )
    assert_pooled(normalizer_from_checkpoint(result.checkpoint).stats, logged(tmp_path))


def test_a_policy_is_served_without_ray_running(saved):
    script = (
        "import sys, ray; from vecprep.rllib import normalizer_from_checkpoint\n"
        "normalizer = normalizer_from_checkpoint('checkpoint')\n"
        "normalizer([[1e6] * 3]); print(*normalizer([[101, 99, 100.1]])[0], ray.is_initialized())"
    )
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=saved.parent, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    *output, running = done.stdout.split()
    (data,) = logged(saved.parent).values()
    expected = (np.array([101, 99, 100.1]) - data.mean(axis=0)) / data.std(axis=0)
    np.testing.assert_allclose(np.array(output, float), expected, rtol=1e-5)
    assert running == "False"


def test_every_kind_of_location_serves(build, tmp_path):
    algorithm = build(everything(tmp_path))
    algorithm.train()
    result = algorithm.save(str(tmp_path / "saved"))
    (packed := tmp_path / "packed").mkdir()  # RLlib's other format for the same state
    state = algorithm.get_state(components="vecprep")["vecprep"]
    (packed / "algorithm_state.msgpack").write_bytes(msgpack.packb({"vecprep": state}))
    for location in (result, result.checkpoint, (tmp_path / "saved").as_uri(), packed):
        assert_pooled(normalizer_from_checkpoint(location).stats, logged(tmp_path))


def test_a_checkpoint_that_does_not_fit_changes_nothing(build, saved, tmp_path):
    (log := tmp_path / "other").mkdir()
    algorithm = build(everything(log, clip=5.0))
    algorithm.train()
    before = weights(algorithm)
    with pytest.raises(ValueError, match=r"saved with clip=10\.0"):
        algorithm.restore_from_path(saved)
    assert not moved(before, weights(algorithm))
    assert algorithm.train()["vecprep"]["gamma"] == GAMMAS[2]
    assert_pooled(normalizer_of(algorithm).stats, logged(log))
    with pytest.raises(ValueError, match=r"of\(observations=True, rewards=True\)"):
        build(tiny("PPO", NormalizeCallback.of(observations=False))).restore_from_path(saved)


def test_normalisation_on_one_side_only_is_refused_before_anything_loads(build, saved, tmp_path):
    plain, normalizing = build(tiny("PPO", AdaptiveDiscountCallback)), build(everything(tmp_path))
    without, start = plain.save_to_path(tmp_path / "plain"), weights(plain)
    normalizing.train()
    trained = weights(normalizing)
    for algorithm, path, other, words in [
        (normalizing, without, plain, "trained without NormalizeCallback"),
        (plain, saved, normalizing, "trained with NormalizeCallback.* built without"),
    ]:
        for load in (
            partial(algorithm.restore_from_path, path),
            partial(
                algorithm.restore_from_path, f"{path}/learner_group", component="learner_group"
            ),
            partial(algorithm.set_state, other.get_state()),
        ):
            with pytest.raises(ValueError, match=words):
                load()
    assert not moved(start, weights(plain))
    assert not moved(trained, weights(normalizing))
    with pytest.raises(ValueError, match="has no observation statistics"):
        normalizer_of(plain)
    with pytest.raises(ValueError, match="has no observation statistics"):
        normalizer_from_checkpoint(without)


class Payload:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


@pytest.mark.parametrize("suffix", ["pkl", "msgpack"])
def test_a_checkpoint_of_countless_values_is_refused(tmp_path, suffix):
    pack = pickle.dumps if suffix == "pkl" else msgpack.packb
    (tmp_path / f"algorithm_state.{suffix}").write_bytes(pack([[]] * 1_100_000))
    with pytest.raises(ValueError, match="lists over 1,000,000 values"):
        normalizer_from_checkpoint(tmp_path)


def test_bad_checkpoints_are_refused_by_name(saved, tmp_path):
    file = saved / "algorithm_state.pkl"
    whole = file.read_bytes()
    newer = pickle.loads(whole)
    newer["vecprep"]["format_version"] = 99
    for content, message in [
        (whole[: len(whole) // 2], "is damaged"),
        (pickle.dumps(newer), "upgrade vecprep"),
        (pickle.dumps({"vecprep": {"format_version": 1}}), "lacks the entry 'callbacks'"),
        (pickle.dumps(Payload(tmp_path / "ran")), "would run code"),
    ]:
        file.write_bytes(content)
        with pytest.raises(ValueError, match=message):
            normalizer_from_checkpoint(saved)
    assert not (tmp_path / "ran").exists()
    with pytest.raises(FileNotFoundError, match="is no checkpoint of an algorithm"):
        normalizer_from_checkpoint(saved / "learner_group")
    with pytest.raises(TypeError, match="call normalizer_from_checkpoint"):
        normalizer_of(saved)
