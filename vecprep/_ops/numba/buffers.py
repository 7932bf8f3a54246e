"""The steps of buffers on the host, whether users get arrays or CPU tensors."""

import math
import sys
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numpy as np

from vecprep._arrays import tree
from vecprep._arrays.backend import (
    Array,
    dtype_name,
    host_view,
    is_tensor,
    refuse_in_capture,
    to_numpy,
)
from vecprep._ops import faults, threads
from vecprep._ops.binding import BoundStep, guarded
from vecprep._ops.columns import Column, Shape, while_current
from vecprep._ops.faults import check_beta, check_rewards, check_stacks, refuse_update
from vecprep._ops.numba import priorities, replay, writing
from vecprep._ops.numba.direct import TUPLE, bind_kernel, describe
from vecprep._ops.numba.rows import fetch, regroup
from vecprep._ops.recorder import Recorder, bind_record
from vecprep._ops.replay_state import ReplayState, ReplayViews, encode
from vecprep._ops.slots import UNKNOWN, RolloutState
from vecprep._persistence.interrupts import run_atomically

_ABSENT = np.empty(0, np.bool_)  # flags that were not given; None would compile the kernels again
_MISMATCH = f"{faults.MISMATCH_ADVICE}. This step was not stored"
_CACHED_BYTES = 1 << 17  # below this, prefetching saves less than a kernel's call costs
_BOOL, _BYTE, _INT64, _FLOAT32, _FLOAT64 = map(np.dtype, ("bool", "u1", "i8", "f4", "f8"))


