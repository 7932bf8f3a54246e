"""The replay buffer that draws by priority."""

from collections.abc import Iterable
from functools import partial
from typing import Any, Unpack, overload

import numpy as np
from numpy.typing import NDArray

from vecprep._arrays.backend import Array, dtype_name, to_numpy
from vecprep._arrays.checks import check_float, check_int, check_numbers
from vecprep._arrays.types import ArrayLike, Device, Tensor
from vecprep._core.settings import FixedSetting
from vecprep._ops import sum_tree
from vecprep._ops.faults import check_counted
from vecprep._ops.ring import ADDED, HELD, NEXT
from vecprep._ops.sum_tree import LEAST_MASS, MOST_MASS
from vecprep._persistence.blocks import copy_saved
from vecprep._persistence.interrupts import Commit, all_of, run_or_repair
from vecprep._persistence.saved import State, check_same_settings, check_saved_array
from vecprep.replay._replay import ReplayBuffer, ReplayOptions
from vecprep.replay._samples import Ends, KindT, PrioritizedSample, PrioritizedSequenceSample
from vecprep.replay._storage.memory import is_host, numpy_if_host, prepare_fill
from vecprep.replay._storage.trees import StartIndex, empty_tree

_DAMAGED = "the saved priorities are damaged: they do not fit the transitions"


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

    _also_loads = ("ReplayBuffer",)
    alpha = FixedSetting[float]()
    epsilon = FixedSetting[float]()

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
        tree = empty_tree(self._num_envs, self._capacity, alpha, epsilon, self._device)
        self._tree = self._core.tree = tree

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
        self, batch_size: int, length: int, beta: float | Tensor = 0.4, *, ends: Ends = "pad"
    ) -> PrioritizedSequenceSample[KindT]:
        """Draw sequences, as `ReplayBuffer` does, by the priority of their first transition.

        `index` and `weight` are those of that transition, [batch_size]. Only those are drawn at
        which `ends` lets a sequence start.
        """
        return self._sample(batch_size, check_int("length", length, 1), beta, ends)

    def update_priorities(self, index: ArrayLike, priorities: ArrayLike) -> None:
        """Set the priorities of sampled transitions. A refused update changes nothing.

        A transition that has been overwritten since it was drawn is passed over. If one comes
        twice, its last priority counts.

        Args:
            index: From `sample` or `sample_sequences`.
            priorities: One finite number for each index, such as its TD error. Its sign is ignored.
        """
        with self._lock:
            check_counted(self._core.faults)
            self._core.join()
            self._core.has_captured_update |= self._core.order.is_capturing
            if starts := self._core.rings.starts:
                owners = None, *starts.values()
                updates = [partial(self._update, each, index, priorities) for each in owners]
                run_or_repair(all_of(*updates), self._core.rings.forget_starts)
            else:
                self._update(None, index, priorities)

    def _update(self, starts: StartIndex | None, index: Any, priorities: Any) -> None:
        steps = (starts or self._core.rings).update_steps
        if steps.last(index, priorities) is None and steps.lookup(index, priorities) is None:
            steps.bind(partial(self._core.bind_update, starts), *_check_update(index, priorities))

    def _masses(self, sums: Array, used: int) -> Array:
        """View the masses of each env's first `used` positions. The sums follow from them."""
        masses = sums[self._tree.first :][: self._num_envs * self._capacity]
        return masses.reshape(self._num_envs, self._capacity)[:, :used]

    def _get_state(self) -> State:
        state, tree = super()._get_state(), self._tree
        masses = self._masses(numpy_if_host(tree.sums, self._device), state["table"].shape[1])
        return state | {
            "alpha": tree.alpha,
            "epsilon": tree.epsilon,
            "masses": {"dtype": "float32", "values": masses},
            "largest": float(tree.largest[0]),
            "added": to_numpy(tree.admitted),
        }

    def _prepare_load(self, state: State) -> Commit:
        load_rings, tree, stale = super()._prepare_load(state), self._tree, self._core.rings.used()
        plan, used = self._core.rings.plan_growth(state), state["table"].shape[1]
        held, target = plan.cursors[HELD], self._masses(tree.sums, used)
        if state.get("kind") in self._also_loads:  # every transition is new
            largest, added = 0.0, held
            fill: Commit = partial(_fill_held, target, plan.cursors, tree.first_mass)
        else:
            check_same_settings(state, {"alpha": tree.alpha, "epsilon": tree.epsilon})
            masses = state["masses"]["values"]
            largest = check_float("the saved largest priority", state["largest"], 0, 2 * MOST_MASS)
            added = check_saved_array("counts of transitions", state["added"], held.shape, np.int64)
            found = tuple(masses.shape), dtype_name(masses.dtype)
            are_counted = ((held <= added) & (added < 2**62 // len(held))).all()
            if found != ((len(held), used), "float32") or not are_counted:
                raise ValueError(_DAMAGED)
            check = partial(_check_masses, int(held.sum()))
            fill = prepare_fill(target, masses, not stale, check, plan.positions)

        def commit() -> None:
            load_rings()
            self._masses(tree.sums, stale)[:, used:] = 0
            fill()
            sum_tree.add_up(sums := to_numpy(tree.sums), tree.first)
            if not is_host(self._device):
                copy_saved(tree.sums, sums)
            copy_saved(tree.admitted, added)
            tree.largest[:] = largest
            self._core.rings.cursors[ADDED] = tree.admitted

        return commit

    def _settings(self) -> dict[str, Any]:
        return {**super()._settings(), "alpha": self._tree.alpha, "epsilon": self._tree.epsilon}


def _fill_held(masses: Array, cursors: np.ndarray, mass: float) -> None:
    """Give one mass to all transitions held, and none to the other positions."""
    masses[...] = 0
    for env, (stop, held) in enumerate(cursors[[NEXT, HELD]].T.tolist()):
        masses[env, max(stop - held, 0) : stop] = mass
        masses[env, masses.shape[1] + stop - held :] = mass  # those before the ring wrapped


def _check_masses(held: int, blocks: Iterable[np.ndarray]) -> None:
    """Require a saved mass for each transition held, and for nothing else."""
    for block in blocks:
        positive = block[block != 0]
        if not ((positive >= LEAST_MASS / 2) & (positive <= 2 * MOST_MASS)).all():
            raise ValueError(_DAMAGED)
        held -= positive.size
    if held:
        raise ValueError(_DAMAGED)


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
