"""The engine of the buffers of transitions."""

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from vecprep._arrays.backend import (
    Array,
    Batch,
    has_float64,
    is_capturing,
    is_tensor,
    refuse_in_capture,
    to_kind,
)
from vecprep._arrays.checks import check_choice, check_numbers
from vecprep._ops import faults, implementation_for, ring
from vecprep._ops.binding import BoundStep
from vecprep._ops.columns import Columns, Stack
from vecprep._ops.generator import Generator
from vecprep._ops.replay_state import ReplayState
from vecprep._ops.sum_tree import MassTree, Starts
from vecprep._persistence.interrupts import run_atomically, run_or_repair
from vecprep.pickles import Lock
from vecprep.replay._engines.base import Engine, bind_add, check_step, first_batches
from vecprep.replay._storage.memory import zeros
from vecprep.replay._storage.rings import Rings
from vecprep.replay._storage.store import Schema, Store
from vecprep.replay._storage.trees import StartIndex, empty_tree

_STARTS_KEPT = 8  # kinds of sequence, each with a tree of 4 bytes a transition


class ReplayEngine(Engine):
    """Binds steps to the memory of a buffer of transitions.

    Attributes:
        rings: Set by the buffer. The first `add` and some loads replace them, with their steps.
        tree: The priorities, if the buffer has any.
    """

    holds_raw_data = True
    rings: Rings

    def __init__(self, lock: Lock, device: Any, generator: Generator) -> None:
        super().__init__(lock, device)
        self._generator = generator
        precise = "float64" if device is None or has_float64(device) else "float32"
        self.gamma, self.n_step = zeros((1,), precise, device), zeros((1,), "int64", device)
        self.fixed_n_steps: set[int] = set()
        self.tree: MassTree | None = None
        self.adds, self.has_captured_update = 0, False

    def _state(self, index: StartIndex | None = None) -> ReplayState:
        rings = self.rings
        observations, actions = rings.stores or (Columns(None, {}),) * 2
        return ReplayState(
            rings.cursors, rings.records, rings.scratch, rings.slots, observations, actions,
            rings.reward_shape, self.tree, self._generator, self.gamma, self.n_step,
            self.fixed_n_steps, self.faults, None if index is None else index.starts,
        )  # fmt: skip

    def bind_sample(self, index: Any, count: int, n_step: int, *example: Any) -> BoundStep:
        if not is_capturing():  # the constructor cannot know the longest window yet
            self.n_step[:] = n_step
        return implementation_for(self.gamma).buffers.bind_sample(self._state(index))

    def bind_update(self, index: StartIndex | None, *example: Any) -> BoundStep:
        state = self._state()
        if index is not None:
            state = state._replace(tree=index.starts.tree, faults=index.faults)
        return implementation_for(self.gamma).buffers.bind_update(state, *example)

    def _bind_refresh(self, index: StartIndex, *example: Any) -> BoundStep:
        return implementation_for(self.gamma).buffers.bind_refresh(self._state(index))

    def find_starts(self, length: int, ends: str) -> StartIndex | None:
        """Return where sequences start, or None for anywhere. A device is asked until one does."""
        if check_choice("ends", ends, ("pad", "full", "cross")) == "pad":
            return None
        capacity = self.rings.records.shape[1]
        if length <= capacity:
            index = self.rings.starts.get((length, ends)) or self._index_starts(length, ends)
            steps, bind = index.refresh_steps, partial(self._bind_refresh, index)
            args = capacity if self.order.is_captured else self.adds - index.adds, index.seen_filled
            if (found := steps.last(*args)) is None:
                found = steps.bind(bind, *args)
            index.adds, index.seen_filled = self.adds, found
            if found:
                return index
        raise ValueError(
            f"no {'episode' if ends == 'full' else 'env'} has {length} steps in the buffer, as "
            f"ends={ends!r} needs: lower length, add more steps first, or pass ends='pad'"
        )

    def _index_starts(self, length: int, ends: str) -> StartIndex:
        refuse_in_capture("a first sequence of this length", "sample one before the capture")
        if self.has_captured_update:
            what = "a new kind of sequence with its update_priorities"
            self.order.refuse_change(what, "sample one of each length before the capture")
        kept, (num_envs, capacity, _) = self.rings.starts, self.rings.records.shape
        if len(kept) >= _STARTS_KEPT and not self.order.is_captured:
            del kept[next(iter(kept))]
        alpha, epsilon = (self.tree.alpha, self.tree.epsilon) if self.tree else (0.0, 0.0)
        sums = empty_tree(num_envs, capacity, alpha, epsilon, self._device)
        kept[length, ends] = StartIndex(Starts(sums, length, ends == "cross"), self._device)
        return kept[length, ends]

    def add(
        self, obs: Any, action: Any, reward: Any, next_obs: Any, terminated: Any, truncated: Any,
        mask: Any, first: Any,
    ) -> None:  # fmt: skip
        """Take a step as `Buffers.bind_add` has it. The first one allocates the stores."""
        if self._device is not None:
            self.join()
        self.adds += 1
        last = self.rings.add_steps.last
        if not last(obs, action, reward, next_obs, terminated, truncated, mask, first):
            self._add_other(obs, action, reward, next_obs, terminated, truncated, mask, first)

    def _add_other(self, *step: Any) -> None:
        if (empty := self.rings).add_steps.lookup(*step):
            return
        if empty.stores:
            self._check_and_add(*step)
            return
        allocated = self._allocate(*first_batches(step)[:3])

        def add_first() -> None:
            self.rings = allocated
            self._check_and_add(*step)

        def undo() -> None:
            self.rings = empty
            if self.tree is not None:
                self.tree.sums[:], self.tree.admitted[:] = 0, 0

        run_or_repair(add_first, undo)

    def _check_and_add(self, *step: Any) -> None:
        rings = self.rings
        envs = (len(rings.records),)
        shapes = envs + rings.reward_shape, envs, envs
        checked = check_step(rings.stores, shapes, step)
        rings.add_steps.bind(partial(bind_add, self._state()), *checked)

    def _allocate(self, obs: Batch, action: Batch, reward: Array) -> Rings:
        num_envs, device = len(self.rings.records), self._device
        schemas = (
            Schema.of("obs", obs, (num_envs,), device),
            Schema.of("action", action, (num_envs,), device),
        )
        reward_shape = tuple(check_numbers("reward", reward).shape[1:])
        if not math.prod(reward_shape):
            raise ValueError(f"reward must hold a number for each env, got axes {reward_shape}")
        return Rings.empty(num_envs, self.rings.stacking, device, reward_shape, schemas)

    def filled_stores(self, count: Callable[[], int]) -> tuple[Store, ...]:
        """Require a transition, and return the stores. Until there is one, `count` is asked."""
        rings = self.rings
        if not rings.seen_filled:
            is_meta = is_tensor(rings.records) and rings.records.is_meta
            if not rings.stores or not (is_meta or count()):
                raise ValueError("cannot sample from an empty buffer: add a transition first")
            rings.seen_filled = True
        return rings.stores

    def check_room(self) -> None:
        """Raise for an earlier call's fault. A ring always has room."""
        faults.check_counted(self.faults)

    def end_episodes(self, mask: Array, *, truncated: bool) -> None:
        """Let no later step continue these envs' episodes, and perhaps flag their last step."""
        with self.lock:
            self.join()
            arrays = self.rings.cursors, self.rings.records, to_kind(mask, self._device)
            run_atomically(partial(ring.end_episodes, *arrays, truncated=truncated))

    def stored_actions(self) -> Batch | None:
        return self.rings.stores[1].batch() if self.rings.stores else None

    def stacks_in(self, obs: Mapping[str, Array]) -> dict[str, Stack]:
        """Return the leaves that are stacks of frames."""
        return self.rings.stacking.find({path: leaf.shape[1:] for path, leaf in obs.items()})
