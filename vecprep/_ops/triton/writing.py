"""Adding a step to a replay buffer or a rollout, in one launch for all leaves.

A program takes some envs and does all that concerns them, so it reads nothing that another writes.
With `needs_reset` the step is a raw one, and `obs` and `first` are the recorder's. The stores of
observations and actions come as bits, and the batches in the dtypes that those stand for.
"""

# mypy: allow-untyped-defs

import triton
import triton.language as tl

from vecprep._ops import faults, slots
from vecprep._ops import ring as at
from vecprep._ops.triton.device_faults import report
from vecprep._ops.triton.ring import back, block_of, in_stack

SLOT, FLAGS, TERMINATED, TRUNCATED, CONTINUED = map(
    tl.constexpr, (at.SLOT, at.FLAGS, at.TERMINATED, at.TRUNCATED, at.CONTINUED)
)
HEAD, NEXT, HELD, USED, OPEN, MISMATCHES, CUT, ADDED = map(tl.constexpr, range(at.CURSORS))
_BAD_REWARD, _BAD_STACK, _MISMATCH, _OVERFULL = map(tl.constexpr, range(faults.OVERFULL + 1))
_MISMATCH_LIMIT, _MAX_REWARD = tl.constexpr(at.MISMATCH_LIMIT), tl.constexpr(at.MAX_REWARD)
_UNKNOWN = tl.constexpr(slots.UNKNOWN)


@triton.jit
def _flags(flags, env, valid):
    return tl.load(flags + env, valid, other=0) != 0


@triton.jit
def _outcome(
    env, valid, finals, terminated, truncated, mask, first, needs_reset,
    NEXT_STEP: tl.constexpr, SAME_STEP: tl.constexpr,
):  # fmt: skip
    """Flag the envs that offer a transition, are first, have or lack a final, or are dropped."""
    offered, is_final = valid, tl.zeros_like(valid)
    is_first, lacks_final, dropped = is_final, is_final, is_final
    if first is not None:
        is_first = _flags(first, env, valid)
    if needs_reset is None:
        if mask is not None:
            offered = _flags(mask, env, valid)
    else:
        is_terminal, waits = _flags(terminated, env, valid), _flags(needs_reset, env, valid)
        ended = is_terminal | _flags(truncated, env, valid)
        if SAME_STEP:
            if finals is not None:
                is_final = ended if mask is None else _flags(mask, env, ended)
            lacks_final = ended != is_final
            dropped = lacks_final & (is_terminal == 0)
        offered = valid & (waits == 0) & (dropped == 0)
        tl.debug_barrier()
        if SAME_STEP:
            waiting, started = tl.zeros_like(valid), ended | waits
        else:
            waiting = ended if NEXT_STEP else ended | waits
            started = waits & (waiting == 0)
        tl.store(needs_reset + env, waiting, valid)
        tl.store(first + env, started, valid)
    return offered, is_first, is_final, lacks_final, dropped


@triton.jit
def _next_frame(like, obs, next_obs, finals, place, standing, inside, is_final, lacks_final):
    """Load bits of `next_obs`. Where it lacks a final observation, `obs` at `standing` serves."""
    bits = tl.load(next_obs.to(like.dtype) + place, inside, other=0)
    if finals is not None:
        final = tl.load(finals.to(like.dtype) + place, inside & is_final[:, None], other=0)
        bits = tl.where(is_final[:, None], final, bits)
    own = tl.load(obs.to(like.dtype) + standing, inside & lacks_final[:, None], other=0)
    return tl.where(lacks_final[:, None], own, bits)


@triton.jit
def _copy(target, to, source, env, chosen, WIDTH: tl.constexpr, LANES: tl.constexpr):
    """Copy the chosen envs' rows, which must have the target's dtype or its bits, or be flags."""
    for start in range(0, WIDTH, LANES):
        lane = start + tl.arange(0, LANES)[None, :]
        inside = chosen[:, None] & (lane < WIDTH)
        values = tl.load(source + env[:, None] * WIDTH + lane, inside)
        if target.dtype.element_ty == tl.int1:
            values = values != 0
        tl.store(target + to[:, None] * WIDTH + lane, values, inside)


