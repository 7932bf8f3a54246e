"""All arithmetic: arrays in, arrays out. `contract.py` lists the operations."""

import functools
import importlib.util
import os
from typing import Any

from vecprep._arrays.backend import dtype_name, is_tensor, suits_fused_kernels, takes_device_path
from vecprep._ops import numba as host
from vecprep._ops.contract import Implementation


def implementation_for(*values: Any, keeps_dtype: bool = False) -> Implementation:
    """Pick who works on these values. Arrays and None go along with the tensors among them.

    With `keeps_dtype`, the work is done in the values' own dtype, so NumPy cannot take bfloat16.
    """
    on_device = [v for v in values if takes_device_path(v) or (keeps_dtype and _is_bfloat16(v))]
    if not on_device:
        return host
    if all(map(suits_fused_kernels, on_device)) and _may_fuse():
        from vecprep._ops import triton

        return triton
    from vecprep._ops import torch

    return torch


def _is_bfloat16(value: Any) -> bool:
    return is_tensor(value) and dtype_name(value.dtype) == "bfloat16"


def _may_fuse() -> bool:
    return os.environ.get("VECPREP_FUSED") != "0" and _has_triton()


@functools.cache
def _has_triton() -> bool:
    return importlib.util.find_spec("triton") is not None
