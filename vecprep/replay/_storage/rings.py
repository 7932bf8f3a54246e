"""The memory of a buffer of transitions: allocating it, saving it and loading it."""

import math
from typing import Any

import numpy as np

from vecprep._arrays.backend import Array, dtype_name, to_kind, to_numpy
from vecprep._arrays.checks import check_shape
from vecprep._ops import ring as at
from vecprep._ops.numba.plain_rings import Bound, bind
from vecprep._ops.ring import Ring
from vecprep._persistence.blocks import blocks, copy_saved
from vecprep._persistence.interrupts import Commit
from vecprep._persistence.saved import State, check_same_settings, check_saved_array
from vecprep.replay._storage.column import as_tensor
from vecprep.replay._storage.memory import claiming, is_host, zeros
from vecprep.replay._storage.stacks import SINGLE, Shape, Stacking
from vecprep.replay._storage.store import Schema, Store


class Rings:
    """What `ring` lays out, with the shapes and dtypes of observations, actions and rewards.

    Attributes:
        stores: Observations and actions, once their shapes are known.
        on_host: The memory as the host's kernels take it.
        on_device: The same memory as tensors, if there is a device.
        bound: The host's quick steps, if the data are plain enough for them.
    """

    def __init__(
        self, cursors: Array, records: Array, slots: int, stores: tuple[Store, ...], device: Any,
        reward_shape: Shape = (),
    ) -> None:  # fmt: skip
        self.cursors, self.records, self.slots, self.stores = cursors, records, slots, stores
        self.reward_shape, self._device = reward_shape, device
        own = cursors, records, zeros((at.NOTES, len(records)), "int64", device)
        olds, moves = [list(store.columns.values()) for store in stores] or ([], [])
        frames = [column.stack.frames for column in olds]
        self.on_host = Ring(*own, slots, [c.data for c in olds], [c.data for c in moves], frames)
        cursors, records, notes = (as_tensor(data, device) for data in own)
        words = [c.words for c in olds], [c.words for c in moves]
        self.on_device = Ring(cursors, records, notes, slots, *words, frames)
        self.bound = self._bind()

    @classmethod
    def empty(
        cls, num_envs: int, stacking: Stacking, device: Any,
        reward_shape: Shape = (), schemas: tuple[Schema, Schema] | None = None,
    ) -> "Rings":  # fmt: skip
        """Allocate rings, with stores if the schemas of observations and actions are given."""
        capacity, slots, fields = stacking.capacity, stacking.slots, _fields(reward_shape)
        what = f"a buffer of {capacity:,} steps for each of {num_envs:,} envs"
        needed, wanted = capacity * 4 * fields, []
        if schemas is None:
            what += ", before any observation,"
        else:
            specs = schemas[0].specs
            stacks = stacking.find({path: spec.shape for path, spec in specs.items()})
            frame = sum(spec.nbytes // stacks.get(p, SINGLE).frames for p, spec in specs.items())
            needed += slots * frame + capacity * schemas[1].nbytes
            wanted = [(schemas[0], slots, stacks), (schemas[1], capacity, {})]
        advice = "lower capacity, which counts steps per env"
        with claiming(what, num_envs * needed, device, advice):
            cursors = zeros((at.CURSORS, num_envs), "int64", device)
            records = zeros((num_envs, capacity, fields), "int32", device)
            stores = tuple(Store.empty(s, num_envs * n, device, found) for s, n, found in wanted)
        if capacity > (most := at.MAX_CAPACITY + 1 - stacking.depth):
            raise ValueError(f"capacity must be at most {most}, got {capacity}")
        cursors[at.HEAD] = slots - 1  # so that the first frame takes slot 0
        return cls(cursors, records, slots, stores, device, reward_shape)

    @classmethod
    def of_run(
        cls, records: np.ndarray, observations: Store, actions: Store, device: Any
    ) -> "Rings":
        """Take over NumPy data as the rings of one env that has never wrapped around."""
        stored = sum(store.rows * store.schema.nbytes for store in (observations, actions))
        needed = 0 if is_host(device) else records.nbytes + stored
        with claiming("holding the demonstrations", needed, device, "keep them on the host"):
            stores = observations.moved(device), actions.moved(device)
            held = records[None] if is_host(device) else to_kind(records[None], device)
        cursors = zeros((at.CURSORS, 1), "int64", device)
        cursors[at.HELD] = len(records)
        return cls(cursors, held, observations.rows, stores, device)

    def _bind(self) -> Bound | None:
        is_plain = self.stores and all(store.schema.nesting is None for store in self.stores)
        if not (is_plain and is_host(self._device) and self.on_host.frames == [1]):
            return None
        columns = [store.columns[""] for store in self.stores]
        # Kernels know no float16, and NumPy no bfloat16.
        if self.reward_shape or any("float16" in column.spec.dtype for column in columns):
            return None
        return bind(self.on_host, *((column.shape, column.host_dtype) for column in columns))

    def _extents(self, cursors: np.ndarray) -> list[tuple[tuple[int, int], int]]:
        """Give the shape of the observation ring and of the action ring, and their used length."""
        (num_envs, capacity, _), used = self.records.shape, int(cursors[at.USED].max())
        return [((num_envs, size), min(used, size)) for size in (self.slots, capacity)]

    def get_state(self, stacking: Stacking | None) -> State:
        """View the used part of the rings."""
        cursors = to_numpy(self.cursors)[: at.ADDED]
        extents = self._extents(cursors)
        saved = [s.get_state(*extent) for s, extent in zip(self.stores, extents, strict=False)]
        obs, action = saved or (None, None)
        state = {"cursors": cursors, "table": self.records[:, : extents[1][1]], "action": action}
        if self.reward_shape:
            state["reward_shape"] = list(self.reward_shape)
        if stacking is None or stacking.depth == 1:
            return {**state, "obs": obs}
        # Under another name, so that a release without stacks takes no frame for an observation.
        return {**state, "frames": obs, **stacking.settings()}

    def prepare_load(self, state: State, stacking: Stacking) -> tuple["Rings", Commit]:
        """Check what `get_state` gave; give rings for it, and the step that fills them.

        They are these rings if all shapes agree, which keeps a captured CUDA graph valid.
        """
        (num_envs, capacity, _), device = self.records.shape, self._device
        if stacking.depth > 1 or "frames" in state:
            check_same_settings({"frame_stack": None, **state}, stacking.settings())
        reward_shape = check_shape("the saved reward shape", state.get("reward_shape", ()))
        cursors = check_saved_array("cursors", state["cursors"], (at.ADDED, num_envs), np.int64)
        extents, records = self._extents(cursors), state["table"]
        used = extents[1][1]
        shape = (num_envs, used, _fields(reward_shape))
        found = tuple(records.shape), dtype_name(records.dtype)
        if found != (shape, "int32") or 0 in reward_shape:
            raise ValueError(f"the saved transitions are damaged: expected int32 of shape {shape}")
        _check_inside(cursors, records, capacity, self.slots)

        obs, loads = state["frames" if stacking.depth > 1 else "obs"], []
        if used or obs is not None:
            own = self.stores or (None, None)
            loads = [
                Store.prepare_load("obs", obs, *extents[0], device, own[0], stacking),
                Store.prepare_load("action", state["action"], *extents[1], device, own[1]),
            ]
        rings, stores = self, tuple(store for store, _ in loads)
        if (stores, reward_shape) != (self.stores, self.reward_shape):
            new = Rings.empty(num_envs, stacking, device, reward_shape)
            rings = Rings(new.cursors, new.records, self.slots, stores, device, reward_shape)

        stale = self._extents(to_numpy(self.cursors))

        def fill() -> None:
            rings.cursors[:] = 0  # empty, should the file fail halfway
            self.records[:, used : stale[1][1]] = 0
            for store, (groups, kept), (_, old) in zip(self.stores, extents, stale, strict=False):
                for column in store.columns.values():
                    column.data.reshape(*groups, column.data.shape[1])[:, kept:old] = 0
            for _, fill_store in loads:
                fill_store()
            copy_saved(rings.records[:, :used], records)
            copy_saved(rings.cursors[: at.ADDED], cursors)

        return rings, fill


def _fields(reward_shape: Shape) -> int:
    return at.FIELDS + (math.prod(reward_shape) if reward_shape else 0)


def _check_inside(cursors: np.ndarray, records: Any, capacity: int, slots: int) -> None:
    """Require that saved cursors and records point inside the rings: kernels trust them."""
    most = np.full((at.ADDED, 1), 2**62)
    most[: at.MISMATCHES, 0] = slots - 1, capacity - 1, capacity, slots, 1
    is_outside = ((cursors < 0) | (cursors > most)).any()
    is_outside |= (cursors[at.HELD] > np.maximum(cursors[at.USED] + capacity - slots, 0)).any()
    is_unfit, (first_reward, rewards) = False, at.reward_fields(records.shape[2])
    for index in blocks(tuple(records.shape)):
        block = to_numpy(records[index])
        is_outside |= ((block[..., at.SLOT] < 0) | (block[..., at.SLOT] >= slots)).any()
        bits = block[..., first_reward : first_reward + rewards]
        is_unfit |= not np.isfinite(bits.view(np.float32)).all()
    if is_outside:
        raise ValueError("the saved buffer is damaged: it points outside its rings")
    if is_unfit:
        raise ValueError("the saved buffer is damaged: it holds a non-finite reward")
