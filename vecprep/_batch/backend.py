"""Which path a batch takes, and moving data between the two.

Nothing here imports torch: a tensor can only exist once its owner has imported it.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeAlias

import numpy as np

Array: TypeAlias = Any
"""A NumPy array or a torch tensor."""

Batch: TypeAlias = Any
"""An `Array`, or dicts and tuples of them."""

_device_path_forced = ContextVar("vecprep_device_path", default=False)


@contextmanager
def use_device_path() -> Iterator[None]:
    """Send CPU tensors through the torch operations that GPU tensors take, in this thread.

    Examples:
        >>> import torch, vecprep
        >>> with vecprep.use_device_path():
        ...     vecprep.Normalizer()(torch.tensor([[0.0], [2.0]])).flatten()
        tensor([-1.,  1.])
    """
    token = _device_path_forced.set(True)
    try:
        yield
    finally:
        _device_path_forced.reset(token)


def is_tensor(value: object) -> bool:
    """Tell whether `value` is a torch tensor."""
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def is_compiling() -> bool:
    """Tell whether `torch.compile` or `torch.export` is tracing this call."""
    torch = sys.modules.get("torch")
    return torch is not None and torch.compiler.is_compiling()


def takes_device_path(value: Any) -> bool:
    """Tell whether `value` needs torch operations, because kernels cannot or must not see it."""
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor) and _needs_torch(torch, value)


def _needs_torch(torch: Any, value: Any) -> bool:
    return (
        torch.compiler.is_compiling()
        or not value.is_cpu
        or value.requires_grad
        or _device_path_forced.get()
        # A trace or a vmap would take a kernel's result for a constant.
        or torch._C._is_tracing()
        or torch._C._are_functorch_transforms_active()
    )


def to_numpy(value: Any) -> np.ndarray:
    """View an array or CPU tensor as an array; copy from any other device.

    NumPy has no bfloat16, so that becomes float32.
    """
    if type(value) is np.ndarray:
        return value
    if not is_tensor(value):
        return np.asarray(value)
    if value.dtype is sys.modules["torch"].bfloat16:
        value = value.float()
    return value.numpy(force=True)


def host_view(value: Any) -> np.ndarray | None:
    """View a tensor that takes the host path as an array; give None for anything else."""
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(value, torch.Tensor) or _needs_torch(torch, value):
        return None
    return None if value.dtype is torch.bfloat16 else value.numpy()


def to_tensor(value: Any, device: Any, dtype: Any = None) -> Any:
    """Give `value` as a tensor on `device`, sharing its memory where that is possible."""
    torch = sys.modules["torch"]
    if not isinstance(value, torch.Tensor):
        value = np.asarray(value)
        if not is_compiling() and not (value.flags.writeable and value.flags.c_contiguous):
            value = value.copy()  # torch takes neither read-only memory nor negative strides
    return torch.as_tensor(value, device=device, dtype=dtype)


def same_kind(result: np.ndarray, template: Any) -> Array:
    """Give a host result as the kind that came in: as it is, or as a tensor beside `template`."""
    if not is_tensor(template):
        return result
    if template.is_cpu and result.flags.carray:
        return sys.modules["torch"].from_numpy(result)
    return to_tensor(result, template.device)


def dtype_name(dtype: Any) -> str:
    """Name a NumPy or torch dtype in the way both spell it, such as `"float32"`."""
    name = str(dtype)
    return name[6:] if name.startswith("torch.") else np.dtype(dtype).name


def has_float64(device: Any) -> bool:
    """Tell whether a torch device computes in float64; Apple's MPS does not."""
    return device.type != "mps"
