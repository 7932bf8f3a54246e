"""The replay buffer that draws by priority."""

import warnings
from typing import Any, Unpack, overload

from numpy.typing import NDArray

from vecprep._arrays.backend import Array, dtype_name, to_numpy
from vecprep._arrays.checks import check_float, check_int, check_numbers
from vecprep._arrays.types import ArrayLike, Device, Tensor
from vecprep._ops.ring import ADDED, CURSORS, HELD
from vecprep._ops.sum_tree import FOREIGN, NOT_FINITE
from vecprep._persistence.interrupts import Commit
from vecprep._persistence.saved import State
from vecprep.replay._replay import ReplayBuffer, ReplayOptions
from vecprep.replay._samples import KindT, PrioritizedSample, PrioritizedSequenceSample
from vecprep.replay._storage.priorities import Priorities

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
        self._core.tree = self._priorities.tree

    @property
    def alpha(self) -> float:
        """How much priorities count."""
        return self._priorities.tree.alpha

    @property
    def epsilon(self) -> float:
        """What is added to each priority."""
        return self._priorities.tree.epsilon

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
        return self._sample(batch_size, None, beta)

    def sample_sequences(
        self, batch_size: int, length: int, beta: float | Tensor = 0.4
    ) -> PrioritizedSequenceSample[KindT]:
        """Draw sequences, as `ReplayBuffer` does, by the priority of their first transition.

        `index` and `weight` are those of that transition, [batch_size].
        """
        return self._sample(batch_size, check_int("length", length, 1), beta)

    def update_priorities(self, index: ArrayLike, priorities: ArrayLike) -> None:
        """Set the priorities of sampled transitions. A refused update changes nothing.

        A transition that has been overwritten since it was drawn is passed over. If one comes
        twice, its last priority counts.

        Args:
            index: From `sample` or `sample_sequences`.
            priorities: One finite number for each index, such as its TD error. Its sign is ignored.
        """
        with self._lock:
            steps = self._core.rings.update_steps
            if steps.last(index, priorities) is None and steps.lookup(index, priorities) is None:
                steps.bind(self._core.bind_update, *_check_update(index, priorities))

    def _report(self) -> None:
        super()._report()
        faults = to_numpy(self._priorities.tree.faults)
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
            self._core.rings.cursors[ADDED] = self._priorities.tree.admitted

        return commit

    def _settings(self) -> dict[str, Any]:
        return {**super()._settings(), **self._priorities.settings()}


def _check_update(index: Any, priorities: Any) -> tuple[Array, Array]:
    index, priorities = check_numbers("index", index), check_numbers("priorities", priorities)
    if priorities.shape != index.shape:
        raise ValueError(
            f"priorities must have the shape of index, {tuple(index.shape)}, got "
            f"{tuple(priorities.shape)}: give one number for each"
        )
    if 0 not in index.shape and "int" not in dtype_name(index.dtype):
        raise TypeError(
            f"index must be the integers that sample() gave, got {dtype_name(index.dtype)}"
        )
    return index, priorities
