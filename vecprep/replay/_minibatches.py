"""Reading a buffer in minibatches. A row is one step of one env, counted through all slots."""

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from itertools import accumulate, pairwise
from typing import Any, TypeAlias

import numpy as np

from vecprep._arrays import tree
from vecprep._arrays.backend import Array, Batch, is_tensor, refuse_in_capture, to_kind
from vecprep._arrays.checks import leaves_of
from vecprep._ops.generator import Generator
from vecprep.replay._storage.slots import Slots

Minibatches: TypeAlias = Iterator[dict[str, Any]]
Read: TypeAlias = Callable[[np.ndarray, list[int]], Minibatches]
"""Takes rows, and the sizes of the minibatches that they make."""


def shuffled(rows: np.ndarray, generator: Generator) -> np.ndarray:
    """Return the next permutation of `rows` along their first axis."""
    counter = generator.array().write()
    counter[0] += 1
    return np.random.default_rng(counter.item() - 1).permutation(rows)


def check_extras(extras: Any, taken: Collection[str], leading: tuple[int, ...]) -> dict[str, Batch]:
    """Require None or a dict of batches with these leading axes, under names not `taken`."""
    extras = {} if extras is None else extras
    if not isinstance(extras, Mapping):
        raise TypeError(f"extras must be a dict of arrays, got {type(extras).__name__}")
    refuse_in_capture("minibatches", "their order is drawn on the host")
    checked = {}
    for name, extra in extras.items():
        if name in taken:
            raise ValueError(f"extras cannot use the name {name!r}, which the buffer fills")
        leaves = leaves_of(f"extras[{name!r}]", extra, leading)
        checked[name] = tree.replace_leaves(tree.nesting_of(extra), leaves)
    return checked


def read_minibatches(
    slots: Slots,
    names: Sequence[str],
    extras: Mapping[str, Batch],
    order: np.ndarray,
    sizes: Iterable[int],
    check_current: Callable[[], None],
) -> Minibatches:
    """Copy out the rows in `order`, so many at a time, each time after `check_current`.

    One kernel reads the stores, and the extras that lie in memory as they do. Any other extra is
    indexed where it is, since converting it would copy all of it.
    """
    batches, readers = {name: slots.rows_of(name) for name in names}, {}
    for name, extra in extras.items():
        if _is_like_store(slots, extra):
            batches[name] = _as_rows(slots, extra)
        elif all(_is_like_store(slots, leaf) for leaf in tree.flatten(extra).values()):
            batches[name] = tree.map_leaves(lambda _, leaf: _as_rows(slots, leaf), extra)
        else:
            readers[name] = tree.map_leaves(lambda _, leaf: _row_reader(slots, leaf), extra)
    read, on_device = slots.reader(*batches.values()), to_kind(order, slots.working_device())
    for start, stop in pairwise(accumulate(sizes, initial=0)):
        check_current()
        slots.join()
        rows, batch = on_device[start:stop], dict.fromkeys((*names, *extras))
        batch.update(zip(batches, read(rows), strict=True))
        yield batch | _call_each(readers, order[start:stop], rows) if readers else batch


def _is_like_store(slots: Slots, leaf: Array) -> bool:
    if is_tensor(leaf):
        return leaf.device == slots.device and leaf.is_contiguous()
    return slots.device is None and type(leaf) is np.ndarray and leaf.flags.c_contiguous


def _as_rows(slots: Slots, leaf: Array) -> Array:
    axes = len(slots.shape)
    if is_tensor(leaf):
        return (leaf.detach() if leaf.requires_grad else leaf).flatten(0, axes - 1)
    return leaf.reshape(math.prod(leaf.shape[:axes]), *leaf.shape[axes:])


def _row_reader(slots: Slots, leaf: Array) -> Callable[[np.ndarray, Array], Array]:
    """Return a function that copies rows of an extra, given on the host and on the device."""
    leading, device = tuple(leaf.shape[: len(slots.shape)]), slots.device
    if leaf.is_contiguous() if is_tensor(leaf) else leaf.flags.c_contiguous:
        leaf, leading = _as_rows(slots, leaf), ()
    leaf = leaf.detach() if is_tensor(leaf) else leaf

    def read(rows: Array, on_device: Array) -> Array:
        if is_tensor(leaf):
            rows = to_kind(on_device if leaf.device == device else rows, leaf.device)
        if leading:  # merging the axes would have copied the whole leaf
            index = (rows // math.prod(leading[i + 1 :]) % n for i, n in enumerate(leading))
            picked = leaf[tuple(index)]
        else:
            picked = leaf.index_select(0, rows) if is_tensor(leaf) else leaf.take(rows, 0)
        return to_kind(picked, device)

    return read


def _call_each(readers: Batch, *rows: Array) -> Batch:
    return tree.map_leaves(lambda _, read: read(*rows), readers)


def sequence_rows(valid: np.ndarray, held: int, num_envs: int, length: int) -> np.ndarray:
    """Cut each env's steps into sequences, and return the rows of those that have a `valid` one.

    The result is [sequence, time]. An env's last sequence may reach past the `held` steps.
    """
    in_time_order = np.arange(math.ceil(held / length) * length * num_envs)
    rows = in_time_order.reshape(-1, length, num_envs).swapaxes(1, 2).reshape(-1, length)
    return rows[np.isin(rows, valid).any(1)]


def read_sequences(
    read: Read, rows: np.ndarray, count: int, held: int, num_envs: int, zeroed: Sequence[str],
    device: Any,
) -> Minibatches:  # fmt: skip
    """Read the sequences in `rows` as `count` minibatches of [time, sequence, ...].

    A row past the `held` steps repeats its env's last step, with 0 for the entries in `zeroed`.
    """
    parts = [part.T for part in np.array_split(rows, count) if len(part)]
    order = np.concatenate([rows[:0], *parts], axis=None)
    order = np.minimum(order, (held - 1) * num_envs + order % num_envs)
    for batch, part in zip(read(order, [part.size for part in parts]), parts, strict=True):
        shaped = unflattened(batch, *part.shape)
        if (is_padding := part >= held * num_envs).any():
            for name in zeroed:
                shaped[name][to_kind(is_padding, device)] = 0
        yield shaped


def unflattened(batch: Batch, *leading: int) -> Batch:
    return tree.map_leaves(lambda _, leaf: leaf.reshape(*leading, *leaf.shape[1:]), batch)
