"""Adding to replay on a GPU: one launch, two for each leaf of `obs`, one per action leaf."""

# mypy: allow-untyped-defs

from functools import partial

import triton
import triton.language as tl

from vecprep._ops import ring as at
from vecprep._ops.ring import Ring, StepBits
from vecprep._ops.torch import writing as reference
from vecprep._ops.triton.launch import Launcher, trusted
from vecprep._ops.triton.ring import back, block_of, tile
from vecprep._ops.triton.trials import try_write
from vecprep._persistence.interrupts import run_or_repair

SLOT, FLAGS, TERMINATED, TRUNCATED, CONTINUED = map(
    tl.constexpr, (at.SLOT, at.FLAGS, at.TERMINATED, at.TRUNCATED, at.CONTINUED)
)
HEAD, NEXT, HELD, USED, OPEN, MISMATCHES, LEFT_OUT, ADDED = map(tl.constexpr, range(at.CURSORS))
OBS_ROW, NEXT_ROW, ACTION_ROW, DIFFERS, UNSHIFTED, HELD_SO_FAR = map(
    tl.constexpr, range(at.SCRATCH_ROWS)
)
_MISMATCH_LIMIT, _MAX_REWARD = tl.constexpr(at.MISMATCH_LIMIT), tl.constexpr(at.MAX_REWARD)

_ENVS = 128  # in one program


