"""The state of a reward scaler, as all implementations read it."""

from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias

import numpy as np

from vecprep._arrays.backend import Array, is_compiling
from vecprep._ops.binding import BoundStep, guarded
from vecprep._ops.exposed import ExposedArray
from vecprep._ops.mirrored import MirroredArray
from vecprep._ops.normalization import Leaf
from vecprep._ops.switches import Switch
from vecprep._ops.table import Decay
from vecprep.pickles import Lock

GAMMA, EPSILON, LIMIT, RESTARTS, DECAY, PER_SAMPLE = range(6)


def pack_settings(
    gamma: float, epsilon: float, limit: float, restarts: bool, decay: Decay | None
) -> np.ndarray:
    """Put the settings in an array. On a device, a captured graph then sees them change."""
    return np.array([gamma, epsilon, limit, restarts, *(decay or (1, False))], np.float64)


class Statistics(Protocol):
    """The moments of the returns. Rewards end in their `shape`."""

    shape: tuple[int, ...]
    table: ExposedArray
    leaf: Leaf
    lock: Lock


@dataclass(slots=True)
class ScalerState:
    """What a step reads and changes. Its fields may be replaced while steps are bound to it."""

    stats: Statistics
    switch: dict[str, bool]
    """Holds `"frozen"`. Scalers that share statistics share this dict too."""
    returns: ExposedArray
    settings: MirroredArray
    dtype: str
    learner: Switch | None = None
    """Decides in place of `learn` and `switch` when a CUDA graph is replayed."""


Scaled: TypeAlias = tuple[Array, Array, Array]
"""The scaled rewards, a copy of the raw ones, and True for each env."""


def bind_general(
    step: Any, scaler: ScalerState, needs_reset: MirroredArray | None, *example: Any
) -> BoundStep:
    """Bind an implementation's `step`, which takes any checked input, to an example."""
    shape, is_traced = scaler.stats.shape, is_compiling()

    def run(rewards: Array, terminated: Array, truncated: Array, mask: Any, learn: bool) -> Any:
        with nullcontext() if is_traced else scaler.stats.lock:
            if scaler.stats.shape != shape:  # a scaler that shares them has fixed another
                return None
            learn = learn and not scaler.switch["frozen"]
            return step(scaler, needs_reset, rewards, terminated, truncated, mask, learn)

    return guarded(run, *example)
