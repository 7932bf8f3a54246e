"""Holding the locks of many objects at once, for a save, a load or a sync.

Nobody knows beforehand which objects those contain, or in what order other threads lock them. So
each lock is taken when it is reached. If one stays busy, all are released, and the work starts
again with that lock first. That cannot deadlock.
"""

import os
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from typing import Any, TypeVar

from vecprep.pickles import Lock

Result = TypeVar("Result")

_FIRST_TIMEOUT = 0.01  # seconds; doubled on each attempt


class _Busy(BaseException):
    """Another thread has the lock in `args`. No `except Exception` may swallow this."""


class _Attempt:
    """The locks that one run of the work has taken."""

    def __init__(self, timeout: float, writes: bool, outer: "_Attempt | None") -> None:
        self.timeout, self.writes = timeout, writes
        self.taken: set[Any] = set()
        # A save inside another save of this thread, as from a signal handler, may use its locks.
        self.borrowed: set[Any] = (
            outer.taken | outer.borrowed if outer and not outer.writes else set()
        )

    def take(self, lock: Lock, timeout: float) -> None:
        self.taken.add(lock)  # first, so that an interrupt cannot leave it taken and unlisted
        if not lock.acquire(timeout=timeout):
            raise _Busy(lock)

    def release(self) -> None:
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


def _free_in_child() -> None:
    """Release the locks of a save in another thread, which does not exist in a forked child."""
    for attempt in _attempts:
        for each in attempt.taken:
            if not each._is_owned():  # noqa: SLF001
                each._at_fork_reinit()  # noqa: SLF001


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_free_in_child)
