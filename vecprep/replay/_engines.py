"""The engines of the buffers: what `RecordTransitions` and `mix` reach through `core_of`."""

import math
from collections.abc import Callable, Mapping, Sequence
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
from vecprep._arrays.checks import check_choice, check_mask, check_numbers
from vecprep._arrays.formulas import library_of
from vecprep._arrays.rows import any_from, pick_rows, with_axes
from vecprep._ops import faults, implementation_for, ring
from vecprep._ops.binding import BoundStep
from vecprep._ops.columns import Columns, Shape, Stack
from vecprep._ops.device_faults import DeviceFaults
from vecprep._ops.generator import Generator
from vecprep._ops.recorder import Recorder
from vecprep._ops.replay_state import ReplayState
from vecprep._ops.slots import ROLLOUT, UNKNOWN, RolloutState
from vecprep._ops.streams import StreamOrder
from vecprep._ops.sum_tree import MassTree, Starts
from vecprep._persistence.interrupts import run_atomically, run_or_repair
from vecprep.pickles import Lock
from vecprep.replay._storage.memory import zeros
from vecprep.replay._storage.rings import Rings
from vecprep.replay._storage.steps import AGENTS, Steps
from vecprep.replay._storage.store import Schema, Spec, Store
from vecprep.replay._storage.trees import StartIndex, empty_tree

_STARTS_KEPT = 8  # kinds of sequence, each with a tree of 4 bytes a transition


class _Engine:
    """What both engines have. Callers hold the buffer's lock, unless a method takes it.

    Attributes:
        loads: How many states the buffer has loaded.
        recorder: That of the `RecordTransitions` that fills it, if one does.
    """

    def __init__(self, lock: Lock, device: Any) -> None:
        self.lock, self._device, self.order, self.loads = lock, device, StreamOrder(), 0
        self.faults = None if device is None else DeviceFaults(faults.KINDS, device)
        self._anchor = zeros((0,), "bool", device)
        self.recorder: Recorder | None = None

    def join(self) -> None:
        """Let what follows on a GPU come after the last call's work, on whichever stream."""
        if self._device is not None:
            self.order.join(self._anchor)

    def join_host(self) -> None:
        """Likewise, before a copy to or from the host."""
        if self._device is not None:
            self.order.join_host(self._anchor)

    def check_reuse(self, keeps_memory: bool) -> None:
        """Refuse a load that would take away the memory that a CUDA graph uses."""
        if not keeps_memory:
            self.order.refuse_change("a state with other shapes", "load it into a new buffer")


class ReplayEngine(_Engine):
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

    def add(self, *step: Any) -> None:
        """Take a step as `Buffers.bind_add` has it. The first one allocates the stores."""
        self.join()
        steps, empty = self.rings.add_steps, self.rings
        self.adds += 1
        if steps.last(*step) or steps.lookup(*step):
            return
        if empty.stores:
            self._check_and_add(*step)
            return
        allocated = self._allocate(*_first_batches(step)[:3])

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
        rings.add_steps.bind(partial(_bind_add, self._state()), *checked)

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


