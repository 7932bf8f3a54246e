"""Statistics go wherever RLlib sends a policy."""

import shutil

import gymnasium as gym
import numpy as np
import pytest
import ray
from ray.rllib.callbacks.callbacks import RLlibCallback
from ray.rllib.connectors.env_to_module import (
    EnvToModulePipeline,
    FlattenObservations,
    PrevActionsPrevRewards,
)
from ray.rllib.core.rl_module.rl_module import RLModule, RLModuleSpec
from ray.rllib.env.multi_agent_episode import MultiAgentEpisode
from ray.rllib.env.single_agent_env_runner import SingleAgentEnvRunner
from ray.rllib.env.single_agent_episode import SingleAgentEpisode

from tests.rllib.support import (
    BATCH,
    IMAGE,
    MODULE,
    TEAM,
    assert_normalized_by,
    assert_pooled,
    logged,
    moved,
    normalized,
    scale_of,
    tiny,
    weights,
    with_team,
)
from vecprep import Normalizer
from vecprep.augment import Crop
from vecprep.rllib import (
    AugmentCallback,
    NormalizeCallback,
    ScheduleCallback,
    normalizer_from_checkpoint,
    normalizer_of,
)
from vecprep.schedules import Linear

MODULES = "learner_group/learner/rl_module"
RAW = np.float32([101, 99, 100.1])


def served(folder, episode, module=None):
    """Make a module's input as RLlib's examples of inference do."""
    pipeline = EnvToModulePipeline.from_checkpoint(folder)
    return pipeline(episodes=[episode], batch={}, rl_module=module, explore=False, shared_data={})


def module_in(checkpoint, name=MODULE):
    return RLModule.from_checkpoint(checkpoint / MODULES / name)


@pytest.mark.parametrize(("family", "on_replay"), [("DQN", False), ("DQN", None)])
def test_a_checkpoints_pipeline_normalises(build, tmp_path, family, on_replay):
    algorithm = build(tiny(family, NormalizeCallback.of(on_replay=on_replay)))
    algorithm.train()
    algorithm.save_to_path(tmp_path)
    episode = SingleAgentEpisode(
        observations=[RAW * 0, RAW], actions=[0], rewards=[1.0], len_lookback_buffer=0
    )
    batch = served(tmp_path / "env_runner/env_to_module_connector", episode, module_in(tmp_path))
    np.testing.assert_allclose(
        batch["obs"], [normalized(RAW, normalizer_of(algorithm).stats)], 1e-5
    )
    assert episode.get_return() == 1


def test_a_policy_that_takes_the_previous_reward_can_be_served(build, tmp_path):
    config = tiny("PPO", NormalizeCallback.of(rewards={"clip": 7.0})).training(gamma=0.5)
    config.env_runners(
        env_to_module_connector=lambda *_: [
            PrevActionsPrevRewards(n_prev_rewards=1, n_prev_actions=1),
            FlattenObservations(),
        ]
    )
    algorithm = build(config)
    algorithm.train()
    algorithm.save_to_path(tmp_path)
    scaler = normalizer_from_checkpoint(tmp_path, name="rewards")
    assert scaler.frozen
    assert scaler.normalize([1.0, 1e3]) == pytest.approx([scale_of((0.5, 4)), 7])
    episode = SingleAgentEpisode(
        observations=[RAW, RAW],
        actions=[0],
        rewards=[1.0],
        len_lookback_buffer=0,
        action_space=gym.spaces.Discrete(2),
    )
    batch = served(tmp_path / "env_runner/env_to_module_connector", episode, module_in(tmp_path))
    expected = [*normalized(RAW, normalizer_of(algorithm).stats), 1, 0, scale_of((0.5, 4))]
    np.testing.assert_allclose(batch["obs"], [expected], 1e-5)


def test_a_pipeline_of_many_agents_normalises_each_by_its_module(build, tmp_path):
    algorithm = build(with_team(tiny("PPO", NormalizeCallback)))
    algorithm.train()
    algorithm.save_to_path(tmp_path)
    episode = MultiAgentEpisode(agent_to_module_mapping_fn=algorithm.config.policy_mapping_fn)
    raw = {"late": RAW, "rich": RAW - 107}
    episode.add_env_reset(observations=raw)
    batch = served(
        tmp_path / "env_runner/env_to_module_connector", episode, module_in(tmp_path, "")
    )
    for agent, seen in raw.items():
        stats = normalizer_of(algorithm, TEAM[agent][0]).stats
        np.testing.assert_allclose(batch[TEAM[agent][0]]["obs"], [normalized(seen, stats)], 1e-4)


