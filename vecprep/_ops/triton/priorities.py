"""Priorities on a GPU. Many programs write masses, and then a single one recomputes the sums."""

# mypy: allow-untyped-defs

import triton
import triton.language as tl

from vecprep._ops import faults, sum_tree
from vecprep._ops import ring as at
from vecprep._ops.triton.device_faults import report
from vecprep._ops.triton.launch import Launcher
from vecprep._ops.triton.ring import back, block_of
from vecprep._ops.triton.splitmix import STEP, mix
from vecprep._persistence.interrupts import run_atomically

ADDED, HELD, NEXT, SLOT = map(tl.constexpr, (at.ADDED, at.HELD, at.NEXT, at.SLOT))
_BAD_PRIORITY, _BAD_INDEX = map(tl.constexpr, (faults.BAD_PRIORITY, faults.BAD_INDEX))
_FAN, _STRIDE = tl.constexpr(sum_tree.FAN), tl.constexpr(sum_tree.LEVEL_STRIDE)
_LEAST, _MOST = tl.constexpr(sum_tree.LEAST_MASS), tl.constexpr(sum_tree.MOST_MASS)
_SPARE_BITS = tl.constexpr(64 - sum_tree.FRACTION_BITS)
_UNIT = tl.constexpr(2.0**-sum_tree.FRACTION_BITS)
_SKIPPED = tl.constexpr(-1)  # kernels list the entries that they wrote, and this for none
_ENVS, _UPDATES, _LATER, _NODES = 128, 32, 128, 1024  # in a program at a time
_SIZES = ["count", "num_envs", "capacity", "levels", "first", "ages"]


