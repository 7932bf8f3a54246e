"""What is normalised inside the learner: value targets, and replayed batches."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.connectors.env_to_module import FlattenObservations
from ray.rllib.env.single_agent_episode import SingleAgentEpisode

from tests.rllib.support import (
    BATCH,
    LAST_VALUE,
    MODULE,
    TEAM,
    assert_pooled,
    batch_of,
    logged,
    normalized,
    on_learner,
    scale_of,
    spy_on_batches,
    switching,
    tiny,
    with_team,
)
from vecprep.augment import Cutout
from vecprep.rllib import (
    AugmentCallback,
    NormalizeCallback,
    ScheduleCallback,
    normalizer_from_checkpoint,
    normalizer_of,
)

EXACT_VALUES = NormalizeCallback.of(rewards=False, values={"decay": None})


def test_the_critic_learns_normalised_targets_and_advantages_are_in_units_of_return(build):
    # While lambda is 1, the targets do not depend on the critic, nor on Ray's `LAST_VALUE`.
    schedules = ScheduleCallback.of(gamma=0.5, lambda_=switching(1.0, 0.5, at=3 * BATCH))
    algorithm = build(tiny("PPO", schedules, EXACT_VALUES, episodes=[(4, 1e4)]))
    for _ in range(3):
        assert algorithm.train()["learners"][MODULE]["vf_loss_unclipped"] == pytest.approx(
            1, abs=0.5
        )
    stats = normalizer_of(algorithm, name="values").stats
    assert stats.count == 48  # without the step that RLlib adds to each episode

    def compute(learner):
        *_, weight, bias = learner.module[MODULE].vf.parameters()
        weight.data.zero_()
        bias.data.fill_(2)
        frames, rewards = list(np.zeros((4, 3), np.float32)), [1e4, 3e4, 2e4]
        episode = SingleAgentEpisode(
            observations=frames,
            actions=[0] * 3,
            rewards=rewards,
            terminated=True,
            len_lookback_buffer=0,
        )
        return batch_of(learner, [episode.to_numpy()])[MODULE]

    value = stats.mean + 2 * stats.std
    second = 3e4 + (LAST_VALUE * value + 2e4) / 4  # r + (the next value + the next target) / 4
    advantages = np.array([1e4 + (value + second) / 4, second, 2e4]) - value
    stats.update(advantages + value)
    batch = on_learner(algorithm, compute)
    np.testing.assert_allclose(
        batch["value_targets"][:3], (advantages + value - stats.mean) / stats.std, 1e-4
    )
    # RLlib standardises them together with that of the added step, whose target is 0.
    advantages = np.append(advantages, -value)
    np.testing.assert_allclose(
        batch["advantages"], (advantages - advantages.mean()) / advantages.std(), 1e-4
    )


def test_two_learners_merge_their_value_statistics_and_a_restore_keeps_them(build, tmp_path):
    config = tiny("PPO", EXACT_VALUES, episodes=[(4, 1e4)]).training(gamma=0.5, lambda_=1.0)
    config.training(train_batch_size_per_learner=8, minibatch_size=8)
    algorithm = build(config.learners(num_learners=2))
    for _ in range(2):
        algorithm.train()
    stats = normalizer_from_checkpoint(algorithm.save_to_path(tmp_path), name="values").stats
    returns = 1e4 * np.array([1, 1.5, 1.75, 1.875])
    assert (stats.count, stats.mean, stats.var) == pytest.approx(
        (32, returns.mean(), returns.var()), 1e-5
    )

    restored = build(config.learners(num_learners=0).training(train_batch_size_per_learner=16))
    restored.restore_from_path(tmp_path)
    restored.train()
    assert normalizer_of(restored, name="values").stats.count == 48
    with pytest.raises(ValueError, match=r"observations=True, rewards=False, values=True"):
        build(tiny("PPO", NormalizeCallback.of(rewards=False))).restore_from_path(tmp_path)


def test_each_recurrent_module_has_value_statistics_of_its_own(build, tmp_path):
    config = with_team(tiny("PPO", EXACT_VALUES)).training(gamma=0.0)
    config.rl_module(model_config={"use_lstm": True, "lstm_cell_size": 4, "max_seq_len": 3})
    algorithm = build(config)
    algorithm.train()
    restored = build(Algorithm, algorithm.save_to_path(tmp_path))
    left, right = (normalizer_of(restored, name, name="values").stats for name in ("left", "right"))
    assert (left.count, left.mean, right.count, right.mean) == pytest.approx(
        (24, 10 / 6, 16, 50), 1e-5
    )


def test_the_buffer_holds_raw_bytes_and_both_sides_see_them_normalised(build):
    callbacks = (
        NormalizeCallback.of(observations={"channel_axis": -1}),
        AugmentCallback.of(Cutout(3, 3, color=0, seed=0)),
    )
    config = tiny("DQN", *callbacks, space=gym.spaces.Box(1, 255, (8, 8, 3), np.uint8))
    config.rl_module(model_config={"conv_filters": [[4, 3, 2]], "head_fcnet_hiddens": [8]})
    algorithm = build(config.training(gamma=0.5))
    raw, seen = spy_on_batches(algorithm, -1), spy_on_batches(algorithm)
    acted_on = []
    algorithm.get_module().encoder.register_forward_pre_hook(
        lambda _, x: acted_on.append(x[0]["obs"])
    )
    for iteration in (1, 2):
        result = algorithm.train()
        stats, before, after = normalizer_of(algorithm).stats, raw.seen[MODULE], seen.seen[MODULE]
        for column in ("obs", "new_obs"):
            assert (before[column].dtype, before[column].min()) == (torch.uint8, 0)  # augmented
            np.testing.assert_allclose(
                after[column], normalized(before[column].numpy(), stats), atol=1e-5
            )
        np.testing.assert_allclose(after["rewards"], scale_of((0.5, 4 * iteration)), 1e-6)
    assert result["env_runners"]["episode_return_mean"] == 4
    assert torch.cat(acted_on[-16:]).std() == pytest.approx(1, abs=0.05)
    for episode in algorithm.local_replay_buffer.episodes:
        assert episode.get_observations().dtype == np.uint8
        np.testing.assert_array_equal(
            episode.get_observations(), [each["raw"] for each in episode.get_infos()]
        )
        assert set(episode.get_rewards()) == {1}


def test_sac_replays_early_rewards_at_the_present_scale(build, tmp_path):
    episodes = [(4, 1.0)] * 4 + [(4, 500.0)] * 4
    config = tiny("SAC", NormalizeCallback, runners=1, episodes=episodes, log=str(tmp_path))
    algorithm = build(config)
    raw, seen = spy_on_batches(algorithm, -1), spy_on_batches(algorithm)
    for _ in range(2):
        algorithm.train()
    assert_pooled(normalizer_of(algorithm).stats, logged(tmp_path))
    rewards, spread = (
        raw.seen[MODULE]["rewards"],
        normalizer_of(algorithm, name="rewards").stats.std,
    )
    assert set(rewards.tolist()) == {1, 500}
    np.testing.assert_allclose(seen.seen[MODULE]["rewards"], rewards / float(spread), 1e-5)


def test_flattened_observations_are_replayed_and_acted_on_normalised(build):
    box = gym.spaces.Box
    entries = [("z", box(50, 60, (2, 2))), ("gear", gym.spaces.Discrete(2)), ("gone", box(0, 1))]
    space = gym.spaces.Dict([*entries, ("a", box(-9, -7, (1,)))])  # not in the flattened order
    config = tiny("DQN", NormalizeCallback, space=space).env_runners(
        env_to_module_connector=lambda *_: FlattenObservations(space, keys_to_remove=["gone"])
    )
    algorithm = build(config.evaluation(evaluation_duration=1))
    assert algorithm.evaluate()["env_runners"]["episode_return_mean"] == 4  # with no statistics yet
    raw, seen = spy_on_batches(algorithm, -1), spy_on_batches(algorithm)
    acted_on = []
    algorithm.get_module().encoder.register_forward_pre_hook(
        lambda _, x: acted_on.append(x[0]["obs"])
    )
    for _ in range(2):
        algorithm.train()
    stats = normalizer_of(algorithm).stats
    for column in ("obs", "new_obs"):
        a, gear, z = np.split(raw.seen[MODULE][column].numpy(), [1, 3], axis=1)
        assert a.max() <= -7 < 50 <= z.min()
        z = normalized(z.reshape(-1, 2, 2), stats["z"]).reshape(-1, 4)
        expected = np.hstack([normalized(a, stats["a"]), gear, z])
        np.testing.assert_allclose(seen.seen[MODULE][column], expected, atol=1e-4)
    assert torch.cat(acted_on[-16:]).abs().max() < 3


@pytest.mark.parametrize("flattens", [False, True])
def test_replayed_batches_of_many_agents_are_normalised_by_module(build, flattens):
    config = with_team(tiny("DQN", NormalizeCallback))
    if flattens:
        config.env_runners(env_to_module_connector=lambda *_: FlattenObservations(multi_agent=True))
    algorithm = build(
        config.training(replay_buffer_config={"type": "MultiAgentEpisodeReplayBuffer"})
    )
    raw, seen = spy_on_batches(algorithm, -1), spy_on_batches(algorithm)
    algorithm.train()
    for module, _, _, offset in TEAM.values():
        before, after = raw.seen[module]["obs"].numpy(), seen.seen[module]["obs"]
        assert before.mean() == pytest.approx(offset, abs=12)
        np.testing.assert_allclose(
            after, normalized(before, normalizer_of(algorithm, module).stats), atol=1e-4
        )
