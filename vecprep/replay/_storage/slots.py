"""The memory of buffers that fill up, are read in minibatches, and start again."""

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from vecprep._arrays import tree
from vecprep._arrays.backend import Batch, refuse_in_capture
from vecprep._arrays.checks import leaves_of
from vecprep._ops import implementation_for
from vecprep._ops.binding import StepCache
from vecprep._ops.generator import Generator
from vecprep._ops.slots import SlotsState, SlotsSteps
from vecprep._persistence.interrupts import Commit, all_of
from vecprep._persistence.saved import State
from vecprep.replay._storage.memory import claiming, is_host
from vecprep.replay._storage.store import Schema, Store


class Slots:
    """Named batches, [slot, ..., env, ...], whose arrays all start with `shape`."""

    def __init__(self, stores: dict[str, Store], shape: tuple[int, ...], device: Any) -> None:
        self.stores, self.shape, self.device = stores, shape, device
        self._add_steps, self._minibatch_steps = StepCache(), StepCache()

    @classmethod
    def empty(
        cls, schemas: dict[str, Schema], shape: tuple[int, ...], device: Any, what: str, advice: str
    ) -> "Slots":
        rows = math.prod(shape)
        with claiming(what, rows * sum(each.nbytes for each in schemas.values()), device, advice):
            stores = {name: Store.empty(each, rows, device) for name, each in schemas.items()}
        return cls(stores, shape, device)

    def _bind(self, *example: Any) -> SlotsSteps:
        state = SlotsState(self.stores, self.shape, self.device)
        values, _ = next(iter(self.stores["obs"].columns.values()))
        return implementation_for(values).rollouts.bind(state, *example)

    def add(
        self, slot: int, batches: Sequence[Batch], check: Callable[..., Sequence[Batch]]
    ) -> None:
        """Copy one batch to each store. `check(slots, *batches)` runs unless a step knows them."""
        if not is_host(self.device):
            refuse_in_capture("add", "its place in the buffer is counted on the host")
        steps = self._add_steps
        if steps.last(slot, *batches) is None and steps.lookup(slot, *batches) is None:
            steps.bind(lambda *example: self._bind(*example).add, slot, *check(self, *batches))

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
        sizes: Sequence[int],
        check_current: Callable[[], None] = lambda: None,
    ) -> Iterator[dict[str, Any]]:
        """Copy out the rows in `order`, so many at a time, each time after `check_current`."""
        steps, args = self._minibatch_steps, (names, extras, order, sizes)
        if (batches := steps.last(*args)) is None and (batches := steps.lookup(*args)) is None:
            batches = steps.bind(lambda *_: self._bind().minibatches, *args)
        for _ in sizes:
            check_current()
            yield next(batches)

    def get_state(self, held: int) -> State:
        return {name: each.get_state((1, *self.shape), held) for name, each in self.stores.items()}

    @classmethod
    def prepare_load(
        cls, state: State, names: Iterable[str], shape: tuple[int, ...], held: int, device: Any,
        own: "Slots | None",
    ) -> tuple["Slots", Commit]:  # fmt: skip
        """Return slots, in the memory of `own` where that fits, and the commit that fills them."""
        stores, fills = {}, []
        for name in names:
            old = None if own is None else own.stores[name]
            stores[name], fill = Store.prepare_load(
                name, state[name], (1, *shape), held, device, old
            )
            fills.append(fill)
        return cls(stores, shape, device), all_of(*fills)


def shuffled(rows: np.ndarray, generator: Generator) -> np.ndarray:
    """Return the next permutation of `rows` along their first axis."""
    counter = generator.array().write()
    counter[0] += 1
    return np.random.default_rng(counter.item() - 1).permutation(rows)
