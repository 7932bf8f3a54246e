"""The engines of the buffers: what `RecordTransitions` and `mix` reach through `core_of`."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from vecprep._arrays import tree
from vecprep._arrays.backend import Array, Batch, has_float64, is_tensor, refuse_in_capture, to_kind
from vecprep._arrays.checks import check_mask, check_numbers
from vecprep._arrays.rows import pick_rows, with_axes
from vecprep._ops import implementation_for, ring
from vecprep._ops.binding import BoundStep
from vecprep._ops.columns import Columns, Shape
from vecprep._ops.generator import Generator
from vecprep._ops.replay_state import ReplayState
from vecprep._ops.sum_tree import SumTree
from vecprep._persistence.interrupts import run_atomically, run_or_repair
from vecprep._persistence.stateful import locked
from vecprep.pickles import Lock
from vecprep.replay._storage.memory import zeros
from vecprep.replay._storage.rings import Rings
from vecprep.replay._storage.slots import Slots
from vecprep.replay._storage.store import Schema, Store


class ReplayEngine:
    """Binds steps to the memory of a buffer of transitions.

    Attributes:
        rings: Set by the buffer. The first `add` and some loads replace them, with their steps.
        tree: The priorities, if the buffer has any.
    """

    holds_raw_data = True
    rings: Rings

    def __init__(self, lock: Lock, device: Any, generator: Generator) -> None:
        self._lock, self._device, self._generator = lock, device, generator
        precise = "float64" if device is None or has_float64(device) else "float32"
        self.gamma = zeros((1,), precise, device)
        self.tree: SumTree | None = None

    def _state(self) -> ReplayState:
        rings = self.rings
        observations, actions = rings.stores or (Columns(None, {}),) * 2
        return ReplayState(
            rings.cursors, rings.records, rings.scratch, rings.slots, observations, actions,
            rings.reward_shape, self.tree, self._generator, self.gamma,
        )  # fmt: skip

    def bind_sample(self, *example: Any) -> BoundStep:
        return implementation_for(self.gamma).buffers.bind_sample(self._state())

    def bind_update(self, *example: Any) -> BoundStep:
        return implementation_for(self.gamma).buffers.bind_update(self._state(), *example)

    def _bind_add(self, *example: Any) -> BoundStep:
        return implementation_for(self.gamma).buffers.bind_add(self._state(), *example)

    def check_and_add(self, *step: Any) -> int:
        """Add a step that no bound step has accepted. The first one allocates the stores."""
        if (empty := self.rings).stores:
            return self._check_and_add(*step)
        allocated = self._allocate(*step[:3])

        def add_first() -> int:
            self.rings = allocated
            return self._check_and_add(*step)

        def undo() -> None:
            self.rings = empty
            if self.tree is not None:
                self.tree.sums[:], self.tree.admitted[:] = 0, 0

        return run_or_repair(add_first, undo)

    def _check_and_add(self, *step: Any) -> int:
        rings = self.rings
        envs = (len(rings.records),)
        shapes = envs + rings.reward_shape, envs, envs
        return rings.add_steps.bind(self._bind_add, *check_step(rings.stores, shapes, step))

    def _allocate(self, obs: Batch, action: Batch, reward: Array) -> Rings:
        refuse_in_capture("a buffer's first add", "run the same step once before the capture")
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
        """Do nothing, since a ring always has room."""

    def end_episodes(self, mask: Array, *, truncated: bool) -> None:
        """Let no later step continue these envs' episodes, and perhaps flag their last step."""
        with self._lock:
            arrays = self.rings.cursors, self.rings.records, to_kind(mask, self._device)
            run_atomically(partial(ring.end_episodes, *arrays, truncated=truncated))

    def placeholder_next_obs(self, obs: Mapping[str, Array]) -> dict[str, Array]:
        """Return leaves that are a valid `next_obs` for a termination with no final observation."""
        stacks = self.rings.stacking.find({path: leaf.shape[1:] for path, leaf in obs.items()})
        return {**obs, **{path: stack.shifted(obs[path]) for path, stack in stacks.items()}}


class RolloutEngine:
    """The steps that a rollout holds so far."""

    holds_raw_data = False

    def __init__(self, lock: Lock, steps: int) -> None:
        self._lock, self._steps, self.held = lock, steps, 0
        self.slots: Slots | None = None

    def check_room(self) -> None:
        """Raise if the rollout is full."""
        if self.held == self._steps:
            raise ValueError(
                f"the rollout is full with {self.held} steps: call finish(critic), learn from "
                "minibatches(), and call clear() before the next step"
            )

    def end_episodes(self, mask: Array, *, truncated: bool) -> None:
        """Flag these envs' newest step as truncated, which to the advantages any reset is."""
        if self.slots is not None and self.held:
            newest = self.slots.view("truncated", self.held)[-1]
            ended = with_axes(to_kind(mask, self.slots.device), newest.ndim)
            with locked(self._lock):
                newest |= ended

    def replace_next_obs(
        self, mask: Array, old: Mapping[str, Array], new: Mapping[str, Array]
    ) -> None:
        """Where these envs' newest step led to `old`, let it lead to `new`, which then follows."""
        if self.slots is not None and self.held:
            with locked(self._lock):
                for path, leaf in tree.flatten(self.slots.view("next_obs", self.held)).items():
                    newest = leaf[-1]
                    same = ((newest == old[path]) | (newest != newest)).reshape(len(mask), -1)
                    newest[...] = pick_rows(mask & same.all(1), new[path], newest)

    def placeholder_next_obs(self, obs: Mapping[str, Array]) -> dict[str, Array]:
        """Return `obs`: the critic never sees what follows a termination."""
        return dict(obs)


def check_step(stores: Sequence[Store], shapes: Sequence[Shape], step: Any) -> list[Batch]:
    """Check the arguments of `add`. `shapes` are those of its reward, terminated and truncated."""
    obs, action, reward, next_obs, terminated, truncated, mask, first = step
    (observations, actions), envs = stores, shapes[0][:1]
    return [
        observations.check("obs", obs, envs),
        actions.check("action", action, envs, converts=True),
        check_shaped("reward", reward, shapes[0]),
        observations.check("next_obs", next_obs, envs),
        check_shaped("terminated", terminated, shapes[1]),
        check_shaped("truncated", truncated, shapes[2]),
        None if mask is None else check_mask("mask", mask, envs),
        None if first is None else check_mask("first", first, envs),
    ]


def check_shaped(name: str, value: Any, shape: Shape) -> Array:
    """Require real numbers of one shape."""
    numbers = check_numbers(name, value)
    if numbers.shape != shape:
        raise ValueError(f"{name} must have shape {tuple(shape)}, got {tuple(numbers.shape)}")
    return numbers
