"""The steps of buffers of tensors, made of torch's operations or of Triton's kernels."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from vecprep._arrays.backend import Array, takes_device_path, to_kind, to_numpy, to_tensor
from vecprep._ops.binding import BoundStep, guarded
from vecprep._ops.columns import Column, Shape, shapes_of, while_current
from vecprep._ops.faults import check_beta, check_rewards, check_stacks, refuse_update
from vecprep._ops.replay_state import ReplayState, ReplayViews, encode
from vecprep._ops.ring import STORED, StepBits
from vecprep._ops.slots import SlotsSteps, bind_views
from vecprep._ops.torch import priorities, replay, writing
from vecprep._persistence.interrupts import all_of, run_or_repair


class Modules(NamedTuple):
    """The modules that do the work. Triton has its own, with the same functions."""

    writing: Any
    replay: Any
    priorities: Any


_TORCH = Modules(writing, replay, priorities)


def regroup(bits: Tensor, frames: int, runs: int, run: int, apart: bool) -> Tensor:
    """Copy stacks from [runs, frames, run] to [frames, runs, run] if `apart`, or back."""
    axes = (runs, frames) if apart else (frames, runs)
    return bits.view(len(bits), *axes, run).transpose(1, 2).reshape(bits.shape)


class TensorColumn:
    """Copies batches to and from a column, by torch's operations or with Triton's `fetch`."""

    def __init__(self, fetch: Callable[..., Tensor], column: Column, slots: int = 0) -> None:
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


def bind_slots(*args: Any, ops: Modules = _TORCH) -> SlotsSteps:
    with torch.inference_mode(False):  # or its views could never be written outside that mode
        return bind_views(partial(TensorColumn, ops.replay.fetch), *args)


def bind_add(state: ReplayState, *example: Any, ops: Modules = _TORCH) -> BoundStep:
    views = ReplayViews(state, partial(TensorColumn, ops.replay.fetch))
    ring, device, has_stacks = views.ring, state.cursors.device, max(views.ring.frames) > 1
    admit = all_of() if views.tree is None else partial(ops.priorities.admit, views.tree, ring)

    def add(obs: Any, action: Any, reward: Any, next_obs: Any, *flags: Any) -> int:
        check_rewards(reward, mask := flags[2])
        if has_stacks:
            check_stacks(state.observations, obs, next_obs, mask)
        obs, next_obs = encode(views.observations, obs), encode(views.observations, next_obs)
        action, reward = encode(views.actions, action), to_kind(reward, device)
        on_device: Any = [x if x is None else to_kind(x, device).bool() for x in flags]
        step = StepBits(obs, action, reward, next_obs, *on_device)
        run_or_repair(lambda: (ops.writing.write(ring, step), admit()), admit)
        return STORED

    return while_current(state.cursors, guarded(add, *example, describe=shapes_of))


def bind_sample(state: ReplayState, ops: Modules = _TORCH) -> BoundStep:
    views = ReplayViews(state, partial(TensorColumn, ops.replay.fetch))
    ring, tree, device = views.ring, views.tree, state.cursors.device

    def sample(count: int, n_step: int, length: int | None, beta: Any) -> dict[str, Any]:
        if tree is not None:
            is_on_device = takes_device_path(beta) and beta.numel() == 1
            beta = to_kind(beta, device).reshape(()) if is_on_device else check_beta(beta)
        counter = state.generator.array().on(device, write=True)
        if tree is None:
            rows, weighting = ops.replay.pick(ring, counter, count), {}
        else:
            rows, index, weight = ops.priorities.pick(tree, ring, counter, count, beta)
            weighting = {"index": index, "weight": weight}
        if length is not None:
            return views.fetch(ops.replay.unroll(ring, rows, length), (count, length)) | weighting
        return views.fetch(ops.replay.expand(ring, rows, n_step, state.gamma), (count,)) | weighting

    return while_current(state.cursors, sample)


def bind_update(state: ReplayState, *example: Any, ops: Modules = _TORCH) -> BoundStep:
    views = ReplayViews(state, partial(TensorColumn, ops.replay.fetch))
    device = state.cursors.device

    def update(index: Any, given: Any) -> bool:
        index, given = index.reshape(-1), given.reshape(-1)
        if not takes_device_path(given):
            values = to_numpy(given)
            if not (finite := np.isfinite(values)).all():
                refuse_update(index, values, int(finite.argmin()))
        if len(index):
            index, given = to_kind(index, device).long(), to_kind(given, device)
            ops.priorities.update(views.tree, views.ring, index, given)
        return True

    return while_current(state.cursors, guarded(update, *example, describe=shapes_of))
