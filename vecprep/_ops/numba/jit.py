"""Compiling kernels with Numba, and a disk cache that can be trusted."""

import contextlib
import functools
import hashlib
import pickle
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
from numba.core.caching import FunctionCache
from numba.core.serialize import dumps

from vecprep._arrays.backend import CACHE_LINE
from vecprep._ops import table

# No fastmath: it lets the compiler assume that there is no NaN, and drop the checks for one.
_OPTIONS = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}


if numba.config.DISABLE_JIT:
    raise ImportError(
        "vecprep's kernels use vector instructions that Python cannot run, so it needs Numba's "
        "compiler: unset NUMBA_DISABLE_JIT"
    )


class _CheckedFiles:
    """One file for each compiled kernel, named by all that shaped it, with a checksum.

    Numba's own files have none, so a damaged one crashes the process, and they share an index
    that two processes can mix up.
    """

    def __init__(self, stem: Path, stamp: str) -> None:
        self._stem, self._stamp = stem, stamp

    def _file(self, key: Any) -> Path:
        digest = hashlib.sha256(f"{self._stamp} {key}".encode()).hexdigest()
        return Path(f"{self._stem}.{digest[:24]}.nbc")

    def load(self, key: Any) -> Any:
        file = self._file(key)
        with contextlib.suppress(OSError):
            content = file.read_bytes()
            if content[:4] == _checksum(file, content[4:]):
                return pickle.loads(content[4:])
        return None

    def save(self, key: Any, compiled: Any) -> None:
        file, content = self._file(key), dumps(compiled)
        file.write_bytes(_checksum(file, content) + content)


def _checksum(file: Path, content: bytes) -> bytes:
    return zlib.crc32(content, zlib.crc32(file.name.encode())).to_bytes(4)


class _Cache(FunctionCache):
    """Numba's cache, where any fault costs a compilation and never a wrong kernel."""

    def __init__(self, function: Any) -> None:
        super().__init__(function)
        stem = Path(self.cache_path, self._impl.filename_base)
        self._cache_file = _CheckedFiles(stem, _cache_stamp())

    def save_overload(self, sig: Any, data: Any) -> None:
        with contextlib.suppress(OSError):
            super().save_overload(sig, data)


@functools.cache
def _cache_stamp() -> str:
    """Sum up what shapes the kernels. Numba only watches the file that defines each."""
    stamp = CACHE_LINE  # all that kernels take from outside `_ops`
    folder = Path(__file__).parent
    for file in sorted([*folder.parent.glob("*.py"), *folder.rglob("*.py")]):
        stamp = zlib.crc32(file.read_bytes(), stamp)
    return f"{numba.__version__} {numba.config.BOUNDSCHECK} {stamp}"


def kernel(function: Callable[..., Any], **options: Any) -> Any:
    """Compile a function on first use, with the GIL released, and cache it on disk.

    Kernels check no bounds, so their callers do. Where no folder is writable, neither the
    package's nor the user's cache, each process compiles for itself.
    """
    dispatcher = numba.njit(**_OPTIONS | options)(function)
    with contextlib.suppress(RuntimeError, OSError):
        dispatcher._cache = _Cache(function)  # noqa: SLF001
    return dispatcher


def lean_kernel(function: Callable[..., Any]) -> Any:
    """Compile a kernel of microseconds that allocates nothing, for half the cost of a call.

    It keeps the GIL, since getting that back from a busy thread takes milliseconds.
    """
    return kernel(function, _nrt=False, nogil=False)


def inline(function: Callable[..., Any]) -> Any:
    """Compile a small function into the kernels that call it. Python may call it as it is."""
    return numba.extending.register_jitable(forceinline=True, error_model="numpy")(function)


inline(table.combine)
inline(table.spread)
