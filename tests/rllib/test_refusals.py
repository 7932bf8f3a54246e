"""What cannot work fails by the time the algorithm is built, and says what to do."""

import inspect

import gymnasium as gym
import pytest
import ray
import torch
from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.algorithms.ppo import PPO
from ray.rllib.algorithms.ppo.torch.ppo_torch_learner import PPOTorchLearner
from ray.rllib.callbacks.callbacks import RLlibCallback
from ray.rllib.connectors.env_to_module import MeanStdFilter
from ray.rllib.connectors.env_to_module.frame_stacking import FrameStackingEnvToModule

from tests.rllib.support import IMAGE, tiny, with_team, with_two_agents
from tests.test_public_classes import arguments_of
from vecprep.augment import Compose, Crop, ToFloat
from vecprep.rllib import (
    AdaptiveDiscountCallback,
    AugmentCallback,
    NormalizeCallback,
    ScheduleCallback,
    _ray,
)
from vecprep.rllib._discount import DiscountOptions
from vecprep.rllib._normalize import ObservationOptions, RewardWrapperOptions
from vecprep.schedules import AdaptiveDiscount, Linear, Piecewise
from vecprep.stats import Normalizer, RewardNormalizer
from vecprep.wrappers import NormalizeObservation, NormalizeReward

schedule, adapt, normalize = ScheduleCallback.of, AdaptiveDiscountCallback.of, NormalizeCallback.of
RLLIB_SCHEDULE = [[0, 0.01], [100, 0.0]]


def evaluating(config, **overrides):
    return config.evaluation(evaluation_interval=1, evaluation_config=overrides)


def old_stack(callback):
    config = tiny("PPO").callbacks(callback)
    return config.api_stack(
        enable_rl_module_and_learner=False, enable_env_runner_and_connector_v2=False
    )


