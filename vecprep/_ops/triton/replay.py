"""Sampling on a GPU: one launch draws and follows transitions, and one fetches all leaves."""

# mypy: allow-untyped-defs

import triton
import triton.language as tl

from vecprep._ops import faults
from vecprep._ops import ring as at
from vecprep._ops.triton.device_faults import report
from vecprep._ops.triton.priorities import pick_by_mass
from vecprep._ops.triton.ring import back, block_of, in_stack
from vecprep._ops.triton.splitmix import STEP, mix

SLOT, FLAGS, HELD, NEXT = map(tl.constexpr, (at.SLOT, at.FLAGS, at.HELD, at.NEXT))
TERMINATED, TRUNCATED, CONTINUED = map(tl.constexpr, (at.TERMINATED, at.TRUNCATED, at.CONTINUED))
CUT, _NO_START = tl.constexpr(at.CUT), tl.constexpr(faults.NO_START)
OBS_ROWS, NEXT_ROWS, ACTION_ROWS = map(tl.constexpr, range(3))  # of a sample's rows, [3, count]
_ENVS, _STEPS = tl.constexpr(1024), tl.constexpr(128)  # in a program at a time
_SIZES = ["count", "num_envs", "capacity", "slots", "fields", "first_reward", "length"]


@triton.jit(do_not_specialize=[*_SIZES, "levels", "first"])
def draw(
    rows, reward, terminated, truncated, discount, steps, index, masses, counter,
    totals, sums, cursors, records, gammas, n_steps, levels, first, num_envs,
    capacity, slots, fields, first_reward, rewards, count, BLOCK: tl.constexpr,
):  # fmt: skip
    """Draw by mass if there are `sums`. With no `reward`, list only the transitions' own rows."""
    program = tl.program_id(0)
    if sums is None:  # each program keeps its own running totals, so that none waits for another
        totals, total = totals + program.to(tl.int64) * num_envs, tl.zeros([], tl.int64)
        for start in range(0, num_envs, _ENVS):
            each = start + tl.arange(0, _ENVS)
            held = tl.load(cursors + HELD * num_envs + each, each < num_envs, other=0)
            tl.store(totals + each, total + tl.cumsum(held, 0), each < num_envs)
            total += tl.sum(held, 0)
        tl.debug_barrier()
    for block in range(program, tl.cdiv(count, BLOCK), tl.num_programs(0)):
        sample = tl.arange(0, BLOCK).to(tl.int64) + block * BLOCK
        valid, number = sample < count, tl.load(counter) + sample
        if sums is None:
            env, position = _pick(number, totals, total, cursors, num_envs, capacity)
        else:
            env, position = pick_by_mass(
                number, valid, index + sample, masses + sample, sums, cursors, levels, first,
                num_envs, capacity,
            )  # fmt: skip
        if reward is None:
            tl.store(rows + sample, env * capacity + position, valid)
        else:
            _expand(
                env, position, sample, rows, reward, terminated, truncated, discount, steps,
                records, gammas, n_steps, capacity, slots, fields, first_reward, rewards, count,
            )  # fmt: skip


@triton.jit
def _pick(number, totals, total, cursors, num_envs, capacity):
    """Return the env and position that each uniform draw falls on."""
    index = (mix(number.to(tl.uint64) * STEP) >> 1).to(tl.int64) % tl.maximum(total, 1)
    env, size = tl.zeros_like(number), num_envs
    while size > 1:
        half = size >> 1
        env += tl.where(tl.load(totals + env + half - 1) <= index, half, 0)
        size -= half
    age = tl.load(totals + env) - index
    return env, back(tl.load(cursors + NEXT * num_envs + env), age, capacity)


@triton.jit
def _expand(
    env, start, window, rows, reward, terminated, truncated, discount, steps, records, gammas,
    n_steps, capacity, slots, fields, first_reward, rewards, count,
):  # fmt: skip
    """Follow each transition once for each component of the reward. The first writes the rest."""
    valid, gamma, row = window < count, tl.load(gammas), env * capacity + start
    ring, n_step = records + env * capacity * fields, tl.load(n_steps).to(tl.int32)
    slot = tl.load(records + row * fields + SLOT)
    for which in range(rewards):
        total, weight = tl.zeros(row.shape, tl.float64), tl.full(row.shape, 1, tl.float64)
        taken, flags = tl.zeros_like(row), tl.full(row.shape, CONTINUED, tl.int32)
        position = start
        for _ in range(n_step):
            goes_on, record = (flags & CONTINUED) != 0, ring + position * fields
            bits = tl.load(record + first_reward + which)
            total = tl.where(goes_on, total + weight * bits.to(tl.float32, bitcast=True), total)
            weight = tl.where(goes_on, weight * gamma, weight)
            flags = tl.where(goes_on, tl.load(record + FLAGS), flags)
            taken += goes_on.to(tl.int64)
            position = back(position, capacity - 1, capacity)
        tl.store(reward + window * rewards + which, total.to(tl.float32), valid)
        if which == 0:
            is_terminal, next_slot = (flags & TERMINATED) != 0, back(slot, slots - taken, slots)
            tl.store(rows + OBS_ROWS * count + window, env * slots + slot, valid)
            tl.store(rows + NEXT_ROWS * count + window, env * slots + next_slot, valid)
            tl.store(rows + ACTION_ROWS * count + window, row, valid)
            tl.store(terminated + window, is_terminal, valid)
            tl.store(truncated + window, (flags & TRUNCATED) != 0, valid)
            tl.store(discount + window, tl.where(is_terminal, 0.0, weight.to(tl.float32)), valid)
            tl.store(steps + window, taken, valid)