def write(ring: Ring, step: StepBits) -> None:
    """Store the transition of each env in the mask, and drop those that it overwrites."""
    cursors, records, scratch, slots, observations, actions, frames = ring
    shapes = [(store.dtype, store.shape[1]) for store in observations + actions]
    variant = *shapes, *frames, step.reward.dtype, step.mask is None, step.first is None
    trial = partial(try_write, write, ring, step)
    if not trusted("adding to a replay buffer", cursors.device, variant, trial):
        reference.write(ring, step)
        return

    num_envs, capacity, fields = records.shape
    batches = step.obs, step.next_obs, step.action
    obs, next_obs, action = ([x.contiguous() for x in batch] for batch in batches)
    given = step.reward, step.terminated, step.truncated, step.mask, step.first
    per_env = [None if x is None else x.contiguous() for x in given]
    for leaf, store in enumerate(observations):
        rows, lanes = tile(store)
        if store.shape[1] >= rows * lanes:  # a program compares whole rows, so give it only one
            rows, lanes = 1, rows * lanes
        fixed = num_envs, slots, store.shape[1], frames[leaf], step.first is None, leaf == 0
        compare = Launcher(_compare, -(-num_envs // rows), (*fixed, rows, lanes))
        compare(scratch, cursors, store, obs[leaf], next_obs[leaf])

    def scatter() -> None:
        leaves = zip(observations, obs, next_obs, frames, strict=True)
        others = ((store, None, x, 1) for store, x in zip(actions, action, strict=True))
        for store, old, new, count in (*leaves, *others):
            (rows, lanes), width = tile(store), store.shape[1]
            programs = -(-num_envs // rows) * -(-width // lanes)
            fixed = num_envs, slots, width, count, rows, lanes
            Launcher(_scatter, programs, fixed)(scratch, store, old, new)

    def place_and_scatter() -> None:
        fixed = num_envs, capacity, slots, fields, *at.reward_fields(fields), _ENVS
        Launcher(_place, -(-num_envs // _ENVS), fixed)(scratch, cursors, records, *per_env)
        scatter()

    run_or_repair(place_and_scatter, scatter)  # scatter writes nothing unless the step was placed


@triton.jit(do_not_specialize=["num_envs", "slots"])
def _compare(
    scratch, cursors, store, obs, next_obs, num_envs, slots, width,
    FRAMES: tl.constexpr, WITH_NEWEST: tl.constexpr, CLEARS: tl.constexpr,
    ROWS: tl.constexpr, LANES: tl.constexpr,
):  # fmt: skip
    """Flag the envs whose `obs` is not their newest stored one, or whose stack has not shifted."""
    env = block_of(tl.program_id(0), ROWS)
    valid = env < num_envs
    head = tl.load(cursors + HEAD * num_envs + env, valid, other=0)
    differs, unshifted = tl.zeros([ROWS, LANES], tl.int1), tl.zeros([ROWS, LANES], tl.int1)
    if WITH_NEWEST or FRAMES > 1:
        for start in range(0, width, LANES):
            lane = start + tl.arange(0, LANES)[None, :]
            inside = valid[:, None] & (lane < width)
            for frame in tl.static_range(FRAMES):
                place = (env * FRAMES + frame)[:, None] * width + lane
                given = tl.load(obs + place, inside, other=0)
                if WITH_NEWEST:
                    row = env * slots + back(head, FRAMES - 1 - frame, slots)
                    stored = tl.load(store + row[:, None] * width + lane, inside, other=0)
                    differs |= given != stored
                if frame > 0:
                    unshifted |= given != tl.load(next_obs + place - width, inside, other=0)
    is_new, is_unshifted = tl.max(differs.to(tl.int32), 1), tl.max(unshifted.to(tl.int32), 1)
    own = scratch + env
    tl.store(own + DIFFERS * num_envs, is_new, valid if CLEARS else valid & (is_new > 0))
    tl.store(
        own + UNSHIFTED * num_envs, is_unshifted, valid if CLEARS else valid & (is_unshifted > 0)
    )
    if CLEARS:
        for row in tl.static_range(DIFFERS):
            tl.store(own + row * num_envs, -1, valid)


@triton.jit(
    do_not_specialize=["num_envs", "capacity", "slots", "fields", "first_reward", "rewards"]
)
def _place(
    scratch, cursors, records, reward, terminated, truncated, mask, first,
    num_envs, capacity, slots, fields, first_reward, rewards, ENVS: tl.constexpr,
):  # fmt: skip
    """Write the records, advance the cursors, and leave the rows to scatter to in `scratch`."""
    env = block_of(tl.program_id(0), ENVS)
    valid, own, depth = env < num_envs, cursors + env, slots - capacity
    head = tl.load(own + HEAD * num_envs, valid, other=0)
    position = tl.load(own + NEXT * num_envs, valid, other=0)
    held = tl.load(own + HELD * num_envs, valid, other=0)
    used = tl.load(own + USED * num_envs, valid, other=0)
    is_open = tl.load(own + OPEN * num_envs, valid, other=0) != 0
    mismatches = tl.load(own + MISMATCHES * num_envs, valid, other=0)
    left_out = tl.load(own + LEFT_OUT * num_envs, valid, other=0)
    added = tl.load(own + ADDED * num_envs, valid, other=0)
    flags = tl.where(tl.load(terminated + env, valid, other=0) != 0, TERMINATED, 0)
    flags += tl.where(tl.load(truncated + env, valid, other=0) != 0, TRUNCATED, 0)

    offered = valid
    if mask is not None:
        offered &= tl.load(mask + env, valid, other=0) != 0
    stores = offered & (tl.load(scratch + UNSHIFTED * num_envs + env, valid, other=0) <= 0)
    for which in range(rewards):
        number = tl.load(reward + env * rewards + which, valid, other=0).to(tl.float32)
        stores &= tl.abs(number) <= _MAX_REWARD
    if first is None:
        continues = stores & is_open
        continues &= tl.load(scratch + DIFFERS * num_envs + env, valid, other=0) <= 0
        counts = stores & is_open & (mismatches < _MISMATCH_LIMIT)
        mismatches = tl.where(counts, tl.where(continues, 0, mismatches + 1), mismatches)
    else:
        continues = stores & is_open & (tl.load(first + env, valid, other=0) == 0)
    slot = tl.where(continues, head, back(head, capacity, slots))  # which is `depth` slots on
    next_slot, new_slots = back(slot, slots - 1, slots), tl.where(continues, 1, depth + 1)

    ring, kept = records + env * capacity * fields, held
    for older in range(depth + 1):  # drop those whose oldest frame is about to be overwritten
        is_held = stores & (held > older)
        oldest = tl.load(ring + back(position, held - older, capacity) * fields + SLOT, is_held, 0)
        kept -= (is_held & (back(head, oldest, slots) + new_slots > capacity)).to(tl.int64)
    tl.debug_barrier()

    # An open episode's last step has no other flag. With one position, the new step replaces it.
    last = back(position, 1, capacity)
    tl.store(ring + last * fields + FLAGS, CONTINUED, continues & (last != position))
    record = ring + position * fields
    tl.store(record + SLOT, slot, stores)
    tl.store(record + FLAGS, flags, stores)
    for which in range(rewards):
        number = tl.load(reward + env * rewards + which, valid, other=0).to(tl.float32)
        tl.store(record + first_reward + which, number.to(tl.int32, bitcast=True), stores)
    tl.store(scratch + OBS_ROW * num_envs + env, env * slots + slot, stores != continues)
    tl.store(scratch + NEXT_ROW * num_envs + env, env * slots + next_slot, stores)
    tl.store(scratch + ACTION_ROW * num_envs + env, env * capacity + position, stores)
    tl.store(own + HEAD * num_envs, next_slot, stores)
    tl.store(own + NEXT * num_envs, back(position, capacity - 1, capacity), stores)
    tl.store(own + HELD * num_envs, tl.minimum(kept + 1, capacity), stores)
    tl.store(own + USED * num_envs, tl.minimum(used + new_slots, slots), stores)
    tl.store(own + OPEN * num_envs, (stores & (flags == 0)).to(tl.int64), offered)
    tl.store(own + MISMATCHES * num_envs, mismatches, stores)
    tl.store(own + LEFT_OUT * num_envs, left_out + 1, offered != stores)
    tl.store(own + ADDED * num_envs, added + 1, stores)


@triton.jit(do_not_specialize=["num_envs", "slots"])
def _scatter(
    scratch, store, obs, newest, num_envs, slots, width,
    FRAMES: tl.constexpr, ROWS: tl.constexpr, LANES: tl.constexpr,
):  # fmt: skip
    """Write an action, or the newest frame and, where an episode starts, all those of `obs`."""
    across = tl.cdiv(width, LANES)
    env = block_of(tl.program_id(0) // across, ROWS)
    lane = (tl.program_id(0) % across * LANES + tl.arange(0, LANES))[None, :]
    valid = env < num_envs
    if obs is None:
        row = tl.load(scratch + ACTION_ROW * num_envs + env, valid, other=-1)
    else:
        row = tl.load(scratch + NEXT_ROW * num_envs + env, valid, other=-1)
        start = tl.load(scratch + OBS_ROW * num_envs + env, valid, other=-1)
        starts = (start >= 0)[:, None] & (lane < width)
        for frame in tl.static_range(FRAMES):
            to = env * slots + back(start - env * slots, FRAMES - 1 - frame, slots)
            given = tl.load(obs + (env * FRAMES + frame)[:, None] * width + lane, starts)
            tl.store(store + to[:, None] * width + lane, given, starts)
    writes = (row >= 0)[:, None] & (lane < width)
    bits = tl.load(newest + (env * FRAMES + FRAMES - 1)[:, None] * width + lane, writes)
    tl.store(store + row[:, None] * width + lane, bits, writes)
