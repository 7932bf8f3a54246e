"""The memory of a buffer's priorities: allocating it, saving it and loading it."""

from typing import Any

import numpy as np

from vecprep._arrays.backend import CACHE_LINE, dtype_name, to_numpy
from vecprep._arrays.checks import check_float
from vecprep._ops import sum_tree
from vecprep._ops.sum_tree import FAN, FAULTS, LEAST_MASS, MOST_MASS, SumTree
from vecprep._persistence.blocks import blocks, copy_saved
from vecprep._persistence.interrupts import Commit
from vecprep._persistence.saved import State, check_same_settings, check_saved_array
from vecprep.replay._storage.memory import adopt, claiming, is_host, numpy_if_host, zeros


class Priorities:
    """Owns a `SumTree`."""

    def __init__(
        self, num_envs: int, capacity: int, alpha: float, epsilon: float, device: Any
    ) -> None:
        self._shape, self._device = (num_envs, capacity), device
        levels, first, size = sum_tree.tree_size(num_envs * capacity)
        with claiming("holding the priorities", 4 * size, device, "lower capacity"):
            if is_host(device):  # aligned, so that each node is one cache line
                array = zeros((size + FAN,), "float32", None)
                start = -array.ctypes.data % CACHE_LINE // 4
                sums = adopt(array[start : start + size], "float32", device)
            else:
                sums = zeros((size,), "float32", device)
        counts = (zeros((length,), "int64", device) for length in (num_envs, FAULTS))
        memory = sums, zeros((1,), "float32", device), *counts
        with np.errstate(over="ignore"):
            first_mass = float(min(np.float64(1 + epsilon) ** alpha, MOST_MASS))
        self.tree = SumTree._make((*memory, levels, first, alpha, epsilon, first_mass))

    def settings(self) -> dict[str, float]:
        return {"alpha": self.tree.alpha, "epsilon": self.tree.epsilon}

    def _masses(self, sums: Any, used: int) -> Any:
        (num_envs, capacity), first = self._shape, self.tree.first
        return sums[first : first + num_envs * capacity].reshape(self._shape)[:, :used]

    def get_state(self, used: int) -> State:
        """View the masses of the first `used` positions. The sums follow from them."""
        tree, sums = self.tree, numpy_if_host(self.tree.sums, self._device)
        return {
            **self.settings(),
            "masses": {"dtype": "float32", "values": self._masses(sums, used)},
            "largest": float(tree.largest[0]),
            "added": to_numpy(tree.admitted),
        }

    def prepare_load(self, state: State, used: int, held: np.ndarray) -> Commit:
        """Check a state from `get_state`, for rings with `held` transitions in each env."""
        check_same_settings(state, self.settings())
        tree, masses, num_envs = self.tree, state["masses"]["values"], len(held)
        largest = check_float("the saved largest priority", state["largest"], 0, 2 * MOST_MASS)
        added = check_saved_array("counts of transitions", state["added"], (num_envs,), np.int64)
        is_valid = (tuple(masses.shape), dtype_name(masses.dtype)) == ((num_envs, used), "float32")
        is_valid &= bool(((held <= added) & (added < 2**62 // num_envs)).all())
        missing = int(held.sum())
        for index in blocks((num_envs, used)) if is_valid else ():
            block = to_numpy(masses[index])
            positive = block[block != 0]
            is_valid &= bool(((positive >= LEAST_MASS / 2) & (positive <= 2 * MOST_MASS)).all())
            missing -= positive.size
        if missing or not is_valid:
            raise ValueError("the saved priorities are damaged: they do not fit the transitions")

        def commit() -> None:
            sums = (
                to_numpy(tree.sums)
                if is_host(self._device)
                else np.zeros(len(tree.sums), np.float32)
            )
            if sums.any():  # zeroing a new tree would make the system allocate all its pages
                sums[:] = 0
            copy_saved(self._masses(sums, used), masses)
            sum_tree.add_up(sums, tree.first)
            if not is_host(self._device):
                copy_saved(tree.sums, sums)
            copy_saved(tree.admitted, added)
            tree.largest[:], tree.faults[:] = largest, 0

        return commit
