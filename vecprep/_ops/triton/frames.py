"""Stacks of frames in one launch.

A program has all leaves of its envs to itself, so it can move their rows on in place.
"""

# mypy: allow-untyped-defs

from functools import lru_cache, partial
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from vecprep._arrays import tree
from vecprep._arrays.backend import is_tensor, suits_fused_kernels
from vecprep._ops.binding import guarded
from vecprep._ops.frame_ring import FrameRing, FrameState, FrameSteps, steps_from
from vecprep._ops.torch import frames as reference
from vecprep._ops.triton.launch import MOST_LEAVES, Constants, Launcher, readable, trusted
from vecprep._ops.triton.trials import try_frames

_TILE, _WIDE_TILE = 2048, 8192


@triton.jit(do_not_specialize=["count", "padding"])
def _push(
    stacks, rings, frames, rows, terminated, truncated, waiting, count, padding,
    SIZE: tl.constexpr, REPEATS: tl.constexpr, ENVS: tl.constexpr, LEAVES: tl.constexpr,
):  # fmt: skip
    """Episodes start where they ended: in this step or, if `waiting` keeps that, in the last."""
    env = tl.program_id(0).to(tl.int64) * ENVS + tl.arange(0, ENVS)
    is_env, starts = env < count, env < 0
    if terminated is not None:
        ended = (tl.load(terminated + env, is_env, 0) | tl.load(truncated + env, is_env, 0)) != 0
        starts = ended
        if waiting is not None:
            starts = tl.load(waiting + env, is_env, 0) != 0
            tl.debug_barrier()
            tl.store(waiting + env, ended, is_env)
    for leaf in tl.static_range(LEAVES("count")):
        _push_leaf(
            stacks[leaf], rings[leaf], frames[leaf], rows[leaf], env, is_env, starts, padding,
            SIZE, REPEATS, LEAVES(leaf)("width"), LEAVES(leaf)("lanes"),
        )  # fmt: skip


@triton.jit
def _push_leaf(
    stacks, ring, frames, rows, env, is_env, starts, padding,
    SIZE: tl.constexpr, REPEATS: tl.constexpr, WIDTH: tl.constexpr, LANES: tl.constexpr,
):  # fmt: skip
    own = rows + env * SIZE
    newest = tl.load(own + SIZE - 1, is_env, 0) + padding // (SIZE + 1)
    newest = tl.where(newest >= padding, newest - padding, newest)
    for age in range(SIZE):
        row = tl.load(own + age + 1, is_env & (age < SIZE - 1), 0)
        row = tl.where(starts, newest if REPEATS else padding, row)
        row = tl.where(age < SIZE - 1, row, newest)
        source = tl.where(row == newest, frames + env * WIDTH, ring + row * WIDTH)
        for start in range(0, WIDTH, LANES):
            lane = start + tl.arange(0, LANES)[None, :]
            inside = is_env[:, None] & (lane < WIDTH)
            values = tl.load(source[:, None] + lane, inside)
            tl.store(stacks + (env * SIZE + age)[:, None] * WIDTH + lane, values, inside)
            tl.store(ring + newest[:, None] * WIDTH + lane, values, inside & (age == SIZE - 1))
        tl.debug_barrier()
        tl.store(own + age, row, is_env)


@lru_cache(64)
def _plan(count: int, padding: int, size: int, repeats: bool, widths: tuple[int, ...]) -> Launcher:
    fit = triton.next_power_of_2
    tile = _WIDE_TILE if max(widths) > _TILE else _TILE
    envs = min(max(tile // fit(max(widths)), 1), 128)
    leaves = [Constants(width=x, lanes=min(fit(x), tile // envs)) for x in widths]
    fixed = count, padding, size, repeats, envs, Constants(*leaves)
    return Launcher(_push, triton.cdiv(count, envs), fixed, min(tile // 256, 16))


def _launcher(rings: list[FrameRing], ends: bool, waits: bool) -> Launcher | None:
    """Return the launch for these rings and flags, or None if the torch path must serve."""
    (held, rows, repeats), widths = rings[0], tuple(x.frames[0].numel() for x in rings)
    # A batch on a GPU may have some leaves on the host.
    are_reachable = all(x.device == held.device and suits_fused_kernels(x) for x, _, _ in rings)
    if not are_reachable or 0 in widths or len(rings) > MOST_LEAVES:
        return None
    dtypes, size = tuple(x.frames.dtype for x in rings), rows.shape[1]
    variant = dtypes, widths, size, repeats, ends, waits
    trial = partial(try_frames, bind, held.device, *variant)
    if not trusted("FrameStack", held.device, variant, trial):
        return None
    return _plan(len(rows), len(held) - 1, size, repeats, widths)


def _push_one(ring: FrameRing, frames: Tensor, started: Tensor | None) -> tuple[Tensor, Tensor]:
    if (launch := _launcher([ring], started is not None, False)) is None:
        return reference.push(ring, frames, started)
    stacks, rows = frames.new_empty(ring.rows.shape + frames.shape[1:]), ring.rows.clone()
    flags = None if started is None else started.contiguous()
    launch((stacks,), (ring.frames,), (frames.contiguous(),), (rows,), flags, flags, None)
    return stacks, rows


def bind(state: FrameState, example: tuple[Any, ...]) -> FrameSteps:
    steps = steps_from(_push_one, reference.as_tensor, state, example)
    rings, paths, needs_reset = [*state.rings.values()], [*state.rings], state.needs_reset
    ends, waits = state.resets_next_step or state.resets_same_step, state.resets_next_step
    if len(example) < 3 or not all(is_tensor(ring.frames) for ring in rings):
        return steps
    if (launch := _launcher(rings, ends, waits)) is None:
        return steps
    held, rows, _ = zip(*rings, strict=True)
    device, shapes = held[0].device, [rows[0].shape + x.shape[1:] for x in held]

    def step(batch: Any, terminated: Any, truncated: Any) -> Any:
        frames = tuple(map(Tensor.contiguous, map(tree.flatten(batch).__getitem__, paths)))
        stacks = tuple(map(Tensor.new_empty, held, shapes))
        terminated = readable(device, terminated) if ends else None
        truncated = readable(device, truncated) if ends else None
        with state.lock:
            needs_reset.order.join(held[0])
            waiting = needs_reset.on(device, write=True) if waits else None
            launch(stacks, held, frames, rows, terminated, truncated, waiting)
        return tree.replace_leaves(batch, dict(zip(paths, stacks, strict=True)))

    return steps._replace(step=guarded(step, *example))
