import numpy as np
import pytest
from ray.rllib.core.rl_module.rl_module import RLModuleSpec

from tests.rllib.support import (
    BATCH,
    MODULE,
    loss_of,
    moved,
    on_learner,
    spy_on_batches,
    switching,
    tiny,
    value_targets,
    weights,
    with_two_agents,
)
from vecprep.rllib import ScheduleCallback
from vecprep.schedules import Linear

OLD = {"gamma": 0.99, "lambda_": 1.0, "entropy_coeff": 0.0, "clip_param": 0.4}
NEW = {"gamma": 0.5, "lambda_": 0.25, "entropy_coeff": 0.3, "clip_param": 0.05}
IN_THE_LOSS = {
    "PPO": ["gamma", "lambda_", "entropy_coeff", "clip_param"],
    "APPO": ["gamma", "entropy_coeff", "clip_param"],
    "IMPALA": ["gamma", "entropy_coeff"],
    "DQN": ["gamma"],
    "SAC": ["gamma"],
}


@pytest.mark.parametrize("learners", [0, 1], ids=["local", "remote"])
def test_value_targets_and_weights_follow_the_schedules(build, learners):
    schedules = ScheduleCallback.of(
        gamma=switching(1.0, 0.5),
        lambda_=switching(1.0, 0.25, at=2 * BATCH),
        lr=switching(0.01, 0.0),
    )
    config = tiny("PPO", schedules).training(gamma=0.7, lambda_=0.7, lr=0.0)
    algorithm = build(config.learners(num_learners=learners))
    assert value_targets(algorithm) == [6, 5, 3]
    start = weights(algorithm)
    algorithm.train()
    trained = weights(algorithm)
    assert moved(start, trained)
    assert value_targets(algorithm) == [1 + 0.5 * 3.5, 2 + 0.5 * 3, 3]
    algorithm.train()
    # The errors are 0.5, 1.5 and 2; they fade by gamma lambda = 1/8, and add to the value, 1.
    assert value_targets(algorithm) == [1 + 0.5 + 1.75 / 8, 1 + 1.5 + 2 / 8, 3]
    algorithm.train()
    assert not moved(trained, weights(algorithm))


@pytest.mark.parametrize("family", IN_THE_LOSS)
def test_the_loss_becomes_that_of_an_algorithm_configured_with_the_new_values(build, family):
    names = IN_THE_LOSS[family]
    schedules = {name: switching(OLD[name], NEW[name]) for name in names}
    callback = ScheduleCallback.of(lr=0, **schedules)
    algorithm = build(tiny(family, callback, offset=0, episodes=[(4, 1.0), (4, -1.0)]))
    algorithm.train()
    if family in ("DQN", "SAC"):
        replay = algorithm.local_replay_buffer
        episodes = replay.sample(num_items=BATCH, n_step=1, sample_episodes=True)
    else:
        episodes = algorithm.env_runner.sample()
    state = on_learner(algorithm, lambda learner: learner.module.get_state())

    def configured_loss(values):
        config = tiny(family).training(**{name: values[name] for name in names})
        learner = config.build_learner(spaces=algorithm.spaces)
        learner.module.set_state(state)
        try:
            return loss_of(learner, episodes)
        finally:
            getattr(learner, "shutdown", lambda: None)()

    loss = on_learner(algorithm, lambda learner: loss_of(learner, episodes))
    assert loss == pytest.approx(configured_loss(NEW), rel=1e-6)
    for name in names:
        assert loss != pytest.approx(configured_loss(NEW | {name: OLD[name]}), rel=1e-5), name


@pytest.mark.parametrize("family", IN_THE_LOSS)
def test_a_rate_of_zero_leaves_the_weights_alone_until_it_rises(build, family):
    algorithm = build(tiny(family, ScheduleCallback.of(lr=switching(0, 0.01, 4 * BATCH)), offset=0))
    start = weights(algorithm)
    for _ in range(3):
        assert algorithm.train()["vecprep"] == {"lr": 0}
    assert not moved(start, weights(algorithm))
    for _ in range(4):
        algorithm.train()
    assert moved(start, weights(algorithm))


@pytest.mark.parametrize("family", ["DQN", "SAC"])
def test_n_step_replay_sums_with_the_new_gamma(build, family):
    config = tiny(family, ScheduleCallback.of(gamma=switching(1.0, 0.5)), episodes=[(50, 1.0)])
    algorithm = build(config.training(n_step=3))
    spy = spy_on_batches(algorithm)
    for expected in (3, 1.75):
        algorithm.train()
        assert spy.seen[MODULE]["rewards"].max() == expected


def test_the_rates_of_sac_can_be_driven_apart(build):
    schedules = ScheduleCallback.of(actor_lr=0, critic_lr=0.01, alpha_lr=0)
    algorithm = build(tiny("SAC", schedules, offset=0))
    start = weights(algorithm)
    algorithm.train()
    result = algorithm.train()
    parts = {name.split(".")[1] for name in moved(start, weights(algorithm))}
    assert parts == {"qf", "qf_encoder", "qf_twin", "qf_twin_encoder"}
    assert result["learners"][MODULE]["alpha_value"] == 1


def test_results_hold_the_values_at_the_lifetime_step(build):
    first = ScheduleCallback.of(lr=Linear(0.004, 0, 4 * BATCH))
    second = ScheduleCallback.of(clip_param=lambda step: np.float32(step / 64), gamma=None)
    algorithm = build(tiny("PPO", first, second))
    assert algorithm.train()["vecprep"] == pytest.approx({"lr": 0.003, "clip_param": 0.25})
    assert algorithm.train()["vecprep"] == pytest.approx({"lr": 0.002, "clip_param": 0.5})


def test_a_function_that_leaves_its_range_fails_when_it_does(build):
    algorithm = build(tiny("PPO", ScheduleCallback.of(lr=lambda step: 0.02 - step / 1000)))
    algorithm.train()
    with pytest.raises(ValueError, match=r"lr at step 32 must be finite and at least 0"):
        algorithm.train()


def test_every_module_follows_even_one_with_overrides_or_added_later(build):
    schedules = ScheduleCallback.of(lr=switching(0.01, 0), entropy_coeff=switching(0, 1000.0))
    config = with_two_agents(tiny("PPO", schedules, offset=0))
    config.multi_agent(algorithm_config_overrides_per_module={"left": {"vf_loss_coeff": 0.5}})
    algorithm = build(config)
    start = weights(algorithm)
    algorithm.train()
    assert {name.split(".")[0] for name in moved(start, weights(algorithm))} == {"left", "right"}
    algorithm.add_module(
        "late",
        RLModuleSpec.from_module(algorithm.get_module("right")),
        new_agent_to_module_mapping_fn=lambda agent, *_, **__: ("left", "late")[agent],
    )
    trained = weights(algorithm)
    result = algorithm.train()
    assert not moved(trained, weights(algorithm))
    for module in ("left", "late"):  # the entropy is near log 2, and outweighs all else
        assert result["learners"][module]["total_loss"] < -300
