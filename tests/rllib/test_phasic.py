"""The auxiliary phase, by what it does to the module."""

import copy
import math

import gymnasium as gym
import numpy as np
import pytest
import torch
from ray.rllib.algorithms.algorithm import Algorithm

from tests.rllib.support import BATCH, MODULE, on_learner, tiny, weights, with_team
from vecprep.augment import Crop, Cutout, ToFloat
from vecprep.rllib import (
    AdaptiveDiscountCallback,
    AugmentCallback,
    NormalizeCallback,
    PhasicCallback,
    ScheduleCallback,
    normalizer_from_checkpoint,
    normalizer_of,
    procgen,
)

SHARED = {"fcnet_hiddens": [32], "vf_share_layers": True}
FRAMES = gym.spaces.Box(1, 2, (6, 6, 3), np.float32)
CNN = {"conv_filters": [[4, 3, 2]], "head_fcnet_hiddens": [8], "vf_share_layers": True}


def stored(algorithm, module_id=MODULE):
    """Return the observations and targets that all learners hold."""
    shares = algorithm.get_state(components="vecprep")["vecprep"]["callbacks"]["PhasicCallback"]
    rows = [share[module_id] for share in shares["learners"] if module_id in share]
    return [np.concatenate([x[name] for x in rows] or [[]]) for name in ("obs", "value_targets")]


def played(episodes):
    return np.concatenate([episode.get_observations()[:-1] for episode in episodes])


def as_set(rows):
    return sorted(np.asarray(row).tobytes() for row in rows)


def inputs_of(module):
    """Collect what a module is trained on, by whether it is one of PPO's own batches."""
    seen = {"ppo": [], "clean": [], "phase": []}

    def note(_, inputs):
        kind = "ppo" if "actions" in inputs[0] else "phase" if torch.is_grad_enabled() else "clean"
        seen[kind].append(inputs[0]["obs"].numpy().copy())

    module.encoder.register_forward_pre_hook(note)
    return seen


def learner_module(algorithm):
    return on_learner(algorithm, lambda learner: learner.module[MODULE])


def test_the_critic_learns_while_the_policy_is_held(build):
    def run(clone_weight):
        phasic = PhasicCallback.of(
            iterations_per_phase=2, epochs=40, minibatch_size=16, clone_weight=clone_weight
        )
        config = tiny("PPO", phasic, offset=0, episodes=[(4, 1.0)]).training(lr=0.01, gamma=0.5)
        algorithm = build(config.rl_module(model_config=SHARED))
        module, copies = learner_module(algorithm), []
        on_learner(algorithm, lambda learner: copy_after_update(learner, copies))
        algorithm.train()
        obs, targets = map(torch.from_numpy, stored(algorithm))
        logged = algorithm.train()["learners"][MODULE]
        assert min(logged["auxiliary_value_loss"], logged["clone_loss"]) > 0
        both = copies[-1], module
        errors = [(each.compute_values({"obs": obs}) - targets).square().mean() for each in both]
        assert errors[1] < errors[0] / 2
        old, new = (each.forward_train({"obs": obs})["action_dist_inputs"] for each in both)
        acting = algorithm.get_module().forward_inference({"obs": obs})["action_dist_inputs"]
        torch.testing.assert_close(acting, new)
        return (old.softmax(1) * (old.log_softmax(1) - new.log_softmax(1))).sum(1).mean()

    def copy_after_update(learner, copies):
        def hook(**_):
            copies.append(copy.deepcopy(learner.module[MODULE]))

        learner.after_gradient_based_update = hook

    assert 10 * run(1.0) < run(0.0)


