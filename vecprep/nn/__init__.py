"""Torch modules that hold statistics, and helpers for categorical policies."""

from vecprep._arrays.checks import require as _require

_require("torch", "torch")

from vecprep.nn._categorical import entropy, kl, log_prob, sample_actions  # noqa: E402
from vecprep.nn._normalize import Normalize  # noqa: E402
from vecprep.nn._popart import PopArt  # noqa: E402
from vecprep.nn._trainers import (  # noqa: E402, F401 (pickles name the first two here)
    RlGamesNormalizer,
    RslRlNormalizer,
    SkrlScaler,
    replace_normalizers,
)

__all__ = [
    "Normalize",
    "PopArt",
    "SkrlScaler",
    "entropy",
    "kl",
    "log_prob",
    "replace_normalizers",
    "sample_actions",
]
