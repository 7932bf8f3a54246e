"""Class attributes that keep an assignment to a setting from being silently ignored."""

from collections.abc import Callable, Iterable
from typing import Any, Generic, Self, TypeVar, overload

import numpy as np

Value = TypeVar("Value")
Class = TypeVar("Class", bound=type)


class FixedSetting(Generic[Value]):
    """A constructor argument, which can be read. Changing it raises.

    Its value is in the object's `_settings()`, or else an attribute of the normaliser in those.

    A subclass may keep an attribute of this name by setting it before `super().__init__`.
    """

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    @overload
    def __get__(self, obj: None, owner: Any = None) -> Self: ...
    @overload
    def __get__(self, obj: object, owner: Any = None) -> Value: ...
    def __get__(self, obj: Any, owner: Any = None) -> Any:
        if obj is None:
            return self
        if self._name in vars(obj):
            return vars(obj)[self._name]
        settings = obj._settings()  # noqa: SLF001
        return (
            settings[self._name]
            if self._name in settings
            else getattr(settings["normalizer"], self._name)
        )

    def __set__(self, obj: Any, value: Value) -> None:
        if self._name in vars(obj) or not hasattr(obj, self._name):
            vars(obj)[self._name] = value
        elif not np.array_equal(np.array(value, object), np.array(self.__get__(obj), object)):
            raise AttributeError(
                f"{self._name} is fixed: make a new {type(obj).__name__} to change it"
            )


def fixed_settings(names: Iterable[str]) -> Callable[[Class], Class]:
    """Return a class decorator that adds a `FixedSetting` for each name that the class lacks."""

    def decorate(cls: Class) -> Class:
        for name in set(names) - set(vars(cls)):
            setattr(cls, name, setting := FixedSetting[Any]())
            setting.__set_name__(cls, name)
        return cls

    return decorate


def refused(name: str, advice: str) -> Any:
    """Return a property for a name that users may expect, and that raises with some advice.

    An attribute of this name that a subclass's pickle brings stays usable.
    """

    def read(obj: Any) -> Any:
        if name not in vars(obj):
            raise AttributeError(f"{type(obj).__name__} has no {name}: {advice}")
        return vars(obj)[name]

    def write(obj: Any, value: Any) -> None:
        read(obj)
        vars(obj)[name] = value

    return property(read, write, doc=f"Raises: {advice}.")
