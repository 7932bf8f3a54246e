"""Priorities on a GPU. Many programs write masses, and then a single one recomputes the sums."""

# mypy: allow-untyped-defs

from functools import partial

import triton
import triton.language as tl
from torch import Tensor

from vecprep._ops import ring as at
from vecprep._ops import sum_tree
from vecprep._ops.ring import Ring
from vecprep._ops.sum_tree import SumTree
from vecprep._ops.torch import priorities as reference
from vecprep._ops.triton.launch import Launcher, trusted
from vecprep._ops.triton.ring import back, block_of
from vecprep._ops.triton.splitmix import STEP, mix
from vecprep._ops.triton.trials import try_admit, try_pick_by_mass, try_update
from vecprep._persistence.interrupts import run_atomically

ADDED, HELD, NEXT = map(tl.constexpr, (at.ADDED, at.HELD, at.NEXT))
_FAN, _STRIDE = tl.constexpr(sum_tree.FAN), tl.constexpr(sum_tree.LEVEL_STRIDE)
_LEAST, _MOST = tl.constexpr(sum_tree.LEAST_MASS), tl.constexpr(sum_tree.MOST_MASS)
_SPARE_BITS = tl.constexpr(64 - sum_tree.FRACTION_BITS)
_UNIT = tl.constexpr(2.0**-sum_tree.FRACTION_BITS)
# Kernels list the entries that they wrote. These mark an update that wrote none, and why.
_SKIPPED, _NOT_FINITE, _FOREIGN = map(tl.constexpr, (-1, -2, -3))
_ENVS, _DRAWS, _UPDATES, _LATER, _NODES = 128, 32, 32, 128, 1024  # in a program at a time
_SIZES = ["count", "num_envs", "capacity", "levels", "first", "ages"]


