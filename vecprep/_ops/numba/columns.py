"""A buffer's columns as NumPy arrays, whether users get arrays or CPU tensors."""

import math
import sys
from collections.abc import Iterable
from typing import Any

import numpy as np

from vecprep._arrays.backend import (
    Array,
    dtype_name,
    host_view,
    is_tensor,
    refuse_in_capture,
    to_numpy,
)
from vecprep._ops.columns import Column, Shape
from vecprep._ops.numba.rows import fetch, regroup
from vecprep._ops.replay_state import ReplayState

_BYTE = np.dtype(np.uint8)


class HostColumn:
    """Has the methods of torch's `TensorColumn`. NumPy has no bfloat16, so int16 stands in."""

    def __init__(self, column: Column, slots: int = 0) -> None:
        values, stack = column
        self._slots, self._shape = slots, column.shape
        self._frames, self._runs = stack.frames, stack.runs(self._shape)
        self._torch: Any = sys.modules["torch"] if is_tensor(values) else None
        self._is_bfloat16 = is_tensor(values) and dtype_name(values.dtype) == "bfloat16"
        self.values = to_numpy(column.bits() if self._is_bfloat16 else values).reshape(values.shape)
        self._dtype, (rows, *shape) = self.values.dtype, self.values.shape
        self.bits = np.ndarray((rows, math.prod(shape) * self._dtype.itemsize), _BYTE, self.values)

    def convert(self, leaf: Array) -> np.ndarray:
        if self._is_bfloat16:
            array = to_numpy(leaf).astype(np.float32)
            return self._torch.from_numpy(array).bfloat16().view(self._torch.int16).numpy()
        return leaf if type(leaf) is np.ndarray else to_numpy(leaf)

    def encode(self, leaf: Array) -> np.ndarray:
        array = self.convert(leaf)
        if array.dtype is not self._dtype or not array.flags.carray:
            array = array.astype(
                self._dtype, "C"
            )  # read-only memory would compile the kernels again
        bits = np.frombuffer(array, _BYTE)
        return bits if self._runs == 1 else self._regroup(bits, apart=True)

    def fetch(self, rows: Array, leading: Shape, padded: bool = False) -> Array:
        return self._returned(self._fetch(to_numpy(rows), leading))

    def fetch_pair(self, rows: np.ndarray, leading: Shape, padded: bool) -> tuple[Array, Array]:
        both = self._fetch(rows, (2, *leading))
        return self._returned(both[0]), self._returned(both[1])

    def _fetch(self, rows: np.ndarray, leading: Shape) -> np.ndarray:
        bits = fetch(self.bits, rows, self._frames, self._slots)
        bits = bits if self._runs == 1 else self._regroup(bits, apart=False)
        return np.ndarray(leading + self._shape, self._dtype, bits)

    def _regroup(self, bits: np.ndarray, *, apart: bool) -> np.ndarray:
        return regroup(bits, self._frames, self._runs, self.bits.shape[1] // self._runs, apart)

    def _returned(self, array: np.ndarray) -> Array:
        if self._torch is None:
            return array
        tensor = self._torch.from_numpy(array)
        return tensor.view(self._torch.bfloat16) if self._is_bfloat16 else tensor


def is_flat(state: ReplayState) -> bool:
    """Return whether there is no nesting, no stack, one reward, and no dtype that Numba lacks."""
    return not state.reward_shape and all(
        store.nesting is None and stack.frames == 1 and "float16" not in dtype_name(values.dtype)
        for store in (state.observations, state.actions)
        for values, stack in store.columns.values()
    )


def host_views(values: Iterable[Any]) -> list[Any]:
    """Replace those values that are CPU tensors by arrays that share their memory."""
    return [value if (view := host_view(value)) is None else view for value in values]


def refuse_capture(doing: str) -> None:
    """Raise during the capture of a CUDA graph, whose replays would skip the host's kernels."""
    refuse_in_capture(f"{doing} a buffer on the host", "construct it with device='cuda'")
