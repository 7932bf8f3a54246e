"""The engines behind the public classes.

A public class has its arguments, its docstrings and the members that the manual shows. All else is
in its engine, which the other packages reach through `core_of`.
"""

from typing import Generic, TypeVar

Engine = TypeVar("Engine")


class HasCore(Generic[Engine]):
    """A public class whose work an engine does."""

    _core: Engine


def core_of(obj: HasCore[Engine]) -> Engine:
    """Return the engine behind a public object."""
    return obj._core  # noqa: SLF001
