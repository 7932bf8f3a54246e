"""The RLlib run whose checkpoint is stored. The checkpoint names this module."""

import gymnasium as gym
import numpy as np

from tests.rllib.support import BATCH, tiny
from vecprep.augment import Compose, Crop, Cutout, Flip, OneOf
from vecprep.rllib import (
    AdaptiveDiscountCallback,
    AugmentCallback,
    NormalizeCallback,
    ScheduleCallback,
)
from vecprep.schedules import Cosine, Linear, Piecewise

ITERATIONS = 2


def config():
    callbacks = (
        NormalizeCallback.of(observations={"clip": 5.0, "channel_axis": -1}),
        ScheduleCallback.of(
            lr=Linear(0.01, 0.002, 8 * BATCH),
            clip_param=Cosine(0.5, 0.1, 8 * BATCH),
            entropy_coeff=Piecewise([(0, 0.1), (8 * BATCH, 0.0)]),
        ),
        AugmentCallback.of(Compose(Crop(1), OneOf(Flip(), Cutout(1, 2, color=0)), seed=0)),
        AdaptiveDiscountCallback.of(momentum=0.5),
    )
    network = {"conv_filters": [[2, 4, 4]], "head_fcnet_hiddens": [4]}
    space = gym.spaces.Box(0, 255, (4, 4, 3), np.float32)
    return tiny("PPO", *callbacks, space=space).training(gamma=0.25).rl_module(model_config=network)
