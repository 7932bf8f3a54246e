"""The memory of buffers that fill up, are read in minibatches, and start again."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Self

from vecprep._arrays.backend import Array, Batch, host_view
from vecprep._ops import row_reader
from vecprep._ops.binding import StepCache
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
