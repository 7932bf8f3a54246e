"""What both engines share: streams, device faults, and the checks of a step."""

from collections.abc import Sequence
from typing import Any

from vecprep._arrays.backend import Array, Batch, refuse_in_capture
from vecprep._arrays.checks import check_mask, check_numbers
from vecprep._ops import faults, implementation_for
from vecprep._ops.binding import BoundStep
from vecprep._ops.columns import Shape
from vecprep._ops.device_faults import DeviceFaults
from vecprep._ops.recorder import Recorder
from vecprep._ops.replay_state import ReplayState
from vecprep._ops.slots import RolloutState
from vecprep._ops.streams import StreamOrder
from vecprep.pickles import Lock
from vecprep.replay._storage.memory import zeros
from vecprep.replay._storage.store import Store


class Engine:
    """The base of both engines. Callers hold the buffer's lock, unless a method takes it.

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


def bind_add(state: ReplayState | RolloutState, *example: Any) -> BoundStep:
    return implementation_for(state.cursors).buffers.bind_add(state, *example)


def first_batches(step: Sequence[Any]) -> tuple[Any, ...]:
    """Return what gives the stores their shapes: `obs`, `action`, `reward` and both flags."""
    refuse_in_capture("a buffer's first add", "run the same step once before the capture")
    return step[3] if isinstance(step[0], Recorder) else step[0], *step[1:3], *step[4:6]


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
