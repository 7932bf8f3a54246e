"""Telling arrays from tensors, choosing the host or the device path, and converting.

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

CACHE_LINE = 64  # bytes

forced_path: ContextVar[str | None] = ContextVar("vecprep_device_path", default=None)


@contextmanager
def use_device_path(*, fused: bool = False) -> Iterator[None]:
    """Send CPU tensors through the code for GPUs, within a `with` block in this thread.

    Args:
        fused: Take the fused GPU kernels, and not torch's operations. On the CPU they need
            Triton's interpreter: set `TRITON_INTERPRET=1` before Triton is imported.

    Examples:
        >>> import torch, vecprep
        >>> with vecprep.use_device_path():
        ...     vecprep.Normalizer()(torch.tensor([[0.0], [2.0]])).flatten()
        tensor([-1.,  1.])
    """
    token = forced_path.set("fused" if fused else "torch")
    try:
        # The interpreter computes in NumPy, which would warn of NaN in lanes that are masked off.
        with np.errstate(all="ignore" if fused else None):
            yield
    finally:
        forced_path.reset(token)


def is_tensor(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def is_compiling() -> bool:
    """Return whether `torch.compile` or `torch.export` is tracing this call."""
    torch = sys.modules.get("torch")
    return torch is not None and torch.compiler.is_compiling()


def takes_device_path(value: Any) -> bool:
    """Return whether `value` needs torch operations, because kernels cannot or must not see it."""
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor) and _needs_torch(torch, value)


def _needs_torch(torch: Any, value: Any) -> bool:
    return _is_watched(torch, value) or not value.is_cpu or forced_path.get() is not None


def _is_watched(torch: Any, value: Any) -> bool:
    """Return whether autograd, a trace or a vmap would take a kernel's result for a constant."""
    return (
        torch.compiler.is_compiling()
        or value.requires_grad
        or torch._C._is_tracing()  # noqa: SLF001
        or torch._C._are_functorch_transforms_active()  # noqa: SLF001
    )


def suits_fused_kernels(value: Any) -> bool:
    """Return whether a tensor on the device path is plain memory that Triton can reach."""
    torch = sys.modules["torch"]
    if _is_watched(torch, value) or type(value) not in (torch.Tensor, torch.nn.Parameter):
        return False
    return value.is_cuda or (value.is_cpu and forced_path.get() == "fused")


def is_capturing() -> bool:
    """Return whether a CUDA graph is being captured."""
    torch = sys.modules.get("torch")
    if torch is None or torch.compiler.is_compiling():
        return False
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def refuse_in_capture(what: str, advice: str) -> None:
    """Raise where a CUDA graph would silently repeat the host's part of one call for ever."""
    if is_capturing():
        raise RuntimeError(f"{what} cannot be captured in a CUDA graph: {advice}")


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
    """View a tensor that takes the host path as an array; return None for anything else."""
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(value, torch.Tensor) or _needs_torch(torch, value):
        return None
    return None if value.dtype is torch.bfloat16 else value.numpy()


def to_tensor(value: Any, device: Any, dtype: Any = None) -> Any:
    """Return `value` as a tensor on `device`, sharing its memory where that is possible.

    Host data are cast before they move, since MPS has no float64, and a GPU is not waited for.
    """
    torch = sys.modules["torch"]
    if not isinstance(value, torch.Tensor):
        value = np.asarray(value)
        if not is_compiling() and not (value.flags.writeable and value.flags.c_contiguous):
            value = value.copy()  # torch takes neither read-only memory nor negative strides
        value = torch.as_tensor(value, device="cpu")
    device = torch.device(device)
    if not value.is_cpu or device.type == "cpu":
        return value.to(device, dtype)
    if dtype is None and value.dtype is torch.float64 and not has_float64(device):
        dtype = torch.float32
    if device.type != "cuda" or is_compiling() or value.requires_grad:
        return value.to("cpu", dtype).to(device)
    refuse_in_capture("a copy from the host", f"pass tensors that are on {device}")
    # Always a copy, since the caller may reuse its memory before the GPU has read it.
    staged = torch.empty(value.shape, dtype=dtype or value.dtype, device="cpu", pin_memory=True)
    return staged.copy_(value).to(device, non_blocking=True)


def to_kind(value: Array, device: Any) -> Array:
    """Return an array if `device` is None, and otherwise a detached tensor on it."""
    if device is None:
        return to_numpy(value)
    return to_tensor(value.detach() if is_tensor(value) else value, device)


def same_kind(result: np.ndarray, template: Any) -> Array:
    """Return an array as it is or, if `template` is a tensor, as a tensor on its device."""
    if not is_tensor(template):
        return result
    if template.is_cpu and result.flags.carray:
        return sys.modules["torch"].from_numpy(result)
    return to_tensor(result, template.device)


def dtype_name(dtype: Any) -> str:
    """Return the name that NumPy and torch share for a dtype, such as `"float32"`."""
    name = str(dtype)
    return name[6:] if name.startswith("torch.") else np.dtype(dtype).name


def has_float64(device: Any) -> bool:
    """Return whether a torch device computes in float64; Apple's MPS does not."""
    return device.type != "mps"
