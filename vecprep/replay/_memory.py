"""Refusing a buffer that cannot fit, before any of it is used.

The operating system grants memory that it does not have, so without this check a run would be
killed hours later, when the buffer fills.
"""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from vecprep.replay._column import is_host

_MEMINFO = Path("/proc/meminfo")
_CONTAINER_LIMITS = (
    Path("/sys/fs/cgroup/memory.max"),
    Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"),
)


class TooLargeError(MemoryError, ValueError):
    """A wrong argument and a lack of memory at once, so that a handler of either sees it."""


def format_bytes(count: int) -> str:
    """Give a size as people read it, and exactly."""
    for power, unit in ((4, "TiB"), (3, "GiB"), (2, "MiB"), (1, "KiB")):
        if count >= 1024**power:
            return f"{count / 1024**power:.1f} {unit} ({count:,} bytes)"
    return f"{count} bytes"


def available_bytes() -> int | None:
    """Give the host memory that this process could still fill, or None if that is unknown."""
    limits = []
    with contextlib.suppress(OSError, KeyError, ValueError):
        fields = dict(line.split()[:2] for line in _MEMINFO.read_text().splitlines())
        limits.append(1024 * (int(fields["MemAvailable:"]) + int(fields["SwapFree:"])))
    if not limits:
        with contextlib.suppress(AttributeError, OSError, ValueError):
            limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    for file in _CONTAINER_LIMITS:
        with contextlib.suppress(OSError, ValueError):  # absent, or "max"
            limits.append(int(file.read_text()))
    return min(limits, default=None)


def check_fits(what: str, needed: int, advice: str) -> None:
    """Require that the host has `needed` bytes to spare."""
    available = available_bytes()
    if available is not None and needed > available:
        raise TooLargeError(
            f"{what} needs {format_bytes(needed)}, but only {format_bytes(available)} of memory "
            f"are available: {advice}"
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
