"""Refusing a buffer that cannot fit, before any of it is used.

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

from vecprep._arrays.backend import Array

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
    """Give a size as people read it, and exactly."""
    for power, unit in ((4, "TiB"), (3, "GiB"), (2, "MiB"), (1, "KiB")):
        if count >= 1024**power:
            return f"{count / 1024**power:.1f} {unit} ({count:,} bytes)"
    return f"{count} bytes"


def is_host(device: Any) -> bool:
    """Tell whether the host's kernels can see the memory of `device`."""
    return device is None or device.type == "cpu"


def zeros(shape: tuple[int, ...], dtype: str, device: Any) -> Array:
    """Allocate where a buffer keeps its data. Host memory is only taken as it is written."""
    if is_host(device):
        array = np.zeros(shape, dtype)
        _claimed[id(array)] = array
        return array
    torch = sys.modules["torch"]
    with torch.inference_mode(False):  # or no write outside that mode could follow
        return torch.zeros(shape, dtype=getattr(torch, dtype), device=device)


def resize(array: np.ndarray, shape: tuple[int, ...]) -> None:
    """Resize what `zeros` gave on the host, in place. No view of it may be alive."""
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
    """Give the host memory that this process could fill, or None if that is unknown.

    Args:
        filled: Memory that it has filled already, and that is to count.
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
