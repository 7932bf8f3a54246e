"""Running moments, and the normalisers of observations, rewards and values."""

from vecprep.stats._normalizer import Normalizer
from vecprep.stats._report import Health, Report
from vecprep.stats._rewards import RewardNormalizer, backward_discounted_sum
from vecprep.stats._running import RunningMeanStd
from vecprep.stats._value import ValueNormalizer

__all__ = [
    "Health",
    "Normalizer",
    "Report",
    "RewardNormalizer",
    "RunningMeanStd",
    "ValueNormalizer",
    "backward_discounted_sum",
]
