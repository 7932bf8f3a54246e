"""Compiling kernels with Numba, and a disk cache that can be trusted."""

import contextlib
import functools
import sys
import zlib
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

import numba
from llvmlite.binding import get_host_cpu_name
from numba.core.caching import FunctionCache

# No fastmath: it lets the compiler assume that there is no NaN, and drop the checks for one.
_OPTIONS = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}


class _Cache(FunctionCache):
    """Numba's cache, where any fault costs a compilation and never a wrong kernel."""

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        try:
            compiled = super().load_overload(sig, target_context)
        except Exception:  # a damaged entry, which the next save replaces
            with contextlib.suppress(OSError):
                self.flush()
            return None
        # Processes that fill a cold cache at once can store two signatures under one name.
        return compiled if compiled and compiled.signature.args == tuple(sig) else None

    def save_overload(self, sig: Any, data: Any) -> None:
        with contextlib.suppress(OSError):
            super().save_overload(sig, data)


@functools.cache
def _source_files(module_name: str) -> frozenset[str]:
    """Find a module's file and those of the vecprep modules it imports, directly or not."""
    module = sys.modules[module_name]
    files = {module.__file__ or ""}
    for value in list(vars(module).values()):
        name = value.__name__ if isinstance(value, ModuleType) else getattr(value, "__module__", "")
        if isinstance(name, str) and name.startswith("vecprep.") and name != module_name:
            files |= _source_files(name)
    return frozenset(files)


@functools.cache
def _cache_stamp(module_name: str) -> int:
    """Sum up what shapes a module's kernels. Numba only watches the one file."""
    stamp = zlib.crc32(f"{get_host_cpu_name()} {numba.config.BOUNDSCHECK}".encode())
    for file in sorted(_source_files(module_name)):
        stamp = zlib.crc32(Path(file).read_bytes(), stamp)
    return stamp


def kernel(function: Callable[..., Any], **options: Any) -> Any:
    """Compile a function on first use, with the GIL released, and cache it on disk.

    Kernels check no bounds, so their callers do. Where no folder is writable, neither the
    package's nor the user's cache, each process compiles for itself.
    """
    dispatcher = numba.njit(**_OPTIONS | options)(function)
    with contextlib.suppress(RuntimeError, OSError):
        function.__qualname__ += f"_{_cache_stamp(function.__module__):08x}"  # names the files
        dispatcher._cache = _Cache(function)
    return dispatcher


def lean_kernel(function: Callable[..., Any]) -> Any:
    """Compile a kernel of microseconds that allocates nothing, for half the cost of a call.

    It keeps the GIL, since getting that back from a busy thread takes milliseconds.
    """
    return kernel(function, _nrt=False, nogil=False)


def inline(function: Callable[..., Any]) -> Any:
    """Compile a small function into the kernels that call it. Python may call it as it is."""
    return numba.extending.register_jitable(forceinline=True, error_model="numpy")(function)
