"""The steps of buffers on a GPU. Each launches a kernel or two, however many leaves there are."""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from vecprep._arrays import tree
from vecprep._ops import faults
from vecprep._ops.binding import BoundStep, guarded
from vecprep._ops.columns import Column, while_current
from vecprep._ops.recorder import Recorder
from vecprep._ops.replay_state import ReplayState
from vecprep._ops.ring import reward_fields
from vecprep._ops.slots import RolloutState
from vecprep._ops.torch import buffers as reference
from vecprep._ops.triton import buffer_trials as trials
from vecprep._ops.triton import priorities, replay, writing
from vecprep._ops.triton.launch import Launcher, readable, trusted
from vecprep._ops.triton.ring import tiling
from vecprep._persistence.interrupts import all_of, run_or_repair

_SIZES_KEPT = 16  # the batch sizes whose launchers a step keeps
_DRAWS, _DRAWS_BY_MASS = 256, 64  # in a program at a time
_MAX_PARTS = 16  # the programs that share one wide row


def _formats(columns: Sequence[Column]) -> tuple[Any, ...]:
    return tuple((values.dtype, values.shape[1:], stack) for values, stack in columns)


def _ring_sizes(state: ReplayState) -> tuple[int, ...]:
    _, capacity, fields = state.records.shape
    return capacity, state.slots, fields, *reward_fields(fields)