def test_every_step_is_used_once_an_epoch_and_phases_come_on_time(build):
    phasic = PhasicCallback.of(
        iterations_per_phase=2, epochs=3, minibatch_size=5, cooldown=1, max_phases=2
    )
    config = tiny("PPO", phasic, episodes=[(3, 1.0), (1, 0.0), (9, 2.0)])
    config.env_runners(batch_mode="complete_episodes").rl_module(model_config=SHARED)
    algorithm = build(config)
    seen, batches, phases = inputs_of(learner_module(algorithm)), [], []
    update = algorithm.learner_group.update

    def keeping(*, episodes, **kwargs):
        batches.append(played(episodes))
        return update(episodes=episodes, **kwargs)

    algorithm.learner_group.update = keeping
    for _ in range(8):
        seen["phase"].clear()
        result = algorithm.train()
        phases.append(result["vecprep"]["phases"])
        assert math.isnan(result["learners"][MODULE]["clone_loss"]) == (not seen["phase"])
        if seen["phase"]:
            assert max(map(len, seen["phase"])) <= 5
            epochs = np.split(np.concatenate(seen["phase"]), 3)
            assert all(as_set(epoch) == as_set(np.concatenate(batches[-2:])) for epoch in epochs)
            assert not np.array_equal(epochs[0], epochs[1])
    assert phases == [0, 1, 1, 1, 2, 2, 2, 2]
    assert len(batches[0]) != len(batches[1])
    assert on_learner(algorithm, lambda learner: learner.vecprep_phase.buffers) == {}


@pytest.mark.parametrize("step", [1, -1])
def test_only_the_phase_sees_its_transform_and_it_keeps_clean_frames(build, step):
    callbacks = (
        PhasicCallback.of(iterations_per_phase=2, epochs=2, transform=Cutout(2, 2, color=0)),
        AugmentCallback.of(torch.neg, consistency=False),
    )
    algorithm = build(tiny("PPO", *callbacks[::step], space=FRAMES).rl_module(model_config=CNN))
    seen, acted_on = inputs_of(learner_module(algorithm)), inputs_of(algorithm.get_module())
    algorithm.train()
    algorithm.train()
    assert np.concatenate(seen["ppo"]).all()
    assert np.concatenate([*seen["clean"], *acted_on["clean"]]).min() >= 1
    assert (np.concatenate(seen["phase"]).min((1, 2, 3)) == 0).all()


@pytest.mark.parametrize("step", [1, -1])
def test_with_normalised_values_the_targets_follow_the_statistics(build, tmp_path, step):
    callbacks = (
        PhasicCallback.of(iterations_per_phase=2, epochs=1),
        NormalizeCallback.of(rewards=False, values={"decay": None}),
        ScheduleCallback.of(lr=0),
        AdaptiveDiscountCallback.of(gamma=0.0, bounds=(0.0, 0.0)),
    )
    episodes = [(4, 100.0), (4, 300.0)] * 2 + [(4, 900.0)] * 4
    config = tiny("PPO", *callbacks[::step], episodes=episodes)
    algorithm = build(config)
    *_, weight, bias = learner_module(algorithm).vf.parameters()
    weight.data.zero_()
    bias.data.zero_()
    algorithm.train()
    np.testing.assert_allclose(np.sort(stored(algorithm)[1]), [100] * 8 + [300] * 8, 1e-5)
    saved = normalizer_from_checkpoint(algorithm.save_to_path(tmp_path), name="values")
    assert saved.stats.mean == pytest.approx(200)
    # The critic gives 0, and all 32 targets together have mean 0 and variance 1.
    assert algorithm.train()["learners"][MODULE]["auxiliary_value_loss"] == pytest.approx(0.5, 1e-4)
    assert normalizer_of(algorithm, name="values").stats.mean == pytest.approx(550)


def test_a_restore_in_mid_phase_gives_the_next_on_time_with_the_stored_batches(build, tmp_path):
    config = tiny("PPO", PhasicCallback.of(iterations_per_phase=3, epochs=1))
    algorithm = build(config.rl_module(model_config=SHARED))
    for _ in range(5):
        algorithm.train()
    obs, targets = stored(algorithm)
    algorithm.save_to_path(tmp_path)
    restored = build(Algorithm, tmp_path)
    algorithm.train()
    algorithm.train()
    algorithm.restore_from_path(tmp_path)
    for each in (restored, algorithm):
        np.testing.assert_array_equal(stored(each)[1], targets)
        seen = inputs_of(learner_module(each))
        assert each.train()["vecprep"]["phases"] == 2
        (clean,) = seen["clean"]
        assert len(clean) == 3 * BATCH
        np.testing.assert_array_equal(clean[: 2 * BATCH], obs)