def admit(tree: SumTree, ring: Ring) -> None:
    """Give the newest transitions the largest mass, and dropped ones none. Safe to repeat."""
    trial = partial(try_admit, admit, tree, ring)
    if not trusted("new priorities", tree.sums.device, None, trial):
        reference.admit(tree, ring)
        return
    num_envs, capacity, _ = ring.records.shape
    ages = ring.slots - capacity + 2
    entries = ring.cursors.new_empty(ages * num_envs)
    fixed = tree.first_mass, tree.first, num_envs, capacity, ages, _ENVS
    launch = Launcher(_admit, -(-num_envs // _ENVS), fixed)
    launch(entries, tree.sums, tree.largest, tree.admitted, ring.cursors)
    _add_up_above(tree, entries, None)


def pick(
    tree: SumTree, ring: Ring, counter: Tensor, count: int, beta: float | Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Draw by mass, and advance `counter`. Return rows, indices and importance weights."""
    trial = partial(try_pick_by_mass, pick, tree, ring)
    if not trusted("drawing by priority", counter.device, None, trial):
        return reference.pick(tree, ring, counter, count, beta)
    rows, index = counter.new_empty(count), counter.new_empty(count)
    masses = tree.sums.new_empty(count)
    fixed = count, tree.levels, tree.first, *ring.records.shape[:2], _DRAWS
    launch = Launcher(_pick, -(-count // _DRAWS), fixed)
    launch(rows, index, masses, tree.sums, ring.cursors, counter)
    counter += count
    return rows, index, reference.weigh(masses, beta)


def update(tree: SumTree, ring: Ring, index: Tensor, priorities: Tensor) -> None:
    """Set the masses of held transitions, and count the invalid indices and priorities."""
    trial = partial(try_update, update, tree, ring, priorities)
    if not trusted("updating priorities", index.device, priorities.dtype, trial):
        reference.update(tree, ring, index, priorities)
        return
    count, given = len(index), (index.contiguous(), priorities.contiguous())
    entries, masses = index.new_empty(count), tree.sums.new_empty(count)
    fixed = tree.alpha, tree.epsilon, count, tree.first, *ring.records.shape[:2], _UPDATES, _LATER
    launch = Launcher(_update, -(-count // _UPDATES), fixed)

    def commit() -> None:
        launch(entries, masses, tree.sums, ring.cursors, *given)
        _add_up_above(tree, entries, masses)

    run_atomically(commit)


def _add_up_above(tree: SumTree, entries: Tensor, masses: Tensor | None) -> None:
    launch = Launcher(_add_up, 1, (len(entries), tree.levels, _NODES), warps=16)
    launch(tree.sums, tree.largest, tree.faults, entries, masses)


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


@triton.jit(do_not_specialize=_SIZES)
def _pick(
    rows, index, masses, sums, cursors, counter, count, levels, first, num_envs, capacity,
    BLOCK: tl.constexpr,
):  # fmt: skip
    sample, lane = block_of(tl.program_id(0), BLOCK), tl.arange(0, _FAN)[None, :]
    draw, node = tl.load(counter) + sample, tl.zeros([BLOCK], tl.int64)
    for _ in range(levels):
        bits = mix(draw.to(tl.uint64) * STEP) >> _SPARE_BITS
        fraction = (bits.to(tl.int32).to(tl.float32) + 0.5) * _UNIT
        entries = tl.load(sums + node[:, None] * _FAN + lane)
        target = fraction * tl.sum(entries, 1)
        fit = (entries > 0) & (tl.cumsum(entries, 1) - entries <= target[:, None])
        node = node * _FAN + tl.max(tl.where(fit, lane, 0), 1) + 1
        draw += _STRIDE
    valid, row = sample < count, node - 1 - first
    env = row // capacity
    newer = back(tl.load(cursors + NEXT * num_envs + env), row - env * capacity + 1, capacity)
    serial = tl.load(cursors + ADDED * num_envs + env) - 1 - newer
    tl.store(rows + sample, row, valid)
    tl.store(index + sample, serial * num_envs + env, valid)
    tl.store(masses + sample, tl.load(sums + node - 1), valid)


@triton.jit(do_not_specialize=_SIZES)
def _update(
    entries, masses, sums, cursors, index, priorities, alpha, epsilon,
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
    tl.store(sums + entry, mass, counts & (tl.max(repeats.to(tl.int32), 1) == 0))
    fault = tl.where(is_finite, tl.where(is_foreign, _FOREIGN, _SKIPPED), _NOT_FINITE)
    tl.store(entries + place, tl.where(counts, entry, fault), valid)
    tl.store(masses + place, tl.where(counts, mass, 0.0), valid)


@triton.jit(do_not_specialize=_SIZES)
def _add_up(sums, largest, faults, entries, masses, count, levels, BLOCK: tl.constexpr):
    """Recompute the sums above the listed entries. After an update, keep its maximum and faults."""
    if masses is not None:
        most, kinds = tl.load(largest), tl.arange(0, 2)
        counted = tl.load(faults + kinds)
        for start in range(0, count, BLOCK):
            at = start + tl.arange(0, BLOCK)
            most = tl.maximum(most, tl.max(tl.load(masses + at, at < count, other=0), 0))
            listed = tl.load(entries + at, at < count, other=0)
            counted += tl.sum((listed[None, :] == _NOT_FINITE - kinds[:, None]).to(tl.int64), 1)
        tl.debug_barrier()
        tl.store(largest, most)
        tl.store(faults + kinds, counted)
    for level in range(1, levels):
        for start in range(0, count, BLOCK):
            place = start + tl.arange(0, BLOCK)
            entry = tl.load(entries + place, place < count, other=-1)
            is_listed = entry >= 0
            for _ in range(level):
                entry = entry // _FAN - 1
            node = sums + (entry[:, None] + 1) * _FAN + tl.arange(0, _FAN)[None, :]
            total = tl.sum(tl.load(node, is_listed[:, None], other=0).to(tl.float64), 1)
            tl.store(sums + entry, total.to(tl.float32), is_listed)
            tl.debug_barrier()
