"""Priorities on the host. A batch goes through the tree level by level, so its loads overlap."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic

from vecprep._ops import sum_tree
from vecprep._ops.numba.jit import inline, lean_kernel
from vecprep._ops.numba.rows import back, env_of
from vecprep._ops.numba.simd import prefetch, shuffle
from vecprep._ops.numba.splitmix import STEP, mix
from vecprep._ops.ring import ADDED, HELD, NEXT, SLOT, Ring
from vecprep._ops.sum_tree import FAN, MassTree, Starts
from vecprep._persistence.interrupts import Commit

_INT64, _FLOAT32 = np.dtype(np.int64), np.dtype(np.float32)
_NODE = ir.VectorType(ir.FloatType(), FAN)
_stale_ages = inline(sum_tree.stale_ages)


def updater(tree: MassTree, ring: Ring) -> Callable[..., int]:
    """Return `_update` as a function of its last three arguments."""
    sums, largest, _, levels, first, alpha, epsilon, _ = tree
    settings = levels, first, alpha, epsilon
    return partial(_update, sums, largest, *settings, ring.cursors, ring.records.shape[1])


def admission(tree: MassTree, ring: Ring) -> Commit:
    """Return the commit that gives new transitions the largest mass, and dropped ones none."""
    sums, largest, admitted, _, first, _, _, first_mass = tree
    sizes = ring.records.shape[1], ring.slots
    return partial(_admit, sums, largest, admitted, first, first_mass, ring.cursors, *sizes)


def refresher(starts: Starts, tree: MassTree | None, ring: Ring) -> Commit:
    """Return the commit that updates `starts` from `tree`, and tells if there are any."""
    own, masses = starts.tree, np.empty(0, _FLOAT32) if tree is None else tree.sums
    rings = ring.cursors, ring.records, ring.slots
    return partial(_refresh, own.sums, own.admitted, own.first, masses, *rings, *starts[1:])


def pick(
    tree: MassTree, ring: Ring, counter: np.ndarray, count: int, beta: float
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Draw by mass, and advance `counter`. Return rows, indices and importance weights."""
    drawn = np.empty(count, _INT64), np.empty(count, _INT64), np.empty(count, _FLOAT32)
    _pick(tree.sums, tree.levels, tree.first, ring.cursors, ring.records, counter, beta, *drawn)
    return drawn


def _load_node(context: Any, builder: Any, kind: Any, sums: Any, node: Any) -> Any:
    data = context.make_array(kind)(context, builder, sums).data
    return builder.load(builder.gep(builder.bitcast(data, _NODE.as_pointer()), [node]), align=4)


@intrinsic
def _sum_of(typing: Any, sums: Any, node: Any) -> Any:
    """Add up a node in float64, so that every implementation's order gives the same float32."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        entries, size = _load_node(context, builder, sums, *args), FAN
        parts = builder.fpext(entries, ir.VectorType(ir.DoubleType(), FAN))
        while size := size // 2:
            halves = (shuffle(builder, parts, range(start, start + size)) for start in (0, size))
            parts = builder.fadd(*halves)
        return builder.extract_element(parts, ir.IntType(32)(0))

    return types.float64(sums, types.intp), generate


@intrinsic
def _choose(typing: Any, sums: Any, node: Any, fraction: Any) -> Any:
    """Return a node's last non-empty entry whose prefix sum is at most `fraction` of the total."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        def moved_up(vector: Any, by: int) -> Any:
            return shuffle(builder, vector, [FAN] * by + list(range(FAN - by)))

        totals = entries = _load_node(context, builder, sums, *args[:2])
        for doubling in range(FAN.bit_length() - 1):
            totals = builder.fadd(totals, moved_up(totals, 1 << doubling))
        zeros, lanes = ir.Constant(_NODE, None), ir.IntType(FAN)
        share = shuffle(builder, builder.insert_element(zeros, args[2], lanes(0)), [0] * FAN)
        target = builder.fmul(share, shuffle(builder, totals, [FAN - 1] * FAN))
        fit = builder.and_(
            builder.fcmp_ordered(">", entries, zeros),
            builder.fcmp_ordered("<=", moved_up(totals, 1), target),
        )
        above = builder.ctlz(builder.or_(builder.bitcast(fit, lanes), lanes(1)), cgutils.true_bit)
        return builder.zext(builder.sub(lanes(FAN - 1), above), args[1].type)

    return types.intp(sums, types.intp, types.float32), generate


@inline
def _set_mass(sums: np.ndarray, entry: int, mass: float) -> None:
    sums[entry] = mass
    while entry >= FAN:
        entry = entry // FAN - 1
        sums[entry] = _sum_of(sums, entry + 1)