def test_two_learners_with_unequal_batches_end_alike_and_take_over_from_one(build, tmp_path):
    phasic = PhasicCallback.of(iterations_per_phase=3, epochs=2, minibatch_size=1)
    config = tiny("PPO", phasic, NormalizeCallback.of(values=True)).training(lr=0.01)
    config.env_runners(rollout_fragment_length=15).rl_module(model_config=SHARED)
    config.reporting(min_sample_timesteps_per_iteration=0)
    alone = build(config.training(train_batch_size_per_learner=15, minibatch_size=7))
    alone.train()
    config.training(train_batch_size_per_learner=7).learners(num_learners=2)
    algorithm = build(config.experimental(_validate_config=False))
    algorithm.restore_from_path(alone.save_to_path(tmp_path / "one"))
    assert as_set(stored(algorithm)[0]) == as_set(stored(alone)[0])
    algorithm.train()
    alone.restore_from_path(algorithm.save_to_path(tmp_path / "two"))
    assert as_set(stored(algorithm)[0]) == as_set(stored(alone)[0])

    def on_both(function):
        return [result.get() for result in algorithm.learner_group.foreach_learner(function)]

    counts = on_both(lambda learner: learner.vecprep_phase.buffers[MODULE].value_targets.numel())
    assert sorted(counts) == [14, 16]
    assert algorithm.train()["learners"][MODULE]["clone_loss"] > 0
    first, second = on_both(lambda learner: learner.module[MODULE].get_state())
    np.testing.assert_equal(first, second)
    acting = algorithm.get_module().get_state()
    np.testing.assert_equal(acting, {name: first[name] for name in acting})


def test_each_trained_module_has_a_phase_and_remote_runners_get_the_weights(build):
    config = with_team(tiny("PPO", PhasicCallback.of(iterations_per_phase=2, epochs=1), runners=1))
    algorithm = build(config.multi_agent(policies_to_train=["left"]))
    before = weights(algorithm)
    algorithm.train()
    assert [len(stored(algorithm, name)[0]) for name in ("left", "right")] == [24, 0]
    assert algorithm.train()["learners"]["left"]["auxiliary_value_loss"] > 0
    after = weights(algorithm)
    assert all(np.array_equal(after[name], before[name]) for name in after if "right" in name)
    (acting,) = algorithm.env_runner_group.foreach_env_runner(
        lambda runner: runner.module["left"].get_state(), local_env_runner=False
    )
    trained = on_learner(algorithm, lambda learner: learner.module["left"].get_state())
    np.testing.assert_equal(acting, {name: trained[name] for name in acting})


def test_frames_are_stored_as_bytes_with_little_to_spare(build):
    config = tiny("PPO", PhasicCallback.of(iterations_per_phase=4))
    config.env_runners(rollout_fragment_length=4).rl_module(model_config=CNN)
    algorithm = build(procgen(config, "starpilot", num_envs=4))
    algorithm.train()
    algorithm.train()
    obs = on_learner(algorithm, lambda learner: learner.vecprep_phase.buffers[MODULE].obs)
    assert obs.dtype == torch.uint8
    assert obs.untyped_storage().nbytes() <= 1.1 * 4 * BATCH * 64 * 64 * 3


def test_what_cannot_work_is_refused(build):
    for options, message in [
        ({"epochs": 0}, "epochs must be at least 1"),
        ({"clone_weight": -1}, "clone_weight"),
        ({"transform": ToFloat()}, "ToFloat"),
        ({"transform": Crop}, "Crop"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            PhasicCallback.of(**options)
    for config, message in [
        (tiny("DQN", PhasicCallback), "PPO's critic, which this DQN lacks"),
        (tiny("PPO", PhasicCallback).training(use_critic=False), "use_critic=True"),
        (tiny("PPO", PhasicCallback).rl_module(model_config={"use_lstm": True}), "is recurrent"),
        (tiny("PPO", PhasicCallback.of(transform=Crop(1))), "cannot augment"),
    ]:
        with pytest.raises(ValueError, match=message):
            build(config)
    algorithm = build(tiny("PPO", PhasicCallback.of(iterations_per_phase=10**12)))
    with pytest.raises(MemoryError, match=r"\(256,000,000,000,000 bytes\).*iterations_per_phase"):
        algorithm.train()
