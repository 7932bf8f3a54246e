"""Pickles and copies by public name, so that private modules and attributes are free to change.

A pickle holds a class (its public name, unless it is a user's) and a dict. In that dict, the key
"vecprep" has the constructor's arguments and the contents; other keys are a subclass's attributes.
"""

from collections.abc import Callable, Iterator
from functools import partial
from types import MemberDescriptorType
from typing import Any, Self

from gymnasium.vector import VectorWrapper

from vecprep.pickles import blank

OWN_KEY = "vecprep"
_WAITING = "_vecprep_waiting"  # an attribute of a blank object: what to restore after it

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


def slots_of(obj: object) -> dict[str, Any]:
    """Return what a subclass keeps in its `__slots__`."""
    state: Any = object.__getstate__(obj)
    return state[1] if isinstance(state, tuple) else {}


def fill_slots(obj: object, attributes: dict[str, Any]) -> dict[str, Any]:
    """Set those attributes that are slots, and return the others."""
    slots = {n for n in attributes if isinstance(getattr(type(obj), n, None), MemberDescriptorType)}
    for name in slots:
        object.__setattr__(obj, name, attributes[name])
    return {name: value for name, value in attributes.items() if name not in slots}


def _blanks_in(value: Any) -> Iterator["Pickled"]:
    """Yield the objects in settings or contents, or beneath their envs, that are not yet built."""
    attributes = getattr(value, "__dict__", {})
    if isinstance(value, Pickled) and attributes.keys() <= {"_lock", _WAITING}:
        yield value
    elif isinstance(value, dict | list | tuple):
        for child in value.values() if isinstance(value, dict) else value:
            yield from _blanks_in(child)
    elif isinstance(value, VectorWrapper):
        yield from _blanks_in(attributes.get("env"))


def _in_turn(setstate: Callable[[Any, Any], None], obj: Any, state: Any) -> None:
    """Restore an object after the objects that it holds. In a reference cycle, it has to wait."""
    own = state.get(OWN_KEY) if isinstance(state, dict) else None
    for needed in _blanks_in(own):
        vars(needed).setdefault(_WAITING, []).append(partial(_in_turn, setstate, obj, state))
        return
    waiting = vars(obj).pop(_WAITING, ())
    setstate(obj, obj._restore(state))  # noqa: SLF001
    for restore in waiting:
        restore()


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
            cls.__setstate__ = lambda self, state: _in_turn(setstate, self, state)  # type: ignore[method-assign]

    def __reduce__(self) -> tuple[Any, ...]:
        state = self.__getstate__()
        if isinstance(state, dict) and OWN_KEY not in state:
            state = self._pickled(state)
        return reduce_by_name(self, state)

    def __getstate__(self) -> dict[str, Any]:
        return self._pickled(vars(self) | slots_of(self))

    def __setstate__(self, state: dict[str, Any]) -> None:
        _in_turn(lambda obj, rest: vars(obj).update(fill_slots(obj, rest)), self, state)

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
