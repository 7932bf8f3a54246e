import copy
from contextlib import nullcontext
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorWrapper
from gymnasium.wrappers import vector

import vecprep
from testing.scripted_env import BOX, Scripted, run, scripted
from vecprep.augment import (
    ColorJitter,
    Compose,
    Crop,
    Cutout,
    Flip,
    Grayscale,
    Intensity,
    RandomConv,
    ToFloat,
)
from vecprep.envs._qt import import_envpool
from vecprep.replay import ReplayBuffer, RolloutBuffer
from vecprep.wrappers import (
    AugmentObservation,
    ClipReward,
    FlattenObservation,
    FrameStack,
    GrayscaleObservation,
    NormalizeObservation,
    NormalizeReward,
    RecordEpisodeStatistics,
    RecordTransitions,
    ResizeObservation,
    TransformObservation,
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
    run(training, 2)
    image = run(envs, 2)[-1][0]["image"][0]
    assert (normalizer.stats["image"].count, envs.env.return_rms.count) == (6, 0)
    unflipped = normalizer.normalize(envs.unwrapped.envs[0].observations[-1])["image"]
    np.testing.assert_allclose(image, unflipped, atol=1e-6)
    vecprep.set_training(envs, True)
    run(envs, 2)
    assert (normalizer.stats["image"].count, envs.env.return_rms.count) == (12, 4)
    assert envs.env.env.env.env.enabled


def test_a_state_saved_in_evaluation_augments_when_loaded():
    saved, resumed = (build(augment(Flip())) for _ in range(2))
    vecprep.set_training(saved, False)
    vecprep.load_state_dict(resumed, vecprep.state_dict(saved))
    assert resumed.enabled


def test_the_switch_reaches_gymnasiums_wrappers_and_checks_its_arguments():
    envs = build(vector.NormalizeObservation, REWARDS, space=BOX)
    vecprep.set_training(envs, False)
    assert not envs.env.update_running_mean
    with pytest.raises(TypeError, match="True or False"):
        vecprep.set_training(envs, "eval")
    with pytest.raises(TypeError, match="takes an env"):
        vecprep.set_training(vecprep.Normalizer(), False)


ONE_BUFFER = partial(RecordTransitions, buffer=ReplayBuffer(2, 9))
OWN_EPISODES, CLIPPED = RecordEpisodeStatistics, partial(ClipReward, max_reward=1)
THEIR_CLIPPED = partial(vector.ClipReward, max_reward=1)


class Shaped(gym.vector.VectorRewardWrapper):
    def rewards(self, rewards):
        return rewards + 1


MISTAKES = {
    "colours after normalising": ([OBSERVATIONS, augment(ColorJitter())], "changes colours"),
    "those in a Compose": ([OBSERVATIONS, augment(Compose(Flip(), ColorJitter()))], "colours"),
    "observations twice": ([OBSERVATIONS, REWARDS, partial(OBSERVATIONS, keys="state")], "twice"),
    "rewards twice": ([REWARDS, OBSERVATIONS, REWARDS], "twice"),
    "Gymnasium's as well": ([vector.NormalizeReward, REWARDS], "twice"),
    "Gymnasium's last": ([REWARDS, vector.NormalizeReward, VectorWrapper], "twice"),
    "scaled returns, last": ([REWARDS, OBSERVATIONS, EPISODES], "reports scaled returns"),
    "rollout of unclipped rewards": ([rollout, partial(vector.ClipReward, max_reward=1)], "outerm"),
    "replay of Gymnasium's": ([vector.NormalizeReward, replay], "go stale"),
    "replay of scaled rewards": ([REWARDS, VectorWrapper, replay], "go stale"),
    "rollout of raw observations": ([rollout, OBSERVATIONS], "outermost"),
    "rollout of single frames": ([rollout, FRAMES], "outermost"),
    "one buffer twice": ([ONE_BUFFER, ONE_BUFFER], "every step twice"),
    "scaled returns": ([REWARDS, EPISODES, OBSERVATIONS], "reports scaled returns"),
    "frames moved apart": ([augment(Compose(Crop(1))), FRAMES], "looks like motion"),
    "stacks of stacks": ([FRAMES, FRAMES], "stacks frames already"),
    "two modes": ([REWARDS, partial(FRAMES, autoreset_mode="SameStep")], "innermost wrapper"),
    "two modes, apart": (
        [REWARDS, FlattenObservation, partial(FRAMES, autoreset_mode="SameStep")],
        "innermost wrapper",
    ),
    "rollout of nested observations": ([rollout, FlattenObservation], "outermost"),
    "rollout without vecprep's clipping": ([rollout, CLIPPED], "outermost"),
    "returns that Gymnasium scaled": ([vector.NormalizeReward, OWN_EPISODES], "cannot see the raw"),
    "or clipped": ([THEIR_CLIPPED, REWARDS, OWN_EPISODES], "use vecprep's ClipReward"),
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
    "every frame flipped": [augment(Flip(p=1.0)), FRAMES],
    "stacks of one frame": [augment(Crop(1)), partial(FrameStack, size=1), partial(FRAMES, size=1)],
    "replay of a raw entry": [
        partial(OBSERVATIONS, keys="state"),
        partial(RecordTransitions, buffer=ReplayBuffer(2, 9), keys="image"),
    ],
    "raw and scaled returns": [EPISODES, REWARDS, partial(EPISODES, stats_key="scaled")],
    "vecprep's returns anywhere": [CLIPPED, REWARDS, THEIR_CLIPPED, rollout, OWN_EPISODES],
    "returns of a task's own rewards": [Shaped, OWN_EPISODES],
}


@pytest.mark.parametrize(("wrappers", "message"), MISTAKES.values(), ids=MISTAKES)
def test_a_mistaken_stack_is_refused_before_its_first_step(wrappers, message):
    singles = []

    def watch(envs):
        singles.extend(envs.envs)
        return envs

    with pytest.raises(ValueError, match=message):
        run(build(watch, *wrappers), 1)
    assert [env.time for env in singles] == [0, 0]


SWITCHES = {
    "freeze": lambda envs, on: getattr(envs.env.normalizer, "unfreeze" if on else "freeze")(),
    "set_training": vecprep.set_training,
}


@pytest.mark.parametrize("copied", [False, True])
@pytest.mark.parametrize("switch", SWITCHES.values(), ids=SWITCHES)
@pytest.mark.parametrize("normalize", [OBSERVATIONS, REWARDS])
def test_replay_may_be_outside_a_normalizer_while_that_does_not_learn(normalize, switch, copied):
    run(envs := build(normalize), 3)
    envs = copy.deepcopy(replay(envs)) if copied else replay(envs)
    switch(envs, False)
    run(envs, 1)
    switch(envs, True)
    with pytest.raises(ValueError, match="go stale"):
        envs.step(np.zeros(2, int))
    switch(envs, False)
    envs.step(np.zeros(2, int))
    assert len(envs.buffer) == 4


@pytest.mark.parametrize("key", SPACE)
def test_replay_is_guarded_against_each_of_two_normalizers(key):
    wrappers = {"image": build(partial(OBSERVATIONS, keys="image"))}
    wrappers["state"] = OBSERVATIONS(wrappers["image"], keys="state")
    wrappers[key].normalizer.update(wrappers["state"].unwrapped.reset()[0])
    wrappers[key].update_running_mean = False
    with pytest.raises(ValueError, match="go stale"):
        run(replay(wrappers["state"]), 1)


@pytest.mark.parametrize("normalize", [OBSERVATIONS, REWARDS])
def test_replay_is_refused_once_another_stack_has_trained_the_normalizer(normalize):
    run(training := build(normalize), 3)
    shared = partial(normalize, normalizer=training.normalizer, update_running_mean=False)
    run(envs := build(shared, replay), 2)
    state = envs.state_dict()
    run(training, 1)
    with pytest.raises(ValueError, match="go stale"):
        envs.step(np.zeros(2, int))
    assert len(envs.buffer) == 4
    run(training, 1)
    envs.load_state_dict(state)  # the buffer and the statistics, which belong together
    envs.step(np.zeros(2, int))
    assert len(envs.buffer) == 6


def test_frames_may_be_stacked_outside_a_crop_that_is_switched_off():
    envs = build(augment(Crop(1)), FRAMES)
    vecprep.set_training(envs, False)
    stack, shown = run(envs, 1)[0][0]["image"][0], envs.unwrapped.envs[0].observations
    np.testing.assert_array_equal(stack, [obs["image"] for obs in shown])


def test_a_mistaken_stack_that_was_stored_opens_and_runs():
    envs = build(OBSERVATIONS, augment(Flip()))
    settings, _ = (state := envs.__getstate__())["vecprep"]
    settings["transform"] = ColorJitter()
    (stored := AugmentObservation.__new__(AugmentObservation)).__setstate__(state)
    assert run(stored, 1)[0][0]["image"].min() >= 0


def test_gymnasiums_rescaling_is_refused_outside_a_recorder_and_its_clipping_outside_a_rollout():
    def pendulums(record):
        return record(gym.make_vec("Pendulum-v1", 2))

    vector.ClipAction(pendulums(replay)).reset()
    for envs in (
        vector.RescaleAction(pendulums(replay), 0, 1),
        vector.ClipAction(pendulums(rollout)),
    ):
        with pytest.raises(ValueError, match="actions that the policy sent"):
            envs.reset()


@pytest.mark.parametrize(
    ("low", "high", "transform", "fits"),
    [
        (0, 255, ColorJitter(), False),
        (-1, 1, RandomConv(), False),
        (0, 255, Compose(Flip(), Cutout(1, 2)), False),
        (0, 255, Compose(ToFloat(2), ColorJitter()), False),
        (0, 255, Compose(ToFloat(), ColorJitter()), True),
        (0, 255, Compose(lambda images: images / 255, ColorJitter()), True),
        (0, 255, Compose(Grayscale(), Cutout(1, 2, color=0)), True),
        (0, 1, Compose(Intensity(), ColorJitter()), True),
        (-np.inf, np.inf, ColorJitter(), True),
    ],
)
def test_floats_are_taken_as_0_to_1_only_where_the_space_allows(low, high, transform, fits):
    envs = scripted([2], space=Box(low, high, (6, 6, 3)))
    with nullcontext() if fits else pytest.raises(ValueError, match="from 0 to 1, but these range"):
        AugmentObservation(envs, transform)


@pytest.mark.parametrize("stacker", ["vecprep", SyncVectorEnv, AsyncVectorEnv])
def test_three_grey_frames_are_not_taken_for_rgb(stacker):
    grey = partial(Scripted, 9, Box(0, 255, (8, 8), np.uint8))
    if stacker == "vecprep":
        envs = FrameStack(SyncVectorEnv([grey]), 3)
    else:
        envs = stacker([lambda: gym.wrappers.FrameStackObservation(grey(), 3)])
    for transform in Grayscale(), Compose(Crop(1), Cutout(8, 8)), Cutout(1, 2, color=(1, 2, 3)):
        with pytest.raises(ValueError, match="3 stacked grey frames for RGB"):
            AugmentObservation(envs, transform)
    for transform in Cutout(8, 8, channel_axis=None), Compose(Crop(1), Cutout(8, 8, color=7)):
        assert np.ptp(AugmentObservation(envs, transform).reset()[0]) == 0
    envs.close()


def test_stacked_frames_are_not_taken_for_colours_or_rows():
    grey = scripted([2], space=Box(0, 255, (40, 40, 1), np.uint8))
    with pytest.raises(ValueError, match="3 frames for RGB"):
        GrayscaleObservation(joined := FrameStack(grey, 3, axis=-1))
    with pytest.raises(ValueError, match="3 stacked grey frames for RGB"):
        AugmentObservation(joined, Grayscale())
    assert ResizeObservation(joined, (2, 2)).reset()[0].shape == (1, 2, 2, 3)
    with pytest.raises(ValueError, match="height, width, channels"):
        ResizeObservation(FrameStack(scripted([2], space=Box(0, 255, (40, 40), "u1")), 8), (2, 2))


def test_one_colour_frame_that_is_made_of_two_turns_grey():
    frames = FrameStack(scripted([2], space=(frame := SPACE["image"])), 2)
    pooled = TransformObservation(frames, lambda x: x.max(1), None, frame)
    assert GrayscaleObservation(pooled).reset()[0].shape == (1, 6, 6)


def test_three_colour_frames_are_rgb():
    envs = build(partial(FrameStack, size=3), augment(Grayscale(1)))
    assert not np.ptp(envs.reset()[0]["image"], axis=-1).any()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("wrappers", FINE.values(), ids=FINE)
def test_a_sound_stack_runs(wrappers):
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
@pytest.mark.parametrize("kind", [SyncVectorEnv, AsyncVectorEnv])
def test_a_wrapper_that_was_left_around_each_single_env(single, wrap, kind):
    envs = kind([lambda: gym.wrappers.TimeLimit(single(Scripted(2)), 5)])
    with pytest.raises(ValueError, match="Keep one"):
        wrap(envs)
    envs.close()


@pytest.mark.slow
def test_atari_that_is_stacked_already():
    from ale_py.vector_env import AtariVectorEnv

    for env in AtariVectorEnv("pong", 1), import_envpool().make_gymnasium("Pong-v5", num_envs=1):
        with pytest.raises(ValueError, match="stacks frames already"):
            FRAMES(env)


@pytest.mark.filterwarnings("error")
def test_a_mode_that_is_given_once_holds_for_the_stack():
    envs = build(partial(REWARDS, autoreset_mode="Disabled"), VectorWrapper, OBSERVATIONS)
    assert envs.metadata["autoreset_mode"].name == "DISABLED"


def test_only_wrappers_that_follow_episodes_need_a_named_mode():
    envs = Undeclared(scripted([1, 1], "SameStep", SPACE))
    for wrap in REWARDS, FRAMES, replay, augment(Flip(), redraw="episode"):
        with pytest.raises(ValueError, match=r"does not say when it resets.*autoreset_mode="):
            wrap(OBSERVATIONS(envs))
    free = copy.deepcopy(OBSERVATIONS(augment(Flip())(envs), clip=2.0))
    free.reset()
    assert abs(free.step(np.zeros(2, int))[4]["final_obs"][0]["image"]).max() <= 2
    assert (free.obs_rms["state"].count, free.autoreset_mode) == (6, None)


class Undeclared(gym.vector.VectorEnv):
    def __init__(self, inner):
        self.num_envs, self.metadata, self.reset, self.step = 2, {}, inner.reset, inner.step
        for name in "observation_space", "action_space":
            setattr(self, name, getattr(inner, name))
            setattr(self, f"single_{name}", getattr(inner, f"single_{name}"))
