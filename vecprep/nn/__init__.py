"""Torch modules that hold statistics, and helpers for categorical policies."""

from vecprep._batch.checks import require

require("torch", "torch")

from vecprep.nn.categorical import entropy, kl, log_prob, sample_actions  # noqa: E402
from vecprep.nn.normalize import Normalize  # noqa: E402
from vecprep.nn.popart import PopArt  # noqa: E402

__all__ = ["Normalize", "PopArt", "entropy", "kl", "log_prob", "sample_actions"]
