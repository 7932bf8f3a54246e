from typing import Any, assert_type

import gymnasium as gym
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from vecprep import gae
from vecprep.replay import PhasicBuffer, RolloutBuffer, flatten_rollout, unflatten_rollout
from vecprep.wrappers import RecordTransitions

array, tensor = np.zeros((3, 2)), torch.zeros(3, 2)
assert_type(flatten_rollout(array), NDArray[Any])
assert_type(flatten_rollout({"a": tensor}), dict[str, Tensor])
assert_type(unflatten_rollout(tensor, 3, 1), Tensor)
assert_type(PhasicBuffer(device="cpu").add({"a": array}, tensor), bool)

PhasicBuffer().add("frames", array)  # type: ignore[arg-type]
PhasicBuffer(device=2.5)  # type: ignore[arg-type]

assert_type(gae(array, array, array, array, array), tuple[NDArray[Any], NDArray[Any]])
assert_type(gae(array, tensor, tensor, array, array), tuple[Tensor, Tensor])
assert_type(RolloutBuffer(2, 9).advantages, NDArray[Any])
assert_type(RolloutBuffer(2, 9, device="cuda").mask, Tensor)
assert_type(RecordTransitions(gym.make_vec("CartPole-v1"), RolloutBuffer(1, 9)).buffer.full, bool)
RolloutBuffer(2, 9, device="cpu").finish(torch.nn.Identity())

gae(array, array, array, array, array, lam=0.9)  # type: ignore[call-overload]
RolloutBuffer(2, 9).finish(array)  # type: ignore[arg-type]
