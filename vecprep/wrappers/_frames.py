"""The last frames of every env, for one entry of the observations."""

import sys
from typing import Any

import numpy as np

from vecprep._arrays.backend import Array, is_tensor, to_numpy, to_tensor
from vecprep._arrays.rows import pick_rows
from vecprep._ops import host, implementation_for


class Frames:
    """A ring of frames, and for each env the rows of the ring that make up its stack.

    Nothing has changed until `rows` is written, which is done in place, for CUDA graphs.

    Args:
        stacks: The stacks to start from, as [env, size, ...]. They decide kind, device and dtype.
        blank: The frame that pads an episode's start; None repeats its first.
    """

    def __init__(self, stacks: Array, blank: np.ndarray | None) -> None:
        count, size, *shape = stacks.shape
        self.device, self._repeats = stacks.device if is_tensor(stacks) else None, blank is None
        sizes = count * (size + 1) + 1, *shape
        rows = np.arange(count, dtype=np.int64)[:, None] + count * np.arange(size)
        if self.device is None:
            self._ring, self.rows = np.zeros(sizes, stacks.dtype), rows
        else:
            with sys.modules["torch"].inference_mode(False):  # or no step outside it could follow
                self._ring, self.rows = stacks.new_zeros(sizes), to_tensor(rows, self.device)
            stacks = stacks.detach()
        self._ring[self.rows] = stacks
        self._form = self.device, (count, *shape), stacks.dtype
        if blank is not None:
            self._ring[-1] = self._here(blank, self._ring.dtype)

    def suits(self, frames: Array) -> bool:
        """Tell whether frames are of the ring's kind, device, shape and dtype."""
        device = None if type(frames) is np.ndarray else frames.device
        return (device, frames.shape, frames.dtype) == self._form

    def push(self, frames: Array, started: Array | None, envs: Any = None) -> tuple[Array, Array]:
        """Give the stacks of all envs, or of `envs`, that end in these frames, and their rows."""
        rows = self.rows if envs is None else self.rows[self._here(envs)]
        frames = self._here(frames, self._ring.dtype)
        started = None if started is None else self._here(started)
        ops = host if self.device is None else implementation_for(frames)
        if ops is host and self.device is not None:  # bfloat16, which no array can view
            from vecprep._ops import torch as ops
        return ops.frames.push(self._ring, rows, frames, started, self._repeats)

    def bind(self, idles: bool) -> Any:
        """Give the host's step in one call, or None if the ring is on a device."""
        on_host = self.device is None
        return host.frames.bind(self._ring, self.rows, self._repeats, idles) if on_host else None

    def restart(self, frames: Array, mask: Array) -> tuple[Array, Array]:
        """Like `push`, where the envs of `mask` start anew and the others stay as they are."""
        rows = pick_rows(mask, self.push(frames, mask)[1], self.rows)
        return self._ring[rows], rows

    def stacks(self) -> Array:
        """Copy the stacks."""
        return self._ring[self.rows]

    def _here(self, values: Array, dtype: Any = None) -> Array:
        if self.device is None:
            return np.asarray(to_numpy(values), dtype)
        return to_tensor(values, self.device, dtype)
