"""Allocating a buffer's memory, and refusing a buffer that cannot fit.

The operating system grants memory that it does not have, so without this check a run would be
killed hours later, when the buffer fills.
"""

import contextlib
import os
import sys
import warnings
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from vecprep._arrays.backend import Array, to_numpy
from vecprep._arrays.checks import require

_MEMINFO, _STATUS = Path("/proc/meminfo"), Path("/proc/self/status")
_CONTAINER_LIMITS = (
    Path("/sys/fs/cgroup/memory.max"),
    Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"),
)
_claimed: weakref.WeakValueDictionary[int, np.ndarray] = weakref.WeakValueDictionary()
"""The host arrays of all buffers that are alive, filled or not."""


class TooLargeError(MemoryError, ValueError):
    """A wrong argument and a lack of memory at once, so that a handler of either sees it."""


def format_bytes(count: int) -> str:
    """Format a size, such as "1.5 MiB (1,572,864 bytes)"."""
    for power, unit in ((4, "TiB"), (3, "GiB"), (2, "MiB"), (1, "KiB")):
        if count >= 1024**power:
            return f"{count / 1024**power:.1f} {unit} ({count:,} bytes)"
    return f"{count} bytes"


def check_device(device: Any) -> Any:
    """Return None, which stands for NumPy, or a torch device that exists."""
    if device is None:
        return None
    torch = require("torch", "torch")
    try:
        return torch.empty(0, device=device).device
    except (AssertionError, ImportError, RuntimeError, TypeError) as error:
        reason = str(error).partition("\n")[0]
        raise ValueError(
            f"device must be None (NumPy) or a usable torch device, got {device!r}: {reason}"
        ) from None


def is_host(device: Any) -> bool:
    """Return whether `device` stands for main memory."""
    return device is None or device.type == "cpu"


def numpy_dtype(dtype: str) -> np.dtype:
    """Return the dtype, or for bfloat16, which NumPy lacks, integers of its size."""
    return np.dtype("int16" if dtype == "bfloat16" else dtype)


def zeros(shape: tuple[int, ...], dtype: str, device: Any) -> Array:
    """Allocate an array, or a tensor on `device`. Main memory is only taken as it is written."""
    if is_host(device):
        array = np.zeros(shape, numpy_dtype(dtype))
        _claimed[id(array)] = array
        return adopt(array, dtype, device)
    torch = sys.modules["torch"]
    with torch.inference_mode(False):  # or no write outside that mode could follow
        return torch.zeros(shape, dtype=getattr(torch, dtype), device=device)


def adopt(array: np.ndarray, dtype: str, device: Any) -> Array:
    """Return an array as it is for no device, and as a tensor in the same memory for the CPU."""
    if device is None:
        return array
    torch = sys.modules["torch"]
    with torch.inference_mode(False):
        return torch.from_numpy(array).view(getattr(torch, dtype))


def numpy_if_host(data: Array, device: Any) -> Array:
    """View main memory as an array, and leave a GPU's tensors where they are."""
    return to_numpy(data) if is_host(device) else data


def resize(array: np.ndarray, shape: tuple[int, ...]) -> None:
    """Resize an array from `zeros`, in place. No view of it may be alive."""
    del _claimed[id(array)]  # NumPy counts even a weak reference as a view
    array.resize(shape, refcheck=False)
    _claimed[id(array)] = array


def _listed_bytes(file: Path, *names: str) -> int | None:
    """Add up some of the sizes that Linux lists in a file."""
    with contextlib.suppress(OSError, KeyError, ValueError):
        fields = dict(line.split(":", 1) for line in file.read_text().splitlines())
        return 1024 * sum(int(fields[name].split()[0]) for name in names)
    return None


def available_bytes(filled: int = 0) -> int | None:
    """Return the host memory that this process could fill, or None if that is unknown.

    Args:
        filled: Bytes that it has filled already, to be counted as available too.
    """
    limits = []
    if (free := _listed_bytes(_MEMINFO, "MemAvailable", "SwapFree")) is not None:
        limits.append(free + filled)
    else:
        with contextlib.suppress(AttributeError, OSError, ValueError):
            limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    for file in _CONTAINER_LIMITS:
        with contextlib.suppress(OSError, ValueError):  # absent, or "max"
            limits.append(int(file.read_text()))
    return min(limits, default=None)


def check_fits(what: str, needed: int, advice: str) -> None:
    """Require that the host has `needed` bytes to spare, and warn if other buffers need them."""
    available = available_bytes()
    if available is not None and needed > available:
        raise TooLargeError(
            f"{what} needs {format_bytes(needed)}, but only {format_bytes(available)} of memory "
            f"are available: {advice}"
        )
    others = sum(array.nbytes for array in list(_claimed.values()))
    room = available_bytes(min(others, _listed_bytes(_STATUS, "RssAnon", "VmSwap") or 0))
    if room is not None and others <= room < others + needed:
        warnings.warn(
            f"{what} needs {format_bytes(needed)}, and the other buffers of this process "
            f"{format_bytes(others)}. There is memory for {format_bytes(room)}, so the process "
            f"will be killed before all are full: {advice}",
            RuntimeWarning,
            stacklevel=2,
        )


@contextlib.contextmanager
def claiming(what: str, needed: int, device: Any, advice: str) -> Iterator[None]:
    """Allocate `needed` bytes in this block, or get an error that states them."""
    if is_host(device):
        check_fits(what, needed, advice)
    try:
        yield
    except (MemoryError, RuntimeError) as error:  # torch raises the second
        raise TooLargeError(
            f"{what} needs {format_bytes(needed)}, which {device or 'the host'} cannot give: "
            f"{advice}"
        ) from error
