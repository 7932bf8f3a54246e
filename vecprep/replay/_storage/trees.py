"""The memory of sum trees: that of the priorities, and those of where sequences start."""

from typing import Any

import numpy as np

from vecprep._arrays.backend import CACHE_LINE
from vecprep._ops import faults, sum_tree
from vecprep._ops.binding import StepCache
from vecprep._ops.device_faults import DeviceFaults
from vecprep._ops.ring import MAX_CAPACITY
from vecprep._ops.sum_tree import FAN, MOST_MASS, MassTree, Starts
from vecprep.replay._storage.memory import adopt, claiming, is_host, zeros


def empty_tree(num_envs: int, capacity: int, alpha: float, epsilon: float, device: Any) -> MassTree:
    levels, first, size = sum_tree.tree_size(num_envs * capacity)
    with claiming("the tree to draw from", 4 * size, device, "lower capacity"):
        if is_host(device):  # aligned, so that each node is one cache line
            array = zeros((size + FAN,), "float32", None)
            start = -array.ctypes.data % CACHE_LINE // 4
            sums = adopt(array[start : start + size], "float32", device)
        else:
            sums = zeros((size,), "float32", device)
    memory = sums, zeros((1,), "float32", device), zeros((num_envs,), "int64", device)
    with np.errstate(over="ignore"):
        first_mass = float(min(np.float64(1 + epsilon) ** alpha, MOST_MASS))
    return MassTree._make((*memory, levels, first, alpha, epsilon, first_mass))


class StartIndex:
    """Owns the `Starts` of one kind of sequence, and the steps that are bound to them.

    Attributes:
        adds: The buffer's count of adds at the last refresh.
        seen_filled: Whether a start has been found, so that no device need be asked.
        faults: Takes those of updates, which the buffer's own tree has reported already.
    """

    def __init__(self, starts: Starts, device: Any) -> None:
        self.starts = starts
        self.faults = None if device is None else DeviceFaults(faults.KINDS, device)
        self.refresh_steps, self.sample_steps, self.update_steps = (StepCache() for _ in range(3))
        self.forget()

    def forget(self) -> None:
        """Let the next refresh go through all rows."""
        self.adds = self.starts.tree.admitted[:] = -MAX_CAPACITY
        self.seen_filled = False