def _writer(state: Any, modes: tuple[bool, bool], *groups: list[Column]) -> Callable[..., Any]:
    """Return the function that launches a step's kernels on its tensors."""
    num_envs, stores = state.cursors.shape[-1], [tuple(map(Column.bits, own)) for own in groups]
    memory = state.cursors, state.faults.counts, *stores
    if isinstance(state, RolloutState):
        numbers = [store.columns[""] for store in state.numbers]
        envs, *sizes = tiling(*groups, numbers)
        following = state.next_observations.columns
        next_obs = tuple(following[path].bits() for path in state.observations.columns)
        memory += next_obs, tuple(values for values, _ in numbers)
        counts = num_envs, state.steps, len(next_obs[0]) // num_envs
        fixed = *memory, *counts, *modes, envs, *sizes[:6], *sizes[8:10]
        return Launcher(writing.add_to_rollout, -(-num_envs // envs), fixed)
    envs, *sizes = tiling(*groups)
    rings = state.records, num_envs, *_ring_sizes(state), state.slots - state.records.shape[1]
    fixed = *memory, *rings, *modes, envs, *sizes[:6]
    write = Launcher(writing.add_to_rings, -(-num_envs // envs), fixed)
    if state.tree is None:
        return write
    admit = priorities.admission(state)
    return lambda *step: run_or_repair(all_of(partial(write, *step), admit), admit)


def bind_add(state: ReplayState | RolloutState, *example: Any) -> BoundStep:
    observations, actions, device = state.observations, state.actions, state.cursors.device
    groups = [list(store.columns.values()) for store in (observations, actions)]
    is_raw, convert = isinstance(example[0], Recorder), partial(readable, device)
    recorder: Any = example[0] if is_raw else None
    no_finals = (None,) * len(observations.columns)
    last = is_raw and tuple(recorder.obs[path] for path in observations.columns)
    modes = (recorder.resets_next_step, recorder.resets_same_step) if is_raw else (False, False)

    def arguments(
        obs: Any, action: Any, reward: Any, next_obs: Any, terminated: Any, truncated: Any,
        mask: Any, other: Any,
    ) -> tuple[Any, ...]:  # fmt: skip
        """Return the kernel's. The last of a step is `first`, or of a raw step its finals."""
        finals = observations.leaves(other) if is_raw and other is not None else no_finals
        return (
            last or observations.leaves(obs), actions.leaves(action), observations.leaves(next_obs),
            finals, reward, terminated, truncated, mask, recorder.first if is_raw else other,
        )  # fmt: skip

    def converted(*step: Any) -> tuple[Any, ...]:
        given, (obs, action) = arguments(*step), ([x.dtype for x, _ in own] for own in groups)
        batches = zip(given[:4], (obs, action, obs, obs), strict=True)
        return *(tuple(map(convert, *pair)) for pair in batches), *map(convert, given[4:])

    def checked(*step: Any) -> tuple[Any, ...]:
        if not is_raw:  # values that are still on the host can be refused at once
            faults.check_rewards(step[2], step[6])
            faults.check_stacks(observations, step[0], step[3], step[6])
        return converted(*step)

    given, tensors = (tree.flatten(each(*example)).values() for each in (arguments, converted))
    converts = any(x is not y for x, y in zip(given, tensors, strict=True))
    formats = tuple(x if x is None else (x.dtype, x.shape[1:]) for x in tensors)
    kind = isinstance(state, ReplayState) and (state.tree is None, _formats(groups[0]))
    trial = partial(trials.try_add, bind_add, state, modes if is_raw else None, converted(*example))
    if not trusted("adding to a buffer", device, (kind, is_raw, modes, formats), trial):
        return reference.bind_add(state, *example)
    write, prepare = _writer(state, modes, *groups), checked if converts else arguments

    def add(*step: Any) -> bool | None:
        if is_raw and step[0] is not recorder:
            return None
        write(*prepare(*step), recorder.needs_reset.on(device, write=True) if is_raw else None)
        return True

    step = guarded(add, *example)
    return while_current(state.cursors, step) if converts else step


def _fetcher(
    columns: Sequence[Column], lists: Any, count: int, draws: int, slots: int, *stores: Any
) -> Launcher:
    """Return the launcher of `replay.fetch`. Stores that are not given here come with each call."""
    rows, widths, lanes, *others = tiling(columns)
    parts = max(-(-width.value // each.value) for width, each in zip(widths, lanes, strict=True))
    fixed = *stores, draws, count, slots, tuple(lists), rows, widths, lanes, *others
    return Launcher(replay.fetch, (-(-count // rows), min(max(parts, 1), _MAX_PARTS)), fixed)


def bind_fetch(*example: Tensor) -> BoundStep:
    columns = [Column(x.new_empty(0, *x.shape[1:])) for x in example]  # keeps no data alive
    trial = partial(trials.try_fetch, bind_fetch, example)
    if not trusted("fetching rows", example[0].device, _formats(columns), trial):
        return reference.bind_fetch(*example)
    lists = [tl.constexpr(0)] * len(columns)
    formats = [(x.new_empty, x.shape[1:]) for x, _ in columns]
    launcher = lru_cache(_SIZES_KEPT)(lambda count: _fetcher(columns, lists, count, 0, 0))

    def fetch_rows(leaves: tuple[Tensor, ...], rows: Tensor) -> tuple[Tensor, ...]:
        outs = tuple([empty(rows.shape + shape) for empty, shape in formats])
        launcher(len(rows))(outs, rows, None, leaves)
        return outs

    return guarded(lambda *leaves: partial(fetch_rows, leaves), *example)


def bind_sample(state: ReplayState) -> BoundStep:
    cursors, device, is_whole = state.cursors, state.cursors.device, state.starts is not None
    sums = state.starts.tree if state.starts else state.tree
    observations, actions = state.observations, state.actions
    parts = (observations, replay.OBS_ROWS), (actions, replay.ACTION_ROWS)
    listed = [
        (column, rows)
        for store, rows in (*parts, (observations, replay.NEXT_ROWS))
        for column in store.columns.values()
    ]
    columns, lists = zip(*listed, strict=True)
    trial = partial(trials.try_sample, bind_sample, state)
    variant = _formats(columns), state.reward_shape, not sums, is_whole
    if not trusted("sampling", device, variant, trial):
        return reference.bind_sample(state)
    num_envs, sizes, stores = len(state.records), _ring_sizes(state), tuple(x for x, _ in columns)
    formats = [(column.values.new_empty, column.shape) for column in columns]
    action, next_obs = len(observations.columns), len(observations.columns) + len(actions.columns)
    integers, floats, flags = (
        torch.empty(0, dtype=dtype, device=device).new_empty
        for dtype in (torch.int64, torch.float32, torch.bool)
    )
    memory = state.scratch, sums and sums.sums, cursors, state.records, state.gamma, state.n_step
    fixed = *memory, *((sums.levels, sums.first) if sums else (0, 0)), num_envs, *sizes
    rings = state.faults.counts, cursors, state.records, num_envs, *sizes

    @lru_cache(_SIZES_KEPT)
    def launchers(count: int, length: int) -> tuple[Launcher, Launcher, Launcher]:
        block = _DRAWS_BY_MASS if sums else _DRAWS
        programs = min(-(-count // block), count if sums else len(state.scratch))
        return (
            Launcher(replay.draw, programs, (*fixed, count, block), enable_fp_fusion=False),
            Launcher(replay.unroll, count, (*rings, count * length, length)),
            _fetcher(columns, lists, count * length, count, state.slots, stores),
        )

    def sample(count: int, n_step: int, length: int | None, beta: Any) -> dict[str, Any]:
        beta = state.tree and reference.check_beta(state, beta)
        draw, unroll, fetch = launchers(count, length or 1)
        counter = state.generator.array().on(device, write=True)
        leading = (count,) if length is None else (count, length)
        rows, reward = integers((3, *leading)), floats(leading + state.reward_shape)
        found = {"terminated": flags(leading), "truncated": flags(leading)}
        index, masses = (integers(count), floats(count)) if sums else (None, None)
        if length is None:
            found["discount"], found["steps"] = floats(count), integers(count)
            draw(rows, reward, *found.values(), index, masses, counter)
        else:
            found["mask"], found["first"], starts = flags(leading), flags(leading), integers(count)
            draw(starts, None, None, None, None, None, index, masses, counter)
            unroll(rows, reward, *found.values(), starts, masses if is_whole else None)
        outs = tuple([empty(leading + shape) for empty, shape in formats])
        fetch(outs, rows, counter)
        if state.tree is not None and index is not None and masses is not None:
            found["index"], found["weight"] = index, reference.weigh(state, masses, beta)
        return {
            "obs": observations.nested(outs),
            "action": actions.nested(outs[action:]),
            "reward": reward,
            "next_obs": observations.nested(outs[next_obs:]),
            **found,
        }

    return while_current(cursors, sample)


def bind_refresh(state: Any) -> BoundStep:
    trial = partial(trials.try_refresh, bind_refresh, state)
    if not trusted("finding sequences", state.cursors.device, state.tree is None, trial):
        return reference.bind_refresh(state)
    refresh, sums = priorities.refresher(state), state.starts.tree.sums
    masses = state.tree and state.tree.sums

    def step(added: int, had_any: bool) -> bool:
        refresh(sums, masses)
        return had_any or reference.has_starts(sums)

    return while_current(state.cursors, step)


def bind_update(state: ReplayState, *example: Any) -> BoundStep:
    device = state.cursors.device
    index, given = readable(device, example[0], torch.int64), readable(device, example[1])
    trial = partial(trials.try_update, bind_update, state, given.dtype)
    if not trusted("updating priorities", device, given.dtype, trial):
        return reference.bind_update(state, *example)
    set_masses = priorities.updater(state, index.numel())
    converts = index is not example[0] or given is not example[1]

    def update(*args: Any) -> bool:
        set_masses(*(reference.convert_update(device, *args) if converts else args))
        return True

    return while_current(state.cursors, guarded(update, *example))