class RolloutEngine(_Engine):
    """The steps that a rollout holds so far. They are counted where they are, for a CUDA graph."""

    holds_raw_data = False

    def __init__(self, lock: Lock, shape: tuple[int, int], device: Any) -> None:
        super().__init__(lock, device)
        self._shape, self._cursors = shape, zeros(shape[1:], "int64", device)
        self._held: int | None = 0  # the host's own count, unless only the device knows
        self.slots: Steps | None = None

    @property
    def held(self) -> int:
        """How many steps are held. Once a graph has been captured, this waits for the device."""
        if (held := self._held) is not None:
            return held
        refuse_in_capture("counting a rollout's steps", "loop over range(rollout.steps)")
        with self.lock:
            self.join_host()
            held = int(self._cursors[0])
            # No replay changes a full rollout, so its minibatches need not wait again.
            self._held = None if self.order.is_captured and held < self._shape[0] else held
        return held

    def hold(self, steps: int) -> None:
        """Set the number of steps held. Safe to repeat."""
        self.join()
        self._cursors[:] = steps
        self._held = None if self.order.is_captured else steps

    def check_room(self) -> None:
        """Raise for an earlier call's fault, or if the rollout is full."""
        faults.check_counted(self.faults)
        steps = self._shape[0]
        if self._held in (None, steps) and not is_capturing() and self.held == steps:
            raise ValueError(
                f"the rollout is full with {steps} steps: call finish(critic), learn from "
                "minibatches(), and call clear() before the next step"
            )

    def add(self, *step: Any) -> None:
        """Take a step as `Buffers.bind_add` has it. The first one allocates the stores."""
        self.join()
        held, slots = self._held, self.slots
        if slots is not None and held == slots.packed + slots.window:
            slots.pack(held)
        self._held = None  # in case the step is cut short
        if slots is None:
            run_or_repair(partial(self._add_first, *step), self._release)
        elif AGENTS in slots.stores or not (
            slots.add_steps.last(*step) or slots.add_steps.lookup(*step)
        ):
            self._check_and_add(slots, *step)
        if held is not None and not self.order.is_captured:
            self._held = held + 1

    def _add_first(self, *step: Any) -> None:
        obs, action, *numbers = _first_batches(step)
        (steps, num_envs), device = self._shape, self._device
        axes = _check_axes(num_envs, *numbers)
        schema = partial(Schema.of, leading=(num_envs,), device=device)
        schemas = rollout_schemas(schema("obs", obs), schema("action", action), *axes)
        what = f"a rollout of {steps:,} steps in {num_envs:,} envs"
        self.slots = Steps.empty(schemas, self._shape, device, what, "lower steps")
        self._check_and_add(self.slots, *step)

    def _release(self) -> None:
        self.slots = None
        self.hold(0)

    def _check_and_add(self, slots: Steps, *step: Any) -> None:
        obs, action, *numbers = (slots.stores[name] for name in ROLLOUT)
        _check_axes(self._shape[1], step[2], *step[4:6])
        shapes = [self._shape[1:] + store.specs[""].shape for store in numbers[:3]]
        mask = None if step[6] is None else check_numbers("mask", step[6])
        has_agents = mask is not None and min(mask.ndim, len(shapes[0])) > 1
        checked = check_step(
            (obs, action), shapes, (*step[:6], None, step[7]) if has_agents else step
        )
        if has_agents:
            checked[2], checked[6] = self._mask_agents(slots, checked[2], mask)
        elif AGENTS in slots.stores:
            self._write_agents(slots, False)
        state = RolloutState(
            self._cursors, self._shape[0], obs, action, slots.recent, [*numbers], self.faults
        )
        slots.add_steps.bind(partial(_bind_add, state), *checked)

    def _mask_agents(self, slots: Steps, reward: Array, mask: Array) -> tuple[Array, Array]:
        """Store the agents' mask. Return the rewards that it keeps, and the envs' mask."""
        store = slots.stores.get(AGENTS)
        axes = store.specs[""].shape if store else tuple(reward.shape[1 : mask.ndim])
        mask = check_mask("mask", mask, self._shape[1:] + axes)
        faults.check_rewards(reward, mask)
        if store is None:
            refuse_in_capture("the first mask of agents", "run the same step once before it")
            self.order.refuse_change("a mask of agents", "pass one before the capture")
            schema, rows = Schema(None, {"": Spec(axes, "bool")}), math.prod(self._shape)
            slots.stores[AGENTS] = Store.empty(schema, rows, self._device)
        reward, mask = to_kind(reward, self._device), to_kind(mask, self._device)
        self._write_agents(slots, ~mask)
        return library_of(reward).where(with_axes(mask, reward.ndim), reward, 0), any_from(mask, 1)

    def _write_agents(self, slots: Steps, masked: Any) -> None:
        """Write into the step that comes next, if there is room for one."""
        view, at = slots.view(AGENTS, self._shape[0]), self._cursors[:1]
        view[at % len(view)] = library_of(at).where(at < len(view), masked, view[:1])

    def doubt_firsts(self) -> None:
        """Have a recorder's steps compared, since it cannot know what the buffer has loaded."""
        if self.recorder is not None and self.slots is not None:
            first = self.slots.view("first", self.held)
            first[first == 0] = UNKNOWN

    def end_episodes(self, mask: Array, *, truncated: bool) -> None:
        """Flag these envs' newest step as truncated if it has not ended: a reset cuts it short."""
        with self.lock:
            if not truncated and (slots := self.slots) is not None and (held := self.held):
                self.join()
                names = ("terminated", "truncated", "mask")
                terminated, newest, valid = (slots.view(name, held)[-1] for name in names)
                ended = (
                    [terminated, slots.view(AGENTS, held)[-1]]
                    if AGENTS in slots.stores
                    else [terminated]
                )
                axes = max(x.ndim for x in (*ended, newest))
                running = with_axes(to_kind(mask, self._device) & valid, axes)
                for flags in ended:
                    running = running & ~with_axes(flags, axes)
                newest |= any_from(running, newest.ndim)

    def replace_next_obs(
        self, mask: Array, old: Mapping[str, Array], new: Mapping[str, Array]
    ) -> None:
        """Where these envs' newest step led to `old`, let it lead to `new`, which then follows."""
        if self.slots is not None and self.held:
            with self.lock:
                for path, newest in self.slots.newest_next_obs(self.held).items():
                    same = ((newest == old[path]) | (newest != newest)).reshape(len(mask), -1)
                    newest[...] = pick_rows(mask & same.all(1), new[path], newest)

    def stored_actions(self) -> Batch | None:
        return None if self.slots is None else self.slots.rows_of("action")

    def stacks_in(self, obs: Mapping[str, Array]) -> dict[str, Stack]:
        """Return none, since a rollout stores stacks whole."""
        return {}


