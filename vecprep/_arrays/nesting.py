"""A nesting of dicts and tuples as JSON, which has no tuples and only strings for keys."""

import ast
import collections
import contextlib
import enum
import sys
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np


def to_json(nesting: Any) -> Any:
    """Write a nesting whose leaves are JSON values."""
    if isinstance(nesting, Mapping):
        keys = [_write_key(key) for key in nesting]
        return {"keys": keys, "entries": [to_json(child) for child in nesting.values()]}
    if not isinstance(nesting, tuple):
        return nesting
    saved: dict[str, Any] = {"keys": None, "entries": [to_json(child) for child in nesting]}
    if fields := getattr(nesting, "_fields", None):
        saved |= {"class": _name_class(nesting), "fields": list(fields)}
    return saved


def from_json(saved: Any, read_leaf: Callable[[Any], Any] = lambda leaf: None) -> Any:
    """Read what `to_json` wrote; `read_leaf` checks the leaves that are not None."""
    if not isinstance(saved, Mapping):
        return None if saved is None else read_leaf(saved)
    children = [from_json(child, read_leaf) for child in saved["entries"]]
    if saved.get("keys") is not None:
        return dict(zip(map(_read_key, saved["keys"]), children, strict=True))
    if "fields" not in saved:
        return tuple(children)
    cls, fields = _find_class(saved["class"], tuple), tuple(saved["fields"])
    if getattr(cls, "_fields", None) != fields:
        return collections.namedtuple(saved["class"][-1], fields, rename=True)(*children)
    return cls._make(children)


def _write_key(key: Any) -> Any:
    """Write a key so that it reads back equal or, failing that, with the same path."""
    if isinstance(key, enum.Enum):
        return {"class": _name_class(key), "member": key.name, "path": str(key)}
    value = key.item() if isinstance(key, np.generic) else key
    if type(value) in (str, int):
        return value
    with contextlib.suppress(ValueError, SyntaxError):
        if ast.literal_eval(str(key)) == key:
            return {"literal": str(key)}
    return str(key)


def _read_key(saved: Any) -> Any:
    if not isinstance(saved, Mapping):
        return saved
    if "member" in saved:
        members = getattr(_find_class(saved["class"], enum.Enum), "__members__", {})
        return members.get(saved["member"], saved["path"])
    try:
        return ast.literal_eval(saved["literal"])
    except (SyntaxError, MemoryError):
        raise TypeError(f"{saved['literal'][:80]!r} is no key") from None


def _name_class(value: object) -> list[str]:
    return [type(value).__module__, *type(value).__qualname__.split(".")]


def _find_class(name: list[str], base: type) -> Any:
    """Find a class among the imported modules, or return None. A file never causes an import."""
    found = sys.modules.get(name[0])
    for step in name[1:]:
        found = getattr(found, "__dict__", {}).get(step)
    return found if isinstance(found, type) and issubclass(found, base) else None
