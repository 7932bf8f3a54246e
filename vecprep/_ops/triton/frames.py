"""Stacks of frames in one launch. A program takes a stretch of some envs' frames."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from vecprep._ops.torch import frames as reference
from vecprep._ops.triton.launch import launch, trusted

_TILE_BYTES = 2048
_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


@triton.jit
def _push(  # type: ignore[no-untyped-def]
    stacks, ring, frames, moved, rows, started, count, width, stretches, blank,
    SIZE: tl.constexpr, REPEATS: tl.constexpr, ENVS: tl.constexpr, WORDS: tl.constexpr,
):  # fmt: skip
    stretch = tl.program_id(0) % stretches
    env = (tl.program_id(0) // stretches).to(tl.int64) * ENVS + tl.arange(0, ENVS)
    word = stretch.to(tl.int64) * WORDS + tl.arange(0, WORDS)[None, :]
    is_env = env < count
    inside, notes = is_env[:, None] & (word < width), env < tl.where(stretch == 0, count, 0)
    newest = tl.load(rows + env * SIZE + SIZE - 1, is_env, 0) + blank // (SIZE + 1)
    newest = tl.where(newest >= blank, newest - blank, newest)
    frame = tl.load(frames + env[:, None] * width + word, inside, 0)
    for age in range(SIZE - 1):
        row = tl.load(rows + env * SIZE + age + 1, is_env, 0)
        is_held = is_env
        if started is not None:
            is_fresh = tl.load(started + env, is_env, 0) != 0
            if REPEATS:
                row, is_held = tl.where(is_fresh, newest, row), is_env & ~is_fresh
            else:
                row = tl.where(is_fresh, blank, row)
        held = tl.load(ring + row[:, None] * width + word, inside & is_held[:, None], 0)
        place = env * SIZE + age
        shown = tl.where(is_held[:, None], held, frame)
        tl.store(stacks + place[:, None] * width + word, shown, inside)
        tl.store(moved + place, row, notes)
    last = env * SIZE + SIZE - 1
    tl.store(stacks + last[:, None] * width + word, frame, inside)
    tl.store(ring + newest[:, None] * width + word, frame, inside)
    tl.store(moved + last, newest, notes)


def push(
    ring: Tensor, rows: Tensor, frames: Tensor, started: Tensor | None, repeats: bool
) -> tuple[Tensor, Tensor]:
    """See the contract."""
    (count, size), width, device = rows.shape, ring.numel() // len(ring), ring.device
    tile, word = _TILE_BYTES // ring.itemsize, _WORDS[ring.itemsize]
    words = min(tile, 1 << (max(width, 1) - 1).bit_length())

    def trial() -> tuple[Tensor, ...]:
        numbers = torch.arange((2 * size + 5) * words, device=device).view(-1, words)
        memory, own = (numbers % 97).to(word), torch.arange(2 * size + 2, device=device)
        fresh = None if started is None else own[:2] > 0
        held = own[2:].view(-1, 2).T.contiguous()
        return *push(memory[2:], held, memory[:2], fresh, repeats), memory

    variant = word, size, words, repeats, started is None
    if not width or not trusted("FrameStack", device, variant, trial):
        return reference.push(ring, rows, frames, started, repeats)
    stacks, moved = ring.new_empty((count, size, *ring.shape[1:])), torch.empty_like(rows)
    envs, stretches = tile // words, -(-width // words)
    launch(
        _push, (-(-count // envs) * stretches,), stacks.view(word), ring.view(word),
        frames.contiguous().view(word), moved, rows,
        None if started is None else started.contiguous(),
        count, width, stretches, len(ring) - 1, SIZE=size, REPEATS=repeats, ENVS=envs, WORDS=words,
    )  # fmt: skip
    return stacks, moved
