"""Tune's searches, and more than one node."""

import os
import subprocess
import sys

import pytest
import ray
from ray import tune
from ray.tune.schedulers import PopulationBasedTraining

from tests.rllib.support import MODULE, PATIENCE, tiny
from vecprep.rllib import ScheduleCallback


def test_training_goes_on_when_the_second_node_is_lost(tmp_path):
    address = ray.get_runtime_context().gcs_address
    assert address.startswith("127.0.0.1:")
    done = subprocess.run(
        [sys.executable, "-m", "tests.rllib.two_nodes", tmp_path],
        env=os.environ | {"RAY_ADDRESS": address},
        capture_output=True,
        text=True,
        timeout=PATIENCE,
    )
    assert done.returncode == 0, done.stderr[-5000:]
    assert "went on with one node" in done.stdout
    assert "Started a local Ray" not in done.stderr


def test_tune_searches_a_callbacks_setting_and_pbt_changes_relative_values(tmp_path):
    def callbacks(trial):
        return [ScheduleCallback.of(relative=True, lr=trial["factor"], gamma=0.5)]

    config = tiny("PPO").training(lr=0.01, gamma=0.8)
    search = {"factor": tune.grid_search([0.25, 0.5]), "callbacks": tune.sample_from(callbacks)}
    scheduler = PopulationBasedTraining(
        time_attr="training_iteration",
        perturbation_interval=1,
        quantile_fraction=0.5,
        custom_explore_fn=lambda trial: trial | {"lr": 0.04, "gamma": 0.5},
        log_config=False,
        synch=True,
    )
    rate = f"learners/{MODULE}/default_optimizer_learning_rate"
    results = tune.Tuner(
        "PPO",
        param_space=config.to_dict() | search,
        tune_config=tune.TuneConfig(scheduler=scheduler, metric=rate, mode="max"),
        run_config=tune.RunConfig(
            storage_path=str(tmp_path), stop={"training_iteration": 2}, verbose=0
        ),
    ).fit()
    assert not results.errors
    worse, better = sorted(
        result.metrics_dataframe[[rate, "vecprep/gamma"]].to_numpy().ravel().tolist()
        for result in results
    )
    assert better == pytest.approx([0.005, 0.4, 0.005, 0.4])
    assert worse == pytest.approx([0.0025, 0.4, 0.02, 0.25])  # the better one's factor
