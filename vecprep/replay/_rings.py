"""The memory of a buffer of transitions: allocating it, saving it and loading it."""

from typing import Any

import numpy as np

from vecprep._batch.backend import Array, is_tensor, to_kind, to_numpy
from vecprep._batch.stateful import State, check_saved_array
from vecprep._ops import ring as at
from vecprep._ops.ring import Ring
from vecprep.replay._column import as_tensor, is_host, zeros
from vecprep.replay._memory import claiming
from vecprep.replay._store import Schema, Store


class Rings:
    """What `ring` lays out, with the shapes and dtypes of observations and actions.

    Attributes:
        stores: Observations and actions, once their shapes are known.
        on_host: The memory as the host's kernels take it.
        on_device: The same memory as tensors, if there is a device.
    """

    def __init__(
        self, cursors: Array, records: Array, slots: int, stores: tuple[Store, ...], device: Any
    ) -> None:
        self.cursors, self.records, self.slots, self.stores = cursors, records, slots, stores
        own = cursors, records, zeros((at.NOTES, len(records)), "int64", device)
        olds, moves = [list(store.columns.values()) for store in stores] or ([], [])
        self.on_host = Ring(*own, slots, [c.data for c in olds], [c.data for c in moves])
        cursors, records, notes = (as_tensor(data, device) for data in own)
        words = [c.words for c in olds], [c.words for c in moves]
        self.on_device = Ring(cursors, records, notes, slots, *words)

    @classmethod
    def empty(cls, num_envs: int, capacity: int, device: Any, *schemas: Schema) -> "Rings":
        """Allocate rings, with stores if the schemas of observations and actions are given."""
        sizes = list(zip(schemas, (capacity + 1, capacity), strict=False))
        needed = capacity * at.RECORD_BYTES + sum(schema.nbytes * size for schema, size in sizes)
        what = f"a buffer of {capacity:,} steps for each of {num_envs:,} envs"
        what += "" if schemas else ", before any observation,"
        with claiming(
            what, num_envs * needed, device, "lower capacity, which counts steps per env"
        ):
            cursors = zeros((at.CURSORS, num_envs), "int64", device)
            records = zeros((num_envs, capacity, at.FIELDS), "int32", device)
            stores = tuple(Store.empty(schema, num_envs * size, device) for schema, size in sizes)
        if capacity > at.MAX_CAPACITY:
            raise ValueError(f"capacity must be at most {at.MAX_CAPACITY}, got {capacity}")
        cursors[at.HEAD] = capacity  # so that the first observation takes slot 0
        return cls(cursors, records, capacity + 1, stores, device)

    @classmethod
    def of_run(
        cls, records: np.ndarray, observations: Store, actions: Store, device: Any
    ) -> "Rings":
        """Take over NumPy data as the rings of one env that has never wrapped around."""
        sizes = [[column.data for column in s.columns.values()] for s in (observations, actions)]
        needed = 0 if is_host(device) else sum(x.nbytes for x in (records, *sizes[0], *sizes[1]))
        with claiming("holding the demonstrations", needed, device, "keep them on the host"):
            stores = observations.moved(device), actions.moved(device)
            held = records[None] if is_host(device) else to_kind(records[None], device)
        cursors = zeros((at.CURSORS, 1), "int64", device)
        cursors[at.HELD] = len(records)
        return cls(cursors, held, len(sizes[0][0]), stores, device)

    def get_state(self) -> State:
        """Give the used part of the rings."""
        cursors = to_numpy(self.cursors)
        extents = _extents(cursors, self.records.shape[1])
        saved = [s.get_state(*extent) for s, extent in zip(self.stores, extents, strict=False)]
        obs, action = saved or (None, None)
        records = to_numpy(self.records[:, : extents[1][1]])
        return {"cursors": cursors, "table": records, "obs": obs, "action": action}

    @classmethod
    def from_state(cls, state: State, num_envs: int, capacity: int, device: Any) -> "Rings":
        """Check what `get_state` gave, and build rings of it."""
        cursors = check_saved_array("cursors", state["cursors"], (at.CURSORS, num_envs), np.int64)
        extents = _extents(cursors, capacity)
        used = extents[1][1]
        shape = (num_envs, used, at.FIELDS)
        records = check_saved_array("transitions", state["table"], shape, np.int32)
        _check_inside(cursors, records, capacity)
        names = ("obs", "action") if used or state["obs"] is not None else ()
        stores = [Store.from_state(n, state[n], *extents[i], device) for i, n in enumerate(names)]
        new = cls.empty(num_envs, capacity, device)
        kind = device if is_tensor(new.records) else None
        new.cursors[:], new.records[:, :used] = to_kind(cursors, kind), to_kind(records, kind)
        return cls(new.cursors, new.records, new.slots, tuple(stores), device)


def _extents(cursors: np.ndarray, capacity: int) -> list[tuple[tuple[int, int], int]]:
    """Give the shape of the observation ring and of the action ring, and their used length."""
    used = int(cursors[at.USED].max())
    return [((cursors.shape[1], size), min(used, size)) for size in (capacity + 1, capacity)]


def _check_inside(cursors: np.ndarray, records: np.ndarray, capacity: int) -> None:
    """Require that saved cursors and records point inside the rings: kernels trust them."""
    most = np.full((at.CURSORS, 1), 2**62)
    most[: at.MISMATCHES, 0] = capacity, capacity - 1, capacity, capacity + 1, 1
    slots = records[..., at.SLOT]
    if (
        ((cursors < 0) | (cursors > most)).any()
        or (cursors[at.HELD] > np.maximum(cursors[at.USED] - 1, 0)).any()
        or ((slots < 0) | (slots > capacity)).any()
    ):
        raise ValueError("the saved buffer is damaged: it points outside its rings")
    if at.unfit_rewards(records[..., at.REWARD].view(np.float32)).any():
        raise ValueError("the saved buffer is damaged: it holds a non-finite reward")
