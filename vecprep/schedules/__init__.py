"""Hyperparameters as functions of the step, and a discount that follows the episodes' length."""

from vecprep.schedules._curves import Constant, Cosine, Exponential, Linear, Piecewise
from vecprep.schedules._discount import AdaptiveDiscount, gamma_to_horizon, horizon_to_gamma

__all__ = [
    "AdaptiveDiscount",
    "Constant",
    "Cosine",
    "Exponential",
    "Linear",
    "Piecewise",
    "gamma_to_horizon",
    "horizon_to_gamma",
]
