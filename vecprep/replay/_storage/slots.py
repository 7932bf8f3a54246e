"""The memory of buffers that fill up, are read in minibatches, and start again."""

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from itertools import accumulate, pairwise
from typing import Any, Self

import numpy as np

from vecprep._arrays import tree
from vecprep._arrays.backend import Array, Batch, host_view, is_tensor, refuse_in_capture, to_kind
from vecprep._arrays.checks import leaves_of
from vecprep._ops import row_reader
from vecprep._ops.binding import StepCache
from vecprep._ops.generator import Generator
from vecprep._ops.streams import StreamOrder
from vecprep._persistence.interrupts import Commit, all_of
from vecprep._persistence.saved import State
from vecprep.replay._storage.memory import claiming
from vecprep.replay._storage.store import Schema, Store


class Slots:
    """Named batches, [slot, ..., env, ...], whose arrays all start with `shape`."""

    def __init__(self, stores: dict[str, Store], shape: tuple[int, ...], device: Any) -> None:
        self.stores, self.shape, self.device = stores, shape, device
        self.add_steps, self._fetch_steps = StepCache(), StepCache()
        self._order, self._anchor = StreamOrder(), next(iter(stores["obs"].columns.values())).values

    @classmethod
    def empty(
        cls, schemas: dict[str, Schema], shape: tuple[int, ...], device: Any, what: str, advice: str
    ) -> Self:
        rows = math.prod(shape)
        with claiming(what, rows * sum(each.nbytes for each in schemas.values()), device, advice):
            stores = {name: Store.empty(each, rows, device) for name, each in schemas.items()}
        return cls(stores, shape, device)

    def join(self) -> None:
        """Let what follows on a GPU come after the last use, on whichever stream that was."""
        if self.device is not None:
            self._order.join(self._anchor)

    def working_device(self) -> Any:
        """Return the device, or None where arrays can serve: they are quicker than CPU tensors."""
        return self.device if host_view(self._anchor) is None else None

    def rows_of(self, name: str) -> Batch:
        """View a store as [row, ...], with rows counted through all slots and envs."""
        return self.stores[name].batch()

    def reader(self, *batches: Batch) -> Callable[[Array], Sequence[Batch]]:
        """Return a function that copies rows out of batches, all leaves at once."""
        return row_reader(self._fetch_steps, batches)

    def view(self, name: str, held: int) -> Batch:
        self.join()
        store = self.stores[name]
        leaves = (x.reshape(self.shape + x.shape[1:]) for x, _ in store.columns.values())
        return store.nested([leaf[:held] for leaf in leaves])

    def check_extras(self, extras: Any, taken: Collection[str], held: int) -> dict[str, Batch]:
        """Require None or a dict of batches for `held` slots, under names that are not `taken`."""
        extras = {} if extras is None else extras
        if not isinstance(extras, Mapping):
            raise TypeError(f"extras must be a dict of arrays, got {type(extras).__name__}")
        refuse_in_capture("minibatches", "their order is drawn on the host")
        checked = {}
        for name, extra in extras.items():
            if name in taken:
                raise ValueError(f"extras cannot use the name {name!r}, which the buffer fills")
            leaves = leaves_of(f"extras[{name!r}]", extra, (held, *self.shape[1:]))
            checked[name] = tree.replace_leaves(tree.nesting_of(extra), leaves)
        return checked

    def minibatches(
        self,
        names: Sequence[str],
        extras: Mapping[str, Batch],
        order: np.ndarray,
        sizes: Iterable[int],
        check_current: Callable[[], None],
    ) -> Iterator[dict[str, Any]]:
        """Copy out the rows in `order`, so many at a time, each time after `check_current`."""
        batches, apart = {name: self.rows_of(name) for name in names}, {}
        for name, extra in extras.items():
            if self._is_beside(extra):
                batches[name] = self._merged(extra)
            elif all(map(self._is_beside, tree.flatten(extra).values())):
                batches[name] = tree.map_leaves(lambda _, leaf: self._merged(leaf), extra)
            else:
                apart[name] = tree.map_leaves(lambda _, leaf: self._row_reader(leaf), extra)
        read, on_device = self.reader(*batches.values()), to_kind(order, self.working_device())
        for start, stop in pairwise(accumulate(sizes, initial=0)):
            check_current()
            self.join()
            rows, batch = on_device[start:stop], dict.fromkeys((*names, *extras))
            batch.update(zip(batches, read(rows), strict=True))
            yield batch | _call_each(apart, order[start:stop], rows) if apart else batch

    def _is_beside(self, leaf: Array) -> bool:
        """Return whether an extra lies in memory as a store does."""
        if is_tensor(leaf):
            return leaf.device == self.device and leaf.is_contiguous()
        return self.device is None and type(leaf) is np.ndarray and leaf.flags.c_contiguous

    def _merged(self, leaf: Array) -> Array:
        axes = len(self.shape)
        if is_tensor(leaf):
            return (leaf.detach() if leaf.requires_grad else leaf).flatten(0, axes - 1)
        return leaf.reshape(math.prod(leaf.shape[:axes]), *leaf.shape[axes:])

    def _row_reader(self, leaf: Array) -> Callable[[np.ndarray, Array], Array]:
        """Return a function that copies rows of an extra, given on the host and on the device."""
        leading, device = tuple(leaf.shape[: len(self.shape)]), self.device
        if leaf.is_contiguous() if is_tensor(leaf) else leaf.flags.c_contiguous:
            leaf, leading = self._merged(leaf), ()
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

    def get_state(self, held: int) -> State:
        self.join()
        return {name: each.get_state((1, *self.shape), held) for name, each in self.stores.items()}

    @classmethod
    def prepare_load(
        cls, state: State, names: Iterable[str], shape: tuple[int, ...], held: int, device: Any,
        own: Self | None, is_empty: bool,
    ) -> tuple[Self, Commit]:  # fmt: skip
        """Return slots, in the memory of `own` where that fits, and the commit that fills them."""
        groups, stores, fills = (1, *shape), {}, []
        if own is not None:
            own.join()
        for name in names:
            old = None if own is None else own.stores.get(name)
            stores[name], fill = Store.prepare_load(
                name, state[name], groups, held, device, old, is_empty=is_empty
            )
            fills.append(fill)
        is_same = own is not None and (own.stores, own.shape) == (stores, shape)
        return own if own and is_same else cls(stores, shape, device), all_of(*fills)


def _call_each(readers: Batch, *rows: Array) -> Batch:
    return tree.map_leaves(lambda _, read: read(*rows), readers)


def shuffled(rows: np.ndarray, generator: Generator) -> np.ndarray:
    """Return the next permutation of `rows` along their first axis."""
    counter = generator.array().write()
    counter[0] += 1
    return np.random.default_rng(counter.item() - 1).permutation(rows)
