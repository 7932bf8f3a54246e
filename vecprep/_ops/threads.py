"""Splitting a kernel over threads.

Numba's own `parallel=True` is not used: each of its threading layers breaks either after `fork`
or when called from several threads. Kernels release the GIL, so plain threads serve.
"""

import os
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from typing import Any

from vecprep._arrays.checks import check_int

MIN_BYTES_PER_THREAD = 1 << 22
"""Waking a thread and filling its core's cache costs about as much as moving this much memory."""

_DEFAULT_MAX_THREADS = 8  # the kernels are bound by memory, which more threads do not widen
_MAX_THREADS = 256


def _default_num_threads() -> int:
    requested = os.environ.get("OMP_NUM_THREADS", "").split(",")[0].strip()
    if requested.isdecimal() and int(requested) > 0:
        return int(requested)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(cores or 1, _DEFAULT_MAX_THREADS)


_num_threads = _default_num_threads()
_pool: ThreadPoolExecutor


def _new_pool() -> None:
    global _pool
    _pool = ThreadPoolExecutor(_MAX_THREADS, "vecprep")  # starts threads only as they are needed


_new_pool()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_new_pool)  # a child inherits none of the threads


def set_num_threads(count: int) -> None:
    """Set how many threads a large batch may use on the host. Results do not depend on it.

    The default is `OMP_NUM_THREADS` or, without it, the usable cores up to 8.
    """
    global _num_threads
    _num_threads = check_int("the number of threads", count, 1)


def get_num_threads() -> int:
    """Return how many threads a large batch may use on the host."""
    return _num_threads


def is_worth_splitting(work: int) -> bool:
    """Return whether `split` would use several threads for this much work."""
    return work >= 2 * MIN_BYTES_PER_THREAD and _num_threads > 1


def split(kernel: Callable[..., Any], count: int, work: int, *args: Any) -> None:
    """Run `kernel(*args, start, stop)` over `range(count)`, on several threads if that pays.

    Args:
        kernel: Must give each index the same result however the range is cut.
        count: The number of independent items.
        work: The cost of all items, as the bytes that a copy could move in the same time.
        *args: The kernel's leading arguments.
    """
    parts = min(_num_threads, count, work // MIN_BYTES_PER_THREAD)
    # Once the main thread has ended, as in an atexit handler, a pool takes no more work.
    if parts < 2 or not threading.main_thread().is_alive():
        kernel(*args, 0, count)
        return
    own, *others = pairwise(count * part // parts for part in range(parts + 1))
    futures = [_pool.submit(kernel, *args, *bounds) for bounds in others]
    try:
        kernel(*args, *own)
    finally:
        for future in futures:
            future.result()
