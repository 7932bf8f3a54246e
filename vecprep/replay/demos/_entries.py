"""Choosing by key among the nested arrays of an HDF5 group."""

import re
from collections.abc import Iterator
from typing import Any, TypeAlias

from vecprep._arrays import tree
from vecprep._arrays.backend import Batch
from vecprep.replay.demos._hdf5 import (
    Jpeg,
    Source,
    child,
    in_natural_order,
    is_group,
    list_keys,
    need,
)

Keys: TypeAlias = str | tuple[str, ...] | None
"""One path, for what lies there; several, for those in their nesting; or None, for everything."""

_MAX_DEPTH, _MAX_ENTRIES = 16, 4096  # a group can contain itself
_TUPLE_ITEM = re.compile(r"_index_(\d+)")  # how Minari names the items of a tuple


def choose(node: Any, keys: Keys, jpeg: Jpeg) -> Batch:
    """Return the arrays that `keys` picks, as nested `Source`s. No other is opened."""
    if isinstance(keys, str):
        node, keys = _descend(node, keys), None
    for key in keys or ():
        _descend(node, key)
    visited = 0

    def collect(node: Any, path: str) -> Batch:
        nonlocal visited
        visited += 1
        if visited > _MAX_ENTRIES or path.count("/") > _MAX_DEPTH:
            raise ValueError(f"{node.name!r} is nested too deeply or has too many entries")
        if not is_group(node):
            return Source.of(node, jpeg)
        names, children = _names(node), {}
        for key, name in names.items():
            inner = tree.join(path, key)
            if keys is None or any(
                tree.is_under(inner, k) or tree.is_under(k, inner) for k in keys
            ):
                children[key] = collect(need(node, name), inner)
        children = {key: found for key, found in children.items() if found}  # no empty groups
        is_tuple = all(key != name for key, name in names.items())
        return tuple(children.values()) if is_tuple else children

    sources = collect(node, "")
    if not sources:
        raise ValueError(f"{node.name!r} is empty: the demos were recorded without it")
    return sources


def _names(group: Any) -> dict[str, str]:
    """Map the keys that users write to the names in the file: "0" stands for "_index_0"."""
    return {
        item[1] if (item := _TUPLE_ITEM.fullmatch(name)) else name: name
        for name in in_natural_order(group)
    }


def _descend(node: Any, path: str) -> Any:
    for key in path.split("/"):
        names = _names(node) if is_group(node) else {}
        if key not in names:
            found = f"its keys are {list_keys(names)}" if is_group(node) else "it is a plain array"
            raise ValueError(f"{node.name!r} has no key {key!r}: {found}")
        node = need(node, names[key])
    return node


def arrays_in(group: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """List a group's arrays by path, whatever they hold. The caller sets a limit on how many."""
    if path.count("/") > _MAX_DEPTH:
        raise ValueError(f"{group.name!r} is nested too deeply")
    for key, name in _names(group).items():
        if is_group(node := child(group, name)):
            yield from arrays_in(node, tree.join(path, key))
        elif node is not None:
            yield tree.join(path, key), node
