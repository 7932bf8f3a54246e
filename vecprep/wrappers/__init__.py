"""Wrappers for Gymnasium vector envs and batched simulators, right under every autoreset mode."""

from vecprep.wrappers._stack import normalizer_of, set_training
from vecprep.wrappers.augment_observation import AugmentObservation
from vecprep.wrappers.frame_stack import FrameStack
from vecprep.wrappers.normalize_observation import NormalizeObservation
from vecprep.wrappers.normalize_reward import NormalizeReward
from vecprep.wrappers.record_transitions import RecordTransitions

__all__ = [
    "AugmentObservation",
    "FrameStack",
    "NormalizeObservation",
    "NormalizeReward",
    "RecordTransitions",
    "normalizer_of",
    "set_training",
]
