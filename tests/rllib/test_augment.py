import gymnasium as gym
import numpy as np
import pytest
import torch
from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.algorithms.sac.sac_catalog import SACCatalog
from ray.rllib.core.rl_module.rl_module import RLModuleSpec

from tests.rllib.support import (
    BATCH,
    IMAGE,
    MODULE,
    batch_of,
    loss_of,
    on_learner,
    spy_on_batches,
    tiny,
    with_two_agents,
)
from vecprep.augment import ColorJitter, Crop, Cutout
from vecprep.rllib import AugmentCallback, NormalizeCallback
from vecprep.rllib._augment import AugmentBatch

NETWORK = {"conv_filters": [[4, 3, 2]], "head_fcnet_hiddens": [8], "fcnet_hiddens": [8]}


def blackout(seed=0):
    return AugmentCallback.of(Cutout(3, 3, color=0, seed=seed), consistency=False)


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
    connector = AugmentBatch(Cutout(3, 3, color=0, seed=0), ("camera",))
    result = connector(batch={MODULE: {"obs": obs, "new_obs": obs}})[MODULE]
    for column in ("obs", "new_obs"):
        assert result[column]["map"] is obs["map"]
        assert result[column]["camera"].device.type == device
        if device == "cpu":
            boxes(obs["camera"], result[column]["camera"])


def darken(images):
    return images.mul(0.5)  # a method of tensors alone


def test_a_plain_function_gets_the_batch_as_tensors(build):
    algorithm = build(on_images("DQN", AugmentCallback.of(darken)))
    before, after = spy_on_batches(algorithm, -1), spy_on_batches(algorithm)
    algorithm.train()
    for column in ("obs", "new_obs"):
        assert torch.equal(after.seen[MODULE][column], before.seen[MODULE][column] / 2)
    with pytest.raises(ValueError, match=r"cannot augment Box.*shape"):
        build(on_images("DQN", AugmentCallback.of(lambda images: images[:, 1:])))


def test_seeded_draws_are_those_of_the_release(build):
    """0.1.0 seeded each learner with the transform's state, the step and the learner's index."""
    algorithm = build(on_images("PPO", blackout(seed=7)))
    before, after = spy_on_batches(algorithm, -1), spy_on_batches(algorithm)
    for steps in (0, BATCH):
        algorithm.train()
        same = Cutout(3, 3, color=0, seed=7)
        state = same.state_dict()
        start = np.random.SeedSequence([state["random"], steps, 0]).generate_state(1, np.uint64)
        same.load_state_dict(state | {"random": int(start[0])})
        assert torch.equal(after.seen[MODULE]["obs"], same(before.seen[MODULE]["obs"]))


@pytest.mark.parametrize(
    ("family", "given", "weight"), [("PPO", 3.0, 3), ("APPO", None, 0.1), ("IMPALA", None, 0.1)]
)
def test_consistency_adds_its_term_to_the_loss_on_clean_frames(build, family, given, weight):
    space = gym.spaces.Box(0, 9, IMAGE.shape)
    plain, steady = (
        build(on_images(family, *callbacks).environment(env_config={"space": space}))
        for callbacks in ([], [AugmentCallback.of(darken, consistency=given)])
    )
    steady.learner_group.set_weights(plain.learner_group.get_weights())
    episodes = plain.env_runner.sample()

    def by_hand(learner):
        batch, module = batch_of(learner, episodes)[MODULE], learner.module[MODULE]
        clean, dark = ({"obs": batch["obs"][batch["loss_mask"]] * scale} for scale in (1, 0.5))
        p, q = (
            module.forward_train(each)["action_dist_inputs"].softmax(-1) for each in (clean, dark)
        )
        p, target = p.detach(), module.compute_values(clean).detach()
        term = (
            (p * (p / q).log()).sum(-1) + (module.compute_values(dark) - target) ** 2 / 2
        ).mean()
        return term.item(), gradient(term, module)

    def total(learner):
        batch = batch_of(learner, episodes)
        loss = learner.compute_losses(fwd_out=learner.module.forward_train(batch), batch=batch)
        return loss[MODULE].item(), gradient(loss[MODULE], learner.module[MODULE])

    def gradient(loss, module):
        parameters = [each for name, each in module.named_parameters() if "old" not in name]
        parts = torch.autograd.grad(loss, parameters, materialize_grads=True)
        return torch.cat([part.flatten() for part in parts])

    term, pull = on_learner(plain, by_hand)
    (without, before), (having, after) = on_learner(plain, total), on_learner(steady, total)
    assert term > 1e-4
    assert having - without == pytest.approx(weight * term, rel=1e-2)
    torch.testing.assert_close(after - before, weight * pull, atol=weight / 3e4, rtol=1e-3)
    results = [steady.train().get("learners", {}).get(MODULE, {}) for _ in range(3)]
    assert results[-1]["consistency_loss"] > 0


