"""Writing into memory that exists already, as the `out` argument asks."""

import sys
from collections.abc import Iterable, Mapping
from types import SimpleNamespace
from typing import Any

import numpy as np

from vecprep._arrays import tree
from vecprep._arrays.backend import (
    Array,
    Batch,
    dtype_name,
    host_view,
    is_compiling,
    is_tensor,
    to_tensor,
)

Result = tuple[Array, tuple[int, ...], str]
"""An input, and the shape and the dtype's name of its result."""


def check_outs(out: Batch, results: Mapping[str, Result]) -> dict[str, Array]:
    """Require memory of its own for the result at each path, and return it by path."""
    outs = {"": out} if "" in results else tree.flatten(out)
    taken = [(batch, "the input") for batch, _, _ in results.values()]
    for path, result in results.items():
        if path not in outs:
            raise ValueError(f"out must be nested like the batch, with an entry {path!r}")
        name = f"out{tree.where(path)}"
        _check_fits(name, outs[path], *result)
        for other, what in taken:
            if _overlap(outs[path], other):
                raise ValueError(f"{name} overlaps {what}: pass separate memory, or no out")
        taken.append((outs[path], f"the out for {path!r}"))
    return outs


def overlaps(batch: Batch, out: Batch, paths: Iterable[str]) -> bool:
    """Return whether `out` shares memory with the inputs at `paths`, or with itself.

    The arguments need not have been checked. A bound step cannot know this, so ask on each call.
    """
    if is_compiling():
        return False
    if type(batch) is type(out) is np.ndarray:
        return np.shares_memory(batch, out)
    if (view := host_view(batch)) is not None and (other := host_view(out)) is not None:
        return np.shares_memory(view, other)
    inputs, outs = (
        [x for x in map(tree.flatten(given).get, paths) if is_tensor(x) or type(x) is np.ndarray]
        for given in (batch, out)
    )
    return any(_overlap(x, other) for i, x in enumerate(outs) for other in inputs + outs[:i])


def overwritten(old: Array, new: Array) -> Array:
    """Return `new`, in the memory of `old` if that is a tensor which can take it."""
    if not is_tensor(old) or old.is_meta or (is_tensor(new) and new.device != old.device):
        return new
    with sys.modules["torch"].inference_mode(old.is_inference()):
        return old.copy_(to_tensor(new, old.device))


def _check_fits(name: str, out: Any, batch: Array, shape: tuple[int, ...], dtype: str) -> None:
    expected = _describe(batch, shape, dtype)
    if not (is_tensor(out) if is_tensor(batch) else isinstance(out, np.ndarray)):
        raise TypeError(f"{name} must be {expected}, got {type(out).__name__}")
    given = dtype_name(out.dtype)
    swapped = not is_tensor(out) and not out.dtype.isnative
    if tuple(out.shape) != shape or given != dtype or _place(out) != _place(batch) or swapped:
        found = _describe(out, tuple(out.shape), out.dtype.str if swapped else given)
        raise ValueError(f"{name} must be {expected}, got {found}")
    strides = out.stride() if is_tensor(out) else out.strides
    repeats = 0 not in shape and any(
        size > 1 and stride == 0 for size, stride in zip(shape, strides, strict=True)
    )
    if repeats or not (is_tensor(out) or out.flags.writeable):
        raise ValueError(f"{name} is read-only or broadcast: pass memory of its own, or no out")
    if is_tensor(out) and out.requires_grad and out.is_leaf:
        raise ValueError(f"{name} requires a gradient, so it cannot be written to")


def _overlap(out: Array, other: Array) -> bool:
    if is_compiling() or _place(out) == "meta" or _place(out) != _place(other):
        return False
    return np.shares_memory(_footprint(out), _footprint(other))


def _place(value: Array) -> str:
    return str(value.device) if is_tensor(value) and not value.is_cpu else "cpu"


def _describe(like: Array, shape: tuple[int, ...], dtype: str) -> str:
    kind = f"a tensor on {like.device}" if is_tensor(like) else "an array"
    return f"{kind} of shape {shape} and dtype {dtype}"


def _footprint(value: Array) -> np.ndarray:
    """Return an array with the addresses of `value`, which must never be read."""
    if not is_tensor(value):
        return value
    if (view := host_view(value)) is not None:
        return view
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