REFUSED = {
    "DQN does not use clip_param.*DQN has lr, gamma": tiny("DQN", schedule(clip_param=0.1)),
    "APPO does not use lambda_": tiny("APPO", schedule(lambda_=0.9)),
    "IMPALA does not use clip_param": tiny("IMPALA", schedule(clip_param=0.1)),
    "SAC does not use entropy_coeff": tiny("SAC", schedule(entropy_coeff=0.1)),
    "PPO does not use actor_lr": tiny("PPO", schedule(actor_lr=0.1)),
    "gamma at step 0 must be .* at most 1, got 1.5": tiny("PPO", schedule(gamma=1.5)),
    "schedule for lr must be .* at least 0, got -1": tiny("PPO", schedule(lr=Linear(1, -1, 1e9))),
    "schedule for lambda_ must be .* got 2": tiny(
        "PPO", schedule(lambda_=Piecewise([(0, 1), (10.5, 2), (11, 1)]))
    ),
    "clip_param at step 0 must be finite": tiny("PPO", schedule(clip_param=lambda _: torch.nan)),
    "momentum must be": tiny("PPO", adapt(momentum=2)),
    "gamma must lie within bounds": tiny("PPO", adapt()).training(gamma=1.0),
    "ignore config.lr=0.02.*relative=True": tiny("PPO", schedule(lr=0.01)).training(lr=0.02),
    "ignore config.critic_lr=0.02": tiny("SAC", schedule(lr=0.01)).training(critic_lr=0.02),
    "ignore config.gamma=0.5.*relative=True": tiny("PPO", adapt(gamma=0.9)).training(gamma=0.5),
    "gamma is driven twice, by ScheduleCallback and by Adaptive": tiny(
        "PPO", schedule(gamma=0.9), adapt()
    ),
    "gamma is driven twice, by AdaptiveDiscountCallback": tiny("PPO", adapt(), adapt()),
    "SAC's lr drives all three": tiny("SAC", schedule(lr=0.1, critic_lr=0.1)),
    "config.lr is already a schedule": tiny("PPO", schedule(lr=0.1)).training(lr=RLLIB_SCHEDULE),
    "config.actor_lr is already": tiny("SAC", schedule(lr=0.1)).training(actor_lr=RLLIB_SCHEDULE),
    "config.entropy_coeff is already": tiny("IMPALA", schedule(entropy_coeff=0)).training(
        entropy_coeff=RLLIB_SCHEDULE
    ),
    "_torch_lr_scheduler_classes already": tiny("PPO", schedule(lr=0.1)).experimental(
        _torch_lr_scheduler_classes=[torch.optim.lr_scheduler.ConstantLR]
    ),
    "module 'left' has a lr of its own": with_two_agents(tiny("PPO", schedule(lr=0))).multi_agent(
        algorithm_config_overrides_per_module={"left": {"lr": 0.1}}
    ),
    "learner has none": tiny("PPO", adapt()).learners(
        add_default_connectors_to_learner_pipeline=False
    ),
    "num_aggregator_actors_per_learner=0": tiny("PPO", adapt()).learners(
        num_aggregator_actors_per_learner=1
    ),
    "need RLlib's new API stack": old_stack(NormalizeCallback),
    "lists NormalizeCallback twice": tiny("PPO", normalize(), normalize(rewards=False)),
    "'late' and 'early' share module 'left'.*separate modules": with_team(
        tiny("PPO", normalize()), early={"space": gym.spaces.Box(0, 1, (5,))}
    ),
    "targets of PPO's critic, which this APPO lacks": tiny("APPO", normalize(values=True)),
    "which this PPO lacks": tiny("PPO", normalize(values=True)).training(use_critic=False),
    "PPO has no replay buffer": tiny("PPO", normalize(on_replay=True)),
    "only after MeanStdFilter.*on_replay=False": tiny("DQN", normalize()).env_runners(
        env_to_module_connector=lambda *_: MeanStdFilter()
    ),
    "only after _?FrameStacking": tiny(
        "DQN", normalize(on_replay=True), space=gym.spaces.Box(0, 1, (1,))
    ).env_runners(env_to_module_connector=lambda *_: FrameStackingEnvToModule(num_frames=2)),
    "consistency is for PPO, APPO and IMPALA": tiny(
        "DQN", AugmentCallback.of(Crop(1), consistency=0.1)
    ),
    "PPO does not use tau": tiny("PPO", schedule(tau=0.1)),
    "DQN does not use vf_loss_coeff": tiny("DQN", schedule(vf_loss_coeff=0.1)),
    "grad_clip at step 0 must be finite and above 0": tiny("PPO", schedule(grad_clip=0)),
    "multiplies config.grad_clip, which is None": tiny("PPO", schedule(relative=True, grad_clip=2)),
    "times the config's 0.99, must be .* at most 1": tiny(
        "PPO", schedule(relative=True, gamma=Linear(1, 2, 1e9))
    ),
    "no entry has the key 'camera'": tiny(
        "PPO", normalize(observations={"keys": "camera"}), runners=1
    ),
    "clip must be": tiny("PPO", normalize(rewards={"clip": -1})),
    "keep it among evaluation_config's": evaluating(
        tiny("PPO", normalize()), callbacks=RLlibCallback
    ),
    "observations of one shape": evaluating(
        tiny("PPO", normalize()), env_config={"space": gym.spaces.Box(0, 1, (5,))}
    ),
    "advantages inside the loss": tiny(
        "APPO", AugmentCallback.of(Crop(1), consistency=False), space=IMAGE
    ),
    "cannot augment Box": tiny("PPO", AugmentCallback.of(Crop(1))),
    "keeps the size": tiny("PPO", AugmentCallback.of(Crop(0, size=8)), space=IMAGE),
}


@pytest.mark.parametrize("message", REFUSED)
def test_building_fails(build, message):
    with pytest.raises(ValueError, match=message):
        build(REFUSED[message])


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: schedule(learning_rate=0.1), TypeError, "drives lr, gamma.*relative"),
        (lambda: schedule(lr=RLLIB_SCHEDULE), TypeError, r"pass Piecewise\("),
        (lambda: schedule(lr="fast"), TypeError, "must be a number"),
        (schedule, ValueError, "nothing to drive"),
        (lambda: adapt(window=0), ValueError, "window must be at least 1"),
        (lambda: adapt(quantile=80), ValueError, "quantile must be"),
        (lambda: normalize(rewards="yes"), TypeError, "True, False or a dict"),
        (lambda: normalize(observations=False, rewards=False), ValueError, "nothing is norm"),
        (lambda: normalize(rewards={"per_env": True}), ValueError, "share one scale"),
        (
            lambda: adapt(horizon_multipler=3),
            TypeError,
            "'horizon_multipler'; it has window, quantile, best_only, gamma",
        ),
        (lambda: normalize(observations={"clp": 3}), TypeError, "no option 'clp'; it has clip"),
        (lambda: normalize(rewards={"keys": "a"}), TypeError, "rewards has no option 'keys'"),
        (lambda: normalize(values={"decai": 0.9}), TypeError, "values has no option 'decai'"),
        (lambda: normalize(values={"min_var": 0}), ValueError, "min_var must be"),
        (lambda: normalize(on_replay="yes"), TypeError, "on_replay must be True or False"),
        (lambda: schedule(relative=1, lr=1), TypeError, "relative must be True or False"),
        (lambda: AugmentCallback.of(Crop(1), consistency=-1), ValueError, "consistency must be"),
        (lambda: AugmentCallback.of(Crop), TypeError, "needs a transform"),
        (lambda: AugmentCallback.of(Compose(Crop(), ToFloat())), ValueError, "scale the frames"),
    ],
)
def test_a_wrong_argument_fails_at_once(make, error, message):
    with pytest.raises(error, match=message):
        make()


