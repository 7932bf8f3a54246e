"""Users' subclasses and functions. Stored files name this module."""

import numpy as np
import torch

import vecprep
from vecprep import augment, nn, replay, schedules, wrappers
from vecprep.augment import Param


class CountingRewards(wrappers.NormalizeReward):
    def __init__(self, env):
        super().__init__(env, gamma=0.5)
        self.calls = 0

    def step(self, actions):
        self.calls += 1
        obs, rewards, *rest = super().step(actions)
        return obs, rewards + self.calls, *rest


class DoublingReplay(replay.ReplayBuffer):
    def __init__(self, factor):
        super().__init__(2, 8, n_step=2, seed=0)
        self.factor = factor

    def sample(self, batch_size):
        batch = super().sample(batch_size)
        return {**batch, "reward": self.factor * batch["reward"]}


class ShiftedNormalize(nn.Normalize):
    def __init__(self, shift):
        super().__init__(2)
        self.shift = torch.nn.Parameter(torch.tensor(shift))

    def forward(self, batch):
        return super().forward(batch) + self.shift


class Darken(augment.Transform):
    def __init__(self, most, **options):
        super().__init__(**options)
        self.most = most

    def parameters(self, image):
        return [Param("divisor", 1, self.most, "int64")]

    def transform_numpy(self, images, params):
        return images // params["divisor"].astype(images.dtype).reshape(-1, 1, 1, 1)


class TopRows(augment.Transform):
    """Changes the size, and has no constructor."""

    def parameters(self, image):
        return [Param("level", 0.0, 255.0)]

    def output_size(self, image):
        return image.height // 2, image.width

    def transform_torch(self, images, params):
        top = images[:, :, : images.shape[2] // 2]
        return top.maximum(params["level"].to(images.dtype).view(-1, 1, 1, 1))


class InvertedCrop(augment.Crop):
    def transform_numpy(self, images, params):
        return 255 - super().transform_numpy(images, params)

    def transform_torch(self, images, params):
        return 255 - super().transform_torch(images, params)


def upside_down(images):
    return np.flip(images, 1)


class Whole:
    """Pickles all its attributes, which puts vecprep's private ones into the file."""

    def __getstate__(self):
        return dict(vars(self))


class WholeRunningMeanStd(Whole, vecprep.RunningMeanStd):
    pass


class WholeNormalizer(Whole, vecprep.Normalizer):
    pass


class WholeRewardNormalizer(Whole, vecprep.RewardNormalizer):
    pass


class WholeValueNormalizer(Whole, vecprep.ValueNormalizer):
    pass


class WholeAdaptiveDiscount(Whole, schedules.AdaptiveDiscount):
    pass


class WholeCrop(Whole, augment.Crop):
    pass


class WholeCompose(Whole, augment.Compose):
    pass


class WholeDarken(Whole, Darken):
    pass


class WholeReplayBuffer(Whole, replay.ReplayBuffer):
    pass


class WholePrioritizedReplayBuffer(Whole, replay.PrioritizedReplayBuffer):
    pass


class WholeRolloutBuffer(Whole, replay.RolloutBuffer):
    pass


class WholePhasicBuffer(Whole, replay.PhasicBuffer):
    pass


class WholeNormalizeObservation(Whole, wrappers.NormalizeObservation):
    pass


class WholeNormalizeReward(Whole, wrappers.NormalizeReward):
    pass


class WholeAugmentObservation(Whole, wrappers.AugmentObservation):
    pass


class WholeFrameStack(Whole, wrappers.FrameStack):
    pass


class WholeRecordTransitions(Whole, wrappers.RecordTransitions):
    pass
