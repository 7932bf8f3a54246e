"""All arithmetic, in three implementations that no caller tells apart. Start at `contract.py`."""

from typing import Any

from vecprep._arrays.backend import dtype_name, is_tensor
from vecprep._ops import numba
from vecprep._ops.contract import Implementation
from vecprep._ops.dispatch import implementation_name


def implementation_for(*values: Any, keeps_dtype: bool = False) -> Implementation:
    """Return the implementation that serves these arrays and tensors.

    With `keeps_dtype`, the work is done in the values' own dtype, so NumPy cannot take bfloat16.
    """
    name = implementation_name(*values)
    if name == "numba" and not (keeps_dtype and any(map(_is_bfloat16, values))):
        return numba
    if name == "triton":
        from vecprep._ops import triton

        return triton
    from vecprep._ops import torch

    return torch


def _is_bfloat16(value: Any) -> bool:
    return is_tensor(value) and dtype_name(value.dtype) == "bfloat16"
