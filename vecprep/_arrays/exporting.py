"""Calls that run once while torch traces, and stay out of the graph. Imported only then.

Objects are passed by their `id`, since torch 2.7 takes only constants and tensors here.
"""

import gc
from typing import Any

import torch
from torch._dynamo import symbolic_convert
from torch.utils._python_dispatch import _disable_current_modes


def _object_with(identity: int) -> Any:
    return next(obj for obj in gc.get_objects() if id(obj) == identity)


@torch.compiler.assume_constant_result
def is_exporting() -> bool:
    """Ask outside the trace, in which torch 2.7 also says True for `torch.compile`."""
    tracer = getattr(symbolic_convert.tls, "current_tx", None)  # only it shows 2.7's strict export
    return torch.compiler.is_exporting() or (tracer is not None and tracer.export)


@torch.compiler.assume_constant_result
def untraced(function: Any, identity: int, *args: Any) -> bool:
    with _disable_current_modes():  # or it would see fake tensors
        function(_object_with(identity), *args)
    return True


@torch.compiler.assume_constant_result
def as_constant(identity: int) -> torch.Tensor:
    """Return a `MirroredArray` as a tensor: a strict export drops the values of NumPy arrays."""
    return torch.from_numpy(_object_with(identity).read().copy())