def test_an_algorithm_of_another_family_is_refused():
    class Homemade(Algorithm):
        get_default_config = PPO.get_default_config

    with pytest.raises(ValueError, match=r"work with online PPO, .* got Homemade"):
        Homemade(tiny("PPO", schedule(lr=0)))


class FutureLearner(PPOTorchLearner):
    def build(self):
        super().build()
        del self.entropy_coeff_schedulers_per_module


@pytest.mark.parametrize("learners", [0, 1], ids=["local", "remote"])
def test_a_missing_hook_names_the_supported_versions(build, learners):
    config = tiny("PPO", schedule(entropy_coeff=0.1))
    config.learners(num_learners=learners, learner_class=FutureLearner)
    with pytest.raises(RuntimeError, match=r"lacks \w+.entropy_coeff.*ray\[rllib\]>=2.55"):
        build(config)


def test_a_missing_event_or_class_names_the_supported_versions(build, monkeypatch):
    with pytest.raises(ImportError, match=r"lacks ray.rllib.gone.Away.*ray\[rllib\]>=2.55"):
        _ray._import("rllib.gone", "Away")
    monkeypatch.delattr(RLlibCallback, "on_evaluate_start")
    with pytest.raises(RuntimeError, match=r"lacks RLlibCallback.on_evaluate_start"):
        build(tiny("PPO", normalize()))


def test_observations_with_nothing_to_normalise_say_what_to_pass(build):
    config = tiny("PPO", normalize()).environment("FrozenLake-v1")
    with pytest.raises(TypeError, match=r"Discrete\(16\): pass .*observations=False"):
        build(config)


def test_a_newer_ray_gets_one_warning(build, monkeypatch):
    monkeypatch.setattr(ray, "__version__", "2.100.0")
    with pytest.warns(UserWarning, match="Ray 2.100.0 is newer than 2.61") as caught:
        build(tiny("PPO", normalize(), schedule(lr=0), adapt()))
    assert sum("is newer" in str(warning.message) for warning in caught) == 1


def test_every_option_of_the_wrappers_is_known():
    for known, *owners in [
        (ObservationOptions, NormalizeObservation, Normalizer),
        (RewardWrapperOptions, NormalizeReward, RewardNormalizer),
        (DiscountOptions, AdaptiveDiscount),
    ]:
        parameters = [
            p for owner in owners for p in inspect.signature(owner.__init__).parameters.values()
        ]
        names = {each.name for each in parameters if each.kind is not each.VAR_KEYWORD}
        assert names - {"self", "env", "num_envs"} == known.__annotations__.keys()


@pytest.mark.parametrize(
    "kind",
    [schedule(lr=0.1), adapt(), normalize(), AugmentCallback.of(Crop(1))],
    ids=lambda kind: kind.__name__,
)
def test_assigning_an_option_raises(kind):
    names = arguments_of(kind.__base__)
    assert len(names) >= 3
    for name in names:
        with pytest.raises(AttributeError, match=f"has no {name}: pass it to {kind.__name__}.of"):
            setattr(kind(), name, 1)


@pytest.mark.parametrize(
    ("base", "args"), [(NormalizeCallback, ()), (AugmentCallback, (Crop(1),))], ids=["norm", "aug"]
)
def test_a_subclass_gets_every_argument_of_of(base, args):
    class Own(base):
        def __init__(self, *args, **options):
            super().__init__(*args, **options)
            self.count = len(args) + len(options)

    assert Own.of(*args)().count == len(arguments_of(base))
