from typing import assert_type

import numpy as np
import torch

from vecprep import Normalizer, RewardNormalizer
from vecprep.augment import Crop
from vecprep.rllib import (
    AdaptiveDiscountCallback,
    AugmentCallback,
    NormalizeCallback,
    ScheduleCallback,
    normalizer_from_checkpoint,
)
from vecprep.schedules import AdaptiveDiscount, Linear, horizon_to_gamma

assert_type(Linear(1, 0, 10)(np.int64(3)), float)
assert_type(AdaptiveDiscount().update(torch.tensor(3.0)), float)
assert_type(horizon_to_gamma(100), float)
Linear(1, 0, 10)("3")  # type: ignore[arg-type]

assert_type(ScheduleCallback.of(lr=Linear(1, 0, 10), gamma=0.9), type[ScheduleCallback])
ScheduleCallback.of(clip_param=lambda step: 1 / (1 + step))
ScheduleCallback.of(learning_rate=0.1)  # type: ignore[call-arg]

assert_type(AdaptiveDiscountCallback.of(momentum=0.5), type[AdaptiveDiscountCallback])
AdaptiveDiscountCallback.of(horizon_multipler=3)  # type: ignore[call-arg]

assert_type(NormalizeCallback.of(observations={"clip": 5.0}), type[NormalizeCallback])
NormalizeCallback.of(rewards={"gamma": 0.9}, values={"decay": None}, on_replay=False)
NormalizeCallback.of(observations={"clp": 3})  # type: ignore[arg-type]
AugmentCallback.of(lambda images: images.flip(2), consistency=0.1)
assert_type(normalizer_from_checkpoint("run", "left", name="rewards"), RewardNormalizer)
normalizer_from_checkpoint("run", name="reward")  # type: ignore[call-overload]
assert_type(AugmentCallback.of(Crop(4), keys="camera"), type[AugmentCallback])
assert_type(normalizer_from_checkpoint("checkpoint"), Normalizer)
