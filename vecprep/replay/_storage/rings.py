"""The memory of a buffer of transitions: allocating it, saving it and loading it."""

import math
from collections.abc import Iterable
from functools import partial
from typing import Any

import numpy as np

from vecprep._arrays.backend import Array, dtype_name, to_kind, to_numpy
from vecprep._arrays.checks import check_int, check_shape
from vecprep._ops import ring as at
from vecprep._ops.binding import StepCache
from vecprep._ops.columns import Shape, Stack
from vecprep._persistence.blocks import copy_saved
from vecprep._persistence.interrupts import Commit
from vecprep._persistence.saved import State, check_same_settings, check_saved_array
from vecprep.replay._storage.growth import Growth, plan_growth
from vecprep.replay._storage.memory import claiming, is_host, numpy_if_host, prepare_fill, zeros
from vecprep.replay._storage.stacks import Stacking
from vecprep.replay._storage.store import Schema, Store
from vecprep.replay._storage.trees import StartIndex


class Rings:
    """Owns the arrays that `_ops/ring.py` lays out, and the steps that are bound to them.

    Attributes:
        stores: Observations and actions, once their shapes are known.
        counts: The cursors as an array if they are in main memory, since NumPy reads them faster.
        seen_filled: Whether a transition is known to be held, so that no device need be asked.
        starts: Where sequences start, for each length and kind of `ends` that has been drawn.
    """

    def __init__(
        self, cursors: Array, records: Array, slots: int, stores: tuple[Store, ...], device: Any,
        stacking: Stacking, reward_shape: Shape = (),
    ) -> None:  # fmt: skip
        self.cursors, self.records, self.slots, self.stores = cursors, records, slots, stores
        self.stacking, self.reward_shape, self._device = stacking, reward_shape, device
        self.counts = numpy_if_host(cursors, device)
        self.scratch = zeros((at.SCRATCH_ROWS, len(records)), "int64", device)
        self.add_steps, self.sample_steps, self.update_steps = (StepCache() for _ in range(3))
        self.seen_filled = False
        self.starts: dict[tuple[int, str], StartIndex] = {}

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
            frame = sum(spec.nbytes // stacks.get(p, Stack()).frames for p, spec in specs.items())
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
        return cls(cursors, records, slots, stores, device, stacking, reward_shape)

    @classmethod
    def of_demos(
        cls, records: np.ndarray, observations: Store, actions: Store, device: Any
    ) -> "Rings":
        """Take over NumPy data as the rings of one env that has never wrapped around."""
        stored = sum(store.rows * store.schema.nbytes for store in (observations, actions))
        needed = 0 if is_host(device) else records.nbytes + stored
        with claiming("holding the demonstrations", needed, device, "keep them on the host"):
            stores = observations.moved(device), actions.moved(device)
            held = to_kind(records[None], device)
        cursors = zeros((at.CURSORS, 1), "int64", device)
        cursors[at.HELD] = len(records)
        unstacked = Stacking(None, 1, len(records))
        return cls(cursors, held, observations.rows, stores, device, unstacked)

    def forget_starts(self) -> None:
        for index in self.starts.values():
            index.forget()

    def used(self) -> int:
        """Return the most positions that an env has written, which is 0 before the first step."""
        return self._extents(to_numpy(self.cursors))[1][1]

    def _extents(self, cursors: np.ndarray, growth: int = 0) -> list[tuple[tuple[int, int], int]]:
        """Return the shapes of the observation and action rings, and their used lengths."""
        (num_envs, capacity, _), used = self.records.shape, int(cursors[at.USED].max())
        return [((num_envs, size), min(used, size - growth)) for size in (self.slots, capacity)]

    def get_state(self) -> State:
        """View the used part of the rings."""
        cursors = to_numpy(self.cursors)[: at.ADDED].copy()
        cut = cursors[at.CUT] != 0  # saved apart, since earlier releases kept a count there
        cursors[at.MISMATCHES :] = 0
        extents = self._extents(cursors)
        saved = [s.get_state(*extent) for s, extent in zip(self.stores, extents, strict=False)]
        obs, action = saved or (None, None)
        records = numpy_if_host(self.records, self._device)[:, : extents[1][1]]
        state = {"cursors": cursors, "table": records, "action": action}
        if cut.any():
            state["cut"] = cut
        if self.reward_shape:
            state["reward_shape"] = list(self.reward_shape)
        if self.stacking.depth == 1:
            return {**state, "obs": obs}
        # Not under "obs", or a release without stacks would take a frame for an observation.
        return {**state, "frames": obs, **self.stacking.settings()}

    def plan_growth(self, state: State) -> Growth:
        """Check a state's capacity, which may be below this one, and its cursors."""
        (num_envs, capacity, _), depth = self.records.shape, self.stacking.depth
        if (saved := check_int("the saved capacity", state["capacity"], 1)) > capacity:
            raise ValueError(
                f"the state was saved with capacity={saved}, but this buffer has only "
                f"capacity={capacity}: construct it with at least the saved one"
            )
        cursors = check_saved_array("cursors", state["cursors"], (at.ADDED, num_envs), np.int64)
        _check_cursors(cursors, saved, saved + depth)
        return plan_growth(cursors, saved, capacity, depth)

    def prepare_load(self, state: State) -> tuple["Rings", Commit]:
        """Check a state from `get_state`, and return rings and the commit that fills them.

        They are these rings if all shapes agree, which keeps a captured CUDA graph valid.
        """
        (num_envs, capacity, _), device, stacking = self.records.shape, self._device, self.stacking
        if stacking.depth > 1 or "frames" in state:
            check_same_settings({"frame_stack": None, **state}, stacking.settings())
        reward_shape = check_shape("the saved reward shape", state.get("reward_shape", ()))
        plan, records = self.plan_growth(state), state["table"]
        extents = self._extents(plan.cursors, capacity - state["capacity"])
        used, cut = extents[1][1], state.get("cut", np.zeros(num_envs, bool))
        cut = check_saved_array("flags of cut episodes", cut, (num_envs,), bool) * at.CONTINUED
        shape = (num_envs, used, _fields(reward_shape))
        found = tuple(records.shape), dtype_name(records.dtype)
        if found != (shape, "int32") or 0 in reward_shape:
            raise ValueError(f"the saved transitions are damaged: expected int32 of shape {shape}")

        obs, loads = state["frames" if stacking.depth > 1 else "obs"], []
        stale, is_empty = self._extents(to_numpy(self.cursors)), not self.used()
        if used or obs is not None:
            own, load = self.stores or (None, None), partial(Store.prepare_load, is_empty=is_empty)
            loads = [
                load("obs", obs, *extents[0], device, own[0], stacking, copy=plan.slots),
                load("action", state["action"], *extents[1], device, own[1], copy=plan.positions),
            ]
        rings, stores = self, tuple(store for store, _ in loads)
        if (stores, reward_shape) != (self.stores, self.reward_shape):
            if not is_empty or reward_shape != self.reward_shape:
                rings = Rings.empty(num_envs, stacking, device, reward_shape)
            memory = rings.cursors, rings.records, self.slots, stores
            rings = Rings(*memory, device, stacking, reward_shape)
        is_vacant, check = is_empty or rings is not self, partial(_check_records, self.slots)
        fill_records = prepare_fill(
            rings.records[:, :used], records, is_vacant, check, plan.records
        )

        def fill() -> None:
            rings.cursors[:], rings.seen_filled = 0, False
            rings.forget_starts()
            copy_saved(rings.cursors[at.CUT], cut)
            self.records[:, used : stale[1][1]] = 0
            for store, (groups, kept), (_, old) in zip(self.stores, extents, stale, strict=False):
                for bits in (column.bits() for column in store.columns.values()):
                    bits.reshape(*groups, bits.shape[1])[:, kept:old] = 0
            for _, fill_store in loads:
                fill_store()
            fill_records()
            copy_saved(rings.cursors[: at.MISMATCHES], plan.cursors[: at.MISMATCHES])

        return rings, fill


def _fields(reward_shape: Shape) -> int:
    return at.FIELDS + (math.prod(reward_shape) if reward_shape else 0)


def _check_cursors(cursors: np.ndarray, capacity: int, slots: int) -> None:
    most = np.full((at.ADDED, 1), 2**62)
    most[: at.MISMATCHES, 0] = slots - 1, capacity - 1, capacity, slots, 1
    _require_inside((cursors >= 0) & (cursors <= most))
    _require_inside(cursors[at.HELD] <= np.maximum(cursors[at.USED] + capacity - slots, 0))


def _check_records(slots: int, blocks: Iterable[np.ndarray]) -> None:
    for block in blocks:
        _require_inside((block[..., at.SLOT] >= 0) & (block[..., at.SLOT] < slots))
        first, rewards = at.reward_fields(block.shape[-1])
        if not np.isfinite(block[..., first : first + rewards].view(np.float32)).all():
            raise ValueError("the saved buffer is damaged: it holds a non-finite reward")


def _require_inside(is_inside: np.ndarray) -> None:
    """Require that saved cursors or records point inside the rings: kernels trust them."""
    if not is_inside.all():
        raise ValueError("the saved buffer is damaged: it points outside its rings")