@triton.jit
def _keep(stores, obs, next_obs, env, valid, WIDTHS, LANES, FRAMES):
    """Make the observation that the envs show the recorder's."""
    tl.debug_barrier()
    for i in tl.static_range(len(WIDTHS)):
        target, source = obs[i].to(stores[i].dtype), next_obs[i].to(stores[i].dtype)
        _copy(target, env, source, env, valid, WIDTHS[i] * FRAMES[i], LANES[i])


@triton.jit(do_not_specialize=["num_envs", "steps", "window"])
def add_to_rollout(
    obs, action, next_obs, finals, reward, terminated, truncated, mask, first, needs_reset,
    cursors, faults, obs_stores, action_stores, next_stores, numbers, num_envs, steps, window,
    NEXT_STEP: tl.constexpr, SAME_STEP: tl.constexpr, ENVS: tl.constexpr,
    WIDTHS, LANES, FRAMES, RUNS, ACTION_WIDTHS, ACTION_LANES, NUMBER_WIDTHS, NUMBER_LANES,
):  # fmt: skip
    """`numbers` are the stores of the reward, both flags, the mask and `first`."""
    env = block_of(tl.program_id(0), ENVS)
    valid = env < num_envs
    held = tl.load(cursors + env, valid, other=0)
    offered, is_first, is_final, lacks_final, _ = _outcome(
        env, valid, finals[0], terminated, truncated, mask, first, needs_reset, NEXT_STEP, SAME_STEP
    )
    stores, row = valid & (held < steps), held * num_envs + env
    next_row = (held.to(tl.int32) % window).to(tl.int64) * num_envs + env
    for i in tl.static_range(len(WIDTHS)):
        _copy(obs_stores[i], row, obs[i].to(obs_stores[i].dtype), env, stores, WIDTHS[i], LANES[i])
        for start in range(0, WIDTHS[i], LANES[i]):
            lane = start + tl.arange(0, LANES[i])[None, :]
            inside, place = stores[:, None] & (lane < WIDTHS[i]), env[:, None] * WIDTHS[i] + lane
            bits = _next_frame(
                next_stores[i], obs[i], next_obs[i], finals[i], place, place, inside,
                is_final, lacks_final,
            )  # fmt: skip
            tl.store(next_stores[i] + next_row[:, None] * WIDTHS[i] + lane, bits, inside)
    for i in tl.static_range(len(ACTION_WIDTHS)):
        store = action_stores[i]
        _copy(store, row, action[i].to(store.dtype), env, stores, ACTION_WIDTHS[i], ACTION_LANES[i])
    _copy(numbers[1], row, terminated, env, stores, NUMBER_WIDTHS[1], NUMBER_LANES[1])
    _copy(numbers[2], row, truncated, env, stores, NUMBER_WIDTHS[2], NUMBER_LANES[2])

    is_transition = offered
    for which in range(NUMBER_WIDTHS[0]):
        number = tl.load(reward + env * NUMBER_WIDTHS[0] + which, valid, other=0).to(tl.float32)
        is_finite = tl.abs(number) <= _MAX_REWARD
        to = numbers[0] + row * NUMBER_WIDTHS[0] + which
        tl.store(to, tl.where(is_finite, number, 0), stores)
        is_transition &= is_finite
    tl.store(numbers[3] + row, is_transition, stores)
    if first is None:
        tl.store(numbers[4] + row, _UNKNOWN, stores)
    else:
        tl.store(numbers[4] + row, is_first.to(tl.int8), stores)
    report(faults, _BAD_REWARD, offered != is_transition)
    report(faults, _OVERFULL, (env == 0) & (held >= steps))
    tl.debug_barrier()
    tl.store(cursors + env, held + 1, stores)
    if needs_reset is not None:
        _keep(obs_stores, obs, next_obs, env, valid, WIDTHS, LANES, FRAMES)


