"""Holding many pieces still at once, for a save, a load or a sync.

Which pieces a piece holds, and in what order other threads lock them, is not known beforehand. So
the work takes each lock as it comes to it, and if one stays busy, lets go of all and starts again
with that one. That cannot deadlock.
"""

import os
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from typing import Any, TypeVar

from vecprep.pickles import Lock

Result = TypeVar("Result")

_FIRST_PATIENCE = 0.01  # seconds


class _Busy(BaseException):
    """Another thread keeps the lock in `args`. No `Exception`, so that it passes for no damage."""


class _Holding:
    def __init__(self, patience: float, changes: bool, outer: "_Holding | None") -> None:
        self.patience, self.changes = patience, changes
        self.taken: set[Any] = set()
        # A save within a save of this thread, as from a signal handler, may use its locks.
        self.borrowed: set[Any] = (
            outer.taken | outer.borrowed if outer and not outer.changes else set()
        )

    def take(self, lock: Lock, timeout: float) -> None:
        self.taken.add(lock)  # first, so that no interrupt comes between taking and noting it
        if not lock.acquire(timeout=timeout):
            raise _Busy(lock)

    def release(self) -> None:
        for lock in self.taken:
            with suppress(RuntimeError):  # not taken after all, or let go already
                lock.release()
        _holdings.discard(self)


_current: ContextVar[_Holding | None] = ContextVar("vecprep_holding", default=None)
_holdings: set[_Holding] = set()


def holding_still(work: Callable[[], Result], *, changes: bool = False) -> Result:
    """Run `work`, and keep until its end the locks of each piece that it gives to `hold`.

    It may be started several times, so it must change no piece before its last `hold`.
    """
    patience, busy, outer = _FIRST_PATIENCE, None, _current.get()
    while True:
        holding = _Holding(patience, changes, outer)
        try:
            try:
                _holdings.add(holding)
                _current.set(holding)
                if busy is not None:
                    holding.take(busy, -1)
                return work()
            finally:
                _current.set(outer)
                holding.release()
        except _Busy as signal:
            patience, busy = 2 * patience, signal.args[0]
        finally:  # again, for an interrupt that came while letting go
            _current.set(outer)
            holding.release()


def hold(piece: object) -> None:
    """Inside `holding_still`, take every `Lock` among a piece's attributes."""
    if (holding := _current.get()) is None:
        return
    for name, lock in list(vars(piece).items()):
        if type(lock) is not Lock or lock in holding.taken or lock in holding.borrowed:
            continue
        if not lock._is_owned():  # type: ignore[attr-defined]  # noqa: SLF001
            holding.take(lock, holding.patience)
        elif name == "_lock":
            raise RuntimeError(
                f"this thread is in the middle of changing the {type(piece).__name__}, so its "
                "state is not whole. In a signal handler, set a flag, and save after the step"
            )


def _free_in_child() -> None:
    """A fork during a save in the background leaves behind the thread that would let go."""
    for holding in _holdings:
        for lock in holding.taken:
            if not lock._is_owned():  # noqa: SLF001
                lock._at_fork_reinit()  # noqa: SLF001


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_free_in_child)
