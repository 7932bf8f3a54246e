"""The replay buffer that draws by priority."""

import warnings
from typing import Any, Unpack, overload

import numpy as np
from numpy.typing import NDArray

from vecprep._arrays.backend import Array, dtype_name, is_tensor, to_kind, to_numpy
from vecprep._arrays.checks import check_float, check_int, check_numbers
from vecprep._arrays.types import ArrayLike, Device, Tensor
from vecprep._ops import host
from vecprep._ops.ring import ADDED, CURSORS, HELD, Ring
from vecprep._ops.sum_tree import FOREIGN, NOT_FINITE, SumTree
from vecprep._persistence.interrupts import Commit
from vecprep._persistence.saved import State
from vecprep.replay._replay import ReplayBuffer, ReplayOptions, is_on_device
from vecprep.replay._samples import KindT, PrioritizedSample, PrioritizedSequenceSample
from vecprep.replay._storage.priorities import Priorities

_INT64, _FLOAT32, _FLOAT64 = map(np.dtype, (np.int64, np.float32, np.float64))
_FAULTS = {
    NOT_FINITE: "were not finite",
    FOREIGN: "had an index that this buffer's sample() never gave",
}


class PrioritizedReplayBuffer(ReplayBuffer[KindT]):
    """A `ReplayBuffer` that draws a transition in proportion to `(|priority| + epsilon)^alpha`.

    A new transition gets the largest priority given so far, and 1 before any.

    Args:
        num_envs: How many envs each `add` brings.
        capacity: Steps per env.
        alpha: How much priorities count; 0 draws uniformly.
        epsilon: Keeps a transition whose priority is 0 in the draw.
        device: None stores and returns arrays; a torch device, tensors there.
        **options: Those of `ReplayBuffer`.

    Examples:
        >>> buffer = PrioritizedReplayBuffer(num_envs=2, capacity=100, alpha=1, epsilon=0, seed=0)
        >>> buffer.add([0.0, 5.0], [0, 0], [1.0, 4.0], [1.0, 6.0], [False] * 2, [False] * 2)
        >>> batch = buffer.sample(32)
        >>> buffer.update_priorities(batch["index"], batch["reward"])
        >>> batch = buffer.sample(32, beta=1.0)
        >>> sorted(set(zip(batch["reward"].tolist(), batch["weight"].tolist())))
        [(1.0, 1.0), (4.0, 0.25)]
    """

    @overload
    def __init__(
        self: "PrioritizedReplayBuffer[NDArray[Any]]", num_envs: int, capacity: int, *,
        alpha: float = 0.6, epsilon: float = 1e-6, device: None = None,
        **options: Unpack[ReplayOptions],
    ) -> None: ...  # fmt: skip
    @overload
    def __init__(
        self: "PrioritizedReplayBuffer[Tensor]", num_envs: int, capacity: int, *,
        alpha: float = 0.6, epsilon: float = 1e-6, device: Device,
        **options: Unpack[ReplayOptions],
    ) -> None: ...  # fmt: skip
    def __init__(
        self,
        num_envs: int,
        capacity: int,
        *,
        alpha: float = 0.6,
        epsilon: float = 1e-6,
        device: Any = None,
        **options: Unpack[ReplayOptions],
    ) -> None:
        alpha, epsilon = check_float("alpha", alpha, 0.0), check_float("epsilon", epsilon, 0.0)
        super().__init__(num_envs, capacity, device=device, **options)  # type: ignore[misc]
        self._priorities = Priorities(self._num_envs, self._capacity, alpha, epsilon, self._device)

    @property
    def alpha(self) -> float:
        """How much priorities count."""
        return self._priorities.on_host.alpha

    @property
    def epsilon(self) -> float:
        """What is added to each priority."""
        return self._priorities.on_host.epsilon

    def _tree(self, ops: Any) -> SumTree:
        return self._priorities.on_host if ops is host else self._priorities.on_device

    def _after_write(self) -> None:
        ops, ring = self._implementation()
        if ring.observations:
            ops.priorities.admit(self._tree(ops), ring)

    def sample(self, batch_size: int, beta: float | Tensor = 0.4) -> PrioritizedSample[KindT]:
        """Draw n-step transitions by priority, with replacement.

        Args:
            batch_size: How many to draw.
            beta: How much of the bias the weights undo, from 0 to 1. A tensor of one element on
                the buffer's device can be changed under a CUDA graph.

        Returns:
            What `ReplayBuffer.sample` does, with `index` (int64) for `update_priorities`, and
            `weight` (float32): (N x probability)^-beta, divided by the largest in the batch.
        """
        with self._lock:
            ops, ring, count = self._begin_draw(batch_size)
            rows, index, weight = self._pick(ops, ring, count, beta)
            batch = self._windows(ops, ring, rows)
        batch["index"], batch["weight"] = index, weight
        return batch

    def sample_sequences(
        self, batch_size: int, length: int, beta: float | Tensor = 0.4
    ) -> PrioritizedSequenceSample[KindT]:
        """Draw sequences, as `ReplayBuffer` does, by the priority of their first transition.

        `index` and `weight` are those of that transition, [batch_size].
        """
        length = check_int("length", length, 1)
        with self._lock:
            ops, ring, count = self._begin_draw(batch_size)
            rows, index, weight = self._pick(ops, ring, count, beta)
            batch = self._sequences(ops, ring, rows, length)
        batch["index"], batch["weight"] = index, weight
        return batch

    def _pick(self, ops: Any, ring: Ring, count: int, beta: Any) -> tuple[Array, ...]:
        if type(beta) is not float or not 0 <= beta <= 1:
            is_one = is_tensor(beta) and beta.numel() == 1
            if is_one and ops is not host and is_on_device(beta):
                beta = to_kind(beta, self._device).reshape(())
            else:
                beta = check_float("beta", beta.item() if is_one else beta, 0.0, 1.0)
        counter = self._draws.counter(ops is host)
        drawn = ops.priorities.pick(self._tree(ops), ring, counter, count, beta)
        return drawn[0], *self._returned(drawn[1:])

    def update_priorities(self, index: ArrayLike, priorities: ArrayLike) -> None:
        """Set the priorities of sampled transitions. A refused update changes nothing.

        A transition that has been overwritten since it was drawn is passed over. If one comes
        twice, its last priority counts.

        Args:
            index: From `sample` or `sample_sequences`.
            priorities: One finite number for each index, such as its TD error. Its sign is ignored.
        """
        with self._lock:
            ops, ring = self._implementation()
            self._refuse_on_host(ops, "updating the priorities of")
            if not (ops is host and _suit_kernels(index, priorities)):
                index, priorities = self._check_update(ops, index, priorities)
            if len(index):  # type: ignore[arg-type]
                fault = ops.priorities.update(self._tree(ops), ring, index, priorities)
                if fault >= 0:
                    _refuse(index, priorities, fault)

    def _check_update(self, ops: Any, index: Any, priorities: Any) -> tuple[Array, Array]:
        index, priorities = check_numbers("index", index), check_numbers("priorities", priorities)
        if priorities.shape != index.shape:
            raise ValueError(
                f"priorities must have the shape of index, {tuple(index.shape)}, got "
                f"{tuple(priorities.shape)}: give one number for each"
            )
        index, priorities = index.reshape(-1), priorities.reshape(-1)
        if len(index) and "int" not in dtype_name(index.dtype):
            raise TypeError(
                f"index must be the integers that sample() gave, got {dtype_name(index.dtype)}"
            )
        if ops is host:
            index, priorities = to_numpy(index), to_numpy(priorities)
            if _suit_kernels(index, priorities):
                return index, priorities
            return index.astype(_INT64), priorities.astype(_FLOAT64)
        if not is_on_device(priorities):  # free to read
            values = to_numpy(priorities)
            if not (finite := np.isfinite(values)).all():
                _refuse(index, values, int(finite.argmin()))
        return to_kind(index, self._device).long(), to_kind(priorities, self._device)

    def _report(self) -> None:
        super()._report()
        faults = to_numpy(self._priorities.on_host.faults)
        for fault, what in _FAULTS.items():
            if faults[fault] and CURSORS + fault not in self._warned:
                self._warned.add(CURSORS + fault)
                message = f"{faults[fault]} priorities {what}, and were left out of their update"
                warnings.warn(message, RuntimeWarning, stacklevel=3)

    def _get_state(self) -> State:
        state = super()._get_state()
        return {**state, **self._priorities.get_state(state["table"].shape[1])}

    def _prepare_load(self, state: State) -> Commit:
        load_rings = super()._prepare_load(state)
        used, held = state["table"].shape[1], state["cursors"][HELD]
        load_priorities = self._priorities.prepare_load(state, used, held)

        def commit() -> None:
            load_rings()
            load_priorities()
            self._rings.cursors[ADDED] = self._priorities.on_host.admitted

        return commit

    def _settings(self) -> dict[str, Any]:
        return {**super()._settings(), **self._priorities.settings()}


def _suit_kernels(index: Any, priorities: Any) -> bool:
    return (
        type(index) is type(priorities) is np.ndarray
        and index.dtype is _INT64
        and (priorities.dtype is _FLOAT32 or priorities.dtype is _FLOAT64)
        and index.shape == priorities.shape == (index.size,)
        and index.flags.carray
        and priorities.flags.carray
    )


def _refuse(index: Any, priorities: Any, place: int) -> None:
    if not np.isfinite(priorities[place]):
        raise ValueError(
            f"priorities must be finite, got {priorities[place]} in place {place}; none was changed"
        )
    raise ValueError(
        f"index {index[place]} names no transition that this buffer has held: pass the index that "
        "its own sample() gave. No priority was changed"
    )