@triton.jit
def _compare(
    store, obs, next_obs, finals, env, offered, compared, is_final, lacks_final, head, slots,
    WIDTH: tl.constexpr, LANES: tl.constexpr, FRAMES: tl.constexpr, RUN: tl.constexpr,
):  # fmt: skip
    """Flag the envs whose `obs` is not their newest stored one, and those whose stack is stuck."""
    differs = tl.zeros([env.shape[0], LANES], tl.int1)
    unshifted = differs
    for start in range(0, WIDTH, LANES):
        lane = start + tl.arange(0, LANES)[None, :]
        inside = offered[:, None] & (lane < WIDTH)
        for frame in range(FRAMES):
            place = in_stack(env, frame, lane, WIDTH, FRAMES, RUN)
            given = tl.load(obs.to(store.dtype) + place, inside, other=0)
            row = env * slots + back(head, FRAMES - 1 - frame, slots)
            is_compared = inside & compared[:, None]
            stored = tl.load(store + row[:, None] * WIDTH + lane, is_compared, other=0)
            differs |= is_compared & (given != stored)
            if FRAMES > 1:
                is_kept = inside & (frame > 0)
                moved = _next_frame(
                    store, obs, next_obs, finals, place - RUN, place, is_kept, is_final, lacks_final
                )
                unshifted |= is_kept & (given != moved)
    return tl.max(differs.to(tl.int32), 1) > 0, tl.max(unshifted.to(tl.int32), 1) > 0


@triton.jit
def _scatter(
    store, obs, next_obs, finals, env, stores, restarts, is_final, lacks_final, slot, slots,
    WIDTH: tl.constexpr, LANES: tl.constexpr, FRAMES: tl.constexpr, RUN: tl.constexpr,
):  # fmt: skip
    """Write the newest frame after `slot`. Where an episode starts, `obs` ends in that slot."""
    for start in range(0, WIDTH, LANES):
        lane = start + tl.arange(0, LANES)[None, :]
        starts, inside = restarts[:, None] & (lane < WIDTH), stores[:, None] & (lane < WIDTH)
        for frame in range(FRAMES):
            row = env * slots + back(slot, FRAMES - 1 - frame, slots)
            place = in_stack(env, frame, lane, WIDTH, FRAMES, RUN)
            given = tl.load(obs.to(store.dtype) + place, starts)
            tl.store(store + row[:, None] * WIDTH + lane, given, starts)
        newest = in_stack(env, FRAMES - 1, lane, WIDTH, FRAMES, RUN)
        bits = _next_frame(
            store, obs, next_obs, finals, newest, newest, inside, is_final, lacks_final
        )
        next_row = env * slots + back(slot, slots - 1, slots)
        tl.store(store + next_row[:, None] * WIDTH + lane, bits, inside)


