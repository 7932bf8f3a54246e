import contextlib
import time

import gymnasium as gym
import numpy as np
import pytest
import ray
from gymnasium.wrappers.vector import TransformObservation, TransformReward
from ray.experimental.internal_kv import _internal_kv_list
from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.algorithms.ppo import PPO
from ray.rllib.callbacks.callbacks import RLlibCallback
from ray.rllib.connectors.env_to_module import FlattenObservations
from ray.rllib.core.rl_module.rl_module import RLModuleSpec
from ray.rllib.examples.envs.classes.action_mask_env import ActionMaskEnv
from ray.rllib.examples.rl_modules.classes.action_masking_rlm import ActionMaskingTorchRLModule

from tests.rllib.support import (
    BATCH,
    PATIENCE,
    KeepSamples,
    assert_normalized_by,
    assert_pooled,
    logged,
    moved,
    normalized,
    restart_unnoticed,
    scale_of,
    switching,
    tiny,
    weights,
)
from vecprep import Normalizer
from vecprep._core import core_of
from vecprep.rllib import (
    AdaptiveDiscountCallback,
    NormalizeCallback,
    ScheduleCallback,
    normalizer_of,
)


def test_two_runners_merge_exactly_through_silent_and_noticed_deaths(build, tmp_path):
    gamma = ScheduleCallback.of(gamma=switching(0.9, 0.5, at=5 * BATCH))
    stored = set(_internal_kv_list("", namespace="vecprep"))
    algorithm = build(tiny("PPO", NormalizeCallback, gamma, runners=2, log=str(tmp_path)))
    for _ in range(5):
        result = algorithm.train()
        assert_pooled(normalizer_of(algorithm).stats, logged(tmp_path))
    assert normalizer_of(algorithm).stats.mean == pytest.approx([250] * 3, abs=2)
    assert result["env_runners"]["raw_episode_return_mean"] == 4

    actor = algorithm.env_runner_group._worker_manager.actors()[1]
    restart_unnoticed(actor)
    (episode,) = ray.get(actor.sample.remote(num_timesteps=4))
    assert_normalized_by(normalizer_of(algorithm), episode, tolerance=0.06)  # it learns 5 more
    assert episode.get_rewards(-1) == pytest.approx(scale_of((0.9, 20), (0.5, 1)))
    raw_reward = episode.get_infos(-1)["raw_reward"]
    assert (raw_reward, type(raw_reward)) == (1, float)
    algorithm.train()
    before = logged(tmp_path)
    assert_pooled(normalizer_of(algorithm).stats, before)

    # One that dies while sampling loses what it has not reported, and only that.
    (tmp_path / "die-2").touch()
    assert algorithm.train()["fault_tolerance"]["num_healthy_workers"] == 1
    deadline = time.monotonic() + PATIENCE
    while algorithm.train()["fault_tolerance"]["num_healthy_workers"] < 2:
        assert time.monotonic() < deadline
        time.sleep(0.5)
    reported = {name: data for name, data in before.items() if name.startswith("2-")}
    assert len(logged(tmp_path)) == 4
    assert_pooled(normalizer_of(algorithm).stats, logged(tmp_path) | reported)

    algorithm.stop()
    assert set(_internal_kv_list("", namespace="vecprep")) == stored


def test_runners_that_sample_ahead_merge_exactly_with_no_local_runner(build, tmp_path):
    config = tiny("APPO", NormalizeCallback, runners=2, log=str(tmp_path))
    algorithm = build(config.env_runners(create_local_env_runner=False))
    for _ in range(4):
        algorithm.train()
        assert_pooled(normalizer_of(algorithm).stats, logged(tmp_path))
    actor = algorithm.env_runner_group._worker_manager.actors()[1]
    _, state, _ = ray.get(actor.sample_get_state_and_metrics.remote())
    assert state["env_to_module_connector"] == {}  # no statistics travel with each sample


@pytest.mark.parametrize("family", ["PPO", "IMPALA", "DQN", "SAC"])
def test_a_local_runner_counts_every_observation_once(build, tmp_path, family):
    config = tiny(family, NormalizeCallback, log=str(tmp_path))
    algorithm = build(config.env_runners(num_envs_per_env_runner=2, rollout_fragment_length=8))
    for _ in range(2):
        assert algorithm.train()["env_runners"]["raw_episode_return_mean"] == 4
    assert_pooled(normalizer_of(algorithm).stats, logged(tmp_path))


def test_statistics_outlive_an_env_that_is_made_anew(build, tmp_path):
    gamma = ScheduleCallback.of(gamma=0.5)
    config = tiny("PPO", NormalizeCallback, gamma, log=str(tmp_path))
    algorithm = build(config.fault_tolerance(restart_failed_sub_environments=True))
    algorithm.train()
    (tmp_path / "fail-0").touch()
    result = algorithm.train()
    assert len(logged(tmp_path)) == 2
    assert_pooled(normalizer_of(algorithm).stats, logged(tmp_path))
    assert result["env_runners"]["raw_episode_return_max"] == 4
    (episode,) = algorithm.env_runner.sample(num_timesteps=4)
    returns = [1, 1.5] + [1, 1.5, 1.75, 1.875] * 9
    assert episode.get_rewards(-1) == pytest.approx(1 / np.std(returns))


