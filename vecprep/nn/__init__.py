"""Torch modules that hold statistics, and helpers for categorical policies."""

from vecprep._batch.checks import require

require("torch", "torch")

from vecprep.nn.categorical import entropy, kl, log_prob, sample_actions  # noqa: E402

__all__ = ["entropy", "kl", "log_prob", "sample_actions"]
