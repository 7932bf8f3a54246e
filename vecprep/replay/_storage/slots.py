"""The storage and the minibatches of buffers that fill up, are dealt out, and start again."""

import math
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import nullcontext
from typing import Any

import numpy as np

from vecprep._arrays import tree
from vecprep._arrays.backend import Array, Batch, host_view, is_tensor, refuse_in_capture, to_kind
from vecprep._arrays.checks import leaves_of
from vecprep._persistence.interrupts import Commit, all_of
from vecprep._persistence.saved import State
from vecprep.replay._draws import Draws
from vecprep.replay._storage.memory import claiming, is_host
from vecprep.replay._storage.store import Schema, Store

Write = tuple[Array, Array]
"""All slots of one leaf, and checked values for one of them."""
Picker = Callable[[np.ndarray, Array], Batch]
"""Copies out rows of an extra, given them on the host and on the buffer's device."""


class Slots:
    """Named batches, [slot, ..., env, ...], whose arrays all start with `shape`."""

    def __init__(self, stores: dict[str, Store], shape: tuple[int, ...], device: Any) -> None:
        self.stores, self.shape, self.device = stores, shape, device
        # A view that is made in inference mode could never be written outside it.
        with nullcontext() if device is None else sys.modules["torch"].inference_mode(False):
            self._leaves = {
                name: {path: c.typed(c.data, shape) for path, c in store.columns.items()}
                for name, store in stores.items()
            }
        self._plain = {name: _as_array(leaves.get("")) for name, leaves in self._leaves.items()}

    @classmethod
    def empty(
        cls, schemas: dict[str, Schema], shape: tuple[int, ...], device: Any, what: str, advice: str
    ) -> "Slots":
        rows = math.prod(shape)
        with claiming(what, rows * sum(each.nbytes for each in schemas.values()), device, advice):
            stores = {name: Store.empty(each, rows, device) for name, each in schemas.items()}
        return cls(stores, shape, device)

    def check(self, batches: Mapping[str, Batch], exact: Collection[str]) -> list[Write]:
        """Require one slot's batches. Those not named in `exact` may be of a convertible dtype."""
        writes = []
        for name, batch in batches.items():
            plain, array = self._plain[name], _as_array(batch)
            fits = plain is not None and array is not None and array.dtype == plain.dtype
            if fits and array.shape == plain.shape[1:]:  # far cheaper to see than to `check`
                writes.append((plain, array))
                continue
            store = self.stores[name]
            leaves = store.check(name, batch, self.shape[1:], converts=name not in exact)
            for (path, column), leaf in zip(store.columns.items(), leaves, strict=True):
                writes.append((self._leaves[name][path], column.convert(leaf)))
        return writes

    def write(self, slot: int, writes: list[Write]) -> None:
        if not is_host(self.device):
            refuse_in_capture("add", "its place in the buffer is counted on the host")
        for leaf, values in writes:
            leaf[slot] = values

    def view(self, name: str, held: int) -> Batch:
        return self.stores[name].nest({path: x[:held] for path, x in self._leaves[name].items()})

    def dealer(
        self,
        names: Collection[str],
        extras: Mapping[str, Batch],
        held: int,
        check: Callable[[], None],
    ) -> Callable[[np.ndarray, Iterable[int]], Iterator[Any]]:
        """Check the extras, and give what copies out rows in minibatches, each after `check`."""
        refuse_in_capture("minibatches", "their order is drawn on the host")
        leading = (held, *self.shape[1:])
        pickers = {name: self._picker(name, extra, leading) for name, extra in extras.items()}

        def deal(order: np.ndarray, sizes: Iterable[int]) -> Iterator[Any]:
            on_device, start = to_kind(order, self.device), 0
            for size in sizes:
                check()
                rows = order[start : start + size], on_device[start : start + size]
                batch = {name: self.stores[name].take(rows[1]) for name in names}
                yield batch | {name: pick(*rows) for name, pick in pickers.items()}
                start += size

        return deal

    def _picker(self, name: str, extra: Batch, leading: tuple[int, ...]) -> Picker:
        nesting, leaves = tree.nesting_of(extra), leaves_of(f"extras[{name!r}]", extra, leading)
        pickers = {path: self._leaf_picker(leaf, leading) for path, leaf in leaves.items()}
        if nesting is None:
            return pickers[""]
        return lambda *rows: tree.map_leaves(lambda path, _: pickers[path](*rows), nesting)

    def _leaf_picker(self, leaf: Array, leading: tuple[int, ...]) -> Picker:
        if is_tensor(leaf):
            leaf = leaf.detach()
        if leaf.is_contiguous() if is_tensor(leaf) else leaf.flags.c_contiguous:
            leaf, leading = leaf.reshape(math.prod(leading), *leaf.shape[len(leading) :]), ()

        def pick(at: Array, on_device: Array) -> Array:
            if is_tensor(leaf):
                at = on_device if leaf.device == self.device else to_kind(at, leaf.device)
            if leading:  # merging the axes would have copied it whole
                axes = enumerate(leading)
                picked = leaf[tuple(at // math.prod(leading[i + 1 :]) % size for i, size in axes)]
            else:
                picked = leaf.index_select(0, at) if is_tensor(leaf) else leaf.take(at, 0)
            return picked if at is on_device else to_kind(picked, self.device)

        return pick

    def get_state(self, held: int) -> State:
        return {name: each.get_state((1, *self.shape), held) for name, each in self.stores.items()}

    @classmethod
    def prepare_load(
        cls, state: State, names: Iterable[str], shape: tuple[int, ...], held: int, device: Any,
        own: "Slots | None",
    ) -> tuple["Slots", Commit]:  # fmt: skip
        """Give slots for a state, in the memory of `own` where that fits, and what fills them."""
        stores, fills = {}, []
        for name in names:
            old = None if own is None else own.stores[name]
            stores[name], fill = Store.prepare_load(
                name, state[name], (1, *shape), held, device, old
            )
            fills.append(fill)
        return cls(stores, shape, device), all_of(*fills)


def shuffled(rows: np.ndarray, draws: Draws) -> np.ndarray:
    """Give the next order of `rows` along their first axis."""
    return np.random.default_rng(draws.advance(1)).permutation(rows)


def check_extras(extras: Any, taken: Collection[str]) -> Mapping[str, Batch]:
    """Require None or a dict, with none of the names that the buffer fills."""
    extras = {} if extras is None else extras
    if not isinstance(extras, Mapping):
        raise TypeError(f"extras must be a dict of arrays, got {type(extras).__name__}")
    for name, _ in extras.items():  # a TensorDict iterates over its rows
        if name in taken:
            raise ValueError(f"extras cannot use the name {name!r}, which the buffer fills")
    return extras


def _as_array(value: Any) -> Any:
    return value if type(value) is np.ndarray else host_view(value)
