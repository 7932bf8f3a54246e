from typing import Any, assert_type

import gymnasium as gym
import numpy as np
import torch
from numpy.typing import NDArray

from vecprep import Normalizer, RunningMeanStd, ValueNormalizer
from vecprep.stats import Report
from vecprep.wrappers import NormalizeObservation

array: NDArray[np.uint8] = np.zeros((2, 3), np.uint8)
tensor = torch.zeros(2, 3)
nested = {"arm": tensor}

normalizer = Normalizer({"arm": (3,)}, keys="arm", dtype=torch.float16)
assert_type(normalizer(array), NDArray[Any])
assert_type(normalizer([1.0, 2.0], mask=[True, False]), NDArray[Any])
assert_type(normalizer(tensor, out=tensor), torch.Tensor)
assert_type(normalizer(nested), dict[str, torch.Tensor])
assert_type(normalizer.normalize(tensor), torch.Tensor)
assert_type(normalizer.denormalize(nested), dict[str, torch.Tensor])
assert_type(normalizer.report(array), Report)
Normalizer(epsilon_mode="variance")  # type: ignore[arg-type]
Normalizer(on_nonfinite="skip")  # type: ignore[arg-type]

stats = RunningMeanStd(3, decay=0.9, decay_per="sample")
stats.update(tensor)
stats.mean = [0, 0, 0]
assert_type(stats.mean, NDArray[np.float64])
assert_type(stats.count, float)
RunningMeanStd(decay_per="step")  # type: ignore[arg-type]

assert_type(ValueNormalizer().normalize(tensor), torch.Tensor)
assert_type(ValueNormalizer().denormalize(array), NDArray[Any])

envs = gym.make_vec("CartPole-v1")
assert_type(NormalizeObservation(envs, clip=5.0).normalizer, Normalizer)
NormalizeObservation(envs, clipp=5.0)  # type: ignore[call-arg]
