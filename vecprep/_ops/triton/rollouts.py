"""Rollouts and phases on a GPU: torch's copies, and a kernel to fetch minibatches."""

from typing import Any

from vecprep._ops.slots import SlotsState, SlotsSteps
from vecprep._ops.torch import rollouts as reference
from vecprep._ops.triton.replay import fetch


def bind(state: SlotsState, *example: Any) -> SlotsSteps:
    """See the contract."""
    return reference.bind(state, *example, fetch=fetch)
