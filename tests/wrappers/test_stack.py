import copy
import warnings
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict
from gymnasium.vector import SyncVectorEnv, VectorWrapper
from gymnasium.wrappers import vector

import vecprep
from testing.scripted_env import BOX, Scripted, run, scripted
from vecprep.augment import ColorJitter, Compose, Crop, Flip, Grayscale
from vecprep.envs._qt import import_envpool
from vecprep.replay import ReplayBuffer, RolloutBuffer
from vecprep.wrappers import (
    AugmentObservation,
    FrameStack,
    NormalizeObservation,
    NormalizeReward,
    RecordTransitions,
)

SPACE = Dict(image=Box(0, 255, (6, 6, 3), np.uint8), state=BOX)
OBSERVATIONS, REWARDS, EPISODES = (
    NormalizeObservation,
    NormalizeReward,
    vector.RecordEpisodeStatistics,
)
FRAMES = partial(FrameStack, size=2)


def augment(transform, **options):
    return partial(AugmentObservation, transform=transform, **options)


def replay(envs):
    return RecordTransitions(envs, ReplayBuffer(2, 9))


def rollout(envs):
    return RecordTransitions(envs, RolloutBuffer(2, 9))


def build(*wrappers, space=SPACE):
    """Wrap two envs, from the inside out."""
    envs = scripted([3, 4], space=space)
    for wrap in wrappers:
        envs = wrap(envs)
    return envs


class Forwarding:
    """Holds its env as skrl's and TorchRL's wrappers do."""

    def __init__(self, env):
        self._env = env

    def __getattr__(self, name):
        return getattr(self._env, name)


@pytest.mark.parametrize(
    "wrappers",
    [
        [OBSERVATIONS, REWARDS],
        [REWARDS, OBSERVATIONS, Forwarding],
        [OBSERVATIONS, VectorWrapper, REWARDS, vector.DictInfoToList],
    ],
)
def test_the_normalizer_is_found_wherever_it_is(wrappers):
    normalizer = vecprep.Normalizer()
    own = partial(OBSERVATIONS, normalizer=normalizer)
    envs = build(*(own if wrap is OBSERVATIONS else wrap for wrap in wrappers))
    assert vecprep.normalizer_of(envs) is normalizer


def test_a_stack_without_one_normalizer():
    with pytest.raises(ValueError, match=r"\(NormalizeReward, SyncVectorEnv\) has no"):
        vecprep.normalizer_of(build(REWARDS))
    with pytest.raises(ValueError, match="has 2 normalisers"):
        vecprep.normalizer_of(build(*(partial(OBSERVATIONS, keys=key) for key in SPACE)))
    with pytest.raises(TypeError, match="takes an env"):
        vecprep.normalizer_of(vecprep.Normalizer())


def test_one_switch_for_the_whole_stack_leaves_sharers_learning():
    training = build(OBSERVATIONS, REWARDS)
    normalizer = vecprep.normalizer_of(training)
    shared = partial(OBSERVATIONS, normalizer=normalizer)
    envs = build(replay, augment(Flip(p=1.0)), shared, VectorWrapper, REWARDS, VectorWrapper)
    vecprep.set_training(envs, False)
    image = run(envs, 2)[-1][0]["image"][0]
    assert (normalizer.stats["image"].count, envs.env.return_rms.count) == (0, 0)
    np.testing.assert_array_equal(
        image, envs.unwrapped.envs[0].observations[-1]["image"].clip(0, 10)
    )
    run(training, 2)
    assert normalizer.stats["image"].count == 6
    vecprep.set_training(envs, True)
    run(envs, 2)
    assert (normalizer.stats["image"].count, envs.env.return_rms.count) == (12, 4)
    assert envs.env.env.env.env.enabled


def test_the_switch_reaches_gymnasiums_wrappers_and_checks_its_arguments():
    envs = build(vector.NormalizeObservation, REWARDS, space=BOX)
    vecprep.set_training(envs, False)
    assert not envs.env.update_running_mean
    with pytest.raises(TypeError, match="True or False"):
        vecprep.set_training(envs, "eval")
    with pytest.raises(TypeError, match="takes an env"):
        vecprep.set_training(vecprep.Normalizer(), False)


