"""A replay buffer's state as its steps are bound to it, and one implementation's views of it."""

from collections.abc import Callable
from typing import Any, NamedTuple

from vecprep._arrays import tree
from vecprep._arrays.backend import Array, Batch
from vecprep._ops.columns import Column, Columns, Shape
from vecprep._ops.generator import Generator
from vecprep._ops.ring import Ring, Sequences, Windows
from vecprep._ops.sum_tree import MassTree, Starts


class ReplayState(NamedTuple):
    """Arrays if the buffer has no device, and otherwise tensors. `ring.py` has the layout."""

    cursors: Array
    records: Array
    scratch: Array
    slots: int
    observations: Columns
    actions: Columns
    reward_shape: Shape
    tree: MassTree | None
    generator: Generator
    gamma: Array  # one element, so that a captured graph sees it change
    n_step: Array  # likewise, in int64
    fixed_n_steps: set[int]  # those that were captured where a graph cannot see the change
    faults: Any  # `DeviceFaults`, with tensors
    starts: Starts | None = None  # if given, sequences are drawn from these


def _same(array: Array) -> Array:
    return array


class ReplayViews:
    """The state as one implementation's kernels take it.

    Args:
        state: Is not copied.
        view_column: `HostColumn` or `TensorColumn`, which take a column and the slots of an env.
        view: Takes any other array of the state.
    """

    def __init__(
        self,
        state: ReplayState,
        view_column: Callable[[Column, int], Any],
        view: Callable[[Array], Array] = _same,
    ) -> None:
        self._state = state
        self.observations, self.actions = (
            {path: view_column(column, state.slots) for path, column in store.columns.items()}
            for store in (state.observations, state.actions)
        )
        self.ring = Ring(
            view(state.cursors),
            view(state.records),
            view(state.scratch),
            state.slots,
            [column.bits for column in self.observations.values()],
            [column.bits for column in self.actions.values()],
            [column.stack.frames for column in state.observations.columns.values()],
        )
        trees: list[Any] = [
            sums and MassTree._make((*map(view, sums[:3]), *sums[3:]))
            for sums in (state.tree, None if state.starts is None else state.starts.tree)
        ]
        self.tree, self.drawn_from = trees[0], trees[1] or trees[0]

    def fetch(
        self, found: Windows | Sequences, leading: Shape, returned: Callable[[Array], Array] = _same
    ) -> dict[str, Any]:
        """Fetch observations and actions, and pass the other arrays through `returned`."""
        state, padded = self._state, isinstance(found, Sequences)
        obs_rows, action_rows, reward, *others = found
        obs, action, next_obs = {}, {}, {}
        for path, column in self.observations.items():
            obs[path], next_obs[path] = column.fetch_pair(obs_rows, leading, padded)
        for path, column in self.actions.items():
            action[path] = column.fetch(action_rows, leading, padded)
        if padded or state.reward_shape:
            reward = reward.reshape(leading + state.reward_shape)
        batch = {
            "obs": state.observations.nest(obs),
            "action": state.actions.nest(action),
            "reward": returned(reward),
            "next_obs": state.observations.nest(next_obs),
        }
        for name, array in zip(found._fields[3:], others, strict=True):
            batch[name] = returned(array.reshape(leading) if padded else array)
        return batch


def encode(columns: dict[str, Any], batch: Batch) -> tuple[Array, ...]:
    """Return the bits of a batch's leaves, in the order of the columns."""
    leaves = tree.flatten(batch)
    return tuple([column.encode(leaves[path]) for path, column in columns.items()])
