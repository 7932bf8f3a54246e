"""Stacks of frames in one launch. Each program copies one chunk of some envs' frames."""

from functools import partial
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from vecprep._arrays.backend import suits_fused_kernels
from vecprep._ops.frame_ring import FrameRing, FrameState, FrameSteps, steps_from
from vecprep._ops.torch import frames as reference
from vecprep._ops.triton.launch import Launcher, trusted
from vecprep._ops.triton.trials import push_trial

_TILE_BYTES = 2048
_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


@triton.jit
def _push(  # type: ignore[no-untyped-def]
    stacks, ring, frames, new_rows, rows, started, count, width, chunks, padding,
    SIZE: tl.constexpr, REPEATS: tl.constexpr, ENVS: tl.constexpr, WORDS: tl.constexpr,
):  # fmt: skip
    chunk = tl.program_id(0) % chunks
    env = (tl.program_id(0) // chunks).to(tl.int64) * ENVS + tl.arange(0, ENVS)
    word = chunk.to(tl.int64) * WORDS + tl.arange(0, WORDS)[None, :]
    is_env = env < count
    inside, writes_rows = is_env[:, None] & (word < width), env < tl.where(chunk == 0, count, 0)
    newest = tl.load(rows + env * SIZE + SIZE - 1, is_env, 0) + padding // (SIZE + 1)
    newest = tl.where(newest >= padding, newest - padding, newest)
    frame = tl.load(frames + env[:, None] * width + word, inside, 0)
    for age in range(SIZE - 1):
        row = tl.load(rows + env * SIZE + age + 1, is_env, 0)
        is_held = is_env
        if started is not None:
            starts = tl.load(started + env, is_env, 0) != 0
            if REPEATS:
                row, is_held = tl.where(starts, newest, row), is_env & ~starts
            else:
                row = tl.where(starts, padding, row)
        held = tl.load(ring + row[:, None] * width + word, inside & is_held[:, None], 0)
        slot = env * SIZE + age
        shown = tl.where(is_held[:, None], held, frame)
        tl.store(stacks + slot[:, None] * width + word, shown, inside)
        tl.store(new_rows + slot, row, writes_rows)
    last = env * SIZE + SIZE - 1
    tl.store(stacks + last[:, None] * width + word, frame, inside)
    tl.store(ring + newest[:, None] * width + word, frame, inside)
    tl.store(new_rows + last, newest, writes_rows)


def bind(state: FrameState, example: tuple[Any, ...]) -> FrameSteps:
    return steps_from(_push_leaf, reference.as_tensor, state, example)


def _push_leaf(ring: FrameRing, frames: Tensor, started: Tensor | None) -> tuple[Tensor, Tensor]:
    held, rows, repeats = ring
    (count, size), width = rows.shape, held.numel() // len(held)
    tile, word = _TILE_BYTES // held.itemsize, _WORDS[held.itemsize]
    words = min(tile, 1 << (max(width, 1) - 1).bit_length())
    variant = word, size, words, repeats, started is None
    trial = partial(push_trial, _push_leaf, held.device, *variant)
    # A batch on a GPU may have some leaves on the host.
    is_reachable = held.is_cuda or suits_fused_kernels(held)
    if not (width and is_reachable and trusted("FrameStack", held.device, variant, trial)):
        return reference.push(ring, frames, started)
    stacks, new_rows = held.new_empty((count, size, *held.shape[1:])), torch.empty_like(rows)
    envs, chunks = tile // words, -(-width // words)
    fixed = count, width, chunks, len(held) - 1, size, repeats, envs, words
    Launcher(_push, -(-count // envs) * chunks, fixed)(
        stacks.view(word), held.view(word), frames.contiguous().view(word), new_rows, rows,
        None if started is None else started.contiguous(),
    )  # fmt: skip
    return stacks, new_rows