@lean_kernel
def _admit(
    sums: np.ndarray, largest: np.ndarray, admitted: np.ndarray, first: int, first_mass: float,
    cursors: np.ndarray, capacity: int, slots: int,
) -> None:  # fmt: skip
    for env in range(len(admitted)):
        if admitted[env] == cursors[ADDED, env]:
            continue
        admitted[env], start, held = cursors[ADDED, env], first + env * capacity, cursors[HELD, env]
        for age in range(held + 1, min(held + 1 + slots - capacity, capacity) + 1):
            entry = start + back(cursors[NEXT, env], age, capacity)
            if sums[entry]:
                _set_mass(sums, entry, 0.0)
        mass = largest[0] if largest[0] else first_mass
        _set_mass(sums, start + back(cursors[NEXT, env], 1, capacity), mass)


@lean_kernel
def _refresh(
    sums: np.ndarray, admitted: np.ndarray, first: int, masses: np.ndarray, cursors: np.ndarray,
    records: np.ndarray, slots: int, length: int, crosses: bool,
) -> bool:  # fmt: skip
    num_envs, capacity, _ = records.shape
    for env in range(num_envs):
        recent, count = _stale_ages(cursors[ADDED, env] - admitted[env], capacity, slots)
        admitted[env], held = cursors[ADDED, env], cursors[HELD, env]
        for step in range(count):
            age = (length - 1 + step if step < recent else held + step - recent) % capacity + 1
            position = back(cursors[NEXT, env], age, capacity)
            last = records[env, (position + length - 1) % capacity, SLOT]
            is_unbroken = back(last, records[env, position, SLOT], slots) == length - 1
            entry, mass = first + env * capacity + position, 0.0
            if length <= age <= held and (crosses or is_unbroken):
                mass = masses[entry] if len(masses) else 1.0
            if sums[entry] != mass:
                _set_mass(sums, entry, mass)
    return _sum_of(sums, 0) > 0


@lean_kernel
def _pick(
    sums: np.ndarray, levels: int, first: int, cursors: np.ndarray, records: np.ndarray,
    counter: np.ndarray, beta: float, rows: np.ndarray, index: np.ndarray, weight: np.ndarray,
) -> None:  # fmt: skip
    (num_envs, capacity, _), count, nodes = records.shape, len(rows), rows
    for i in range(count):
        nodes[i] = 0
    for level in range(levels):
        draw = counter[0] + level * sum_tree.LEVEL_STRIDE
        for i in range(count):
            bits = mix(np.uint64(draw + i) * STEP) >> np.uint64(64 - sum_tree.FRACTION_BITS)
            weight[i] = (np.int32(bits) + 0.5) / (1 << sum_tree.FRACTION_BITS)
        for i in range(count):
            nodes[i] = FAN * nodes[i] + _choose(sums, nodes[i], weight[i]) + 1
            if level + 1 < levels:
                prefetch(sums, FAN * nodes[i], False)
    counter[0] += count

    least = np.float32(np.inf)
    for i in range(count):
        weight[i], rows[i] = sums[nodes[i] - 1], nodes[i] - 1 - first
        least, env = min(least, weight[i]), env_of(rows[i], capacity)
        newer = back(cursors[NEXT, env], rows[i] - env * capacity + 1, capacity)
        index[i] = (cursors[ADDED, env] - 1 - newer) * num_envs + env
    for i in range(count):
        weight[i] = (least / weight[i]) ** np.float32(beta)


@lean_kernel
def _update(
    sums: np.ndarray, largest: np.ndarray, levels: int, first: int, alpha: float, epsilon: float,
    cursors: np.ndarray, capacity: int, index: np.ndarray, priorities: np.ndarray,
    entries: np.ndarray,
) -> int:  # fmt: skip
    """Return -1, or change nothing and return the place of an invalid index or priority."""
    num_envs, count = cursors.shape[1], len(index)
    for i in range(count):
        serial = np.int64(np.uint64(index[i]) // np.uint64(num_envs))
        env = index[i] - serial * num_envs
        if index[i] < 0 or serial >= cursors[ADDED, env] or not np.isfinite(priorities[i]):
            return i
        age, entries[i] = cursors[ADDED, env] - serial, -1
        if age <= cursors[HELD, env]:
            entries[i] = first + env * capacity + back(cursors[NEXT, env], age, capacity)
            prefetch(sums, entries[i], True)

    most = largest[0]
    for i in range(count):
        if entries[i] >= 0 and sums[entries[i]]:
            mass = np.float32(abs(priorities[i]) + epsilon) ** np.float32(alpha)
            mass = min(max(mass, np.float32(sum_tree.LEAST_MASS)), np.float32(sum_tree.MOST_MASS))
            sums[entries[i]], most = mass, max(most, mass)
    largest[0] = most

    low, high = first // FAN, len(sums) // FAN  # the nodes of one level
    for _ in range(levels - 1):
        if high - low <= count:
            for node in range(low, high):
                sums[node - 1] = _sum_of(sums, node)
        else:
            for i in range(count):
                if entries[i] >= 0:
                    entries[i] = entries[i] // FAN - 1
                    sums[entries[i]] = _sum_of(sums, entries[i] + 1)
        low, high = (low - 1) // FAN, (high + FAN - 2) // FAN
    return -1
