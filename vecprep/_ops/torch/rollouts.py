"""Rollouts and phases in torch operations."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from vecprep._ops.slots import SlotsState, SlotsSteps, bind_views
from vecprep._ops.torch.columns import TensorColumn, fetch


def bind(state: SlotsState, *example: Any, fetch: Callable[..., Tensor] = fetch) -> SlotsSteps:
    """See the contract."""
    with torch.inference_mode(False):  # or its views could never be written outside that mode
        return bind_views(state, partial(TensorColumn, fetch=fetch), *example)
