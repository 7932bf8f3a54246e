"""The state of a reward scaler, as all implementations read it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from vecprep._arrays.backend import Array
from vecprep._ops.exposed import ExposedArray
from vecprep._ops.mirrored import MirroredArray
from vecprep._ops.table import Decay

GAMMA, EPSILON, LIMIT, RESTARTS, DECAY, PER_SAMPLE = range(6)


def pack_settings(
    gamma: float, epsilon: float, limit: float, restarts: bool, decay: Decay | None
) -> np.ndarray:
    """Put the settings in an array. On a device, a captured graph then sees them change."""
    return np.array([gamma, epsilon, limit, restarts, *(decay or (1, False))], np.float64)


@dataclass(slots=True)
class Scaler:
    """What a step reads and changes."""

    stats: Any
    """Has a `shape`, a `table` and its `fading`. Rewards end in that shape."""
    switch: dict[str, bool]
    """Holds `"frozen"`. Scalers that share statistics share it too."""
    returns: ExposedArray
    settings: MirroredArray
    dtype: str


Stepped: TypeAlias = tuple[Array, Array, Array]
"""The scaled rewards, a copy of the raw ones, and True for each env."""

BoundStep: TypeAlias = Callable[[Any, Any, Any, bool], Stepped | None]
"""Takes unchecked rewards, terminations and truncations, and whether to learn.

If they are not like those that it was bound to, it changes nothing and gives None.
"""


def unbound(rewards: Any, terminated: Any, truncated: Any, learn: bool) -> None:
    """Suit no step."""


class Binding:
    """Holds a bound step. A copy holds none, since the step would go on changing the original."""

    def __init__(self) -> None:
        self.step: BoundStep = unbound
