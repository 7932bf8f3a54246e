"""Checks of the `out` argument."""

from types import SimpleNamespace
from typing import Any

import numpy as np

from vecprep._batch.backend import Array, dtype_name, is_compiling, is_tensor


def check_out(out: Any, images: Array, shape: tuple[int, ...]) -> None:
    """Require a writable array or tensor like `images`, of the result's shape."""
    expected = _describe(images, shape)
    is_array = is_tensor(out) or isinstance(out, np.ndarray)
    if not is_array or is_tensor(out) != is_tensor(images):
        raise TypeError(f"out must be {expected}, got {type(out).__name__}")
    if tuple(out.shape) != shape or out.dtype != images.dtype or out.device != images.device:
        raise ValueError(f"out must be {expected}, got {_describe(out, tuple(out.shape))}")
    strides = out.stride() if is_tensor(out) else out.strides
    repeats = 0 not in shape and any(
        size > 1 and stride == 0 for size, stride in zip(shape, strides, strict=True)
    )
    if repeats or not (is_tensor(out) or out.flags.writeable):
        raise ValueError("out is read-only or broadcast: pass memory of its own, or no out")


def check_apart(out: Array, other: Array, what: str) -> None:
    """Require that `out` shares no memory with `other`."""
    if is_compiling() or str(out.device) == "meta" or str(out.device) != str(other.device):
        return
    if np.shares_memory(_footprint(out), _footprint(other)):
        raise ValueError(f"out overlaps {what}: pass separate memory, or no out")


def _describe(like: Array, shape: tuple[int, ...]) -> str:
    kind = f"a tensor on {like.device}" if is_tensor(like) else "an array"
    return f"{kind} of shape {shape} and dtype {dtype_name(like.dtype)}"


def _footprint(value: Array) -> np.ndarray:
    """Give an array with the addresses of `value`, which must never be read."""
    if not is_tensor(value):
        return value
    if value.numel() == 0:
        return np.empty(0)
    interface = {
        "version": 3,
        "data": (value.data_ptr(), True),
        "typestr": f"|V{value.itemsize}",
        "shape": tuple(value.shape),
        "strides": tuple(stride * value.itemsize for stride in value.stride()),
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))