def admission(state):
    """Return the commit that gives new transitions the largest mass, and dropped ones none."""
    tree, (num_envs, capacity, _) = state.tree, state.records.shape
    ages = state.slots - capacity + 2
    fixed = *tree[:3], state.cursors, tree.first_mass, tree.first, num_envs, capacity, ages, _ENVS
    admit, add_up = Launcher(_admit, -(-num_envs // _ENVS), fixed), _adder(tree, ages * num_envs)

    def commit():
        admit(entries := state.cursors.new_empty(ages * num_envs))
        add_up(entries, None)

    return commit


def updater(state, count):
    """Return a function that sets the masses of `count` transitions, if those are held."""
    tree = state.tree
    memory = tree.sums, state.cursors, state.faults.counts
    sizes = count, tree.first, *state.records.shape[:2], _UPDATES, _LATER
    fixed = *memory, tree.alpha, tree.epsilon, *sizes
    set_masses = Launcher(_update, -(-count // _UPDATES), fixed)
    add_up = _adder(tree, count)

    def update(index, priorities):
        written = state.cursors.new_empty(count), tree.sums.new_empty(count)
        run_atomically(lambda: (set_masses(*written, index, priorities), add_up(*written)))

    return update


def refresher(state):
    """Return the launcher of `_refresh`, which takes its first two arguments."""
    tree, length, crosses = state.starts
    memory = tree.admitted, state.cursors, state.records
    sizes = tree.levels, tree.first, *state.records.shape, state.slots, length, int(crosses)
    return Launcher(_refresh, 1, (*memory, *sizes, _NODES // 2), warps=16)


def _adder(tree, count):
    return Launcher(_add_up, min(count, 1), (*tree[:2], count, tree.levels, _NODES), warps=16)


@triton.jit(do_not_specialize=_SIZES)
def _admit(
    entries, sums, largest, admitted, cursors, first_mass, first, num_envs, capacity, ages,
    ENVS: tl.constexpr,
):  # fmt: skip
    """Set each env's newest mass, zero those just past its oldest, and list all these entries."""
    env = block_of(tl.program_id(0), ENVS)
    valid = env < num_envs
    position = tl.load(cursors + NEXT * num_envs + env, valid, other=0)
    held = tl.load(cursors + HELD * num_envs + env, valid, other=0)
    added = tl.load(cursors + ADDED * num_envs + env, valid, other=0)
    is_new = tl.load(admitted + env, valid, other=0) != added
    tl.debug_barrier()
    start, most = first + env * capacity, tl.load(largest)
    newest = start + back(position, 1, capacity)
    tl.store(sums + newest, tl.where(most > 0, most, first_mass), is_new)
    tl.store(entries + env, newest, valid)
    tl.store(admitted + env, added, valid)
    for beyond in range(1, ages):
        is_gone = valid & (held + beyond <= capacity)
        entry = start + back(position, held + beyond, capacity)
        tl.store(sums + entry, 0.0, is_gone)
        tl.store(entries + beyond * num_envs + env, tl.where(is_gone, entry, _SKIPPED), valid)


@triton.jit(do_not_specialize=[*_SIZES, "fields", "slots", "length", "crosses"])
def _refresh(
    sums, masses, admitted, cursors, records, levels, first, num_envs, capacity, fields, slots,
    length, crosses, BLOCK: tl.constexpr,
):  # fmt: skip
    """Set the rows of `sum_tree.stale_ages` in a tree of starts, and then each level above them."""
    added = tl.zeros([], tl.int64)
    for start in range(0, num_envs, BLOCK):
        each = start + tl.arange(0, BLOCK)
        now = tl.load(cursors + ADDED * num_envs + each, each < num_envs, other=0)
        added = tl.maximum(added, tl.max(now - tl.load(admitted + each, each < num_envs, 0), 0))
        tl.debug_barrier()
        tl.store(admitted + each, now, each < num_envs)
    count = tl.minimum(tl.minimum(added, capacity) * (slots - capacity + 2), capacity)
    recent = tl.where(count < capacity, added, capacity)
    for level in range(levels):
        for block in range(tl.cdiv(count * num_envs, BLOCK)):
            place = tl.arange(0, BLOCK).to(tl.int64) + block * BLOCK
            valid, env, step = place < count * num_envs, place // count, place % count
            held = tl.load(cursors + HELD * num_envs + env, valid, other=0)
            age = tl.where(step < recent, length - 1 + step, held + step - recent) % capacity + 1
            position = back(tl.load(cursors + NEXT * num_envs + env, valid, other=0), age, capacity)
            entry = first + env * capacity + position
            if level == 0:
                fits = valid & (length <= age) & (age <= held)
                ring = records + env * capacity * fields + SLOT
                last = ring + back(position, capacity + 1 - length, capacity) * fields
                slot = tl.load(ring + position * fields, fits, other=0)
                span = back(tl.load(last, fits, other=0), slot, slots)
                fits &= (span + 1 - length) * (1 - crosses) == 0
                mass = fits.to(tl.float32) if masses is None else tl.load(masses + entry, fits, 0)
                tl.store(sums + entry, mass, valid)
            else:
                _sum_above(sums, entry, level, valid)
            tl.debug_barrier()


@triton.jit
def pick_by_mass(
    draw, valid, index, masses, sums, cursors, levels, first, num_envs, capacity
):  # fmt: skip
    """Return the env and position that each draw falls on, and store its index and mass."""
    lane, node = tl.arange(0, _FAN)[None, :], tl.zeros_like(draw)
    for _ in range(levels):
        bits = mix(draw.to(tl.uint64) * STEP) >> _SPARE_BITS
        fraction = (bits.to(tl.int32).to(tl.float32) + 0.5) * _UNIT
        entries = tl.load(sums + node[:, None] * _FAN + lane)
        target = fraction * tl.sum(entries, 1)
        fit = (entries > 0) & (tl.cumsum(entries, 1) - entries <= target[:, None])
        node = node * _FAN + tl.max(tl.where(fit, lane, 0), 1) + 1
        draw += _STRIDE
    row = node - 1 - first
    env = row // capacity
    newer = back(tl.load(cursors + NEXT * num_envs + env), row - env * capacity + 1, capacity)
    serial = tl.load(cursors + ADDED * num_envs + env) - 1 - newer
    tl.store(index, serial * num_envs + env, valid)
    tl.store(masses, tl.load(sums + node - 1), valid)
    return env, row - env * capacity


@triton.jit(do_not_specialize=_SIZES)
def _update(
    entries, masses, index, priorities, sums, cursors, faults, alpha, epsilon,
    count, first, num_envs, capacity, BLOCK: tl.constexpr, LATER: tl.constexpr,
):  # fmt: skip
    """Write each mass that no later one replaces, so that no two programs write the same."""
    place = block_of(tl.program_id(0), BLOCK)
    valid = place < count
    own = tl.load(index + place, valid, other=0)
    size = tl.abs(tl.load(priorities + place, valid, other=0).to(tl.float64))
    serial = tl.maximum(own, 0) // num_envs
    env = tl.maximum(own, 0) - serial * num_envs
    age = tl.load(cursors + ADDED * num_envs + env) - serial
    is_finite, is_foreign = size < float("inf"), (own < 0) | (age < 1)
    counts = valid & is_finite & (own >= 0) & (age >= 1)
    counts &= age <= tl.load(cursors + HELD * num_envs + env)
    entry = first + env * capacity + back(tl.load(cursors + NEXT * num_envs + env), age, capacity)
    mass = tl.where(alpha == 0, 1, tl.exp(alpha * tl.log(size + epsilon))).to(tl.float32)
    mass = tl.minimum(tl.maximum(mass, _LEAST), _MOST)

    repeats = tl.zeros([BLOCK, LATER], tl.int1)
    for start in range(tl.program_id(0) * BLOCK, count, LATER):
        later = (start + tl.arange(0, LATER))[None, :]
        other = tl.load(index + later, later < count, other=-1)
        its_size = tl.abs(tl.load(priorities + later, later < count, other=0).to(tl.float64))
        repeats |= (other == own[:, None]) & (later > place[:, None]) & (its_size < float("inf"))
    is_last = counts & (tl.max(repeats.to(tl.int32), 1) == 0)
    has_mass = tl.load(sums + entry, is_last, other=0) > 0
    tl.debug_barrier()
    tl.store(sums + entry, mass, has_mass)
    report(faults, _BAD_PRIORITY, valid & (is_finite == 0))
    report(faults, _BAD_INDEX, valid & is_finite & is_foreign)
    tl.store(entries + place, tl.where(counts, entry, _SKIPPED), valid)
    tl.store(masses + place, tl.where(counts, mass, 0.0), valid)


@triton.jit(do_not_specialize=_SIZES)
def _add_up(entries, masses, sums, largest, count, levels, BLOCK: tl.constexpr):
    """Recompute the sums above the listed entries. After an update, keep its largest mass."""
    if masses is not None:
        most = tl.load(largest)
        for start in range(0, count, BLOCK):
            at = start + tl.arange(0, BLOCK)
            most = tl.maximum(most, tl.max(tl.load(masses + at, at < count, other=0), 0))
        tl.debug_barrier()
        tl.store(largest, most)
    for level in range(1, levels):
        for start in range(0, count, BLOCK):
            place = start + tl.arange(0, BLOCK)
            entry = tl.load(entries + place, place < count, other=-1)
            _sum_above(sums, entry, level, entry >= 0)
            tl.debug_barrier()


@triton.jit
def _sum_above(sums, entry, level, valid):
    """Recompute the sums that lie `level` levels above some entries."""
    for _ in range(level):
        entry = entry // _FAN - 1
    node = sums + (entry[:, None] + 1) * _FAN + tl.arange(0, _FAN)[None, :]
    total = tl.sum(tl.load(node, valid[:, None], other=0).to(tl.float64), 1)
    tl.store(sums + entry, total.to(tl.float32), valid)
