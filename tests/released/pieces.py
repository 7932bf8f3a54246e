"""Every public piece, and a use of it that gives plain data. Stored files name this module."""

from functools import partial

import gymnasium as gym
import numpy as np
import torch

import vecprep
from checks.fuzz import pieces as saved
from checks.fuzz.pieces import SAMPLES, Piece
from vecprep import augment, nn, replay, schedules, wrappers

IMAGES = np.random.default_rng(0).integers(0, 256, (6, 8, 8, 3), np.uint8)


class Pictures(gym.Env):
    """Shows one of the images at each step, and ends after three."""

    observation_space = gym.spaces.Box(0, 255, IMAGES.shape[1:], np.uint8)
    action_space = gym.spaces.Discrete(1)
    steps = 0

    def reset(self, *, seed=None, options=None):
        self.steps = 0
        return IMAGES[0], {}

    def step(self, action):
        self.steps += 1
        return IMAGES[self.steps], float(self.steps), self.steps == 3, False, {}


class Tagged(vecprep.Normalizer):
    """A user's subclass, with a constructor and an attribute of its own."""

    def __init__(self, tag):
        super().__init__(clip=2.0)
        self.tag = tag


def stack(mode):
    envs = gym.vector.SyncVectorEnv([Pictures] * 2, autoreset_mode=mode)
    envs = wrappers.RecordTransitions(envs, replay.ReplayBuffer(2, 6, n_step=2, seed=0))
    envs = wrappers.AugmentObservation(envs, augment.Crop(2), redraw="episode", seed=0)
    envs = wrappers.NormalizeReward(wrappers.NormalizeObservation(envs, channel_axis=-1), gamma=0.5)
    envs.reset(seed=0)
    return envs


def play(envs):
    steps = [envs.step(np.zeros(2, int))[:4] for _ in range(3)]
    return steps, envs.env.env.env.buffer.sample(8)


def sharers():
    """Two stacks with the same statistics."""
    first, bare = stack("NextStep"), gym.vector.SyncVectorEnv([Pictures] * 2)
    second = wrappers.NormalizeObservation(bare, normalizer=first.env.normalizer)
    second = wrappers.NormalizeReward(second, normalizer=first.normalizer)
    second.reset(seed=0)
    return first, second


def play_both(stacks):
    return play(stacks[0]), stacks[1].step(np.zeros(2, int))[:4], stacks[1].return_rms.count


def partly_frozen():
    normalizer = vecprep.Normalizer(2, update_first=False, dtype="float64")
    normalizer.update(SAMPLES)
    normalizer.freeze([1])
    return normalizer


def on_the_device_path(use):
    def used(piece):
        with vecprep.use_device_path():
            return use(piece)

    return used


def curve(schedule):
    return Piece(lambda: schedule, lambda curve: [curve(step) for step in (0, 3, 7, 99)])


TRANSFORMS = {
    "crop": partial(augment.Crop, 2, size=(6, 7), fill="edge"),
    "translate": partial(augment.Translate, 11),
    "cutout": partial(augment.Cutout, 2, 5),
    "black_cutout": partial(augment.Cutout, 2, 5, color=0),
    "flip": partial(augment.Flip, 0.6),
    "rotate": augment.Rotate90,
    "grayscale": partial(augment.Grayscale, 0.6, channel_axis=-1),
    "jitter": partial(augment.ColorJitter, 0.3, hue=0.2),
    "conv": augment.RandomConv,
    "identity": augment.Identity,
    "compose": lambda seed: augment.Compose(
        augment.Crop(2),
        augment.OneOf(augment.Flip(), augment.Cutout(1, 4), augment.Identity(), weights=[1, 2, 1]),
        seed=seed,
    ),
}


def transform(make):
    return Piece(lambda: make(seed=3), lambda made: (dict(made.sample(IMAGES)), made(IMAGES)))


def after(change, read):
    return lambda piece: (change(piece), read(piece))[1]


def moments(stats):
    return stats.mean, stats.var, stats.count


READS = {
    "moments": moments,
    "values": lambda values: values.normalize(SAMPLES),
    "discount": lambda discount: discount.gamma,
    "popart": lambda head: (head(torch.ones(1, 2)), moments(head.stats)),
}
PIECES = {
    **{n: p for n, p in saved.PIECES.items() if n not in ("stack", "recorder", "transform")},
    **{n: Piece(saved.PIECES[n].make, after(saved.PIECES[n].use, r)) for n, r in READS.items()},
    **{name: transform(make) for name, make in TRANSFORMS.items()},
    "next_step_stack": Piece(partial(stack, "NextStep"), play),
    "same_step_stack": Piece(partial(stack, "SameStep"), play),
    "sharers": Piece(sharers, play_both),
    "subclass": Piece(lambda: Tagged("mine"), lambda tagged: (tagged(SAMPLES), tagged.tag)),
    "partly_frozen": Piece(partly_frozen, lambda normalizer: normalizer(SAMPLES * 3)),
    "per_env_rewards": Piece(
        lambda: vecprep.RewardNormalizer(2, per_env=True),
        lambda scaler: scaler.rollout(SAMPLES, SAMPLES == 1),
    ),
    "device_normalizer": Piece(
        vecprep.Normalizer, on_the_device_path(lambda made: made(torch.from_numpy(SAMPLES)))
    ),
    "tensor_replay": Piece(
        lambda: replay.ReplayBuffer(2, 8, device="cpu", seed=0), saved.add_and_sample
    ),
    "model": Piece(
        lambda: torch.nn.Sequential(nn.Normalize(2), torch.nn.Tanh()),
        lambda model: model(torch.from_numpy(SAMPLES)),
    ),
    "params": Piece(
        lambda: augment.Crop(2, seed=0).sample(IMAGES),
        lambda params: (augment.Crop(2).apply(IMAGES, params), params.image_size),
    ),
    "report": Piece(lambda: partly_frozen().report(SAMPLES * 9), str),
    "constant": curve(schedules.Constant(2.0)),
    "linear": curve(schedules.Linear(1.0, 0.5, 10)),
    "cosine": curve(schedules.Cosine(1.0, 0.5, 10)),
    "exponential": curve(schedules.Exponential(1.0, 0.5, 10)),
    "piecewise": curve(schedules.Piecewise([(0, 1.0), (5, 3.0)], interpolate=False)),
}


def plain(result):
    """Give a result as dicts and lists of arrays, which any release can unpickle."""
    if isinstance(result, dict):
        return {key: plain(child) for key, child in result.items()}
    if isinstance(result, list | tuple):
        return [plain(child) for child in result]
    return result.numpy(force=True) if torch.is_tensor(result) else np.array(result)
