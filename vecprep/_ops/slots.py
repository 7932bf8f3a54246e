"""The steps of buffers that fill one slot after another, and are read in shuffled minibatches.

These steps only copy, so the implementations differ in nothing but their views of a column.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from vecprep._arrays import tree
from vecprep._arrays.backend import Array, Batch, is_tensor, to_kind
from vecprep._ops.binding import BoundStep, guarded
from vecprep._ops.columns import Column, Columns, Shape, while_current
from vecprep._ops.faults import check_rewards

ROLLOUT = ("obs", "action", "next_obs", "reward", "terminated", "truncated", "mask", "first")
"""The stores of a rollout, in the order in which `add` takes them."""
UNKNOWN = -1  # is stored as `first` if that was not given, so the observations must be compared


class SlotsState(NamedTuple):
    """Named stores on one device, whose rows are laid out as `shape`: [slot, ..., env]."""

    stores: Mapping[str, Columns]
    shape: Shape
    device: Any


class SlotsSteps(NamedTuple):
    """What `Rollouts.bind` returns."""

    add: BoundStep
    minibatches: BoundStep


def bind_views(
    state: SlotsState, view_column: Callable[[Column], Any], *example: Any
) -> SlotsSteps:
    """Bind the steps to one implementation's views."""
    stores, shape, device = state
    views = {
        name: {path: view_column(column) for path, column in store.columns.items()}
        for name, store in stores.items()
    }
    columns = [column for own in views.values() for column in own.values()]
    targets = [column.values.reshape(*shape, *column.values.shape[1:]) for column in columns]
    is_rollout = tuple(stores) == ROLLOUT
    is_nested = tree.nesting_of(example) != (None,) * len(example)

    def add(slot: int, *leaves: Any) -> bool:
        if is_rollout:
            obs, action, next_obs, reward, terminated, truncated, mask, first = leaves
            leaves = (
                obs, action, next_obs, check_rewards(reward, mask), terminated, truncated,
                True if mask is None else mask, UNKNOWN if first is None else first,
            )  # fmt: skip
        if is_nested:
            batches = zip(views.values(), map(tree.flatten, leaves), strict=True)
            leaves = tuple([batch[path] for paths, batch in batches for path in paths])
        for target, column, leaf in zip(targets, columns, leaves, strict=True):
            target[slot] = leaf if isinstance(leaf, int) else column.convert(leaf)
        return True

    def minibatches(
        names: Sequence[str], extras: Mapping[str, Batch], order: np.ndarray, sizes: Iterable[int]
    ) -> Iterator[dict[str, Any]]:
        readers = tree.map_leaves(lambda _, leaf: _row_reader(leaf, len(shape), device), extras)
        on_device, stop = to_kind(order, device), 0
        for size in sizes:
            start, stop = stop, stop + size
            yield minibatch(names, readers, order[start:stop], on_device[start:stop])

    def minibatch(names: Sequence[str], readers: Any, rows: np.ndarray, on_device: Array) -> Any:
        batch = {
            name: stores[name].nest(
                {p: c.fetch(on_device, rows.shape) for p, c in views[name].items()}
            )
            for name in names
        }
        return batch | tree.map_leaves(lambda _, read: read(rows, on_device), readers)

    stored = next(iter(stores["obs"].columns.values())).values
    return SlotsSteps(
        while_current(stored, guarded(add, *example)), while_current(stored, minibatches)
    )


def _row_reader(leaf: Array, axes: int, device: Any) -> Callable[[np.ndarray, Array], Array]:
    """Return a function that copies rows of an extra to `device`, with its first `axes` merged.

    It takes the same row numbers twice: on the host, and on `device`.
    """
    leading = tuple(leaf.shape[:axes])
    if is_tensor(leaf):
        leaf = leaf.detach()
    if leaf.is_contiguous() if is_tensor(leaf) else leaf.flags.c_contiguous:
        leaf, leading = leaf.reshape(math.prod(leading), *leaf.shape[axes:]), ()

    def read(rows: Array, on_device: Array) -> Array:
        if is_tensor(leaf):
            rows = on_device if leaf.device == device else to_kind(rows, leaf.device)
        if leading:  # merging the axes would have copied the whole leaf
            index = (rows // math.prod(leading[i + 1 :]) % size for i, size in enumerate(leading))
            picked = leaf[tuple(index)]
        else:
            picked = leaf.index_select(0, rows) if is_tensor(leaf) else leaf.take(rows, 0)
        return picked if rows is on_device else to_kind(picked, device)

    return read
