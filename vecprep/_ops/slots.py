"""The steps of buffers that fill one slot after another, and are read in shuffled minibatches.

These steps only copy, so the implementations differ in nothing but their views of a column.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from vecprep._arrays import tree
from vecprep._arrays.backend import Array, Batch
from vecprep._ops.binding import BoundStep, guarded
from vecprep._ops.columns import Column, Columns, Shape, shapes_of, while_current
from vecprep._ops.faults import check_rewards

ROLLOUT = ("obs", "action", "next_obs", "reward", "terminated", "truncated", "mask", "first")
"""The stores of a rollout, in the order in which they are saved."""
UNKNOWN = -1  # is stored as `first` if that was not given, so the observations must be compared


class SlotsSteps(NamedTuple):
    add: BoundStep
    fetch: BoundStep


def bind_views(
    view_column: Callable[[Column], Any], stores: Mapping[str, Columns], shape: Shape, *example: Any
) -> SlotsSteps:
    """Bind the steps of `Buffers.bind_slots` to one implementation's views."""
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
            obs, action, reward, next_obs, terminated, truncated, mask, first = leaves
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

    def fetch(name: str, rows: Array) -> Batch:
        leaves = {path: column.fetch(rows, (len(rows),)) for path, column in views[name].items()}
        return stores[name].nest(leaves)

    steps = guarded(add, *example, describe=shapes_of), fetch
    stored = next(iter(stores["obs"].columns.values())).values
    return SlotsSteps(*(while_current(stored, step) for step in steps))