@triton.jit(do_not_specialize=["num_envs", "capacity", "slots"])
def add_to_rings(
    obs, action, next_obs, finals, reward, terminated, truncated, mask, first, needs_reset,
    cursors, faults, obs_stores, action_stores, records,
    num_envs, capacity, slots, FIELDS: tl.constexpr, FIRST_REWARD: tl.constexpr,
    REWARDS: tl.constexpr, DEPTH: tl.constexpr,
    NEXT_STEP: tl.constexpr, SAME_STEP: tl.constexpr, ENVS: tl.constexpr,
    WIDTHS, LANES, FRAMES, RUNS, ACTION_WIDTHS, ACTION_LANES,
):  # fmt: skip
    env = block_of(tl.program_id(0), ENVS)
    valid, own = env < num_envs, cursors + env
    head = tl.load(own + HEAD * num_envs, valid, other=0)
    position = tl.load(own + NEXT * num_envs, valid, other=0)
    held = tl.load(own + HELD * num_envs, valid, other=0)
    used = tl.load(own + USED * num_envs, valid, other=0)
    is_open = tl.load(own + OPEN * num_envs, valid, other=0) != 0
    mismatches = tl.load(own + MISMATCHES * num_envs, valid, other=0)
    added = tl.load(own + ADDED * num_envs, valid, other=0)
    flags = tl.where(_flags(terminated, env, valid), TERMINATED, 0)
    flags += tl.where(_flags(truncated, env, valid), TRUNCATED, 0)
    offered, is_first, is_final, lacks_final, dropped = _outcome(
        env, valid, finals[0], terminated, truncated, mask, first, needs_reset, NEXT_STEP, SAME_STEP
    )

    finite, differs, unshifted = offered, tl.zeros_like(valid), tl.zeros_like(valid)
    for which in range(REWARDS):
        number = tl.load(reward + env * REWARDS + which, valid, other=0).to(tl.float32)
        finite &= tl.abs(number) <= _MAX_REWARD
    compared = is_open
    if needs_reset is not None:  # a raw step is compared, since the buffer may have been loaded
        is_first = tl.zeros_like(valid)
    elif first is not None:
        compared = tl.zeros_like(valid)
    for i in tl.static_range(len(WIDTHS)):
        is_new, is_stuck = _compare(
            obs_stores[i], obs[i], next_obs[i], finals[i], env, finite, compared, is_final,
            lacks_final, head, slots, WIDTHS[i], LANES[i], FRAMES[i], RUNS[i],
        )  # fmt: skip
        differs, unshifted = differs | is_new, unshifted | is_stuck
    is_counted = finite & (unshifted == 0) & is_open
    mismatches = tl.where(differs, mismatches + 1, 0)
    at_limit = is_counted & (mismatches >= _MISMATCH_LIMIT)
    stores = finite & (unshifted == 0) & (at_limit == 0)
    report(faults, _BAD_REWARD, offered != finite)
    report(faults, _BAD_STACK, unshifted)
    report(faults, _MISMATCH, at_limit)
    continues = stores & is_open & ((differs | is_first) == 0)
    slot = tl.where(continues, head, back(head, capacity, slots))  # which is `DEPTH` slots on
    new_slots = tl.where(continues, 1, DEPTH + 1)

    ring, kept = records + env * capacity * FIELDS, held
    for older in range(DEPTH + 1):  # drop those whose oldest frame is about to be overwritten
        is_held = stores & (held > older)
        oldest = tl.load(ring + back(position, held - older, capacity) * FIELDS + SLOT, is_held, 0)
        kept -= (is_held & (back(head, oldest, slots) + new_slots > capacity)).to(tl.int64)
    gone = tl.load(ring + back(position, kept + 1, capacity) * FIELDS + FLAGS, kept < held, 0)
    cut = tl.where(kept > 0, gone & CONTINUED, tl.where(continues, CONTINUED, 0))
    tl.store(own + CUT * num_envs, cut.to(tl.int64), kept < held)
    tl.debug_barrier()

    # An open episode's last step has no other flag. With one position, the new step replaces it.
    last = back(position, 1, capacity)
    is_flagged = (continues & (last != position)) | (dropped & is_open)
    tl.store(ring + last * FIELDS + FLAGS, tl.where(dropped, TRUNCATED, CONTINUED), is_flagged)
    record = ring + position * FIELDS
    tl.store(record + SLOT, slot, stores)
    tl.store(record + FLAGS, flags, stores)
    for which in range(REWARDS):
        number = tl.load(reward + env * REWARDS + which, valid, other=0).to(tl.float32)
        tl.store(record + FIRST_REWARD + which, number.to(tl.int32, bitcast=True), stores)
    tl.store(own + HEAD * num_envs, back(slot, slots - 1, slots), stores)
    tl.store(own + NEXT * num_envs, back(position, capacity - 1, capacity), stores)
    tl.store(own + HELD * num_envs, tl.minimum(kept + 1, capacity), stores)
    tl.store(own + USED * num_envs, tl.minimum(used + new_slots, slots), stores)
    tl.store(own + OPEN * num_envs, (stores & (flags == 0)).to(tl.int64), offered | dropped)
    tl.store(own + MISMATCHES * num_envs, tl.where(at_limit, 0, mismatches), is_counted)
    tl.store(own + ADDED * num_envs, added + 1, stores)

    for i in tl.static_range(len(WIDTHS)):
        _scatter(
            obs_stores[i], obs[i], next_obs[i], finals[i], env, stores, stores != continues,
            is_final, lacks_final, slot, slots, WIDTHS[i], LANES[i], FRAMES[i], RUNS[i],
        )  # fmt: skip
    for i in tl.static_range(len(ACTION_WIDTHS)):
        store, row = action_stores[i], env * capacity + position
        _copy(store, row, action[i].to(store.dtype), env, stores, ACTION_WIDTHS[i], ACTION_LANES[i])
    if needs_reset is not None:
        _keep(obs_stores, obs, next_obs, env, valid, WIDTHS, LANES, FRAMES)
