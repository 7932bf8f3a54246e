import gymnasium as gym
import numpy as np
import pytest
import torch
from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.algorithms.sac.sac_catalog import SACCatalog
from ray.rllib.core.rl_module.rl_module import RLModuleSpec

from tests.rllib.support import (
    IMAGE,
    MODULE,
    batch_of,
    loss_of,
    on_learner,
    spy_on_batches,
    tiny,
    with_two_agents,
)
from vecprep.augment import Cutout
from vecprep.rllib import AugmentCallback
from vecprep.rllib._augment import AugmentBatch

NETWORK = {"conv_filters": [[4, 3, 2]], "head_fcnet_hiddens": [8], "fcnet_hiddens": [8]}


def blackout(seed=0):
    return AugmentCallback.of(Cutout(3, 3, color=0, seed=seed))


def on_images(family, *callbacks):
    return tiny(family, *callbacks, space=IMAGE).rl_module(model_config=NETWORK)


def boxes(clean, augmented):
    """Check that each image has one 3 x 3 box blacked out and is otherwise as it was."""
    hidden = (augmented == 0).all(dim=-1)
    assert (hidden.sum(dim=(1, 2)) == 9).all()
    assert torch.equal(augmented[~hidden], clean[~hidden])
    assert len(hidden.unique(dim=0)) > len(hidden) // 2
    return hidden


@pytest.mark.parametrize("learners", [0, 1], ids=["local", "remote"])
def test_ppo_trains_on_augmented_frames_with_advantages_from_clean_ones(build, learners):
    plain = build(on_images("PPO"))
    augmenting = build(on_images("PPO", blackout()).learners(num_learners=learners))
    augmenting.learner_group.set_weights(plain.learner_group.get_weights())
    episodes = augmenting.env_runner.sample()
    assert min(episode.get_observations().min() for episode in episodes) > 0
    clean, augmented = (
        on_learner(algorithm, lambda learner: dict(batch_of(learner, episodes)[MODULE]))
        for algorithm in (plain, augmenting)
    )
    boxes(clean["obs"], augmented["obs"])
    for column in ("advantages", "value_targets"):
        torch.testing.assert_close(augmented[column], clean[column])
    losses = [on_learner(each, lambda x: loss_of(x, episodes)) for each in (plain, augmenting)]
    assert losses[0] != pytest.approx(losses[1])
    assert np.isfinite(augmenting.train()["learners"][MODULE]["total_loss"])


class FlatteningCatalog(SACCatalog):
    """RLlib's SAC has no network for images."""

    def __init__(self, observation_space, **kwargs):
        super().__init__(gym.spaces.flatten_space(observation_space), **kwargs)

    def build_encoder(self, framework):
        return self.flattening(super().build_encoder(framework))

    def build_qf_encoder(self, framework):
        return self.flattening(super().build_qf_encoder(framework))

    @staticmethod
    def flattening(encoder):
        encoder.register_forward_pre_hook(lambda _, x: {"obs": x[0]["obs"].flatten(1) / 255})
        return encoder


@pytest.mark.parametrize("family", ["DQN", "SAC"])
def test_obs_and_next_obs_share_a_draw_and_the_replay_stays_clean(build, family):
    config = on_images(family, blackout())
    if family == "SAC":
        config.environment(env_config={"actions": gym.spaces.Discrete(2)})
        config.rl_module(rl_module_spec=RLModuleSpec(catalog_class=FlatteningCatalog))
    algorithm = build(config)
    before, after = spy_on_batches(algorithm, -1), spy_on_batches(algorithm)
    for _ in range(2):
        algorithm.train()
    clean, augmented = before.seen[MODULE], after.seen[MODULE]
    assert clean["obs"].min() > 0
    assert torch.equal(*(boxes(clean[key], augmented[key]) for key in ("obs", "new_obs")))


def test_every_agents_module_is_augmented(build):
    algorithm = build(with_two_agents(on_images("PPO", blackout())))
    before, after = spy_on_batches(algorithm, -1), spy_on_batches(algorithm)
    algorithm.train()
    for module in ("left", "right"):
        boxes(before.seen[module]["obs"], after.seen[module]["obs"])


def test_a_seed_repeats_a_run_and_a_restore_carries_the_draws_on(build, tmp_path):
    def next_boxes(algorithm):
        spy = spy_on_batches(algorithm)
        algorithm.train()
        return (spy.seen[MODULE]["obs"] == 0).numpy()

    first = build(on_images("PPO", blackout()))
    start = next_boxes(first)
    restored = build(Algorithm, first.save_to_path(tmp_path))
    following = next_boxes(first)
    assert not np.array_equal(start, following)
    np.testing.assert_array_equal(next_boxes(restored), following)
    np.testing.assert_array_equal(next_boxes(build(on_images("PPO", blackout()))), start)
    assert not np.array_equal(next_boxes(build(on_images("PPO", blackout(seed=1)))), start)


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_only_the_chosen_keys_change_and_on_their_device(device):
    obs = {name: torch.ones(8, 10, 10, 3, device=device) for name in ("camera", "map")}
    connector = AugmentBatch(Cutout(3, 3, color=0, seed=0), ("camera",), "name")
    result = connector(batch={MODULE: {"obs": obs, "new_obs": obs}})[MODULE]
    for column in ("obs", "new_obs"):
        assert result[column]["map"] is obs["map"]
        assert result[column]["camera"].device.type == device
        if device == "cpu":
            boxes(obs["camera"], result[column]["camera"])
