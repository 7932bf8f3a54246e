"""Wrappers for Gymnasium vector envs, right under every autoreset mode."""

from vecprep.wrappers.normalize_observation import NormalizeObservation
from vecprep.wrappers.normalize_reward import NormalizeReward

__all__ = ["NormalizeObservation", "NormalizeReward"]
