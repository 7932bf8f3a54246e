from typing import Any, assert_type

import gymnasium as gym
from numpy.typing import NDArray
from torch import Tensor

from vecprep.replay import PrioritizedReplayBuffer, ReplayBuffer, Sample, mix
from vecprep.wrappers import RecordTransitions

arrays, tensors = ReplayBuffer(2, 9), ReplayBuffer(2, 9, device="cuda")
assert_type(arrays.sample(4), Sample[NDArray[Any]])
assert_type(tensors.sample(4)["discount"], Tensor)
assert_type(mix([tensors, tensors], [1, 1], 4)["reward"], Tensor)
assert_type(mix([tensors], [1], 4, length=8, ends="full")["first"], Tensor)
assert_type(RecordTransitions(gym.make_vec("CartPole-v1"), arrays).buffer.n_step, int)

prioritized = PrioritizedReplayBuffer(2, 9, alpha=0.5, frame_stack={"camera": 3}, device="cuda")
assert_type(prioritized.sample(4, beta=1.0)["weight"], Tensor)
assert_type(prioritized.sample_sequences(4, 8)["index"], Tensor)
assert_type(arrays.sample_sequences(4, 8)["mask"], NDArray[Any])

arrays.sample(4)["weight"]  # type: ignore[typeddict-item]
PrioritizedReplayBuffer(2, 9, framestack=4)  # type: ignore[call-overload]
arrays.sample(4)["rewards"]  # type: ignore[typeddict-item]
ReplayBuffer(2, 9, nstep=3)  # type: ignore[call-overload]
RecordTransitions(gym.make_vec("CartPole-v1"), [])  # type: ignore[type-var]
