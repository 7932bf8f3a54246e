"""Wrappers for Gymnasium vector envs and batched simulators, right under every autoreset mode."""

from vecprep.wrappers._actions import ClipAction, RescaleAction, TransformAction
from vecprep.wrappers._augment_observation import AugmentObservation
from vecprep.wrappers._episode_statistics import RecordEpisodeStatistics
from vecprep.wrappers._frame_stack import FrameStack
from vecprep.wrappers._images import GrayscaleObservation, ResizeObservation
from vecprep.wrappers._normalize_observation import NormalizeObservation
from vecprep.wrappers._normalize_reward import NormalizeReward
from vecprep.wrappers._numpy_to_torch import NumpyToTorch
from vecprep.wrappers._observations import (
    DtypeObservation,
    FilterObservation,
    FlattenObservation,
    RescaleObservation,
    ReshapeObservation,
)
from vecprep.wrappers._record_transitions import RecordTransitions
from vecprep.wrappers._rewards import ClipReward, TransformReward
from vecprep.wrappers._stack import normalizer_of, set_training
from vecprep.wrappers._transform_observation import TransformObservation

__all__ = [
    "AugmentObservation",
    "ClipAction",
    "ClipReward",
    "DtypeObservation",
    "FilterObservation",
    "FlattenObservation",
    "FrameStack",
    "GrayscaleObservation",
    "NormalizeObservation",
    "NormalizeReward",
    "NumpyToTorch",
    "RecordEpisodeStatistics",
    "RecordTransitions",
    "RescaleAction",
    "RescaleObservation",
    "ReshapeObservation",
    "ResizeObservation",
    "TransformAction",
    "TransformObservation",
    "TransformReward",
    "normalizer_of",
    "set_training",
]
