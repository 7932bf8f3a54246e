"""Pickles and copies by public name, so that private modules and attributes are free to change.

A pickle holds a class (its public name, unless it is a user's) and a dict. In that dict, the key
"vecprep" has the constructor's arguments and the contents; other keys are a subclass's attributes.
"""

from collections.abc import Callable
from typing import Any, Self

from vecprep.pickles import blank

OWN_KEY = "vecprep"

upgrades: list[Callable[[Any, dict[str, Any]], dict[str, Any]]] = []
"""Each takes an object and its pickled dict, and returns today's dict. `_migrations` adds them."""


def own_class(cls: type) -> Any:
    """Return the nearest class of vecprep's that `cls` is or inherits from."""
    return next(base for base in cls.__mro__ if base.__module__.startswith("vecprep."))


def reduce_by_name(obj: Any, state: Any) -> tuple[Any, ...]:
    """Return a result for `__reduce__` that names no private module."""
    cls = type(obj)
    package = ".".join(cls.__module__.split(".")[:2])
    return blank, (f"{package}:{cls.__name__}" if package.startswith("vecprep.") else cls,), state


class Pickled:
    """Pickles and copies an object as its `_settings` and `_contents`.

    A subclass's own `__getstate__` and `__setstate__` only affect the attributes it adds.
    """

    def _settings(self) -> dict[str, Any]:
        """Return the keyword arguments from which `_construct` makes an object like this one."""
        raise NotImplementedError

    def _construct(self, settings: dict[str, Any]) -> None:
        """Run vecprep's constructor, since that of a user's subclass may take anything."""
        own_class(type(self)).__init__(self, **settings)

    def _contents(self) -> Any:
        """Return the state, as plain data and public objects. Shared objects stay shared."""

    def _fill(self, contents: Any) -> None:
        """Take what `_contents` returned. Its arrays must be copied before they are written."""

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if setstate := vars(cls).get("__setstate__"):
            cls.__setstate__ = lambda self, state: setstate(self, self._restore(state))  # type: ignore[method-assign]

    def __reduce__(self) -> tuple[Any, ...]:
        state = self.__getstate__()
        if isinstance(state, dict) and OWN_KEY not in state:
            state = self._pickled(state)
        return reduce_by_name(self, state)

    def __getstate__(self) -> dict[str, Any]:
        return self._pickled(vars(self))

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(self._restore(state))

    def _pickled(self, attributes: dict[str, Any]) -> dict[str, Any]:
        """Return the dict to pickle, with those of `attributes` that are not vecprep's."""
        settings = self._settings()
        twin: Self = blank(type(self))  # shows which attributes are vecprep's
        twin._construct(settings)
        added = {name: value for name, value in attributes.items() if name not in vars(twin)}
        return {OWN_KEY: (settings, self._contents()), **added}

    def _restore(self, state: Any) -> Any:
        """Build vecprep's part of the object from a pickled dict, and return the rest of it."""
        if not isinstance(state, dict):
            return state
        state = dict(state)
        for upgrade in upgrades:
            state = upgrade(self, state)
        if OWN_KEY in state:
            settings, contents = state.pop(OWN_KEY)
            self._construct(settings)
            self._fill(contents)
        return state