ONE_BUFFER = partial(RecordTransitions, buffer=ReplayBuffer(2, 9))
MISTAKES = {
    "colours after normalising": ([OBSERVATIONS, augment(ColorJitter())], "changes colours"),
    "those in a Compose": ([OBSERVATIONS, augment(Compose(Flip(), ColorJitter()))], "colours"),
    "observations twice": ([OBSERVATIONS, REWARDS, partial(OBSERVATIONS, keys="state")], "twice"),
    "rewards twice": ([REWARDS, OBSERVATIONS, REWARDS], "twice"),
    "Gymnasium's as well": ([vector.NormalizeReward, REWARDS], r"gymnasium\..*twice"),
    "replay of scaled rewards": ([REWARDS, VectorWrapper, replay], "go stale"),
    "rollout of raw observations": ([rollout, OBSERVATIONS], "outermost"),
    "rollout of single frames": ([rollout, FRAMES], "outermost"),
    "one buffer twice": ([ONE_BUFFER, ONE_BUFFER], "every step twice"),
    "scaled returns": ([REWARDS, EPISODES, OBSERVATIONS], "reports scaled returns"),
    "frames moved apart": ([augment(Compose(Crop(1))), FRAMES], "looks like motion"),
    "stacks of stacks": ([FRAMES, FRAMES], "stacks frames already"),
    "two modes": ([REWARDS, partial(FRAMES, autoreset_mode="SameStep")], "innermost wrapper"),
}
FINE = {
    "the manual's": [
        EPISODES,
        replay,
        FRAMES,
        augment(ColorJitter()),
        OBSERVATIONS,
        REWARDS,
        rollout,
    ],
    "replay of stacks": [FRAMES, replay],
    "two buffers": [replay, replay],
    "moves after normalising": [OBSERVATIONS, augment(Crop(1))],
    "colours of a raw entry": [partial(OBSERVATIONS, keys="state"), augment(ColorJitter())],
    "each entry its own": [partial(OBSERVATIONS, keys=key) for key in SPACE],
    "one crop an episode": [augment(Crop(1), redraw="episode"), FRAMES],
    "grey frames": [augment(Grayscale(p=1.0)), FRAMES],
    "normalised frames": [OBSERVATIONS, FRAMES],
}


@pytest.mark.parametrize(("wrappers", "message"), MISTAKES.values(), ids=MISTAKES)
def test_a_mistaken_stack_gets_one_warning(wrappers, message):
    with pytest.warns(UserWarning, match=message) as caught:
        envs = build(*wrappers)
    assert [warning.filename for warning in caught] == [__file__]
    with warnings.catch_warnings(action="error"):
        copy.deepcopy(envs)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("wrappers", FINE.values(), ids=FINE)
def test_a_sound_stack_gets_none(wrappers):
    envs = build(*wrappers)
    assert run(envs, 5)[-1][0] in envs.observation_space


@pytest.mark.parametrize(
    ("single", "wrap"),
    [
        (gym.wrappers.NormalizeObservation, OBSERVATIONS),
        (gym.wrappers.NormalizeReward, REWARDS),
        (partial(gym.wrappers.FrameStackObservation, stack_size=2), FRAMES),
    ],
)
def test_a_wrapper_that_was_left_around_each_single_env(single, wrap):
    with pytest.warns(UserWarning, match="Keep one"):
        wrap(SyncVectorEnv([lambda: single(Scripted(2))]))


@pytest.mark.slow
def test_atari_that_is_stacked_already():
    from ale_py.vector_env import AtariVectorEnv

    for env in AtariVectorEnv("pong", 1), import_envpool().make_gymnasium("Pong-v5", num_envs=1):
        with pytest.warns(UserWarning, match="stacks frames already"):
            FRAMES(env)


@pytest.mark.filterwarnings("error")
def test_a_mode_that_is_given_once_holds_for_the_stack():
    envs = build(partial(REWARDS, autoreset_mode="Disabled"), VectorWrapper, OBSERVATIONS)
    assert envs.metadata["autoreset_mode"].name == "DISABLED"
