"""Nested batches: dicts and tuples of arrays, with leaves addressed by paths such as `"a/b"`."""

from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np


def join(prefix: str, key: object) -> str:
    """Extend a path by one key or tuple index."""
    return f"{prefix}/{key}" if prefix else str(key)


def where(path: str) -> str:
    """Return the words for an entry in an error message; a plain array has no path."""
    return f" under key {path!r}" if path else ""


def describe(paths: Iterable[str]) -> str:
    """Return the words for a batch with these paths in an error message."""
    listed = sorted(paths)
    return "a plain array" if listed == [""] else f"the keys {listed}"


def flatten(tree: Any, prefix: str = "") -> dict[str, Any]:
    """List the leaves by path. Anything but a mapping or a tuple is a leaf."""
    if type(tree) is np.ndarray:  # first, because testing for an abstract class is slow
        return {prefix: tree}
    if type(tree) is dict or isinstance(tree, Mapping):
        entries: Iterable[tuple[Any, Any]] = tree.items()
    elif isinstance(tree, tuple):
        entries = enumerate(tree)
    else:
        return {prefix: tree}
    leaves = {}
    for key, child in entries:
        path = key if not prefix and type(key) is str else join(prefix, key)
        if type(child) is np.ndarray and path not in leaves:
            leaves[path] = child
            continue
        for inner, leaf in flatten(child, path).items():
            if inner in leaves:
                raise ValueError(f"two entries share the path {inner!r}; rename one of their keys")
            leaves[inner] = leaf
    return leaves


def map_leaves(function: Callable[[str, Any], Any], tree: Any, prefix: str = "") -> Any:
    """Build the same nesting with `function(path, leaf)` in place of each leaf."""
    if type(tree) is np.ndarray:
        return function(prefix, tree)
    if type(tree) is dict or isinstance(tree, Mapping):
        mapped = {}
        for key, child in tree.items():
            mapped[key] = map_leaves(function, child, join(prefix, key))
        if type(tree) is dict:
            return mapped
        if hasattr(tree, "batch_size"):  # a TensorDict keeps its batch size and device
            return tree.copy().update(mapped)  # type: ignore[attr-defined]
        return OrderedDict(mapped) if isinstance(tree, OrderedDict) else mapped
    if isinstance(tree, tuple):
        children = [map_leaves(function, child, join(prefix, i)) for i, child in enumerate(tree)]
        return tuple_like(tree, children)
    return function(prefix, tree)


def tuple_like(template: tuple[Any, ...], children: list[Any]) -> tuple[Any, ...]:
    """Return a named tuple for a named tuple, and a plain one for any other."""
    return type(template)(*children) if hasattr(template, "_fields") else tuple(children)


def nesting_of(batch: Any) -> Any:
    """Return the dicts and tuples of a batch, with None for each leaf."""
    if isinstance(batch, Mapping):  # plain dicts: a TensorDict is tied to one batch size
        return {key: nesting_of(child) for key, child in batch.items()}
    return tuple_like(batch, [*map(nesting_of, batch)]) if isinstance(batch, tuple) else None


def replace_leaves(tree: Any, leaves: Mapping[str, Any]) -> Any:
    """Build the same nesting with the given leaves replaced and the rest passed through."""
    if type(tree) is dict and leaves.keys() <= tree.keys():
        return {**tree, **leaves}
    return map_leaves(leaves.get, tree)


def check_keys(keys: object, name: str = "keys") -> tuple[str, ...] | None:
    """Validate a `keys` argument: None, one path, or several."""
    if keys is None:
        return None
    listed = list(keys) if isinstance(keys, Iterable) and not isinstance(keys, str) else [keys]
    if any(isinstance(key, bool) or not isinstance(key, (str, int)) for key in listed):
        raise TypeError(f"{name} must be paths such as 'image' or 'robot/joints', got {keys!r}")
    if not listed:
        raise ValueError(f"{name} must name at least one entry, got {keys!r}")
    return tuple(str(key) for key in listed)


def is_under(path: str, key: str) -> bool:
    """Return whether `path` is `key` or lies beneath it."""
    return path == key or path.startswith(key + "/")


def select(paths: Iterable[str], keys: Iterable[str] | None) -> list[str]:
    """Pick the paths at or beneath `keys`, all of them for None, in their own order."""
    paths = list(paths)
    if keys is None:
        return paths
    wanted = dict.fromkeys(keys)
    named_by = {path: [key for key in _groups_of(path) if key in wanted] for path in paths}
    used = {key for found in named_by.values() for key in found}
    for key in wanted:
        if key not in used:
            found = "a plain array has no keys" if paths == [""] else f"the keys are {paths}"
            raise ValueError(f"no entry has the key {key!r}: {found}")
    return [path for path in paths if named_by[path]]


def pruned(batch: Any, keys: tuple[str, ...] | None, path: str = "") -> Any:
    """Keep the entries at or beneath `keys`, in their nesting. None keeps all."""
    if keys is None or path in keys or not isinstance(batch, (Mapping, tuple)):
        return batch
    kept = {}
    for key, child in batch.items() if isinstance(batch, Mapping) else enumerate(batch):
        inner = join(path, key)
        if any(is_under(wanted, inner) for wanted in keys):
            kept[key] = pruned(child, keys, inner)
    if isinstance(batch, Mapping):
        return kept
    children = list(kept.values())
    return tuple_like(batch, children) if len(kept) == len(batch) else tuple(children)


def _groups_of(path: str) -> list[str]:
    """Return a path and all its ancestors."""
    steps = path.split("/")
    return ["/".join(steps[: end + 1]) for end in range(len(steps))]
