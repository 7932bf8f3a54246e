"""What vecprep's pickles name. They rely on this module for good; programs need none of it.

An object is pickled as its public name, its settings and its state, so that private modules and
attributes can change between releases. Release 0.1.0 pickled its private attributes instead.
"""

import _thread
import pkgutil
import sys
from functools import partialmethod
from types import ModuleType
from typing import Any

_OWN = "vecprep"


def blank(kind: Any) -> Any:
    """Make an object that has no state yet, from its public name or from a user's class."""
    cls = pkgutil.resolve_name(kind) if isinstance(kind, str) else kind
    return cls.__new__(cls)


class Lock(_thread.RLock):  # type: ignore[misc]
    """A lock whose copy is a new one. Ctrl-C cannot leave it taken, since it is written in C."""

    def __reduce__(self) -> tuple[Any, ...]:
        return Lock, ()


class Pickled:
    """Pickles and copies an object by the four methods that its class supplies."""

    def _settings(self) -> dict[str, Any]:
        """Give the keyword arguments from which `_construct` makes an object like this one."""
        raise NotImplementedError

    def _construct(self, settings: dict[str, Any]) -> None:
        """Run vecprep's constructor, since that of a user's subclass may take anything."""
        own_class(type(self)).__init__(self, **settings)

    def _contents(self) -> Any:
        """Give the state, as plain data and public objects. Objects that are shared stay so."""

    def _fill(self, contents: Any) -> None:
        """Take what `_contents` gave. Its arrays may be read-only, or another object's."""

    def _upgrade(self, attributes: dict[str, Any]) -> tuple[dict[str, Any], Any]:
        """Give settings and contents for the attributes of 0.1.0, and pop those that were its."""
        raise NotImplementedError

    def __reduce__(self) -> tuple[Any, ...]:
        cls = type(self)
        package = ".".join(cls.__module__.split(".")[:2])
        kind = f"{package}:{cls.__name__}" if package.startswith("vecprep.") else cls
        return blank, (kind,), self.__getstate__()

    def __getstate__(self) -> dict[str, Any]:
        settings, plain = self._settings(), blank(type(self))
        plain._construct(settings)  # noqa: SLF001
        added = {name: value for name, value in vars(self).items() if name not in vars(plain)}
        return {_OWN: (settings, self._contents()), **added}

    def __setstate__(self, state: dict[str, Any]) -> None:
        added = dict(state)
        if "_lock" not in added:  # or a subclass has pickled all of today's attributes itself
            settings, contents = added.pop(_OWN, None) or self._upgrade(added)
            self._construct(settings)
            self._fill(contents)
        vars(self).update(added)


def own_class(cls: type) -> Any:
    """Give the nearest class of vecprep's that a class is or descends from."""
    return next(base for base in cls.__mro__ if base.__module__.startswith("vecprep."))


class Record:
    """Stands for a private class of 0.1.0: holds its attributes, and in `args` its arguments."""

    args: tuple[Any, ...]

    def __new__(cls, *args: Any) -> "Record":
        """Keep the arguments of a class that was pickled as a call."""
        record = super().__new__(cls)
        record.args = args
        return record


def keep_loadable(module: str, **classes: type) -> None:
    """Let pickles of 0.1.0 find classes under names that they no longer have.

    If `module` still exists, it must have been imported.
    """
    vars(sys.modules.setdefault(module, ModuleType(module))).update(classes)


class BoundInit:
    """The `__init__` of a class that is built with no arguments: its base's, with these."""

    def __init__(self, base: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.base, self.args, self.kwargs = base, args, kwargs

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        bound = partialmethod(self.base.__init__, *self.args, **self.kwargs)
        return bound.__get__(instance, owner)