@pytest.mark.parametrize("local_runner", [True, False])
def test_the_state_of_a_run_with_remote_runners_carries_the_statistics(
    build, tmp_path, local_runner
):
    config = tiny("PPO", NormalizeCallback, runners=1).training(gamma=0.5)
    algorithm = build(config.env_runners(create_local_env_runner=local_runner))
    algorithm.train()
    algorithm.save_to_path(tmp_path)
    normalizer, group = normalizer_of(algorithm), algorithm.env_runner_group
    folder = tmp_path / ("env_runner" * local_runner) / "env_to_module_connector"
    batch = served(folder, SingleAgentEpisode(observations=[RAW]), module_in(tmp_path))
    assert np.abs(batch["obs"].numpy() - normalized(RAW, normalizer.stats)).max() < 1e-4

    frozen = config.get_evaluation_config_object().env_runners(num_env_runners=0)
    frozen.environment(env_config={"offset": 200.0})
    for state in group.foreach_env_runner(lambda runner: runner.get_state()):
        runner = SingleAgentEnvRunner(config=frozen)
        runner.set_state(ray.get(ray.put(state)))  # read-only, as Ray passes it
        (episode,) = runner.sample(num_episodes=1)
        assert_normalized_by(normalizer, episode, 1e-4)
        assert episode.get_rewards(0) == pytest.approx(scale_of((0.5, 4)))


def test_a_runner_from_a_checkpoint_goes_on_from_the_statistics(build, tmp_path):
    algorithm = build(tiny("PPO", NormalizeCallback))
    for _ in range(8):
        algorithm.train()
    algorithm.save_to_path(tmp_path)
    runner = SingleAgentEnvRunner.from_checkpoint(tmp_path / "env_runner")
    (episode,) = runner.sample(num_episodes=1)
    assert_normalized_by(normalizer_of(algorithm), episode, 0.15)  # it learns five more


@pytest.fixture
def trained_team(build, tmp_path):
    algorithm = build(with_team(tiny("PPO", NormalizeCallback), log=str(tmp_path)))
    algorithm.train()
    algorithm.save_to_path(tmp_path / "saved")
    return tmp_path / "saved"


def test_a_warm_start_of_one_module_brings_its_statistics_alone(build, trained_team, tmp_path):
    class WarmStart(RLlibCallback):
        def on_algorithm_init(self, *, algorithm, **kwargs):
            source = trained_team / MODULES / "right"
            algorithm.restore_from_path(source, component=f"{MODULES}/left")

    algorithm = build(with_team(tiny("PPO", WarmStart, NormalizeCallback)))
    assert_pooled(normalizer_of(algorithm, "left").stats, logged(tmp_path / "right"))
    assert normalizer_of(algorithm, "left", name="rewards").stats.count == 16
    assert normalizer_of(algorithm, "right").stats.count == 0
    (episode,) = algorithm.env_runner.sample(num_timesteps=4)
    assert episode.agent_episodes["late"].get_observations(0).min() > 1  # 100 among -7s

    algorithm.restore_from_path(trained_team / "learner_group", component="learner_group")
    for module in ("left", "right"):
        assert_pooled(normalizer_of(algorithm, module).stats, logged(tmp_path / module))

    spec = RLModuleSpec(load_state_path=str(trained_team / MODULES / "left"))
    single = build(tiny("PPO", NormalizeCallback).rl_module(rl_module_spec=spec))
    assert_pooled(normalizer_of(single).stats, logged(tmp_path / "left"))
    with pytest.raises(ValueError, match="is built without NormalizeCallback"):
        build(tiny("PPO", ScheduleCallback.of(lr=0)).rl_module(rl_module_spec=spec))


def test_a_warm_start_that_cannot_bring_statistics_loads_nothing(build, trained_team, tmp_path):
    component, source = f"{MODULES}/{MODULE}", trained_team / MODULES / "left"
    algorithm = build(tiny("PPO", NormalizeCallback.of(observations={"clip": 3.0})))
    start, alone = weights(algorithm), shutil.copytree(source, tmp_path / "alone")
    for folder, reason in [(alone, "is in no checkpoint"), (source, r"saved with clip=10\.0")]:
        with pytest.raises(ValueError, match=reason):
            algorithm.restore_from_path(folder, component=component)
    assert normalizer_of(algorithm).stats.count == 0
    assert not moved(start, weights(algorithm))

    given = {"normalizer": normalizer_from_checkpoint(trained_team, "left")}
    algorithm = build(tiny("PPO", NormalizeCallback.of(observations=given)))
    algorithm.restore_from_path(alone, component=component)
    assert moved(start, weights(algorithm))


def test_callbacks_that_arrive_in_read_only_memory_work(build):
    given = Normalizer(channel_axis=-1)
    given.update(np.zeros((5, *IMAGE.shape)))
    callbacks = [
        NormalizeCallback.of(observations={"normalizer": given}),
        AugmentCallback.of(Crop(1, seed=0)),
        ScheduleCallback.of(lr=Linear(0.01, 0, 2 * BATCH)),
    ]
    config = tiny("PPO", *ray.get(ray.put(callbacks)), space=IMAGE)
    algorithm = build(config.rl_module(model_config={"conv_filters": [[2, 5, 5]]}))
    result = algorithm.train()
    assert result["vecprep"] == {"lr": 0.005}
    assert result["learners"][MODULE]["consistency_loss"] > 0
    assert normalizer_of(algorithm).stats.count == 5 + 20
