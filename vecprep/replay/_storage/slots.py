"""The memory of buffers that fill up, are read in minibatches, and start again."""

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from vecprep._arrays import tree
from vecprep._arrays.backend import Array, Batch, is_tensor, refuse_in_capture, to_kind
from vecprep._arrays.checks import leaves_of
from vecprep._ops import implementation_for
from vecprep._ops.binding import StepCache
from vecprep._ops.generator import Generator
from vecprep._ops.slots import SlotsSteps
from vecprep._persistence.interrupts import Commit, all_of
from vecprep._persistence.saved import State
from vecprep.replay._storage.memory import claiming, is_host
from vecprep.replay._storage.store import Schema, Store


class Slots:
    """Named batches, [slot, ..., env, ...], whose arrays all start with `shape`."""

    def __init__(self, stores: dict[str, Store], shape: tuple[int, ...], device: Any) -> None:
        self.stores, self.shape, self.device = stores, shape, device
        self._add_steps, self._fetch_steps = StepCache(), StepCache()

    @classmethod
    def empty(
        cls, schemas: dict[str, Schema], shape: tuple[int, ...], device: Any, what: str, advice: str
    ) -> "Slots":
        rows = math.prod(shape)
        with claiming(what, rows * sum(each.nbytes for each in schemas.values()), device, advice):
            stores = {name: Store.empty(each, rows, device) for name, each in schemas.items()}
        return cls(stores, shape, device)

    def _bind(self, *example: Any) -> SlotsSteps:
        values, _ = next(iter(self.stores["obs"].columns.values()))
        return implementation_for(values).buffers.bind_slots(self.stores, self.shape, *example)

    def add(
        self, slot: int, batches: Sequence[Batch], check: Callable[..., Sequence[Batch]]
    ) -> None:
        """Copy one batch to each store. `check(slots, *batches)` runs unless a step knows them."""
        if not is_host(self.device):
            refuse_in_capture("add", "its place in the buffer is counted on the host")
        steps = self._add_steps
        if steps.last(slot, *batches) is None and steps.lookup(slot, *batches) is None:
            steps.bind(lambda *example: self._bind(*example).add, slot, *check(self, *batches))

    def fetch(self, name: str, rows: Array) -> Batch:
        """Copy rows out of a store, counted through all slots and envs."""
        steps = self._fetch_steps
        if (batch := steps.last(name, rows)) is None:
            batch = steps.bind(lambda *_: self._bind().fetch, name, rows)
        return batch

    def view(self, name: str, held: int) -> Batch:
        store = self.stores[name]
        leaves = {p: x.reshape(self.shape + x.shape[1:]) for p, (x, _) in store.columns.items()}
        return store.nest({path: leaf[:held] for path, leaf in leaves.items()})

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
        readers = tree.map_leaves(lambda _, leaf: self._row_reader(leaf), extras)

        def minibatch(rows: np.ndarray, on_device: Array) -> dict[str, Any]:
            stored = {name: self.fetch(name, on_device) for name in names}
            return stored | tree.map_leaves(lambda _, read: read(rows, on_device), readers)

        on_device = to_kind(order, self.device)
        for start, stop in pairwise(accumulate(sizes, initial=0)):
            check_current()
            yield minibatch(order[start:stop], on_device[start:stop])

    def _row_reader(self, leaf: Array) -> Callable[[np.ndarray, Array], Array]:
        """Return a function that copies rows of an extra, given on the host and on the device."""
        leading, device = tuple(leaf.shape[: len(self.shape)]), self.device
        if is_tensor(leaf):
            leaf = leaf.detach()
        if leaf.is_contiguous() if is_tensor(leaf) else leaf.flags.c_contiguous:
            leaf, leading = leaf.reshape(math.prod(leading), *leaf.shape[len(leading) :]), ()

        def read(rows: Array, on_device: Array) -> Array:
            if is_tensor(leaf):
                rows = on_device if leaf.device == device else to_kind(rows, leaf.device)
            if leading:  # merging the axes would have copied the whole leaf
                index = (rows // math.prod(leading[i + 1 :]) % n for i, n in enumerate(leading))
                picked = leaf[tuple(index)]
            else:
                picked = leaf.index_select(0, rows) if is_tensor(leaf) else leaf.take(rows, 0)
            return picked if rows is on_device else to_kind(picked, device)

        return read

    def get_state(self, held: int) -> State:
        return {name: each.get_state((1, *self.shape), held) for name, each in self.stores.items()}

    @classmethod
    def prepare_load(
        cls, state: State, names: Iterable[str], shape: tuple[int, ...], held: int, device: Any,
        own: "Slots | None", is_empty: bool,
    ) -> tuple["Slots", Commit]:  # fmt: skip
        """Return slots, in the memory of `own` where that fits, and the commit that fills them."""
        groups, stores, fills = (1, *shape), {}, []
        for name in names:
            old = None if own is None else own.stores[name]
            stores[name], fill = Store.prepare_load(
                name, state[name], groups, held, device, old, is_empty=is_empty
            )
            fills.append(fill)
        return cls(stores, shape, device), all_of(*fills)


def shuffled(rows: np.ndarray, generator: Generator) -> np.ndarray:
    """Return the next permutation of `rows` along their first axis."""
    counter = generator.array().write()
    counter[0] += 1
    return np.random.default_rng(counter.item() - 1).permutation(rows)