@triton.jit(do_not_specialize=_SIZES)
def unroll(
    rows, reward, terminated, truncated, mask, first, starts, masses, faults, cursors, records,
    num_envs, capacity, slots, fields, first_reward, rewards, count, length,
):  # fmt: skip
    """List `length` steps from a row on: all or none by its mass, or else those of an episode.

    The other steps have rows of -1.
    """
    sequence = tl.program_id(0).to(tl.int64)
    row = tl.load(starts + sequence)
    env, earlier_stops = row // capacity, tl.zeros([], tl.int32)
    oldest = tl.load(cursors + NEXT * num_envs + env) - tl.load(cursors + HELD * num_envs + env)
    cut = tl.load(cursors + CUT * num_envs + env) * ((row + capacity - oldest) % capacity == 0)
    for start in range(0, length, _STEPS):
        step = start + tl.arange(0, _STEPS)
        valid, to = step < length, sequence * length + step
        own = env * capacity + (row + step) % capacity
        flags = tl.load(records + own * fields + FLAGS, valid, other=0)
        slot = tl.load(records + own * fields + SLOT, valid, other=0)
        if masses is None:
            stops = ((flags & CONTINUED) == 0).to(tl.int32)
            belongs = earlier_stops + tl.cumsum(stops, 0) == stops
            earlier_stops += tl.sum(stops, 0)
        else:
            belongs = tl.where(valid, tl.load(masses + sequence), 0) > 0
            report(faults, _NO_START, (step == 0) & (belongs == 0))
        previous = env * capacity + (row + step + capacity - 1) % capacity
        before = tl.load(records + previous * fields + FLAGS, valid, other=0)
        before |= tl.where(step == 0, cut.to(tl.int32), 0)
        tl.store(first + to, belongs & ((before & CONTINUED) == 0), valid)
        next_row = env * slots + back(slot, slots - 1, slots)
        tl.store(rows + OBS_ROWS * count + to, tl.where(belongs, env * slots + slot, -1), valid)
        tl.store(rows + NEXT_ROWS * count + to, tl.where(belongs, next_row, -1), valid)
        tl.store(rows + ACTION_ROWS * count + to, tl.where(belongs, own, -1), valid)
        tl.store(terminated + to, belongs & ((flags & TERMINATED) != 0), valid)
        tl.store(truncated + to, belongs & ((flags & TRUNCATED) != 0), valid)
        tl.store(mask + to, belongs, valid)
        for which in range(rewards):
            bits = tl.load(records + own * fields + first_reward + which, valid & belongs, other=0)
            tl.store(reward + to * rewards + which, bits.to(tl.float32, bitcast=True), valid)


@triton.jit(do_not_specialize=[*_SIZES, "draws"], do_not_specialize_on_alignment=["rows"])
def fetch(
    outs, rows, counter, stores, draws, count, slots, LISTS,
    ROWS: tl.constexpr, WIDTHS, LANES, FRAMES, RUNS,
):  # fmt: skip
    """Copy out of each store the rows in its list, or zeros for -1, and advance any `counter`.

    A stack is its row and those before it in a ring of `slots`. Programs along the second axis
    share wide rows.
    """
    sample, part = block_of(tl.program_id(0), ROWS), tl.program_id(1)
    valid = sample < count
    for i in tl.static_range(len(WIDTHS)):
        newest = tl.load(rows + LISTS[i] * count + sample, valid, other=-1)
        for start in range(part * LANES[i], WIDTHS[i], tl.num_programs(1) * LANES[i]):
            lane = start + tl.arange(0, LANES[i])[None, :]
            is_held = (newest >= 0)[:, None] & (lane < WIDTHS[i])
            for frame in range(FRAMES[i]):
                row = newest
                if FRAMES[i] > 1:
                    slot = tl.maximum(newest, 0) % slots
                    row += back(slot, FRAMES[i] - 1 - frame, slots) - slot
                values = tl.load(stores[i] + row[:, None] * WIDTHS[i] + lane, is_held, other=0)
                place = in_stack(sample, frame, lane, WIDTHS[i], FRAMES[i], RUNS[i])
                tl.store(outs[i] + place, values, valid[:, None] & (lane < WIDTHS[i]))
    if counter is not None:
        is_first = tl.program_id(0) + part == 0
        tl.atomic_add(counter, draws.to(tl.int64), is_first, sem="relaxed")
