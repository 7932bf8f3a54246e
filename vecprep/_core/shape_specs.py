"""The shapes of a sample, nested as the batch is.

A *shape spec* is dicts and tuples whose leaves are lists of sizes, or None for an entry that passes
through. Shapes are lists here because a tuple is a level of nesting.
"""

import numbers
from collections.abc import Collection, Iterable, Mapping
from typing import Any, TypeAlias

from vecprep._arrays import nesting, tree
from vecprep._arrays.checks import check_shape
from vecprep._core.masks import unmasked

ShapeSpec: TypeAlias = Any


def is_action_mask(path: str) -> bool:
    """Return whether an entry has the name that masks of legal actions go by."""
    return path.rpartition("/")[2] == "action_mask"


def choose(paths: Iterable[str], keys: Any, held: Collection[str] = ()) -> list[str]:
    """Pick the entries at or beneath `keys`, but an action mask only if named or `held`."""
    return [
        path
        for path in tree.select(paths, keys)
        if path in held or not is_action_mask(path) or path in (keys or ())
    ]


def from_shape(shape: Any, keys: tuple[str, ...] | None) -> ShapeSpec:
    """Read the `shape` argument: one shape, or dicts and tuples of shapes."""
    spec = _read_shape(shape)
    passing = set(filter(is_action_mask, tree.flatten(spec))) - set(keys or ())
    return tree.map_leaves(lambda path, sizes: None if path in passing else sizes, spec)


def _read_shape(shape: Any) -> ShapeSpec:
    if shape is None:
        return None
    if isinstance(shape, Mapping):
        return {key: _read_shape(child) for key, child in shape.items()}
    if isinstance(shape, tuple) and not any(isinstance(size, numbers.Number) for size in shape):
        return tuple(_read_shape(child) for child in shape) if shape else []
    return list(check_shape("shape", shape))


def from_batch(batch: Any, keys: tuple[str, ...] | None) -> ShapeSpec:
    """Read the shapes off a batch with one sample axis."""
    leaves = tree.flatten(batch)
    chosen = set(choose(leaves, keys))

    def sample_shape(path: str, _: None) -> Any:
        if path not in chosen:
            return None
        name = f"the batch{tree.where(path)}"
        array = unmasked(name, leaves[path])
        if not array.ndim:
            raise ValueError(f"{name} is one number, but a first batch needs a sample axis")
        return [int(size) for size in array.shape[1:]]

    return tree.map_leaves(sample_shape, tree.nesting_of(batch))


def from_json(saved: Any) -> ShapeSpec:
    """Read what `nesting.to_json` wrote."""
    return nesting.from_json(saved, lambda shape: list(check_shape("a saved shape", shape)))


def shapes(spec: ShapeSpec, keys: tuple[str, ...] | None) -> dict[str, tuple[int, ...]]:
    """List the shapes of the chosen entries by path."""
    known = {path: shape for path, shape in tree.flatten(spec).items() if shape is not None}
    if not known:
        raise ValueError(
            "there is nothing to normalise: the batch or shape has no entries, "
            "or only an action_mask that keys does not name"
        )
    return {path: tuple(known[path]) for path in tree.select(known, keys)}


def fill(spec: ShapeSpec, values: Mapping[str, Any], path: str = "") -> Any:
    """Nest `values` like the spec. Other entries leave a dict, and are None in a tuple."""
    if isinstance(spec, dict):
        filled = {key: fill(child, values, tree.join(path, key)) for key, child in spec.items()}
        return {key: child for key, child in filled.items() if child is not None} or None
    if isinstance(spec, tuple):
        children = [fill(child, values, tree.join(path, i)) for i, child in enumerate(spec)]
        return tree.tuple_like(spec, children)
    return values.get(path)


def subtree(spec: ShapeSpec, key: str, path: str = "") -> ShapeSpec:
    """Return the part of a spec that is at `key`."""
    if path == key:
        return spec
    for name, child in spec.items() if isinstance(spec, dict) else enumerate(spec):
        if tree.is_under(key, own := tree.join(path, name)):
            return subtree(child, key, own)
    raise ValueError(f"{key!r} is only a part of a key; the keys are {list(tree.flatten(spec))}")


def channel_of(path: str, shape: tuple[int, ...], channel_axis: int | None) -> int | None:
    """Find the channel axis within a sample. The vectors and scalars of a nest have none."""
    if channel_axis is None or (path and len(shape) < 2):
        return None
    axis = channel_axis - 1 if channel_axis > 0 else channel_axis + len(shape)
    if not 0 <= axis < len(shape):
        raise ValueError(
            f"channel_axis={channel_axis} is no axis of the samples{tree.where(path)}, which have "
            f"shape {shape}; it is counted on a batch with one sample axis"
        )
    return axis