def _bind_add(state: ReplayState | RolloutState, *example: Any) -> BoundStep:
    return implementation_for(state.cursors).buffers.bind_add(state, *example)


def _first_batches(step: Sequence[Any]) -> tuple[Any, ...]:
    """Return what the stores are modelled on: `obs`, `action`, `reward` and both flags."""
    refuse_in_capture("a buffer's first add", "run the same step once before the capture")
    return step[3] if isinstance(step[0], Recorder) else step[0], *step[1:3], *step[4:6]


def rollout_schemas(
    obs: Schema, action: Schema, reward: Shape, terminated: Shape, truncated: Shape
) -> dict[str, Schema]:
    """Return each store's schema, given the axes that rewards and flags have after the env's."""
    specs = Spec(reward, "float32"), Spec(terminated, "bool"), Spec(truncated, "bool")
    numbers = (Schema(None, {"": spec}) for spec in (*specs, Spec((), "bool"), Spec((), "int8")))
    return dict(zip(ROLLOUT, (obs, action, *numbers), strict=True))


def _check_axes(num_envs: int, reward: Any, terminated: Any, truncated: Any) -> list[Shape]:
    """Require rewards for each env and flags with their first axes; return the axes after that."""
    shapes = [shape := tuple(check_numbers("reward", reward).shape)]
    if shape[:1] != (num_envs,):
        raise ValueError(f"reward must have shape ({num_envs}, ...), got {shape}")
    for name, flags in (("terminated", terminated), ("truncated", truncated)):
        flags = check_numbers(name, flags)
        shapes.append(check_shaped(name, flags, shape[: max(flags.ndim, 1)]).shape)
    return [tuple(each[1:]) for each in shapes]


def check_step(stores: Sequence[Store], shapes: Sequence[Shape], step: Any) -> list[Batch]:
    """Check the arguments of `add`. `shapes` are those of its reward, terminated and truncated."""
    obs, action, reward, next_obs, terminated, truncated, mask, first = step
    (observations, actions), envs = stores, shapes[0][:1]
    if is_raw := isinstance(obs, Recorder):  # whose wrapper has checked the final observations
        observations.check("obs", obs.obs, envs)
        check_shaped("terminated", terminated, envs)
        check_shaped("truncated", truncated, envs)
    return [
        obs if is_raw else observations.check("obs", obs, envs),
        actions.check("action", action, envs, converts=True),
        check_shaped("reward", reward, shapes[0]),
        observations.check("next_obs", next_obs, envs),
        check_shaped("terminated", terminated, shapes[1]),
        check_shaped("truncated", truncated, shapes[2]),
        None if mask is None else check_mask("mask", mask, envs),
        first if first is None or is_raw else check_mask("first", first, envs),
    ]


def check_shaped(name: str, value: Any, shape: Shape) -> Array:
    """Require real numbers of one shape."""
    numbers = check_numbers(name, value)
    if numbers.shape != shape:
        raise ValueError(f"{name} must have shape {tuple(shape)}, got {tuple(numbers.shape)}")
    return numbers
