"""All arithmetic, in three implementations that no caller tells apart. Start at `contract.py`."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from vecprep._arrays import tree
from vecprep._arrays.backend import Array, Batch, dtype_name, is_tensor
from vecprep._ops import numba
from vecprep._ops.binding import BoundStep, StepCache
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


def row_reader(steps: StepCache, batches: Sequence[Batch]) -> Callable[[Array], Sequence[Batch]]:
    """Return a function that copies rows out of contiguous batches, all leaves at once."""
    if not any(isinstance(batch, (Mapping, tuple)) for batch in batches):
        return steps.last(*batches) or steps.bind(_bind_fetch, *batches)
    nesting, leaves = tree.nesting_of(batches), tree.flatten(batches)
    fetch = row_reader(steps, [*leaves.values()])
    return lambda rows: tree.replace_leaves(nesting, dict(zip(leaves, fetch(rows), strict=True)))


def _bind_fetch(*leaves: Array) -> BoundStep:
    return implementation_for(*leaves).buffers.bind_fetch(*leaves)


def _is_bfloat16(value: Any) -> bool:
    return is_tensor(value) and dtype_name(value.dtype) == "bfloat16"
