"""Allocating a buffer's memory, and refusing a buffer that cannot fit.

The operating system grants memory that it does not have, so without this check a run would be
killed hours later, when the buffer fills.
"""

import contextlib
import gc
import math
import os
import sys
import weakref
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from vecprep._arrays.backend import Array, is_tensor, to_numpy
from vecprep._arrays.checks import require
from vecprep._persistence.blocks import CopyBlock, blocks_of, copy_block, copy_saved
from vecprep._persistence.interrupts import Commit
from vecprep._persistence.loading import Check, Transfer, current_visit
from vecprep.pickles import Lock

_MEMINFO, _STATUS = Path("/proc/meminfo"), Path("/proc/self/status")
_CONTAINER_LIMITS = (
    Path("/sys/fs/cgroup/memory.max"),
    Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"),
)
_claimed: weakref.WeakValueDictionary[int, np.ndarray] = weakref.WeakValueDictionary()
"""The host arrays of all buffers that are alive, filled or not."""
_references_lock = Lock()  # keeps `resize` from meeting the references that `check_fits` takes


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
    with _references_lock:
        array.resize(shape, refcheck=False)
    _claimed[id(array)] = array


def _listed_bytes(file: Path, *names: str) -> int | None:
    """Add up some of the sizes that Linux lists in a file."""
    with contextlib.suppress(OSError, KeyError, ValueError):
        fields = dict(line.split(":", 1) for line in file.read_text().splitlines())
        return 1024 * sum(int(fields[name].split()[0]) for name in names)
    return None


def available_bytes(filled: int = 0, *, in_use: int = 0) -> int | None:
    """Return the host memory that this process could fill, or None if that is unknown.

    Args:
        filled: Bytes that it has filled already, to be counted as available too.
        in_use: Bytes that it has filled and keeps, to be taken off a container's limit.
    """
    limits = []
    if (free := _listed_bytes(_MEMINFO, "MemAvailable", "SwapFree")) is not None:
        limits.append(free + filled)
    else:
        with contextlib.suppress(AttributeError, OSError, ValueError):
            limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    for file in _CONTAINER_LIMITS:
        with contextlib.suppress(OSError, ValueError):  # absent, or "max"
            limits.append(max(int(file.read_text()) - in_use, 0))
    return min(limits, default=None)


def _resident_bytes() -> int:
    return _listed_bytes(_STATUS, "RssAnon", "VmSwap") or 0


def _require_available(what: str, needed: int, available: int | None, advice: str) -> None:
    if available is not None and needed > available:
        raise TooLargeError(
            f"{what} needs {format_bytes(needed)}, but only {format_bytes(available)} of memory "
            f"are available: {advice}"
        )


def check_fits(what: str, needed: int, advice: str) -> None:
    """Require that the host has `needed` bytes to spare, even when all other buffers are full."""
    _require_available(what, needed, available_bytes(), advice)
    for collects in (False, True):  # before refusing, free the buffers that nothing refers to
        if collects:
            gc.collect()
        with _references_lock:  # unlike iterating, `valuerefs` is safe if a buffer is added
            others = sum(getattr(array(), "nbytes", 0) for array in _claimed.valuerefs())
        room = available_bytes(min(others, _resident_bytes()))
        if room is None or not others <= room < others + needed:
            return
    raise TooLargeError(
        f"{what} needs {format_bytes(needed)}, and the other buffers of this process "
        f"{format_bytes(others)}, but there is memory for only {format_bytes(room or 0)}: {advice}"
    )


def prepare_fill(
    target: Array, saved: Any, is_vacant: bool, check: Check | None = None,
    copy: CopyBlock = copy_block,
) -> Commit:  # fmt: skip
    """Return the commit that fills `target`, once `check` has passed. See `Transfer`."""
    if isinstance(saved, np.ndarray) or is_tensor(saved):
        if check:
            check(blocks_of(saved))
        return partial(copy_saved, target, saved, copy)
    visit = current_visit()
    if not is_vacant:
        visit.staged_bytes += math.prod(saved.shape) * saved.dtype.itemsize
        _require_available(
            "keeping a buffer's data until the file has proved whole",
            visit.staged_bytes,
            available_bytes(in_use=_resident_bytes()),
            "delete the buffer and load into a new one, which needs no second copy",
        )
    visit.transfers.append(transfer := Transfer(saved, target, is_vacant, check, copy))
    return transfer.commit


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