def test_by_default_the_ratio_is_1_before_the_first_update(build):
    def ratios(learner):
        batch = batch_of(learner, episodes)[MODULE]
        logits = learner.module[MODULE].forward_train(batch)["action_dist_inputs"]
        logp = torch.distributions.Categorical(logits=logits).log_prob(batch["actions"])
        return (logp - batch["action_logp"]).exp()[batch["loss_mask"]].detach().numpy()

    errors = []
    for consistency in (None, False):
        algorithm = build(toy_task(consistency))
        episodes = algorithm.env_runner.sample()
        errors.append(np.abs(on_learner(algorithm, ratios) - 1).max())
    assert errors[0] < 1e-6  # the rounding of float32
    assert errors[1] > 1e-3


class Corner(gym.Env):
    """Pays for naming the side of an 8 x 8 frame whose edge is lit, which a crop can hide."""

    observation_space = gym.spaces.Box(0, 1, (8, 8, 1))
    action_space = gym.spaces.Discrete(2)

    def __init__(self, config):
        pass

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self.show(), {}

    def step(self, action):
        self.steps += 1
        reward = float(action == self.side)
        return self.show(), reward, self.steps == 16, False, {}

    def show(self):
        self.side, frame = self.np_random.integers(2), np.zeros((8, 8, 1), np.float32)
        frame[:, -self.side] = 1
        return frame


def toy_task(consistency):
    callback = AugmentCallback.of(Crop(2, channel_axis=-1, seed=0), consistency=consistency)
    config = on_images("PPO", callback).environment(Corner)
    config.env_runners(num_envs_per_env_runner=8, rollout_fragment_length=16)
    config.training(train_batch_size_per_learner=128, minibatch_size=64, num_epochs=2, gamma=0.0)
    return config.training(lr=0.01, use_kl_loss=True)


def test_by_default_the_kl_coefficient_stays_bounded(build):
    biased, steady = build(toy_task(False)), build(toy_task(None))
    results = [[algorithm.train() for _ in range(25)] for algorithm in (biased, steady)]
    grows, stays = ([each["learners"][MODULE]["curr_kl_coeff"] for each in run] for run in results)
    assert max(stays) < 5 < 50 < grows[-1]
    assert results[1][-1]["env_runners"]["episode_return_mean"] > 14  # of 16; 8 by chance


def test_colours_beside_normalised_frames_refuse_to_train(build):
    jitter, by_channel = AugmentCallback.of(ColorJitter()), {"channel_axis": -1}
    mistaken = build(on_images("APPO", jitter, NormalizeCallback.of(observations=by_channel)))
    with pytest.raises(ValueError, match=r"ColorJitter.* from 0 to 1, but .*NormalizeCallback"):
        mistaken.train()
    build(on_images("PPO", blackout(), NormalizeCallback.of(observations=by_channel))).train()
    for family, options in ("PPO", {"observations": False}), ("DQN", {}):
        unit = gym.spaces.Box(0, 1, IMAGE.shape)
        config = tiny(family, jitter, NormalizeCallback.of(**options), space=unit)
        build(config.rl_module(model_config=NETWORK)).train()


@pytest.mark.parametrize(("low", "high"), [(0, 1), (0, 255), (-np.inf, np.inf)])
def test_colours_of_floats_need_bounds_of_0_and_1(low, high):
    space = gym.spaces.Box(low, high, (8, 8, 3))
    assert bool(AugmentBatch(ColorJitter(), None).try_on(MODULE, space, "cpu")) == (high > 1)
