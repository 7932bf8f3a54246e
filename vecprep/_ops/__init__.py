"""All arithmetic, in three implementations that no caller tells apart. Start at `contract.py`."""

from typing import Any

from vecprep._ops import numba as host
from vecprep._ops.contract import Implementation
from vecprep._ops.dispatch import implementation_name


def implementation_for(*values: Any) -> Implementation:
    """Return the implementation that serves these arrays and tensors."""
    name = implementation_name(*values)
    if name == "numba":
        return host
    if name == "triton":
        from vecprep._ops import triton

        return triton
    from vecprep._ops import torch

    return torch
