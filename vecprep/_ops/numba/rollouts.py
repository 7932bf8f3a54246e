"""Rollouts and phases on the host."""

from typing import Any

from vecprep._ops.numba.columns import HostColumn
from vecprep._ops.slots import SlotsState, SlotsSteps, bind_views


def bind(state: SlotsState, *example: Any) -> SlotsSteps:
    """See the contract."""
    return bind_views(state, HostColumn, *example)
