"""A buffer's columns as tensors of bits."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from vecprep._arrays.backend import Array, to_tensor
from vecprep._ops.columns import Column, Shape


def stack_rows(newest: Tensor, frames: int, slots: int) -> Tensor:
    """Return the rows of each stack, [stack, frame]."""
    if frames == 1:
        return newest[:, None]
    slot = (newest % slots)[:, None]
    offsets = torch.arange(1 - frames, 1, device=newest.device)
    return newest[:, None] - slot + (slot + offsets) % slots


def fetch(store: Tensor, rows: Tensor, frames: int, slots: int, padded: bool) -> Tensor:
    """Copy out the bits of each row, after the `frames - 1` before it in its ring of `slots`."""
    stacks = stack_rows(rows.clamp(min=0) if padded else rows, frames, slots)
    bits = store.index_select(0, stacks.flatten()).view(len(rows), frames * store.shape[1])
    return bits.masked_fill_((rows < 0)[:, None], 0) if padded else bits


def regroup(bits: Tensor, frames: int, runs: int, run: int, apart: bool) -> Tensor:
    """Copy stacks from [runs, frames, run] to [frames, runs, run] if `apart`, or back."""
    axes = (runs, frames) if apart else (frames, runs)
    return bits.view(len(bits), *axes, run).transpose(1, 2).reshape(bits.shape)


class TensorColumn:
    """Copies batches to and from a column, by torch's operations or with Triton's `fetch`."""

    def __init__(
        self, column: Column, slots: int = 0, fetch: Callable[..., Tensor] = fetch
    ) -> None:
        self._slots, self._shape, self._fetch = slots, column.shape, fetch
        self._frames, self._runs = column.stack.frames, column.stack.runs(self._shape)
        # A view that is made in inference mode could never be written outside it.
        with torch.inference_mode(False):
            self.values, self.bits = column.values, column.bits()

    def convert(self, leaf: Array) -> Tensor:
        """Return a leaf with the column's dtype and device, and without a gradient."""
        if isinstance(leaf, Tensor):
            leaf = leaf.detach()
        elif not leaf.dtype.isnative:
            leaf = leaf.astype(leaf.dtype.name)
        return to_tensor(leaf, self.values.device, self.values.dtype)

    def encode(self, leaf: Array) -> Tensor:
        """Return the bits of a leaf, those of a stack frame by frame."""
        rows = self.convert(leaf).reshape(len(leaf), math.prod(self._shape))
        return self._regroup(rows.view(self.bits.dtype), apart=True)

    def fetch(self, rows: Tensor, leading: Shape, padded: bool = False) -> Tensor:
        """Copy rows out, shaped `[*leading, ...]`. If `padded`, a row of -1 gives zeros."""
        bits = self._fetch(self.bits, rows, self._frames, self._slots, padded)
        return self._regroup(bits, apart=False).view(self.values.dtype).view(leading + self._shape)

    def fetch_pair(self, rows: Tensor, leading: Shape, padded: bool) -> tuple[Tensor, ...]:
        """Fetch both halves of `rows`, with one allocation and one kernel."""
        return self.fetch(rows, (2, *leading), padded).unbind()

    def _regroup(self, bits: Tensor, *, apart: bool) -> Tensor:
        if self._runs == 1:
            return bits
        return regroup(bits, self._frames, self._runs, self.bits.shape[1] // self._runs, apart)
