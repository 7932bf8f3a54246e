"""A checkpoint of the released callbacks resumes, as does a run folder of the example."""

import pickle
import re
import shutil
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest
from ray import cloudpickle
from ray.rllib.algorithms.algorithm import Algorithm

from tests.released import stored
from tests.released.algorithm import CONFIGS, ITERATIONS, WAYS, carry_on, config, restore
from tests.released.results import assert_same, results
from tests.released.runs import resume_rllib
from tests.rllib.support import BATCH, IMAGE, MODULE, Spy, tiny
from vecprep.rllib import NormalizeCallback, ScheduleCallback, normalizer_of

ARCHIVES = stored("rllib_*.tar.xz")


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(("release", "name"), [key for key in ARCHIVES if key[1] in CONFIGS])
def test_a_released_checkpoint_carries_on(tmp_path, request, release, name, way):
    shutil.unpack_archive(ARCHIVES[release, name], tmp_path)
    algorithm = restore(name, tmp_path, way)
    request.addfinalizer(algorithm.stop)
    is_first = release == "0.1.0"  # which stored no results either
    warning = "did not save the reward scaler's options"
    with pytest.warns(UserWarning, match=warning) if is_first else nullcontext():
        result = carry_on(algorithm, tmp_path)
    assert_same(result["restored"], result["saved"])
    assert result["settings"] == pytest.approx(
        {
            "lr": 0.01 - 0.008 * 3 / 8,
            "clip_param": 0.3 + 0.2 * np.cos(np.pi * 3 / 8),
            "entropy_coeff": 0.1 * 5 / 8,
            "gamma": 0.6875,  # halfway to 0.75, three times
            "horizon": 4,
        }
    )
    if not is_first:
        assert_same(result, results(release, name)[way], atol=1e-6)
        return
    mean, _, count = result["saved"][f"{MODULE}/observations"]
    assert result["saved"][f"{MODULE}/rewards"][-1] == ITERATIONS * BATCH < count
    np.testing.assert_allclose(mean, 127.5, atol=10)  # of pixels uniform from 0 to 255
    assert result["trained"][f"{MODULE}/observations"][-1] >= count + BATCH
    assert (result["augmented"] == 0).all(axis=-1).any()  # black borders and boxes


@pytest.mark.parametrize(("release", "name"), stored("rllib_run.tar.xz"))
def test_a_released_run_of_the_example_carries_on(tmp_path, release, name):
    shutil.unpack_archive(ARCHIVES[release, name], tmp_path)
    assert_same(resume_rllib(tmp_path), results(release, name))


@pytest.mark.parametrize(("release", "name"), stored("rllib_run.tar.xz"))
def test_a_released_procgen_checkpoint_builds_its_own_envs(build, tmp_path, release, name):
    shutil.unpack_archive(ARCHIVES[release, name], tmp_path)
    algorithm = build(Algorithm, *tmp_path.glob("checkpoint-*"))
    before = normalizer_of(algorithm).stats.count
    assert algorithm.train()["num_env_steps_sampled_lifetime"] == 96
    assert 64 <= before <= normalizer_of(algorithm).stats.count - 32


@pytest.mark.parametrize("release", ["0.1.0", "0.2.0"])
def test_released_callbacks_keep_their_defaults(build, tmp_path, release):
    shutil.unpack_archive(ARCHIVES[release, "rllib_checkpoint"], tmp_path)
    stored_class = pickle.loads((tmp_path / "class_and_ctor_args.pkl").read_bytes())
    (stored_config,), _ = stored_class["ctor_args_and_kwargs"]
    normalizing = stored_config["callbacks_class"][0]
    replaying = tiny("DQN", normalizing, ScheduleCallback.of(lr=0.01), space=IMAGE)
    replaying.training(lr=0.02).rl_module(model_config={"conv_filters": [[2, 5, 5]]})
    (episode,) = build(replaying).env_runner.sample(num_episodes=1)
    assert np.abs(episode.get_observations()).max() <= 5


def test_a_stored_config_that_would_be_refused_today_opens(build, tmp_path):
    """A class without `.of` is stored by name, so nothing tells which release stored it."""
    algorithm = build(tiny("DQN", NormalizeCallback, ScheduleCallback.of(lr=0.01)))
    algorithm.train()
    file = Path(algorithm.save_to_path(tmp_path), "class_and_ctor_args.pkl")
    stored_class = pickle.loads(file.read_bytes())
    (stored_config,), _ = stored_class["ctor_args_and_kwargs"]
    stored_config |= {"lr": 0.02, "_env_to_module_connector": lambda *_: Spy()}
    file.write_bytes(cloudpickle.dumps(stored_class))
    restored = build(Algorithm, tmp_path)
    assert normalizer_of(restored).stats.count == normalizer_of(algorithm).stats.count > 0
    assert restored.train()["vecprep"] == {"lr": 0.01}
    assert np.abs(restored.local_replay_buffer.episodes[0].get_observations()).max() < 10


def test_checkpoints_name_no_private_module():
    callbacks = [NormalizeCallback, *config().callbacks_class]
    data = cloudpickle.dumps(callbacks)
    assert re.findall(rb"vecprep\.\w+\._\w+", data) == []
    copies = [make() for make in pickle.loads(data)]
    assert [type(each).__name__ for each in copies] == [each.__name__ for each in callbacks]
    assert isinstance(copies[1], NormalizeCallback)
