"""The engine of `RolloutBuffer`."""

import math
from collections.abc import Mapping
from functools import partial
from typing import Any

from vecprep._arrays.backend import Array, Batch, is_capturing, refuse_in_capture, to_kind
from vecprep._arrays.checks import check_mask, check_numbers
from vecprep._arrays.formulas import library_of
from vecprep._arrays.rows import any_from, pick_rows, with_axes
from vecprep._ops import faults
from vecprep._ops.columns import Shape, Stack
from vecprep._ops.slots import ROLLOUT, UNKNOWN, RolloutState
from vecprep._persistence.interrupts import Commit, all_of, run_or_repair
from vecprep._persistence.saved import State
from vecprep.pickles import Lock
from vecprep.replay._engines.base import Engine, bind_add, check_shaped, check_step, first_batches
from vecprep.replay._storage.memory import zeros
from vecprep.replay._storage.steps import AGENTS, Steps
from vecprep.replay._storage.store import Schema, Spec, Store


class RolloutEngine(Engine):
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
            # No replay of a graph changes a full rollout, so its minibatches need not wait.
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
        self._held = None  # in case the step raises or is interrupted
        if slots is None:
            run_or_repair(partial(self._add_first, *step), self._release)
        elif AGENTS in slots.stores or not (
            slots.add_steps.last(*step) or slots.add_steps.lookup(*step)
        ):
            self._check_and_add(slots, *step)
        if held is not None and not self.order.is_captured:
            self._held = held + 1

    def _add_first(self, *step: Any) -> None:
        obs, action, *numbers = first_batches(step)
        (steps, num_envs), device = self._shape, self._device
        axes = _check_axes(num_envs, *numbers)
        schema = partial(Schema.of, leading=(num_envs,), device=device)
        schemas = _schemas(schema("obs", obs), schema("action", action), *axes)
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
        slots.add_steps.bind(partial(bind_add, state), *checked)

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

    def forget_firsts(self) -> None:
        """Distrust a recorder's `first=False`: a load may have replaced the step before it."""
        if self.recorder is not None and self.slots is not None:
            first = self.slots.view("first", self.held)
            first[first == 0] = UNKNOWN

    def prepare_load(self, saved: State, held: int) -> Commit:
        """Check the saved stores of `held` steps, and return the commit that loads them."""
        self.join_host()
        slots, fill = None, all_of()
        if held or saved:
            names = *ROLLOUT, *saved.keys() & {AGENTS}
            slots, fill = Steps.prepare_load(
                saved, names, self._shape, held, self._device, self.slots, not self.held
            )
            _check_saved_schemas({name: store.schema for name, store in slots.stores.items()})
            fill = all_of(fill, slots.prepare_next_obs(saved, held))
        self.check_reuse(slots is self.slots)

        def commit() -> None:
            fill()
            self.slots, self.loads = slots, self.loads + 1
            self.hold(held)

        return commit

    def end_episodes(self, mask: Array, *, truncated: bool) -> None:
        """Flag these envs' newest step as truncated if it has not ended: a reset cuts it short."""
        with self.lock:
            if not truncated and (slots := self.slots) is not None and (held := self.held):
                self.join()
                names = ("terminated", "truncated", "mask")
                terminated, newest, valid = (slots.view(name, held)[-1] for name in names)
                masked = [slots.view(AGENTS, held)[-1]] if AGENTS in slots.stores else []
                ended = terminated, *masked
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


def _schemas(
    obs: Schema, action: Schema, reward: Shape, terminated: Shape, truncated: Shape
) -> dict[str, Schema]:
    """Return each store's schema, given the axes that rewards and flags have after the env's."""
    specs = Spec(reward, "float32"), Spec(terminated, "bool"), Spec(truncated, "bool")
    numbers = (Schema(None, {"": spec}) for spec in (*specs, Spec((), "bool"), Spec((), "int8")))
    return dict(zip(ROLLOUT, (obs, action, *numbers), strict=True))


def _check_saved_schemas(schemas: dict[str, Schema]) -> None:
    """Require what `add` would have allocated."""
    axes, *flags = (schemas[name].specs[""].shape for name in ROLLOUT[2:5])
    expected = _schemas(schemas["obs"], schemas["action"], axes, *(axes[: len(x)] for x in flags))
    if agents := schemas.get(AGENTS):
        expected[AGENTS] = Schema(None, {"": Spec(axes[: len(agents.specs[""].shape)], "bool")})
    if any(schemas[name].specs != schema.specs for name, schema in expected.items()):
        raise ValueError("the saved rollout is damaged: its arrays do not fit together")


def _check_axes(num_envs: int, reward: Any, terminated: Any, truncated: Any) -> list[Shape]:
    """Require rewards for each env and flags with their first axes; return the axes after that."""
    shapes = [shape := tuple(check_numbers("reward", reward).shape)]
    if shape[:1] != (num_envs,):
        raise ValueError(f"reward must have shape ({num_envs}, ...), got {shape}")
    for name, flags in (("terminated", terminated), ("truncated", truncated)):
        flags = check_numbers(name, flags)
        shapes.append(check_shaped(name, flags, shape[: max(flags.ndim, 1)]).shape)
    return [tuple(each[1:]) for each in shapes]
