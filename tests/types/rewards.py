from typing import Any, assert_type

import gymnasium as gym
import numpy as np
import torch
from numpy.typing import NDArray

from vecprep import RewardNormalizer, RunningMeanStd, backward_discounted_sum
from vecprep.nn import Normalize, PopArt
from vecprep.wrappers import NormalizeReward

array, tensor = np.zeros(2), torch.zeros(2)

scaler = RewardNormalizer(2)
assert_type(scaler(array, array), NDArray[Any])
assert_type(scaler([1.0, 2.0], [False, True]), NDArray[Any])
assert_type(scaler(tensor, array, mask=tensor), torch.Tensor)
assert_type(scaler.rollout(tensor, firsts=tensor), torch.Tensor)
assert_type(scaler.normalize(array), NDArray[Any])
assert_type(scaler.denormalize(tensor), torch.Tensor)
assert_type(scaler.stats, RunningMeanStd)
assert_type(backward_discounted_sum(tensor, tensor, 0.5), torch.Tensor)
assert_type(backward_discounted_sum([1], [True], 0.5), NDArray[Any])

envs = NormalizeReward(gym.make_vec("CartPole-v1"), clip=None, per_env=True)
assert_type(envs.normalizer, RewardNormalizer)
NormalizeReward(envs, perenv=True)  # type: ignore[call-arg]

module = Normalize(2, epsilon_mode="std")
assert_type(module(tensor), torch.Tensor)
assert_type(module({"a": tensor}), dict[str, torch.Tensor])
assert_type(module.denormalize(tensor), torch.Tensor)
Normalize(2, epsilon_mode="sd")  # type: ignore[arg-type]
Normalize(2, centre=False)  # type: ignore[call-arg]

head = PopArt(2, decay=None)
assert_type(head.normalize(array), NDArray[Any])
assert_type(head.denormalize(tensor), torch.Tensor)
PopArt(2, minvar=1.0)  # type: ignore[call-arg]
