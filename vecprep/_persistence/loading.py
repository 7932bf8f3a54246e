"""A load changes every object or none, even if its file fails or changes halfway.

It has three stages. Each object checks its state, and says where its large arrays are to go. Then
the file is read, once, and its checksum is taken of the very bytes that are kept. Only then do the
commits run, and they touch no file.
"""

from collections.abc import Callable, Iterable, Sequence
from contextvars import ContextVar, copy_context
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeAlias, TypeVar

import numpy as np

from vecprep._arrays.backend import Array
from vecprep._persistence.blocks import CopyBlock, Index, blocks_of
from vecprep._persistence.interrupts import Commit, run_atomically
from vecprep._persistence.locks import with_locks

Result = TypeVar("Result")

Check: TypeAlias = Callable[[Iterable[np.ndarray]], None]
"""Takes the blocks of a large array, and raises if they cannot be loaded."""


@dataclass
class Transfer:
    """A large array on its way from a file to its target.

    A vacant target holds no data yet, so it is written at once, and zeroed if the load fails. For
    any other, the blocks are kept in `staged` until the commit.
    """

    saved: Any
    target: Array
    is_vacant: bool
    check: Check | None
    copy: CopyBlock
    is_written: bool = False
    staged: list[tuple[Index, np.ndarray]] = field(default_factory=list)

    def take(self, index: Index, block: np.ndarray) -> None:
        if self.is_vacant:
            self.is_written = True
            self.copy(self.target, index, block)
        else:
            self.staged.append((index, block))

    def check_taken(self) -> None:
        if self.check:
            self.check(blocks_of(self.target) if self.is_vacant else (b for _, b in self.staged))

    def commit(self) -> None:
        while self.staged:  # freed one by one, since the target may take memory as it is written
            self.copy(self.target, *self.staged[-1])
            self.staged.pop()

    def undo(self) -> None:
        self.staged.clear()
        if self.is_written:
            self.target[...] = 0


@dataclass
class Visit:
    """What one save or load has come across so far."""

    states: dict[int, tuple[object, Any]] = field(default_factory=dict)
    """Each object, which is kept so that its id stays its own, and its state."""
    transfers: list[Transfer] = field(default_factory=list)
    staged_bytes: int = 0

    def run(self, work: Callable[[], Result]) -> Result:
        context = copy_context()  # so that no interrupt can leave this visit the current one
        context.run(_current.set, self)
        return context.run(work)


_current: ContextVar[Visit | None] = ContextVar("vecprep_visit", default=None)


def current_visit() -> Visit:
    return _current.get() or Visit()


def load_atomically(
    prepare: Callable[[], Commit], read: Callable[[Sequence[Transfer]], None] | None = None
) -> None:
    """Check and load objects so that no failure, save in another thread or Ctrl-C splits them.

    Args:
        prepare: Checks the states, and returns the commit.
        read: For a file: feeds and checks the transfers, and raises unless the file is whole.
    """

    def load() -> None:
        visit, has_begun = Visit(), list[bool]()
        commit = visit.run(prepare)
        try:
            if read:
                read(visit.transfers)
            run_atomically(partial(has_begun.append, True), commit)
        finally:
            if not has_begun:
                run_atomically(*(transfer.undo for transfer in visit.transfers))

    with_locks(load, writes=True)
