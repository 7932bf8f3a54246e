"""Callbacks for RLlib's new API stack, and Procgen for its env runners."""

from vecprep._arrays.checks import require as _require

_require("ray", "rllib")
_require("torch", "rllib")

from vecprep.rllib._augment import AugmentCallback  # noqa: E402
from vecprep.rllib._connectors import NormalizeEpisodes as NormalizeEpisodes  # noqa: E402
from vecprep.rllib._discount import AdaptiveDiscountCallback  # noqa: E402
from vecprep.rllib._normalize import NormalizeCallback  # noqa: E402
from vecprep.rllib._procgen import procgen  # noqa: E402
from vecprep.rllib._schedule import ScheduleCallback  # noqa: E402
from vecprep.rllib._serving import normalizer_from_checkpoint, normalizer_of  # noqa: E402

__all__ = [
    "AdaptiveDiscountCallback",
    "AugmentCallback",
    "NormalizeCallback",
    "ScheduleCallback",
    "normalizer_from_checkpoint",
    "normalizer_of",
    "procgen",
]

# So that checkpoints name the callbacks by this module, and not by a private one.
for _callback in (AdaptiveDiscountCallback, AugmentCallback, NormalizeCallback, ScheduleCallback):
    _callback.__module__ = __name__
