"""Writing a step on a GPU: a launch to place it, two for each leaf of `obs`, one for an action."""

# mypy: allow-untyped-defs

import triton
import triton.language as tl
from torch import Tensor

from vecprep._ops import ring as at
from vecprep._ops.ring import Ring, Step
from vecprep._ops.torch import replay as reference
from vecprep._ops.triton import ring_trials
from vecprep._ops.triton.launch import launch, trusted
from vecprep._persistence.interrupts import run_atomically

SLOT, FLAGS, TERMINATED, TRUNCATED, CONTINUED = map(
    tl.constexpr, (at.SLOT, at.FLAGS, at.TERMINATED, at.TRUNCATED, at.CONTINUED)
)
HEAD, NEXT, HELD, USED, OPEN, MISMATCHES, LEFT_OUT, ADDED = map(tl.constexpr, range(at.CURSORS))
OBS_ROW, NEXT_ROW, ACTION_ROW, DIFFERS, UNSHIFTED, ENDS = map(tl.constexpr, range(at.NOTES))
_MISMATCH_LIMIT, _MAX_REWARD = tl.constexpr(at.MISMATCH_LIMIT), tl.constexpr(at.MAX_REWARD)

_TILE_BYTES, _MOST_LANES, _ENVS = 4096, 1024, 128