@pytest.mark.parametrize(
    ("runners", "parallel"),
    [(0, False), (1, False), (1, True)],
    ids=["local", "remote", "parallel"],
)
def test_evaluation_uses_the_merged_statistics_and_leaves_them(build, tmp_path, runners, parallel):
    config = tiny("PPO", KeepSamples, NormalizeCallback, log=str(tmp_path)).evaluation(
        evaluation_interval=1,
        evaluation_duration=2,
        evaluation_num_env_runners=runners,
        evaluation_parallel_to_training=parallel,
        evaluation_config={"env_config": {"log": None, "offset": 100.2, "episodes": [(3, 2.0)]}},
    )
    algorithm = build(config.training(gamma=0.5))
    algorithm.train()
    earlier = normalizer_of(algorithm)
    returns = algorithm.train()["evaluation"]["env_runners"]
    assert_pooled(normalizer_of(algorithm).stats, logged(tmp_path))
    group = algorithm.eval_env_runner_group
    (samples,) = group.foreach_env_runner(lambda runner: runner.kept, local_env_runner=not runners)
    assert_normalized_by(earlier if parallel else normalizer_of(algorithm), samples[-1], 1e-4)
    assert returns["raw_episode_return_mean"] == returns["episode_return_mean"] == 6
    assert samples[-1].get_return() == pytest.approx(6 * scale_of((0.5, 1)))


def test_evaluating_on_the_training_runner_teaches_it_nothing(build, tmp_path):
    algorithm = build(tiny("PPO", NormalizeCallback, log=str(tmp_path)))
    algorithm.train()
    (name, trained), *_ = logged(tmp_path).items()
    assert algorithm.evaluate()["env_runners"]["raw_episode_return_mean"] == 4
    evaluated = len(logged(tmp_path)[name])
    algorithm.train()
    assert evaluated > len(trained)
    parts = {"before": trained, "after": logged(tmp_path)[name][evaluated:]}
    assert_pooled(normalizer_of(algorithm).stats, parts)


def test_reported_returns_are_raw(build):
    callback = NormalizeCallback.of(observations=False)
    algorithm = build(tiny("PPO", KeepSamples, callback, episodes=[(20, 50.0), (4, -25.0)]))
    assert "raw_episode_return_mean" not in algorithm.train()["env_runners"]
    returns = algorithm.train()["env_runners"]
    for name in ("episode_return", "raw_episode_return"):
        assert [returns[f"{name}_{end}"] for end in ("min", "mean", "max")] == [-100, 450, 1000]
    assert returns["module_episode_return_mean"] == {"default_policy": 450}
    assert 0 < algorithm.env_runner.kept[0].get_rewards(0) <= 10
    assert algorithm.env_runner.kept[0].get_observations(0)[0] > 90


def test_chosen_keys_are_normalised_before_the_users_connectors(build):
    box = gym.spaces.Box(1000, 1002, (2,))
    space = gym.spaces.Dict(a=box, b=box, gear=gym.spaces.Discrete(2))
    callback = NormalizeCallback.of(observations={"keys": "a", "clip": 0.5}, rewards=False)
    config = tiny("PPO", callback, KeepSamples, space=space)
    algorithm = build(config.env_runners(env_to_module_connector=lambda *_: FlattenObservations()))
    assert algorithm.train()["env_runners"]["episode_return_mean"] == 4
    seen = algorithm.env_runner.kept[-1].get_observations()[:4]
    assert seen.shape == (4, 6)
    assert np.abs(seen[:, :2]).max() == 0.5
    assert seen[:, 2:4].min() >= 1000
    assert normalizer_of(algorithm).stats["a"].mean == pytest.approx([1001] * 2, abs=0.5)


@pytest.mark.parametrize("frozen", [False, True])
def test_a_given_normalizer_is_counted_once_and_left_alone(build, tmp_path, frozen):
    earlier, given = np.random.default_rng(0).normal(size=(50, 3)), Normalizer()
    given.update(earlier)
    if frozen:
        given.freeze()
    callback = NormalizeCallback.of(observations={"normalizer": given})
    algorithm = build(tiny("PPO", callback, log=str(tmp_path)))
    algorithm.train()
    learned = {} if frozen else logged(tmp_path)
    assert_pooled(normalizer_of(algorithm).stats, learned | {"earlier": earlier})
    assert given.stats.count == 50


def test_decayed_statistics_are_those_of_one_unbroken_stream(build, tmp_path):
    callback = NormalizeCallback.of(observations={"decay": 0.9})
    algorithm = build(tiny("PPO", callback, log=str(tmp_path)))
    for _ in range(3):
        algorithm.train()
    (data,) = logged(tmp_path).values()
    weights = 0.9 ** np.arange(len(data))[::-1]
    mean = np.average(data, axis=0, weights=weights)
    stats = normalizer_of(algorithm).stats
    np.testing.assert_allclose(stats.mean, mean, rtol=1e-9)
    np.testing.assert_allclose(stats.var, np.average((data - mean) ** 2, 0, weights), rtol=1e-9)


