"""The rollouts that Phasic Policy Gradient keeps for its auxiliary phase."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from vecprep._arrays.backend import Batch, is_tensor, refuse_in_capture, to_kind
from vecprep._arrays.checks import check_bool, check_int
from vecprep._arrays.types import AnyBatch, Device, TorchDevice
from vecprep._core.settings import FixedSetting
from vecprep._persistence.interrupts import Commit, all_of
from vecprep._persistence.saved import State, check_same_settings
from vecprep._persistence.stateful import locked
from vecprep.replay._base import Buffer, assign, check_saved_count
from vecprep.replay._flatten import rollout_shape
from vecprep.replay._minibatches import check_extras, read_minibatches, shuffled
from vecprep.replay._storage.memory import is_host
from vecprep.replay._storage.slots import Slots
from vecprep.replay._storage.store import Schema

_NAMES = ("obs", "value_targets")
_ROW = (1, 1)
"""The shape of a slot once rollouts have differed. Until then a slot is a whole rollout."""
_HEADROOM = 1.05  # on the size of a phase, as estimated from the rollouts so far

Shape = tuple[int, ...]


class PhasicBuffer(Buffer):
    """Keeps observations and value targets for the auxiliary phase of Phasic Policy Gradient.

    The first `add` allocates a whole phase, in the dtypes that come: frames stay uint8.

    Rollouts may differ in steps and envs. Once they have, the leading axes of the views and extras
    are [row, 1, 1] in place of [rollout, time, env], and the memory grows when it must.

    Args:
        rollouts_per_phase: How many rollouts make an auxiliary phase due.
        cooldown: How many rollouts to ignore after each phase.
        max_phases: After this many phases, free the memory and ignore all rollouts.
        device: None stores and returns arrays; a torch device, tensors there.
        seed: Repeats the order of the minibatches.

    Examples:
        >>> import numpy as np
        >>> buffer = PhasicBuffer(rollouts_per_phase=2, seed=0)
        >>> frames, targets = np.zeros((16, 4, 64, 64, 3), np.uint8), np.zeros((16, 4), np.float32)
        >>> buffer.add(frames, targets), buffer.add(frames, targets)
        (False, True)
        >>> [batch["obs"].shape for batch in buffer.minibatches(4)]
        [(64, 64, 64, 3), (64, 64, 64, 3)]
        >>> buffer.end_phase()
    """

    rollouts_per_phase = FixedSetting[int]()
    cooldown = FixedSetting[int]()
    max_phases = FixedSetting[int | None]()
    device = FixedSetting[TorchDevice | None]()

    def __init__(
        self,
        rollouts_per_phase: int = 32,
        *,
        cooldown: int = 0,
        max_phases: int | None = None,
        device: Device | None = None,
        seed: int | None = None,
    ) -> None:
        self._size = check_int("rollouts_per_phase", rollouts_per_phase, 1)
        self._cooldown = check_int("cooldown", cooldown, 0)
        self._max_phases = None if max_phases is None else check_int("max_phases", max_phases, 0)
        super().__init__(device, seed)
        self._slots: Slots | None = None
        self._shapes: list[Shape] = []  # of the rollouts held
        self._waiting = self._phases = 0

    def __len__(self) -> int:
        """Count the rollouts held."""
        return len(self._shapes)

    @property
    def phases(self) -> int:
        """How many phases have ended."""
        return self._phases

    @property
    def obs(self) -> Any:
        """A view of the observations held, [rollout, time, env, ...]."""
        return self._view("obs")

    @property
    def value_targets(self) -> Any:
        """A view of the value targets held, [rollout, time, env, ...]."""
        return self._view("value_targets")

    @value_targets.setter
    def value_targets(self, values: Any) -> None:
        assign("value_targets", self.value_targets, values, self._device)

    def _view(self, name: str) -> Batch:
        if self._slots is None:
            raise ValueError(f"the buffer is empty: it has no {name} before a rollout is stored")
        return self._slots.view(name, self._used(self._slots))

    def _used(self, slots: Slots) -> int:
        return _slots_for(self._shapes, slots.shape[1:])

    def _is_finished(self) -> bool:
        return self._max_phases is not None and self._phases >= self._max_phases

    def add(self, obs: AnyBatch, value_targets: AnyBatch) -> bool:
        """Store a copy of one rollout, unless a cooldown runs or the last phase has ended.

        Args:
            obs: [time, env, ...], nested or not.
            value_targets: [time, env, ...].

        Returns:
            Whether an auxiliary phase is due. If so, call `end_phase` before the next `add`.
        """
        if len(self._shapes) == self._size:
            raise ValueError(
                f"the buffer is full with {self._size} rollouts: "
                "run the auxiliary phase and call end_phase() before the next add"
            )
        if self._is_finished():
            return False
        shape = rollout_shape("obs", obs)
        if 0 in shape:
            raise ValueError(f"a rollout needs at least one step and one env, got shape {shape}")
        slots = self._slots
        if slots is None:
            schemas = {
                name: Schema.of(name, x, shape, self._device)
                for name, x in zip(_NAMES, (obs, value_targets), strict=True)
            }
            slots = self._allocate(schemas, (self._size, *shape))
        with locked(self._lock):
            batches = (
                slots.stores["obs"].check("obs", obs, shape),
                slots.stores["value_targets"].check(_NAMES[1], value_targets, shape, converts=True),
            )
            if self._waiting:
                self._slots, self._waiting = slots, self._waiting - 1
                return False
            if not is_host(self._device):
                refuse_in_capture("add", "its place in the buffer is counted on the host")
            shapes, start = [*self._shapes, shape], _slots_for(self._shapes, _ROW)
            slot = shape if shape == slots.shape[1:] else _ROW
            if slot != slots.shape[1:] or _slots_for(shapes, slot) > slots.shape[0]:
                # Free the unused room first, so that two phases need not fit in memory.
                self._slots = slots = self._moved(slots, (self._used(slots), *slots.shape[1:]))
                slots = self._moved(slots, self._room_for(shapes, slot))
            _put(slots, start, math.prod(shape), batches)
            self._slots, self._shapes = slots, shapes
        return len(shapes) == self._size

    def _room_for(self, shapes: Sequence[Shape], slot: Shape) -> Shape:
        """Return the shape of the slots for a phase that begins with these rollouts."""
        if set(shapes) <= {slot}:
            return (self._size, *slot)
        return (math.ceil(_HEADROOM * self._size * _slots_for(shapes, slot) / len(shapes)), *slot)

    def _allocate(self, schemas: dict[str, Schema], shape: Shape) -> Slots:
        what = f"a phase of {self._size} rollouts, {math.prod(shape):,} steps in all,"
        return Slots.empty(schemas, shape, self._device, what, "lower rollouts_per_phase")

    def _moved(self, old: Slots, shape: Shape) -> Slots:
        """Return new slots with the rows held."""
        new = self._allocate({name: store.schema for name, store in old.stores.items()}, shape)
        if self._shapes:
            held = [old.view(name, self._used(old)) for name in _NAMES]
            _put(new, 0, _slots_for(self._shapes, _ROW), held)
        return new

    def minibatches(
        self, segments: int, *, extras: Mapping[str, AnyBatch] | None = None, flat: bool = False
    ) -> Iterator[dict[str, Any]]:
        """Yield minibatches that cover every step held once, in a new random order.

        Args:
            segments: The size of a minibatch. A segment is one env's part of one rollout. The last
                minibatch is smaller if the segments held do not divide evenly.
            extras: More arrays by name, [rollout, time, env, ...], such as the old policy's logits.
            flat: Shuffle single steps into minibatches of the same size. Otherwise a minibatch is
                whole segments, one after another, each in time order.

        Returns:
            Dicts of `obs`, `value_targets` and the extras, each a copy shaped [sample, ...].
        """
        segments, flat = check_int("segments", segments, 1), check_bool("flat", flat)
        slots, phase = self._filled_slots("minibatches"), self._phases

        def check_current() -> None:
            if phase != self._phases:
                raise ValueError("the phase that these minibatches belong to has ended")

        extras = check_extras(extras, _NAMES, (self._used(slots), *slots.shape[1:]))
        steps, num_envs = np.transpose(self._shapes)
        lengths, rows = np.repeat(steps, num_envs), np.arange(steps @ num_envs)
        with locked(self._lock):
            order = shuffled(rows if flat else np.arange(len(lengths)), self._generator)
        if flat:
            size = math.ceil(segments * len(rows) / len(lengths))
            sizes = [size] * math.ceil(len(rows) / size)
        else:
            parts = zip(np.split(rows, np.cumsum(steps * num_envs)[:-1]), self._shapes, strict=True)
            by_segment = np.concatenate([part.reshape(shape).T.ravel() for part, shape in parts])
            ends, lengths = np.cumsum(lengths)[order], lengths[order]
            order = by_segment[rows + np.repeat(ends - np.cumsum(lengths), lengths)]
            sizes = np.add.reduceat(lengths, np.arange(0, len(lengths), segments)).tolist()
        return read_minibatches(slots, _NAMES, extras, order, sizes, check_current)

    def end_phase(self) -> None:
        """Drop the rollouts held, count the phase and start the cooldown."""
        self._filled_slots("end_phase")
        with locked(self._lock):
            self._shapes, self._waiting, self._phases = [], self._cooldown, self._phases + 1
            if self._is_finished():
                self._slots = None

    def _filled_slots(self, method: str) -> Slots:
        if self._slots is None or not self._shapes:
            raise ValueError(f"the buffer is empty: call {method}() once add() has returned True")
        return self._slots

    def _get_state(self) -> State:
        slots, shapes = self._slots, self._shapes
        slot = slots.shape[1:] if slots else (0, 0)
        return {
            "rollouts_per_phase": self._size,
            "draw": self._generator.state,
            "held": len(shapes),
            "waiting": self._waiting,
            "phases": self._phases,
            "shape": list(slot),
            "stores": slots.get_state(_slots_for(shapes, slot)) if slots else {},
        } | ({} if set(shapes) <= {slot} else {"shapes": [list(shape) for shape in shapes]})

    def _prepare_load(self, state: State) -> Commit:
        check_same_settings(state, {"rollouts_per_phase": self._size})
        held = check_saved_count("number of rollouts", state["held"], self._size)
        draw, waiting, phases = (
            check_saved_count(name, state[name]) for name in ("draw", "waiting", "phases")
        )
        slots, shapes, fill = None, [], all_of()
        if held or state["stores"]:
            slot = _check_shape(state["shape"])
            shapes = [_check_shape(shape) for shape in state.get("shapes", [slot] * held)]
            if len(shapes) != held or not (slot == _ROW or set(shapes) <= {slot}):
                raise ValueError(f"the saved shapes are damaged: they do not fit {held} rollouts")
            room, used = self._room_for(shapes, slot), _slots_for(shapes, slot)
            slots, fill = Slots.prepare_load(
                state["stores"], _NAMES, room, used, self._device, self._slots, not self._shapes
            )

        def commit() -> None:
            fill()
            self._slots, self._generator.state = slots, draw
            self._shapes, self._waiting, self._phases = shapes, waiting, phases

        return commit

    def _settings(self) -> dict[str, Any]:
        limits = {"cooldown": self._cooldown, "max_phases": self._max_phases}
        return {**super()._settings(), "rollouts_per_phase": self._size, **limits}


def _slots_for(shapes: Sequence[Shape], slot: Shape) -> int:
    return sum(map(math.prod, shapes)) // math.prod(slot)


def _check_shape(saved: Any) -> Shape:
    steps, num_envs = (check_saved_count("shape", size) for size in saved)
    return check_int("steps", steps, 1), check_int("envs", num_envs, 1)


def _put(slots: Slots, start: int, rows: int, batches: Sequence[Batch]) -> None:
    """Copy a checked batch of so many rows to each store."""
    slots.join()
    for (name, store), batch in zip(slots.stores.items(), batches, strict=True):
        for view, leaf in zip(store.leaves(slots.rows_of(name)), store.leaves(batch), strict=True):
            native = leaf if is_tensor(leaf) else leaf.astype(leaf.dtype.name, copy=False)
            view[start : start + rows].reshape(leaf.shape)[...] = to_kind(native, slots.device)
