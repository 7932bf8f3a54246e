"""Holding the locks of many objects at once, for a save, a load, a sync or a fork.

Nobody knows beforehand which objects those contain, or in what order other threads lock them. So
each lock is taken when it is reached. If one stays busy, all are released, and the work starts
again with that lock first. That cannot deadlock.
"""

import concurrent.futures.thread  # noqa: F401  # its fork hooks must come before ours
import os
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from typing import Any, TypeVar

from vecprep.pickles import Lock

Result = TypeVar("Result")

_FIRST_TIMEOUT = 0.01  # seconds; doubled on each attempt
_FORK_PATIENCE = 2.0  # seconds; a step that takes longer may be waiting for the thread that forks


class _Busy(BaseException):
    """Another thread has the lock in `args`. No `except Exception` may swallow this."""


class _Attempt:
    """The locks that one run of the work has taken."""

    def __init__(self, timeout: float, writes: bool, outer: "_Attempt | None") -> None:
        self.timeout, self.writes = timeout, writes
        self.taken: set[Any] = set()
        self.held: set[Any] = set()
        # A save inside another save of this thread, as from a signal handler, may use its locks.
        self.borrowed: set[Any] = (
            outer.taken | outer.borrowed if outer and not outer.writes else set()
        )

    def take(self, lock: Lock, timeout: float) -> None:
        self.taken.add(lock)  # first, so that an interrupt cannot leave it taken and unlisted
        if not lock.acquire(timeout=timeout):
            raise _Busy(lock)
        self.held.add(lock)

    def release(self) -> None:
        self.held.clear()
        for lock in self.taken:
            with suppress(RuntimeError):  # never acquired, or released already
                lock.release()
        _attempts.discard(self)


_current: ContextVar[_Attempt | None] = ContextVar("vecprep_locks", default=None)
_attempts: set[_Attempt] = set()


def with_locks(work: Callable[[], Result], *, writes: bool = False) -> Result:
    """Run `work`, and keep until its end the locks of each object that it passes to `lock`.

    `work` may be started several times, so it must change nothing before its last `lock`.
    """
    timeout, busy, outer = _FIRST_TIMEOUT, None, _current.get()
    while True:
        attempt = _Attempt(timeout, writes, outer)
        try:
            try:
                _attempts.add(attempt)
                _current.set(attempt)
                if busy is not None:
                    attempt.take(busy, -1)
                return work()
            finally:
                _current.set(outer)
                attempt.release()
        except _Busy as signal:
            timeout, busy = 2 * timeout, signal.args[0]
        finally:  # again, in case an interrupt came during the release
            _current.set(outer)
            attempt.release()


def lock(obj: Any) -> None:
    """Inside `with_locks`, take the locks that an object declares in `_locks`."""
    if (attempt := _current.get()) is None:
        return
    for index, each in enumerate(obj._locks()):  # noqa: SLF001
        if each in attempt.taken or each in attempt.borrowed:
            continue
        if not each._is_owned():  # noqa: SLF001
            attempt.take(each, attempt.timeout)
        elif index == 0:
            raise RuntimeError(
                f"this thread is in the middle of changing the {type(obj).__name__}, so its "
                "state is not whole. In a signal handler, set a flag, and save after the step"
            )


_forking = threading.local()
_one_fork = Lock()  # or two threads that fork would keep each other waiting


def _others_locks() -> list[Any]:
    """List the locks that this thread does not hold, from the outermost wrapper's inwards."""
    locks: list[Any] = [each() for each in reversed(Lock.alive.valuerefs())]
    return [each for each in locks if each is not None and not each._is_owned()]  # noqa: SLF001


def _hold_for_fork() -> None:
    """Wait until no other thread is in the middle of a change, since the child has no others."""
    with _one_fork:
        _hold_all()


def _hold_all() -> None:
    """Take Numba's compiler lock and all of ours, but those of a save, and any that stays busy."""
    numba = sys.modules.get("numba.core.compiler_lock")
    compiler = numba.global_compiler_lock._lock if numba else Lock()  # noqa: SLF001
    timeout, busy, stuck, start = _FIRST_TIMEOUT, compiler, set(), time.monotonic()
    while True:
        attempt = _forking.attempt = _Attempt(timeout, writes=False, outer=None)
        try:
            for each in dict.fromkeys((busy, compiler, *_others_locks())):
                is_saved = any(each in a.held and not a.writes for a in _attempts.copy())
                if not (is_saved or each in stuck):
                    attempt.take(each, timeout)
            return
        except _Busy as signal:
            attempt.release()
            timeout, busy = min(2 * timeout, _FORK_PATIENCE / 4), signal.args[0]
        if is_idle := busy is not compiler and compiler.acquire(blocking=False):
            compiler.release()
        if not is_idle or any(busy in each.held for each in _attempts.copy()):
            start = time.monotonic()  # a compilation or a load ends, however long it takes
        elif time.monotonic() - start > _FORK_PATIENCE:
            stuck.add(busy)


def _free_in_child() -> None:
    _forking.attempt.release()
    _attempts.clear()
    for each in _others_locks():
        each._at_fork_reinit()  # noqa: SLF001


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_hold_for_fork,
        after_in_parent=lambda: _forking.attempt.release(),
        after_in_child=_free_in_child,
    )
