"""The state of a reward scaler, as all implementations read it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

from vecprep._batch.backend import Array
from vecprep._batch.resident import Resident

GAMMA, EPSILON, LIMIT, RESTARTS = range(4)


@dataclass(slots=True)
class Scaler:
    """What a step reads and changes."""

    stats: Any
    """Has a `table` and a `decay`."""
    switch: Any
    """Has `frozen`. Scalers that share statistics share it too."""
    returns: Resident
    settings: Resident
    """From `GAMMA` on, as an array, so that a captured graph sees them change."""
    dtype: str


Stepped: TypeAlias = tuple[Array, Array, Array]
"""The scaled rewards, a copy of the raw ones, and True for each env."""

BoundStep: TypeAlias = Callable[[Any, Any, Any, Array | None, bool], Stepped | None]
"""Takes unchecked rewards, terminations and truncations, checked `real`, and whether to learn.

If they are not like those that it was bound to, it changes nothing and gives None.
"""


def unbound(rewards: Any, terminated: Any, truncated: Any, real: Any, learn: bool) -> None:
    """Suit no step."""
