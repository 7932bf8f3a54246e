"""The names that stored pickles call. They stay here for good; programs need none of them."""

import _thread
import pkgutil
import weakref
from functools import partialmethod
from typing import Any, ClassVar


def blank(kind: Any) -> Any:
    """Create an object without running its constructor, from a public name or a user's class."""
    cls = pkgutil.resolve_name(kind) if isinstance(kind, str) else kind
    return cls.__new__(cls)


class Lock(_thread.RLock):  # type: ignore[misc]
    """A reentrant lock whose copy is a new lock. It is in C, so Ctrl-C cannot leave it taken."""

    alive: ClassVar["weakref.WeakValueDictionary[int, Lock]"] = weakref.WeakValueDictionary()

    def __init__(self) -> None:
        Lock.alive[id(self)] = self

    def __reduce__(self) -> tuple[Any, ...]:
        return Lock, ()


class BoundInit:
    """An `__init__` without arguments, which calls that of a base class with these."""

    def __init__(self, base: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.base, self.args, self.kwargs = base, args, kwargs

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        bound = partialmethod(self.base.__init__, *self.args, **self.kwargs)
        return bound.__get__(instance, owner)
