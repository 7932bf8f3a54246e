"""The steps of buffers of tensors, in torch's operations."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vecprep._arrays.backend import (
    Array,
    is_capturing,
    refuse_in_capture,
    takes_device_path,
    to_kind,
    to_numpy,
    to_tensor,
)
from vecprep._ops import faults
from vecprep._ops.binding import BoundStep, guarded
from vecprep._ops.columns import Column, Shape, while_current
from vecprep._ops.recorder import Recorder, bind_record
from vecprep._ops.replay_state import ReplayState, ReplayViews, encode
from vecprep._ops.ring import StepBits
from vecprep._ops.slots import UNKNOWN, RolloutState
from vecprep._ops.sum_tree import FAN
from vecprep._ops.torch import priorities, replay, writing
from vecprep._persistence.interrupts import all_of, run_or_repair


def convert(leaf: Array, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """Return a leaf as a tensor without a gradient."""
    if isinstance(leaf, Tensor):
        leaf = leaf.detach()
    elif not leaf.dtype.isnative:
        leaf = leaf.astype(leaf.dtype.name)
    return to_tensor(leaf, device, dtype)


def regroup(bits: Tensor, frames: int, runs: int, run: int, apart: bool) -> Tensor:
    """Copy stacks from [runs, frames, run] to [frames, runs, run] if `apart`, or back."""
    axes = (runs, frames) if apart else (frames, runs)
    return bits.view(len(bits), *axes, run).transpose(1, 2).reshape(bits.shape)


class TensorColumn:
    """Copies batches to and from a column."""

    def __init__(self, column: Column, slots: int) -> None:
        self._slots, self._shape = slots, column.shape
        self._frames, self._runs = column.stack.frames, column.stack.runs(self._shape)
        # A view that is made in inference mode could never be written outside it.
        with torch.inference_mode(False):
            self.values, self.bits = column.values, column.bits()

    def encode(self, leaf: Array) -> Tensor:
        """Return the bits of a leaf, those of a stack frame by frame."""
        leaf = convert(leaf, self.values.device, self.values.dtype)
        rows = leaf.reshape(len(leaf), math.prod(self._shape))
        return self._regroup(rows.view(self.bits.dtype), apart=True)

    def fetch(self, rows: Tensor, leading: Shape, padded: bool = False) -> Tensor:
        """Copy rows out, shaped `[*leading, ...]`. If `padded`, a row of -1 gives zeros."""
        bits = replay.fetch(self.bits, rows, self._frames, self._slots, padded)
        return self._regroup(bits, apart=False).view(self.values.dtype).view(leading + self._shape)

    def fetch_pair(self, rows: Tensor, leading: Shape, padded: bool) -> tuple[Tensor, ...]:
        """Fetch both halves of `rows`, with one allocation and one kernel."""
        return self.fetch(rows, (2, *leading), padded).unbind()

    def _regroup(self, bits: Tensor, *, apart: bool) -> Tensor:
        if self._runs == 1:
            return bits
        return regroup(bits, self._frames, self._runs, self.bits.shape[1] // self._runs, apart)


def bind_fetch(*example: Tensor) -> BoundStep:
    def view(*leaves: Tensor) -> Callable[[Tensor], list[Tensor]]:
        return lambda rows: [leaf.index_select(0, rows) for leaf in leaves]

    return guarded(view, *example)


def bind_add(state: ReplayState | RolloutState, *example: Any) -> BoundStep:
    if isinstance(example[0], Recorder):
        return bind_record(bind_add, state, *example)
    if isinstance(state, RolloutState):
        return _bind_rollout(state, *example)
    views = ReplayViews(state, TensorColumn)
    ring, device = views.ring, state.cursors.device
    admit = all_of() if views.tree is None else partial(priorities.admit, views.tree, ring)

    def add(obs: Any, action: Any, reward: Any, next_obs: Any, *flags: Any) -> bool:
        faults.check_rewards(reward, mask := flags[2])
        faults.check_stacks(state.observations, obs, next_obs, mask)
        obs, next_obs = encode(views.observations, obs), encode(views.observations, next_obs)
        action, reward = encode(views.actions, action), convert(reward, device)
        on_device: Any = [x if x is None else convert(x, device).bool() for x in flags]
        step = StepBits(obs, action, reward, next_obs, *on_device)
        run_or_repair(all_of(partial(writing.write, ring, step, state.faults), admit), admit)
        return True

    return while_current(state.cursors, guarded(add, *example))


def _bind_rollout(state: RolloutState, *example: Any) -> BoundStep:
    cursors, num_envs, device = state.cursors, len(state.cursors), state.cursors.device
    columns = state.columns()

    def add(obs: Any, action: Any, reward: Any, next_obs: Any, *flags: Any) -> bool:
        faults.check_rewards(reward, flags[2])
        mask, first = (
            torch.full((num_envs,), default, device=device) if x is None else convert(x, device)
            for x, default in zip(flags[2:], (True, UNKNOWN), strict=True)
        )
        reward, has_room = convert(reward, device, torch.float32), cursors < state.steps
        refused = mask & ~reward.isfinite().reshape(num_envs, -1).all(1)
        numbers = reward.nan_to_num(0, 0, 0), *flags[:2], mask ^ refused, first.char()
        rows = cursors.clamp(max=state.steps - 1) * num_envs + torch.arange(num_envs, device=device)
        leaves = state.leaves(obs, action, next_obs) + numbers
        for column, leaf in zip(columns, leaves, strict=True):
            bits, new = column.bits(), Column(convert(leaf, device, column.values.dtype)).bits()
            own = rows if len(bits) == state.steps * num_envs else rows % len(bits)
            bits.index_copy_(0, own, new.where(has_room[:, None], bits[own]))
        cursors.add_(has_room)  # after the rows, so that Ctrl-C leaves the whole step or none
        state.faults.report(faults.BAD_REWARD, refused)
        state.faults.report(faults.OVERFULL, ~has_room[:1])
        return True

    return while_current(cursors, guarded(add, *example))


def check_beta(state: ReplayState, beta: Any) -> float | Tensor:
    """Return `beta` as a number, or as a tensor on the device. There, a bad one counts as 1."""
    if not (takes_device_path(beta) and beta.numel() == 1):
        return faults.check_beta(beta)
    beta = to_kind(beta, state.cursors.device).reshape(())
    is_valid = beta.clamp(0, 1) == beta
    state.faults.report(faults.BAD_BETA, ~is_valid)
    return beta.where(is_valid, 1)


def weigh(state: ReplayState, masses: Tensor, beta: float | Tensor) -> Tensor:
    """Return the importance weights of a batch, the largest of which is 1."""
    if state.starts is not None:  # whose tree may be empty
        masses = masses.where(masses > 0, 1)
    return (masses.min() / masses) ** beta


def bind_sample(state: ReplayState) -> BoundStep:
    views = ReplayViews(state, TensorColumn)
    ring, tree, device = views.ring, views.drawn_from, state.cursors.device

    def sample(count: int, n_step: int, length: int | None, beta: Any) -> dict[str, Any]:
        beta = state.tree and check_beta(state, beta)
        counter = state.generator.array().on(device, write=True)
        weighting, is_whole = {}, None
        if tree is None:
            rows = replay.pick(ring, counter, count)
        else:
            rows, index, masses = priorities.pick(tree, ring, counter, count)
        if state.tree is not None:
            weighting = {"index": index, "weight": weigh(state, masses, beta)}
        if state.starts is not None:
            state.faults.report(faults.NO_START, ~(is_whole := masses > 0))
        if length is not None:
            found = replay.unroll(ring, rows, length, is_whole)
            return views.fetch(found, (count, length)) | weighting
        if is_capturing():
            state.fixed_n_steps.add(n_step)
        return views.fetch(replay.expand(ring, rows, n_step, state.gamma), (count,)) | weighting

    return while_current(state.cursors, sample)


def has_starts(sums: Tensor) -> bool:
    """Wait for the device, and tell whether a tree holds anything."""
    refuse_in_capture("looking for a first sequence", "sample one before the capture")
    return sums.is_meta or bool(sums[:FAN].any())


def bind_refresh(state: Any) -> BoundStep:
    ring = ReplayViews(state, TensorColumn).ring

    def refresh(added: int, had_any: bool) -> bool:
        if added:
            priorities.refresh(state.starts, state.tree, ring, added)
        return had_any or has_starts(state.starts.tree.sums)

    return while_current(state.cursors, refresh)


def convert_update(device: torch.device, index: Array, given: Array) -> tuple[Tensor, Tensor]:
    """Return an update's arguments as flat tensors. Priorities on the host are checked."""
    index, given = index.reshape(-1), given.reshape(-1)
    if not takes_device_path(given):
        values = to_numpy(given)
        if not (finite := np.isfinite(values)).all():
            faults.refuse_update(index, values, int(finite.argmin()))
    return convert(index, device, torch.int64).contiguous(), convert(given, device).contiguous()


def bind_update(state: ReplayState, *example: Any) -> BoundStep:
    views = ReplayViews(state, TensorColumn)

    def update(*given: Any) -> bool:
        index, values = convert_update(state.cursors.device, *given)
        if len(index):
            priorities.update(views.tree, views.ring, index, values, state.faults)
        return True

    return while_current(state.cursors, guarded(update, *example))
