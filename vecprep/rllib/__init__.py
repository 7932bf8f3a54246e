"""Callbacks for RLlib's new API stack, and Procgen for its env runners."""

# ruff: noqa: E402

from vecprep._arrays.checks import require as _require

_require("ray", "rllib")
_require("torch", "rllib")

from vecprep.rllib._augment import AugmentCallback
from vecprep.rllib._checkpoints import normalizer_from_checkpoint, normalizer_of
from vecprep.rllib._connectors import NormalizeEpisodes
from vecprep.rllib._discount import AdaptiveDiscountCallback
from vecprep.rllib._normalize import NormalizeCallback
from vecprep.rllib._phasic import PhasicCallback
from vecprep.rllib._procgen import (
    FrameScaling,
    ProcgenForRunner,
    _scale_frames,
    check_module,
    procgen,
)
from vecprep.rllib._schedule import ScheduleCallback
from vecprep.rllib._session import ray_session

__all__ = [
    "AdaptiveDiscountCallback",
    "AugmentCallback",
    "NormalizeCallback",
    "PhasicCallback",
    "ScheduleCallback",
    "normalizer_from_checkpoint",
    "normalizer_of",
    "procgen",
    "ray_session",
]

# Checkpoints name these by this module, so they stay importable from here wherever they live.
_CALLBACKS = (AdaptiveDiscountCallback, AugmentCallback, NormalizeCallback, ScheduleCallback)
_OF_PROCGEN = (FrameScaling, ProcgenForRunner, _scale_frames, check_module)
for _stored in (*_CALLBACKS, PhasicCallback, *_OF_PROCGEN, NormalizeEpisodes):
    _stored.__module__ = __name__
