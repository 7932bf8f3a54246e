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
from vecprep.replay._storage.column import as_tensor
from vecprep.replay._storage.memory import claiming, is_host, zeros


class Priorities:
    """What `sum_tree` lays out.

    Attributes:
        on_host: The memory as the host's kernels take it.
        on_device: The same memory as tensors, if there is a device.
    """

    def __init__(
        self, num_envs: int, capacity: int, alpha: float, epsilon: float, device: Any
    ) -> None:
        self._shape, self._is_host = (num_envs, capacity), is_host(device)
        levels, first, size = sum_tree.measure(num_envs * capacity)
        with claiming("holding the priorities", 4 * size, device, "lower capacity"):
            sums = zeros((size + FAN,), "float32", device)
        start = -sums.ctypes.data % CACHE_LINE // 4 if self._is_host else 0  # a node to a line
        counts = (zeros((length,), "int64", device) for length in (num_envs, FAULTS))
        memory = sums[start : start + size], zeros((1,), "float32", device), *counts
        with np.errstate(over="ignore"):
            first_mass = float(min(np.float64(1 + epsilon) ** alpha, MOST_MASS))
        self.on_host = SumTree._make((*memory, levels, first, alpha, epsilon, first_mass))
        tensors = (as_tensor(data, device) for data in memory)
        self.on_device = SumTree._make((*tensors, *self.on_host[len(memory) :]))

    def settings(self) -> dict[str, float]:
        return {"alpha": self.on_host.alpha, "epsilon": self.on_host.epsilon}

    def _masses(self, sums: Any, used: int) -> Any:
        (num_envs, capacity), first = self._shape, self.on_host.first
        return sums[first : first + num_envs * capacity].reshape(self._shape)[:, :used]

    def get_state(self, used: int) -> State:
        """View the masses of the first `used` positions. The sums follow from them."""
        tree = self.on_host
        return {
            **self.settings(),
            "masses": {"dtype": "float32", "values": self._masses(tree.sums, used)},
            "largest": float(tree.largest[0]),
            "added": to_numpy(tree.admitted),
        }

    def prepare_load(self, state: State, used: int, held: np.ndarray) -> Commit:
        """Check what `get_state` gave, for rings that hold so many transitions of each env."""
        check_same_settings(state, self.settings())
        tree, masses, num_envs = self.on_host, state["masses"]["values"], len(held)
        largest = check_float("the saved largest priority", state["largest"], 0, 2 * MOST_MASS)
        added = check_saved_array("counts of transitions", state["added"], (num_envs,), np.int64)
        is_sound = (tuple(masses.shape), dtype_name(masses.dtype)) == ((num_envs, used), "float32")
        is_sound &= bool(((held <= added) & (added < 2**62 // num_envs)).all())
        missing = int(held.sum())
        for index in blocks((num_envs, used)) if is_sound else ():
            block = to_numpy(masses[index])
            positive = block[block != 0]
            is_sound &= bool(((positive >= LEAST_MASS / 2) & (positive <= 2 * MOST_MASS)).all())
            missing -= positive.size
        if missing or not is_sound:
            raise ValueError("the saved priorities are damaged: they do not fit the transitions")

        def commit() -> None:
            sums = tree.sums if self._is_host else np.zeros(len(tree.sums), np.float32)
            if sums.any():  # writing to all of a new tree would take its memory
                sums[:] = 0
            copy_saved(self._masses(sums, used), masses)
            sum_tree.add_up(sums, tree.first)
            if not self._is_host:
                copy_saved(tree.sums, sums)
            copy_saved(tree.admitted, added)
            tree.largest[:], tree.faults[:] = largest, 0

        return commit
