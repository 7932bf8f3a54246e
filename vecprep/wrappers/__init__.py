"""Wrappers for Gymnasium vector envs, right under every autoreset mode."""

from vecprep.wrappers.augment_observation import AugmentObservation
from vecprep.wrappers.normalize_observation import NormalizeObservation
from vecprep.wrappers.normalize_reward import NormalizeReward
from vecprep.wrappers.record_transitions import RecordTransitions

__all__ = ["AugmentObservation", "NormalizeObservation", "NormalizeReward", "RecordTransitions"]
