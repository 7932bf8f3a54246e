import numpy as np
import pytest
import torch
from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.core.rl_module.rl_module import RLModuleSpec

from tests.rllib.support import (
    BATCH,
    GAE_TARGETS,
    MODULE,
    gamma_in_targets,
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
from vecprep.rllib import AdaptiveDiscountCallback, ScheduleCallback
from vecprep.schedules import Linear

OLD = {"gamma": 0.99, "lambda_": 1.0, "entropy_coeff": 0.0, "clip_param": 0.4}
OLD["vf_loss_coeff"] = 1.0
NEW = {"gamma": 0.5, "lambda_": 0.25, "entropy_coeff": 0.3, "clip_param": 0.05}
NEW["vf_loss_coeff"] = 0.25
IN_THE_LOSS = {
    "PPO": ["gamma", "lambda_", "entropy_coeff", "clip_param", "vf_loss_coeff"],
    "APPO": ["gamma", "entropy_coeff", "clip_param", "vf_loss_coeff"],
    "IMPALA": ["gamma", "entropy_coeff", "vf_loss_coeff"],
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
    algorithm = build(tiny("PPO", schedules).learners(num_learners=learners))
    assert value_targets(algorithm) == [6, 5, 3]
    start = weights(algorithm)
    algorithm.train()
    trained = weights(algorithm)
    assert moved(start, trained)
    assert value_targets(algorithm) == [1 + 0.5 * 3.5, 2 + 0.5 * 3, 3]
    algorithm.train()
    assert value_targets(algorithm) == GAE_TARGETS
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


@pytest.mark.parametrize("family", IN_THE_LOSS)
def test_gradients_are_clipped_by_the_schedule(build, family):
    config = tiny(family, ScheduleCallback.of(grad_clip=switching(2.0, 0.125)))
    algorithm = build(config.training(grad_clip_by="value"))

    def largest(learner):
        ones = {ref: torch.full_like(value, 9.0) for ref, value in learner._params.items()}
        return max(each.max().item() for each in learner.postprocess_gradients(ones).values())

    assert on_learner(algorithm, largest) == 2
    algorithm.train()
    assert on_learner(algorithm, largest) == 0.125


@pytest.mark.parametrize("family", ["DQN", "SAC", "APPO"])
def test_target_networks_follow_by_the_scheduled_tau(build, family):
    algorithm = build(tiny(family, ScheduleCallback.of(tau=0.25)))

    def follow(learner):
        main, target = learner.module[MODULE].unwrapped().get_target_network_pairs()[0]
        next(main.parameters()).data.fill_(8)
        next(target.parameters()).data.zero_()
        late = dict.fromkeys(
            ["num_env_steps_sampled_lifetime", "num_env_steps_trained_lifetime"], 10**9
        )
        learner.after_gradient_based_update(timesteps=late)
        return next(target.parameters()).unique().tolist()

    assert on_learner(algorithm, follow) == [2]


def rates(algorithm):
    optimizers = on_learner(algorithm, lambda learner: learner._named_optimizers)
    return {name: each.param_groups[0]["lr"] for name, each in optimizers.items()}


def test_a_relative_schedule_multiplies_each_modules_own_value(build):
    halving = switching(1, 0.5)
    config = with_two_agents(
        tiny("PPO", ScheduleCallback.of(relative=True, lr=halving, entropy_coeff=halving), offset=0)
    )
    config.training(lr=0.004, entropy_coeff=1000.0, vf_loss_coeff=0)
    own = {"left": {"lr": 0.002, "entropy_coeff": 100.0}}
    algorithm = build(config.multi_agent(algorithm_config_overrides_per_module=own))
    for _ in range(2):
        result = algorithm.train()
        assert result["vecprep"] == {"lr": 0.002, "entropy_coeff": 500}
    for module, coefficient in (("left", 50), ("right", 500)):
        losses = result["learners"][module]
        assert losses["total_loss"] == pytest.approx(-coefficient * losses["entropy"], abs=1)
    algorithm.add_module("late", RLModuleSpec.from_module(algorithm.get_module("right")))
    expected = {"left": 0.001, "right": 0.002, "late": 0.002}
    assert rates(algorithm) == {f"{name}_default_optimizer": lr for name, lr in expected.items()}


def test_a_relative_rate_keeps_sacs_optimizers_apart(build):
    config = tiny("SAC", ScheduleCallback.of(relative=True, lr=0.5))
    algorithm = build(config.training(actor_lr=0.002, critic_lr=0.004, alpha_lr=0.008))
    assert algorithm.train()["vecprep"] == {
        "actor_lr": 0.001,
        "critic_lr": 0.002,
        "alpha_lr": 0.004,
    }
    expected = {"policy": 0.001, "qf": 0.002, "qf_twin": 0.002, "alpha": 0.004}
    assert rates(algorithm) == {f"{MODULE}_{name}": lr for name, lr in expected.items()}


def test_a_restore_multiplies_the_new_configs_values_once(build, tmp_path):
    def config(lr, gamma):
        schedules = ScheduleCallback.of(relative=True, lr=switching(1, 0.5), gamma=0.5)
        return tiny("PPO", schedules).training(lr=lr, gamma=gamma)

    first = build(config(0.004, 0.8))
    assert first.train()["config"]["gamma"] == 0.8
    same, changed = build(Algorithm, first.save_to_path(tmp_path)), build(config(0.02, 0.5))
    changed.restore_from_path(tmp_path)
    for algorithm, lr, gamma in ((first, 0.002, 0.4), (same, 0.002, 0.4), (changed, 0.01, 0.25)):
        assert list(rates(algorithm).values()) == [lr]
        assert gamma_in_targets(algorithm) == pytest.approx(gamma)


def test_a_factor_on_zero_gets_a_warning_and_a_start_from_the_configs_value_none(build):
    callbacks = ScheduleCallback.of(relative=True, entropy_coeff=2), ScheduleCallback.of(lr=0.01)
    with pytest.warns(UserWarning, match="entropy_coeff, which is 0.0, so the schedule changes"):
        algorithm = build(tiny("PPO", *callbacks).training(lr=0.01))
    assert list(rates(algorithm).values()) == [0.01]


def test_the_adaptive_discount_goes_on_from_a_gamma_that_was_changed(build):
    discount = AdaptiveDiscountCallback.of(momentum=0.5)
    first, second = (build(tiny("PPO", discount).training(gamma=gamma)) for gamma in (0.25, 0.95))
    first.train()
    second.set_state(first.get_state())
    assert gamma_in_targets(second) == pytest.approx(0.95)