def tile(store: Tensor) -> tuple[int, int]:
    """Give the rows and the elements of each that a program moves at a time."""
    lanes = min(1 << (max(store.shape[1], 1) - 1).bit_length(), _MOST_LANES)
    return min(max(_TILE_BYTES // (lanes * store.itemsize), 1), _ENVS), lanes


def write(ring: Ring, step: Step) -> int:
    """See the contract."""

    def trial() -> list[Tensor]:
        small = ring_trials.filled_ring(ring)
        for time in (ring_trials.CAPACITY + 2, 0):
            write(small, ring_trials.small_step(small, time, step))
        return [x.long() for x in (*small[:2], *small.observations, *small.actions)]

    cursors, records, notes, slots, observations, actions, frames = ring
    shapes = [(store.dtype, store.shape[1]) for store in observations + actions]
    variant = *shapes, *frames, step.reward.dtype, step.mask is None, step.first is None
    if not trusted("adding to a replay buffer", cursors.device, variant, trial):
        return reference.write(ring, step)

    num_envs, capacity, fields = records.shape
    batches = step.obs, step.next_obs, step.action
    olds, news, moves = ([x.contiguous() for x in batch] for batch in batches)
    given = step.reward, step.terminated, step.truncated, step.mask, step.first
    numbers = [None if x is None else x.contiguous() for x in given]
    for leaf, store in enumerate(observations):
        rows, lanes = tile(store)
        if store.shape[1] >= rows * lanes:  # a program reads whole rows, so let there be many
            rows, lanes = 1, rows * lanes
        launch(
            _compare, (-(-num_envs // rows),), notes, cursors, store, olds[leaf], news[leaf],
            num_envs, slots, store.shape[1], frames[leaf], step.first is None, leaf == 0,
            rows, lanes,
        )  # fmt: skip

    def scatter() -> None:
        leaves = zip(observations, olds, news, frames, strict=True)
        others = ((store, None, move, 1) for store, move in zip(actions, moves, strict=True))
        for store, old, new, count in (*leaves, *others):
            (rows, lanes), width = tile(store), store.shape[1]
            launch(
                _scatter, (-(-num_envs // rows) * -(-width // lanes),), notes, store, old, new,
                num_envs, slots, width, count, rows, lanes,
            )  # fmt: skip

    try:
        launch(
            _place, (-(-num_envs // _ENVS),), notes, cursors, records, *numbers,
            num_envs, capacity, slots, fields, *at.reward_fields(fields), _ENVS,
        )  # fmt: skip
        scatter()
    except BaseException:  # no row is noted unless the step was placed
        run_atomically(scatter)
        raise
    return at.STORED


@triton.jit
def back(index, distance, size):
    """Go back in a ring, by at most its size."""
    return tl.where(index >= distance, index - distance, index - distance + size)


@triton.jit
def block_of(program, SIZE: tl.constexpr):
    """Give a program's share of a range, in int64."""
    return program.to(tl.int64) * SIZE + tl.arange(0, SIZE)


@triton.jit(do_not_specialize=["num_envs", "slots"])
def _compare(
    notes, cursors, store, obs, next_obs, num_envs, slots, width,
    FRAMES: tl.constexpr, WITH_NEWEST: tl.constexpr, CLEARS: tl.constexpr,
    ROWS: tl.constexpr, LANES: tl.constexpr,
):  # fmt: skip
    """Note where a leaf of `obs` is not the env's newest, and where its stack has not moved on."""
    env = block_of(tl.program_id(0), ROWS)
    real = env < num_envs
    head = tl.load(cursors + HEAD * num_envs + env, real, other=0)
    differs, unshifted = tl.zeros([ROWS, LANES], tl.int1), tl.zeros([ROWS, LANES], tl.int1)
    if WITH_NEWEST or FRAMES > 1:
        for start in range(0, width, LANES):
            lane = start + tl.arange(0, LANES)[None, :]
            inside = real[:, None] & (lane < width)
            for frame in tl.static_range(FRAMES):
                place = (env * FRAMES + frame)[:, None] * width + lane
                given = tl.load(obs + place, inside, other=0)
                if WITH_NEWEST:
                    row = env * slots + back(head, FRAMES - 1 - frame, slots)
                    stored = tl.load(store + row[:, None] * width + lane, inside, other=0)
                    differs |= given != stored
                if frame > 0:
                    unshifted |= given != tl.load(next_obs + place - width, inside, other=0)
    is_new, is_stuck = tl.max(differs.to(tl.int32), 1), tl.max(unshifted.to(tl.int32), 1)
    own = notes + env
    tl.store(own + DIFFERS * num_envs, is_new, real if CLEARS else real & (is_new > 0))
    tl.store(own + UNSHIFTED * num_envs, is_stuck, real if CLEARS else real & (is_stuck > 0))
    if CLEARS:
        for note in tl.static_range(DIFFERS):
            tl.store(own + note * num_envs, -1, real)


@triton.jit(
    do_not_specialize=["num_envs", "capacity", "slots", "fields", "first_reward", "rewards"]
)
def _place(
    notes, cursors, records, reward, terminated, truncated, mask, first,
    num_envs, capacity, slots, fields, first_reward, rewards, ENVS: tl.constexpr,
):  # fmt: skip
    """Write the records, move the cursors, and note the rows that the rest of the step takes."""
    env = block_of(tl.program_id(0), ENVS)
    real, own, depth = env < num_envs, cursors + env, slots - capacity
    head = tl.load(own + HEAD * num_envs, real, other=0)
    position = tl.load(own + NEXT * num_envs, real, other=0)
    held = tl.load(own + HELD * num_envs, real, other=0)
    used = tl.load(own + USED * num_envs, real, other=0)
    is_open = tl.load(own + OPEN * num_envs, real, other=0) != 0
    mismatches = tl.load(own + MISMATCHES * num_envs, real, other=0)
    left_out = tl.load(own + LEFT_OUT * num_envs, real, other=0)
    added = tl.load(own + ADDED * num_envs, real, other=0)
    flags = tl.where(tl.load(terminated + env, real, other=0) != 0, TERMINATED, 0)
    flags += tl.where(tl.load(truncated + env, real, other=0) != 0, TRUNCATED, 0)

    offered = real
    if mask is not None:
        offered &= tl.load(mask + env, real, other=0) != 0
    stores = offered & (tl.load(notes + UNSHIFTED * num_envs + env, real, other=0) <= 0)
    for which in range(rewards):
        number = tl.load(reward + env * rewards + which, real, other=0).to(tl.float32)
        stores &= tl.abs(number) <= _MAX_REWARD
    if first is None:
        continues = stores & is_open
        continues &= tl.load(notes + DIFFERS * num_envs + env, real, other=0) <= 0
        counts = stores & is_open & (mismatches < _MISMATCH_LIMIT)
        mismatches = tl.where(counts, tl.where(continues, 0, mismatches + 1), mismatches)
    else:
        continues = stores & is_open & (tl.load(first + env, real, other=0) == 0)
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
        number = tl.load(reward + env * rewards + which, real, other=0).to(tl.float32)
        tl.store(record + first_reward + which, number.to(tl.int32, bitcast=True), stores)
    tl.store(notes + OBS_ROW * num_envs + env, env * slots + slot, stores != continues)
    tl.store(notes + NEXT_ROW * num_envs + env, env * slots + next_slot, stores)
    tl.store(notes + ACTION_ROW * num_envs + env, env * capacity + position, stores)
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
    notes, store, obs, newest, num_envs, slots, width,
    FRAMES: tl.constexpr, ROWS: tl.constexpr, LANES: tl.constexpr,
):  # fmt: skip
    """Write an action, or the newest frame and, where an episode starts, all those of `obs`."""
    across = tl.cdiv(width, LANES)
    env = block_of(tl.program_id(0) // across, ROWS)
    lane = (tl.program_id(0) % across * LANES + tl.arange(0, LANES))[None, :]
    real = env < num_envs
    if obs is None:
        row = tl.load(notes + ACTION_ROW * num_envs + env, real, other=-1)
    else:
        row = tl.load(notes + NEXT_ROW * num_envs + env, real, other=-1)
        start = tl.load(notes + OBS_ROW * num_envs + env, real, other=-1)
        starts = (start >= 0)[:, None] & (lane < width)
        for frame in tl.static_range(FRAMES):
            to = env * slots + back(start - env * slots, FRAMES - 1 - frame, slots)
            given = tl.load(obs + (env * FRAMES + frame)[:, None] * width + lane, starts)
            tl.store(store + to[:, None] * width + lane, given, starts)
    writes = (row >= 0)[:, None] & (lane < width)
    bits = tl.load(newest + (env * FRAMES + FRAMES - 1)[:, None] * width + lane, writes)
    tl.store(store + row[:, None] * width + lane, bits, writes)
