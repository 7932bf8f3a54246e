"""The observations and actions that a buffer stores: one array of rows for each leaf of a batch."""

import math
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from vecprep._arrays import tree
from vecprep._arrays.backend import (
    Array,
    Batch,
    forced_path,
    is_compiling,
    is_tensor,
    takes_device_path,
)
from vecprep._arrays.rows import copy_of
from vecprep._ops.binding import BoundStep, signature

Shape: TypeAlias = tuple[int, ...]

_INTEGERS = {1: "uint8", 2: "int16", 4: "int32", 8: "int64"}  # by size in bytes


class Stack(NamedTuple):
    """An observation that is `frames` equal parts along one axis, oldest first."""

    frames: int = 1
    axis: int = 0

    def frame_shape(self, shape: Shape) -> Shape:
        return tuple(n // self.frames if axis == self.axis else n for axis, n in enumerate(shape))

    def whole_shape(self, shape: Shape) -> Shape:
        return tuple(n * self.frames if axis == self.axis else n for axis, n in enumerate(shape))

    def runs(self, shape: Shape) -> int:
        """Count the contiguous runs that one frame is split into, between the other frames."""
        return math.prod(shape[: self.axis]) if math.prod(shape) else 1

    def _split(self, stacks: Array) -> Array:
        """View a batch as [sample, run, frame, element]."""
        outer, inner = stacks.shape[1 : self.axis + 1], stacks.shape[self.axis + 1 :]
        sizes = math.prod(outer), self.frames, math.prod(inner) // self.frames
        return stacks.reshape(len(stacks), *sizes)

    def is_shifted(self, old: np.ndarray, new: np.ndarray) -> np.ndarray:
        """Return for each sample whether `new` is `old` shifted by one frame, bit for bit."""
        old, new = (self._split(np.ascontiguousarray(x, old.dtype)).view("u1") for x in (old, new))
        return (old[:, :, 1:] == new[:, :, :-1]).all((1, 2, 3))

    def shifted(self, stacks: Array) -> Array:
        """Drop the oldest frame, and repeat the newest."""
        parts = self._split(stacks)
        moved = copy_of(parts)
        moved[:, :, :-1] = parts[:, :, 1:]
        return moved.reshape(stacks.shape)


class Column(NamedTuple):
    """The rows of one leaf, as an array or a tensor. Of a stack, a row holds the newest frame."""

    values: Array
    stack: Stack = Stack()

    @property
    def shape(self) -> Shape:
        """The shape of a row as users add and sample it."""
        return self.stack.whole_shape(tuple(self.values.shape[1:]))

    def bits(self) -> Array:
        """View the rows as [row, element], in integers as wide as the dtype."""
        rows, *shape = self.values.shape
        dtype: Any = _INTEGERS[self.values.itemsize]
        if is_tensor(self.values):
            dtype = getattr(sys.modules["torch"], dtype)
        return self.values.reshape(rows, math.prod(shape)).view(dtype)


class Columns:
    """A column for each leaf of a batch, by path, and the batch's nesting."""

    def __init__(self, nesting: Batch, columns: dict[str, Column]) -> None:
        self.nesting, self.columns = nesting, columns

    def leaves(self, batch: Batch) -> tuple[Array, ...]:
        """List a batch's leaves in the order of the columns."""
        if self.nesting is None:
            return (batch,)
        return tuple(map(tree.flatten(batch).__getitem__, self.columns))

    def nested(self, leaves: Sequence[Array]) -> Batch:
        """Make a batch of as many leaves as there are columns, in their order."""
        if self.nesting is None:
            return leaves[0]
        return self.nest(dict(zip(self.columns, leaves, strict=False)))

    def batch(self) -> Batch:
        """View all rows as one batch."""
        return self.nested([values for values, _ in self.columns.values()])

    def nest(self, leaves: dict[str, Array]) -> Batch:
        """Put leaves into the nesting that batches came in."""
        return leaves[""] if self.nesting is None else tree.replace_leaves(self.nesting, leaves)


def while_current(state: Array, step: BoundStep) -> BoundStep:
    """Make a step decline all calls while another implementation serves its state.

    That happens to tensors under `use_device_path` or `torch.compile`, whatever the arguments are.
    """
    if not is_tensor(state) or is_compiling():
        return step
    if not takes_device_path(state):
        is_traced = sys.modules["torch"].compiler.is_compiling
        return lambda *args: None if forced_path.get() or is_traced() else step(*args)
    expected = signature(state)
    return lambda *args: None if is_compiling() or signature(state) != expected else step(*args)
