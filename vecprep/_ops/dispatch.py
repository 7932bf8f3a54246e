"""Choosing the implementation for a batch."""

import functools
import importlib.util
import os
from typing import Any

from vecprep._arrays.backend import suits_fused_kernels, takes_device_path


def implementation_name(*values: Any) -> str:
    """Return "numba", "torch" or "triton". Arrays and None go along with any tensors."""
    on_device = [value for value in values if takes_device_path(value)]
    if not on_device:
        return "numba"
    if all(map(suits_fused_kernels, on_device)) and os.environ.get("VECPREP_FUSED") != "0":
        return "triton" if _has_triton() else "torch"
    return "torch"


@functools.cache
def _has_triton() -> bool:
    return importlib.util.find_spec("triton") is not None