def test_rllibs_example_of_action_masks_trains(build):
    spaces = {
        "action_space": gym.spaces.Discrete(20),
        "observation_space": gym.spaces.Box(5, 6, (3,)),
    }
    config = tiny("PPO", NormalizeCallback).environment(ActionMaskEnv, env_config=spaces)
    algorithm = build(config.rl_module(rl_module_spec=RLModuleSpec(ActionMaskingTorchRLModule)))
    start = weights(algorithm)
    for _ in range(2):  # the env raises on an action that is masked
        assert np.isfinite(algorithm.train()["learners"]["default_policy"]["total_loss"])
    assert moved(start, weights(algorithm))
    assert list(core_of(normalizer_of(algorithm)).statistics()) == ["observations"]


class WrapsTheEnv(RLlibCallback):
    def on_environment_created(self, *, env_runner, **kwargs):
        negated = TransformObservation(env_runner.env, np.negative)
        env_runner.env = TransformReward(negated, lambda rewards: 10 * rewards)


def test_an_env_that_another_callback_has_wrapped_is_normalised_as_wrapped(build, tmp_path):
    config = tiny("PPO", WrapsTheEnv, NormalizeCallback, KeepSamples, log=str(tmp_path))
    algorithm = build(config.env_runners(num_envs_per_env_runner=2, rollout_fragment_length=8))
    assert algorithm.train()["env_runners"]["raw_episode_return_mean"] == 40
    negated = {name: -data for name, data in logged(tmp_path).items()}
    assert_pooled(normalizer_of(algorithm).stats, negated)
    info = algorithm.env_runner.kept[0].get_infos(1)
    assert (info["raw_reward"], info["raw"].shape) == (10, (3,))


@pytest.mark.parametrize("calls_super", [False, True])
def test_a_subclass_may_override_any_hook(build, tmp_path, calls_super):
    hooks = "algorithm_init environment_created episode_created episode_start episode_end"
    hooks, called = [f"on_{name}" for name in (*hooks.split(), "train_result")], set()

    def overriding(base):
        def override(name):
            def hook(self, **kwargs):
                called.add(name)
                if calls_super:
                    getattr(base, name)(self, **kwargs)

            return hook

        return type("Own", (base,), {name: override(name) for name in hooks})

    discount = overriding(AdaptiveDiscountCallback).of(momentum=0)
    algorithm = build(tiny("PPO", overriding(NormalizeCallback), discount, log=str(tmp_path)))
    result = algorithm.train()
    assert called == set(hooks)
    assert result["vecprep"]["gamma"] == 0.75
    assert result["env_runners"]["raw_episode_return_max"] == 4
    assert (
        len(algorithm.get_state()["vecprep"]["callbacks"]["AdaptiveDiscountCallback"]["episodes"])
        == 4
    )
    assert_pooled(normalizer_of(algorithm).stats, logged(tmp_path))


def test_an_algorithm_of_ones_own_is_normalised_in_its_runners(tmp_path):
    class Homemade(Algorithm):
        get_default_config = PPO.get_default_config

        def training_step(self):
            self.episodes = self.env_runner.sample()
            self.metrics.aggregate([self.env_runner.get_metrics()], key="env_runners")

    with contextlib.ExitStack() as stack:
        algorithm = Homemade(tiny("PPO", NormalizeCallback, log=str(tmp_path)))
        stack.callback(algorithm.stop)
        assert algorithm.train()["env_runners"]["raw_episode_return_mean"] == 4
        assert_pooled(normalizer_of(algorithm).stats, logged(tmp_path))
        assert np.abs(algorithm.episodes[-1].get_observations()).max() < 5


def test_recorded_data_is_raw(build, tmp_path):
    recording = {"output": str(tmp_path), "output_write_episodes": False}
    config = tiny("PPO", NormalizeCallback).env_runners(batch_mode="complete_episodes")
    with pytest.raises(ValueError, match="set output only in evaluation_config"):
        build(config.copy().offline_data(**recording)).train()

    recording |= {"output_compress_columns": [], "output_max_rows_per_file": 100}
    config.evaluation(evaluation_interval=1, evaluation_duration=1, evaluation_config=recording)
    algorithm, acted_on = build(config), []
    algorithm.eval_env_runner.module.encoder.register_forward_pre_hook(
        lambda _, x: acted_on.append(x[0]["obs"].numpy())
    )
    algorithm.train()
    rows = algorithm.eval_env_runner._samples  # which wait to be written: Ray Data starts slowly
    assert [row["rewards"] for row in rows] == [1] * 4
    expected = normalized(np.stack([row["obs"] for row in rows]), normalizer_of(algorithm).stats)
    np.testing.assert_allclose(np.concatenate(acted_on), expected, atol=1e-4)
