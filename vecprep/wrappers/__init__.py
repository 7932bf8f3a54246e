"""Wrappers for Gymnasium vector envs and batched simulators, right under every autoreset mode."""

from vecprep.wrappers._augment_observation import AugmentObservation
from vecprep.wrappers._frame_stack import FrameStack
from vecprep.wrappers._normalize_observation import NormalizeObservation
from vecprep.wrappers._normalize_reward import NormalizeReward
from vecprep.wrappers._record_transitions import RecordTransitions
from vecprep.wrappers._stack import normalizer_of, set_training

__all__ = [
    "AugmentObservation",
    "FrameStack",
    "NormalizeObservation",
    "NormalizeReward",
    "RecordTransitions",
    "normalizer_of",
    "set_training",
]
