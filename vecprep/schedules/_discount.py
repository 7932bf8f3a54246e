"""Converting between a discount and its horizon, and a discount that adapts."""

import math
import numbers
from typing import Any, SupportsFloat

from vecprep._arrays.checks import check_float, unwrap_scalar
from vecprep._core.settings import FixedSetting
from vecprep._persistence.interrupts import Commit
from vecprep._persistence.pickling import Pickled
from vecprep._persistence.saved import State
from vecprep._persistence.stateful import Stateful


def horizon_to_gamma(horizon: SupportsFloat) -> float:
    """Return the discount whose weights sum to `horizon` steps: 1 - 1 / horizon.

    Args:
        horizon: Above 0, or infinite. The next reward always counts in full, so a horizon under 1
            gives 0, as 1 does.

    Examples:
        >>> horizon_to_gamma(100)
        0.99
    """
    horizon = unwrap_scalar(horizon)
    if isinstance(horizon, float) and horizon == math.inf:
        return 1.0
    return 1 - 1 / max(check_float("horizon", horizon, 0, above=True), 1)


def gamma_to_horizon(gamma: SupportsFloat) -> float:
    """Return the sum of a discount's weights, in steps: 1 / (1 - gamma).

    Args:
        gamma: From 0 to 1. The horizon of 1 is infinite.

    Examples:
        >>> gamma_to_horizon(0.75)
        4.0
    """
    gamma = check_float("gamma", unwrap_scalar(gamma), 0, 1)
    return 1 / (1 - gamma) if gamma < 1 else math.inf


class AdaptiveDiscount(Stateful, Pickled):
    """A discount that moves towards the one whose horizon matches the episodes.

    Each update takes target = 1 - 1 / (horizon_multiplier * horizon), held within `bounds`, and
    sets gamma = momentum * gamma + (1 - momentum) * target.

    Args:
        gamma: The discount to start from, within `bounds`.
        momentum: The share of gamma that an update keeps, from 0 to 1.
        horizon_multiplier: How many times the given horizon to look ahead.
        bounds: The lowest and the highest discount.

    Examples:
        >>> discount = AdaptiveDiscount(0.99, momentum=0.98, horizon_multiplier=3)
        >>> round(discount.update(100), 6)
        0.990133
        >>> discount.update(None) == discount.gamma  # no episode ended
        True
    """

    momentum = FixedSetting[float]()
    horizon_multiplier = FixedSetting[float]()
    bounds = FixedSetting[tuple[float, float]]()

    def __init__(
        self,
        gamma: float = 0.99,
        *,
        momentum: float = 0.98,
        horizon_multiplier: float = 1.0,
        bounds: tuple[float, float] = (0.0, 0.9999),
    ) -> None:
        self._momentum = check_float("momentum", momentum, 0, 1)
        self._multiplier = check_float("horizon_multiplier", horizon_multiplier, 0, above=True)
        try:
            low, high = bounds
        except (TypeError, ValueError):
            raise TypeError(f"bounds must be a (low, high) pair, got {bounds!r}") from None
        self._low = check_float("the lower of bounds", low, 0, 1)
        self._high = check_float("the upper of bounds", high, self._low, 1)
        self.gamma = gamma

    @property
    def gamma(self) -> float:
        """The current discount. It may be set, within `bounds`."""
        return self._gamma

    @gamma.setter
    def gamma(self, gamma: float) -> None:
        self._gamma = self._check_gamma("gamma", gamma)

    def update(self, horizon: SupportsFloat | None) -> float:
        """Move gamma one step towards the discount for `horizon`, and return it.

        Args:
            horizon: A typical episode length, in steps. None, 0 and NaN say that no episode
                ended, and leave gamma as it is.
        """
        horizon = unwrap_scalar(horizon)
        if horizon is None or (isinstance(horizon, numbers.Real) and math.isnan(horizon)):
            return self._gamma
        horizon = check_float("horizon", horizon, 0)
        if horizon > 0:
            target = self._bounded(horizon_to_gamma(max(self._multiplier * horizon, 1)))
            moved = self._momentum * self._gamma + (1 - self._momentum) * target
            self._gamma = self._bounded(moved)  # rounding alone can leave the bounds
        return self._gamma

    def __repr__(self) -> str:
        return (
            "AdaptiveDiscount({gamma}, momentum={momentum}, "
            "horizon_multiplier={horizon_multiplier}, bounds={bounds})"
        ).format_map(self._settings())

    def _bounded(self, gamma: float) -> float:
        return min(max(gamma, self._low), self._high)

    def _check_gamma(self, name: str, gamma: float) -> float:
        gamma = check_float(name, gamma, 0, 1)
        if gamma != self._bounded(gamma):
            raise ValueError(f"{name} must lie within bounds={self._low, self._high}, got {gamma}")
        return gamma

    def _settings(self) -> dict[str, Any]:
        own = {"momentum": self._momentum, "horizon_multiplier": self._multiplier}
        return {"gamma": self._gamma, **own, "bounds": (self._low, self._high)}

    def _get_state(self) -> State:
        return {"gamma": self._gamma}

    def _prepare_load(self, state: State) -> Commit:
        gamma = self._check_gamma("the saved gamma", state["gamma"])
        return lambda: setattr(self, "_gamma", gamma)