class HostColumn:
    """A column as an array, with the methods of `TensorColumn`. For bfloat16, int16 stands in."""

    def __init__(self, column: Column, slots: int = 0) -> None:
        values, stack = column
        self._slots, self._shape = slots, column.shape
        self._frames, self._runs = stack.frames, stack.runs(self._shape)
        self._torch: Any = sys.modules["torch"] if is_tensor(values) else None
        self.is_bfloat16 = is_tensor(values) and dtype_name(values.dtype) == "bfloat16"
        self.values = to_numpy(column.bits() if self.is_bfloat16 else values).reshape(values.shape)
        self._dtype, (rows, *shape) = self.values.dtype, self.values.shape
        self.bits = np.ndarray((rows, math.prod(shape) * self._dtype.itemsize), _BYTE, self.values)

    def convert(self, leaf: Array) -> np.ndarray:
        if self.is_bfloat16:
            array = to_numpy(leaf).astype(np.float32)
            return self._torch.from_numpy(array).bfloat16().view(self._torch.int16).numpy()
        return leaf if type(leaf) is np.ndarray else to_numpy(leaf)

    def encode(self, leaf: Array) -> np.ndarray:
        array = self.convert(leaf)
        if array.dtype is not self._dtype or not array.flags.carray:
            array = array.astype(self._dtype, "C")  # read-only memory would compile kernels again
        bits = np.frombuffer(array, _BYTE)
        return bits if self._runs == 1 else self._regroup(bits, apart=True)

    def fetch(self, rows: Array, leading: Shape, padded: bool = False) -> Array:
        return self._returned(self._fetch(to_numpy(rows), leading))

    def fetch_pair(self, rows: np.ndarray, leading: Shape, padded: bool) -> tuple[Array, Array]:
        both = self._fetch(rows, (2, *leading), padded)
        return self._returned(both[0]), self._returned(both[1])

    def _fetch(self, rows: np.ndarray, leading: Shape, is_paired: bool = False) -> np.ndarray:
        bits = fetch(self.bits, rows, self._frames, self._slots, is_paired)
        bits = bits if self._runs == 1 else self._regroup(bits, apart=False)
        return np.ndarray(leading + self._shape, self._dtype, bits)

    def _regroup(self, bits: np.ndarray, *, apart: bool) -> np.ndarray:
        return regroup(bits, self._frames, self._runs, self.bits.shape[1] // self._runs, apart)

    def _returned(self, array: np.ndarray) -> Array:
        if self._torch is None:
            return array
        tensor = self._torch.from_numpy(array)
        return tensor.view(self._torch.bfloat16) if self.is_bfloat16 else tensor


def bind_fetch(*example: Array) -> BoundStep:
    row_bytes = sum(x.nbytes for x in example) // max(len(example[0]), 1)
    has_bfloat16 = any(dtype_name(x.dtype) == "bfloat16" for x in example)
    returned = sys.modules["torch"].from_numpy if is_tensor(example[0]) else np.asarray

    def view(*leaves: Array) -> Callable[[Array], list[Array]]:
        arrays = [] if has_bfloat16 else list(map(to_numpy, leaves))

        def fetch_rows(rows: Array) -> list[Array]:
            rows = to_numpy(rows)
            if arrays and len(rows) * row_bytes < _CACHED_BYTES:
                return [returned(x.take(rows, 0)) for x in arrays]
            return [HostColumn(Column(leaf)).fetch(rows, rows.shape) for leaf in leaves]

        return fetch_rows

    return guarded(view, *example)


def bind_add(state: ReplayState | RolloutState, *example: Any) -> BoundStep:
    if isinstance(example[0], Recorder):
        return bind_record(bind_add, state, *example)
    arrays = _host_views(example)
    add, bind_flat = (_ring_writers if isinstance(state, ReplayState) else _rollout_writers)(state)
    if not _suits_one_kernel(state, *arrays):
        return while_current(state.cursors, guarded(add, *example))
    write = bind_flat(describe(*arrays), np.empty(0, arrays[2].dtype))

    def add_arrays(*step: Any) -> bool | None:
        if not (status := write(step)):
            return True
        if status == writing.DECLINED:
            return None
        check_rewards(step[2], step[6])
        raise ValueError(_MISMATCH)

    def add_tensors(*step: Any) -> bool | None:
        _refuse_capture("adding to")
        return add_arrays(*_host_views(step))

    return while_current(state.cursors, add_tensors if any(map(is_tensor, example)) else add_arrays)


def _ring_writers(state: Any) -> tuple[Callable[..., bool], Callable[..., Any]]:
    """Return a function that adds any step, and one that binds the kernel for flat steps."""
    views = ReplayViews(state, HostColumn, to_numpy)
    cursors, records, scratch, slots, *leaves = views.ring
    fixed = scratch, cursors, records, slots, *map(tuple, leaves)
    observations, actions = views.observations, views.actions
    write = _with_priorities(views, writing.write)

    def add(obs: Any, action: Any, reward: Any, next_obs: Any, *flags: Any) -> bool:
        _refuse_capture("adding to")
        bits = encode(observations, obs), encode(actions, action), encode(observations, next_obs)
        rewards = to_numpy(reward).astype(_FLOAT64).ravel()
        status = write(*fixed, *bits, rewards, *map(_as_flags, flags))
        if status != writing.STORED:
            mask = None if flags[2] is None else to_numpy(flags[2])
            check_rewards(to_numpy(reward), mask)
            obs, next_obs = tree.map_leaves(lambda _, leaf: to_numpy(leaf), (obs, next_obs))
            check_stacks(state.observations, obs, next_obs, mask)
            raise ValueError(_MISMATCH)
        return True

    def bind_flat(*like: np.ndarray) -> Callable[..., int]:
        stores = scratch, cursors, records, *leaves[0], *leaves[1]
        return _with_priorities(views, bind_kernel(writing.write_flat, stores + like, [TUPLE]))

    return add, bind_flat


def _rollout_writers(state: Any) -> tuple[Callable[..., bool], Callable[..., Any]]:
    cursors, columns = to_numpy(state.cursors), list(map(HostColumn, state.columns()))
    envs, arrays = len(cursors), [x.values for x in columns]
    targets = [x.reshape(len(x) // envs, envs, *x.shape[1:]) for x in arrays]

    def add(obs: Any, action: Any, reward: Any, next_obs: Any, *flags: Any) -> bool:
        _refuse_capture("adding to")
        terminated, truncated, mask, first = (x if x is None else to_numpy(x) for x in flags)
        numbers: Any = check_rewards(to_numpy(reward), mask), terminated, truncated
        numbers += True if mask is None else mask, UNKNOWN if first is None else first
        leaves = map(HostColumn.convert, columns, state.leaves(obs, action, next_obs))
        for target, leaf in zip(targets, (*leaves, *numbers), strict=True):
            target[cursors[0] % len(target)] = leaf
        cursors.fill(cursors[0] + 1)  # last, so that Ctrl-C leaves the whole step or none
        return True

    stores = cursors, *(x.bits for x in columns[:3]), *(x.values for x in columns[3:])
    return add, lambda *like: bind_kernel(writing.write_slot, stores + like, [TUPLE])


def _as_flags(flags: Any) -> np.ndarray:
    return _ABSENT if flags is None else to_numpy(flags).astype(_BOOL)


def _with_priorities(views: ReplayViews, write: Callable[..., Any]) -> Callable[..., Any]:
    """Follow a kernel that writes a step by the one that gives it priorities, if there are any."""
    if views.tree is None:
        return write
    admit = priorities.admission(views.tree, views.ring)
    return lambda *step: run_atomically(partial(write, *step), admit)[0]


def _suits_one_kernel(state: Any, *step: Any) -> bool:
    """Return whether a checked step can go to a kernel as it is.

    With few envs, converting the arguments would take several times as long as the kernel.
    """
    obs, action, reward, next_obs, *flags = step
    given = [x for x in step if x is not None]
    if not (_is_flat(state) and all(type(x) is np.ndarray and x.flags.contiguous for x in given)):
        return False
    stored = (to_numpy(x.columns[""].values).dtype for x in (state.observations, state.actions))
    return (
        (obs.dtype, action.dtype) == tuple(stored)
        and next_obs.dtype == obs.dtype
        and reward.dtype in (_FLOAT32, _FLOAT64)
        and all(x is None or (x.dtype, x.shape) == (_BOOL, (len(obs),)) for x in flags)
        and reward.ndim == 1
    )


def bind_sample(state: ReplayState) -> BoundStep:
    views = ReplayViews(state, HostColumn, to_numpy)
    ring, sums, generator = views.ring, views.drawn_from, state.generator
    gamma, is_weighted = to_numpy(state.gamma), state.tree is not None
    returns_tensors = is_tensor(state.cursors)
    returned: Any = sys.modules["torch"].from_numpy if returns_tensors else np.asarray
    max_flat = 0
    if _is_flat(state):  # a larger batch releases the GIL, and may be split over threads
        read_flat = replay.flat_reader(views, gamma)
        width = 2 * ring.observations[0].shape[1] + ring.actions[0].shape[1] + 64
        max_flat = threads.MIN_BYTES_PER_THREAD // width

    def sample(count: int, n_step: int, length: int | None, beta: Any) -> dict[str, Any]:
        _refuse_capture("sampling from")
        if sums is None:
            rows = replay.pick(ring, generator.array().write(), count)
        else:
            if not (type(beta) is float and 0 <= beta <= 1):
                beta = check_beta(beta) if is_weighted else 0.0
            counter = generator.array().write()
            rows, index, weight = priorities.pick(sums, ring, counter, count, beta)
        if length is not None:
            found = replay.unroll(ring, rows, length, state.starts is not None)
            batch = views.fetch(found, (count, length), returned)
        elif count > max_flat:
            batch = views.fetch(replay.expand(ring, rows, n_step, gamma), (count,), returned)
        else:
            batch = read_flat(rows, n_step)
            if returns_tensors:
                batch = dict(zip(batch, map(returned, batch.values()), strict=True))
        if is_weighted:
            batch["index"], batch["weight"] = returned(index), returned(weight)
        return batch

    return while_current(state.cursors, sample)


def bind_refresh(state: Any) -> BoundStep:
    views = ReplayViews(state, HostColumn, to_numpy)
    starts = state.starts._replace(tree=views.drawn_from)
    refresh = priorities.refresher(starts, views.tree, views.ring)
    return while_current(state.cursors, lambda added, had_any: refresh())


def bind_update(state: ReplayState, *example: Any) -> BoundStep:
    views = ReplayViews(state, HostColumn, to_numpy)
    set_masses = priorities.updater(views.tree, views.ring)

    def update(index: Any, given: Any) -> bool | None:
        if not _suit_kernel(index, given):
            return None
        _refuse_capture("updating the priorities of")
        if (place := set_masses(index, given, np.empty(len(index), _INT64))) >= 0:
            refuse_update(index, given, place)
        return True

    def convert_and_update(index: Any, given: Any) -> bool | None:
        index, given = to_numpy(index).ravel(), to_numpy(given).ravel()
        dtype = _FLOAT32 if given.dtype is _FLOAT32 else _FLOAT64
        return update(index.astype(_INT64), given.astype(dtype))

    converting = guarded(convert_and_update, *example)
    return while_current(state.cursors, update if _suit_kernel(*example) else converting)


def _suit_kernel(index: Any, given: Any) -> bool:
    return (
        type(index) is type(given) is np.ndarray
        and index.dtype is _INT64
        and (given.dtype is _FLOAT32 or given.dtype is _FLOAT64)
        and index.shape == given.shape == (index.size,)
        and index.flags.carray
        and given.flags.carray
    )


def _is_flat(state: ReplayState | RolloutState) -> bool:
    """Return whether there is no nesting, no stack, one reward, and no dtype that Numba lacks."""
    return not state.reward_shape and all(
        store.nesting is None and stack.frames == 1 and "float16" not in dtype_name(values.dtype)
        for store in (state.observations, state.actions)
        for values, stack in store.columns.values()
    )


def _host_views(values: Iterable[Any]) -> list[Any]:
    """Replace those values that are CPU tensors by arrays that share their memory."""
    return [value if (view := host_view(value)) is None else view for value in values]


def _refuse_capture(doing: str) -> None:
    """Raise during the capture of a CUDA graph, whose replays would skip the host's kernels."""
    refuse_in_capture(f"{doing} a buffer on the host", "construct it with device='cuda'")
