"""The rollouts that Phasic Policy Gradient keeps for its auxiliary phase."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from vecprep._arrays.backend import Batch
from vecprep._arrays.checks import check_bool, check_int
from vecprep._arrays.types import AnyBatch, Device, TorchDevice
from vecprep._core.settings import FixedSetting
from vecprep._persistence.interrupts import Commit, all_of
from vecprep._persistence.saved import State, check_same_settings
from vecprep._persistence.stateful import locked
from vecprep.replay._base import Buffer, assign, check_saved_count
from vecprep.replay._flatten import rollout_shape
from vecprep.replay._storage.slots import Slots, shuffled
from vecprep.replay._storage.store import Schema

_NAMES = ("obs", "value_targets")


class PhasicBuffer(Buffer):
    """Keep the observations and value targets of a phase, and return them in minibatches.

    Memory is allocated once, by the first `add`, in the dtypes that come: frames stay uint8.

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
        self._held = self._waiting = self._phases = 0

    def __len__(self) -> int:
        """Count the rollouts held."""
        return self._held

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
        return self._slots.view(name, self._held)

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
        if self._held == self._size:
            raise ValueError(
                f"the buffer is full with {self._size} rollouts: "
                "run the auxiliary phase and call end_phase() before the next add"
            )
        if self._is_finished():
            return False
        batches = obs, value_targets
        slots = self._slots or self._allocate(batches, rollout_shape("obs", obs))
        with locked(self._lock):
            if self._waiting:
                _check_rollout(slots, *batches)
                self._slots, self._waiting = slots, self._waiting - 1
                return False
            slots.put(self._held, _check_rollout(slots, *batches))
            self._slots, self._held = slots, self._held + 1
        return self._held == self._size

    def _allocate(self, batches: tuple[Batch, Batch], shape: tuple[int, int]) -> Slots:
        if 0 in shape:
            raise ValueError(f"a rollout needs at least one step and one env, got shape {shape}")
        schemas = {
            name: Schema.of(name, x, shape, self._device)
            for name, x in zip(_NAMES, batches, strict=True)
        }
        what = f"a phase of {self._size} rollouts of {shape[0]} steps in {shape[1]} envs"
        advice = "lower rollouts_per_phase"
        return Slots.empty(schemas, (self._size, *shape), self._device, what, advice)

    def minibatches(
        self, segments: int, *, extras: Mapping[str, AnyBatch] | None = None, flat: bool = False
    ) -> Iterator[dict[str, Any]]:
        """Go once through every step held, in a new random order.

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

        extras = slots.check_extras(extras, _NAMES, self._held)
        _, steps, num_envs = slots.shape
        rows = np.arange(self._held * steps * num_envs).reshape(-1, steps, num_envs)
        units = rows.reshape(-1) if flat else rows.swapaxes(1, 2).reshape(-1, steps)
        with locked(self._lock):
            order = shuffled(units, self._generator).reshape(-1)
        sizes = [segments * steps] * math.ceil(len(order) / (segments * steps))
        return slots.minibatches(_NAMES, extras, order, sizes, check_current)

    def end_phase(self) -> None:
        """Drop the rollouts held, count the phase and start the cooldown."""
        self._filled_slots("end_phase")
        with locked(self._lock):
            self._held, self._waiting, self._phases = 0, self._cooldown, self._phases + 1
            if self._is_finished():
                self._slots = None

    def _filled_slots(self, method: str) -> Slots:
        if self._slots is None or not self._held:
            raise ValueError(f"the buffer is empty: call {method}() once add() has returned True")
        return self._slots

    def _get_state(self) -> State:
        return {
            "rollouts_per_phase": self._size,
            "draw": self._generator.state,
            "held": self._held,
            "waiting": self._waiting,
            "phases": self._phases,
            "shape": list(self._slots.shape[1:]) if self._slots else [0, 0],
            "stores": self._slots.get_state(self._held) if self._slots else {},
        }

    def _prepare_load(self, state: State) -> Commit:
        check_same_settings(state, {"rollouts_per_phase": self._size})
        held = check_saved_count("number of rollouts", state["held"], self._size)
        draw, waiting, phases = (
            check_saved_count(name, state[name]) for name in ("draw", "waiting", "phases")
        )
        steps, num_envs = (check_saved_count("shape", size) for size in state["shape"])
        slots, fill = None, all_of()
        if held or state["stores"]:
            shape = (self._size, check_int("steps", steps, 1), check_int("envs", num_envs, 1))
            slots, fill = Slots.prepare_load(
                state["stores"], _NAMES, shape, held, self._device, self._slots, not self._held
            )

        def commit() -> None:
            fill()
            self._slots, self._generator.state = slots, draw
            self._held, self._waiting, self._phases = held, waiting, phases

        return commit

    def _settings(self) -> dict[str, Any]:
        limits = {"cooldown": self._cooldown, "max_phases": self._max_phases}
        return {**super()._settings(), "rollouts_per_phase": self._size, **limits}


def _check_rollout(slots: Slots, obs: Batch, value_targets: Batch) -> tuple[Batch, Batch]:
    stores, leading = slots.stores, slots.shape[1:]
    return (
        stores["obs"].check("obs", obs, leading),
        stores["value_targets"].check("value_targets", value_targets, leading, converts=True),
    )
