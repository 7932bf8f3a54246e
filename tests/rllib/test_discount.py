import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.rllib.support import gamma_in_targets, scale_of, tiny, with_two_agents
from vecprep.rllib import AdaptiveDiscountCallback, NormalizeCallback, ScheduleCallback
from vecprep.rllib._discount import interleave


def test_gamma_moves_by_the_formula_and_only_when_an_episode_ends(build):
    discount = AdaptiveDiscountCallback.of(momentum=0.5, horizon_multiplier=0.1)
    algorithm = build(tiny("PPO", discount, episodes=[(40, 1.0)]).training(gamma=0.25))
    for _ in range(2):
        assert algorithm.train()["vecprep"] == {"gamma": 0.25}
    result = algorithm.train()  # the episode spanned three batches
    assert result["vecprep"] == {"gamma": 0.5 * 0.25 + 0.5 * (1 - 1 / 4), "horizon": 40}
    assert "vecprep_episodes" not in result["env_runners"]
    assert gamma_in_targets(algorithm) == pytest.approx(0.5)
    assert algorithm.train()["vecprep"] == {"gamma": 0.5}


@pytest.mark.parametrize(
    ("options", "horizon"),
    [
        ({"quantile": 0.5}, 3),
        ({"quantile": 1.0}, 6),
        ({"quantile": 0.0, "window": 2}, 2),
        ({"quantile": 1.0, "window": 2}, 3),
        ({"quantile": 0.5, "best_only": True}, 2.5),
    ],
)
@pytest.mark.parametrize("scaled", [False, True])
def test_the_horizon_is_a_quantile_of_the_chosen_episodes(build, options, horizon, scaled):
    # Raw returns 3, 6, 1, 6, 1: scaled ones would not tie.
    episodes = [(6, 0.5), (3, 2.0), (2, 0.5), (2, 3.0), (3, 1 / 3)]
    callbacks = [AdaptiveDiscountCallback.of(**options), *[NormalizeCallback] * scaled]
    algorithm = build(tiny("PPO", *callbacks, episodes=episodes))
    assert algorithm.train()["vecprep"]["horizon"] == horizon


def test_all_runners_share_the_window(build):
    discount = AdaptiveDiscountCallback.of(window=2, quantile=0.5, momentum=0)
    config = tiny("PPO", discount, runners=2, episodes_1=[(2, 1.0)], episodes_2=[(4, 1.0)])
    algorithm = build(config)
    assert algorithm.train()["vecprep"]["horizon"] == 3
    assert gamma_in_targets(algorithm) == pytest.approx(1 - 1 / 3)


def test_evaluation_episodes_do_not_count(build):
    config = tiny("PPO", AdaptiveDiscountCallback.of(quantile=1.0)).evaluation(
        evaluation_interval=1,
        evaluation_duration=2,
        evaluation_config={"env_config": {"episodes": [(9, 1.0)]}},
    )
    algorithm = build(config)
    for _ in range(2):
        result = algorithm.train()
        assert result["evaluation"]["env_runners"]["episode_len_mean"] == 9
        assert result["vecprep"]["horizon"] == 4


def test_multi_agent_episodes_are_measured_in_env_steps(build):
    discount = AdaptiveDiscountCallback.of(momentum=0, best_only=True)
    algorithm = build(with_two_agents(tiny("PPO", discount, episodes=[(20, 1.0), (8, 2.0)])))
    algorithm.train()
    assert algorithm.train()["vecprep"] == {"gamma": 1 - 1 / 20, "horizon": 20}


@pytest.mark.parametrize("family", ["APPO", "IMPALA", "DQN", "SAC"])
def test_other_algorithms_report_their_episodes(build, family):
    algorithm = build(tiny(family, AdaptiveDiscountCallback.of(momentum=0)))
    assert algorithm.train()["vecprep"] == {"gamma": 0.75, "horizon": 4}


@pytest.mark.parametrize("scaler_first", [True, False])
@pytest.mark.parametrize(
    ("driver", "rewards", "gammas"),
    [
        (AdaptiveDiscountCallback.of(momentum=0), True, (0.9, 0.75)),
        (ScheduleCallback.of(gamma=lambda step: 0.2 if step else 0.9), True, (0.9, 0.2)),
        (AdaptiveDiscountCallback.of(momentum=0), {"gamma": 0.3}, (0.3, 0.3)),
        (ScheduleCallback.of(lr=0), True, (0.9, 0.9)),
    ],
    ids=["adaptive", "scheduled", "fixed", "the config's"],
)
def test_the_reward_scale_follows_gamma(build, driver, rewards, gammas, scaler_first):
    callbacks = [NormalizeCallback.of(rewards=rewards), driver][:: 1 if scaler_first else -1]
    algorithm = build(tiny("PPO", *callbacks).training(gamma=0.9))
    algorithm.train()
    (episode,) = algorithm.env_runner.sample(num_timesteps=4)
    assert episode.get_rewards(-1) == pytest.approx(scale_of((gammas[0], 4), (gammas[1], 1)))


@given(st.lists(st.integers(0, 3), min_size=1, max_size=60), st.integers(1, 60))
def test_any_tail_holds_each_runner_in_proportion_and_in_order(runners, tail):
    records = np.column_stack([runners, np.arange(len(runners))])
    mixed = interleave(records)
    last = mixed[-tail:, 0]
    for runner in set(runners):
        own = records[records[:, 0] == runner]
        np.testing.assert_array_equal(mixed[mixed[:, 0] == runner], own)
        assert abs((last == runner).sum() - len(last) * len(own) / len(records)) <= 2.5
