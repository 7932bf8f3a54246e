from typing import Any, assert_type

import gymnasium as gym
from numpy.typing import NDArray
from torch import Tensor

from vecprep.replay import ReplayBuffer, Sample, mix
from vecprep.wrappers import RecordTransitions

arrays, tensors = ReplayBuffer(2, 9), ReplayBuffer(2, 9, device="cuda")
assert_type(arrays.sample(4), Sample[NDArray[Any]])
assert_type(tensors.sample(4)["discount"], Tensor)
assert_type(mix([tensors, tensors], [1, 1], 4)["reward"], Tensor)
assert_type(RecordTransitions(gym.make_vec("CartPole-v1"), arrays).buffer.n_step, int)

arrays.sample(4)["rewards"]  # type: ignore[typeddict-item]
ReplayBuffer(2, 9, nstep=3)  # type: ignore[call-overload]
RecordTransitions(gym.make_vec("CartPole-v1"), [])  # type: ignore[type-var]
