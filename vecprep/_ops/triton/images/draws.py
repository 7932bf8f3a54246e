"""Drawing parameters on the device, value for value as the host does."""

import functools
import math
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from vecprep._ops import stage as rule
from vecprep._ops.contract_images import Draw
from vecprep._ops.mirrored import MirroredArray
from vecprep._ops.torch import images as reference
from vecprep._ops.triton.launch import Launcher, trusted
from vecprep._ops.triton.splitmix import STEP, mix

_LOW, _SPAN, _KIND, _MINUS = map(tl.constexpr, (rule.LOW, rule.SPAN, rule.KIND, rule.MINUS))
_THRESHOLDS, _FIRST_THRESHOLD = map(tl.constexpr, (rule.THRESHOLDS, rule.FIRST_THRESHOLD))
_WHOLE, _NORMAL = map(tl.constexpr, (rule.WHOLE, rule.NORMAL))
_ROOT_OF_2, _HALF_ROOT_OF_PI = map(tl.constexpr, (math.sqrt(2), math.sqrt(math.pi) / 2))
_BLOCK = tl.constexpr(512)


def bind_draw(rules: np.ndarray) -> Draw:
    (columns, width), fallback = rules.shape, reference.bind_draw(rules)
    content, has_normal = rules.tobytes(), bool((rules[:, rule.KIND] == rule.NORMAL).any())

    def trial(device: Any) -> list[Tensor]:
        position = MirroredArray(np.full(2, -1, np.int64))
        return [draw(position, 2 + 1024 // columns, device), position.on(device)]

    @functools.lru_cache(64)
    def launcher(device: torch.device, count: int, copies: int) -> Launcher:
        programs = min(triton.cdiv(count * columns, _BLOCK.value), copies)
        fixed = (count, copies, columns, width, has_normal)
        return Launcher(_draw, programs, fixed, enable_fp_fusion=False)

    def draw(position: MirroredArray, count: int, device: Any) -> Tensor:
        if count * columns == 0:
            return torch.empty((count, columns), dtype=torch.float32, device=device)
        if not trusted("drawing augmentations", device, content, lambda: trial(device)):
            return fallback(position, count, device)
        drawn = torch.empty((count, columns), dtype=torch.float32, device=device)
        copies = position.on(device, write=True)
        launcher(device, count, copies.shape[0])(drawn, copies, _on(device, content))
        return drawn

    return draw


@functools.cache  # for good, since a captured graph may read them
def _on(device: Any, rules: bytes) -> Tensor:
    return torch.tensor(np.frombuffer(rules), device=device)


@triton.jit(do_not_specialize=["count"])
def _draw(
    drawn: tl.tensor,
    copies: tl.tensor,
    rules: tl.tensor,
    count: tl.tensor,
    COPIES: tl.constexpr,
    COLUMNS: tl.constexpr,
    WIDTH: tl.constexpr,
    HAS_NORMAL: tl.constexpr,
) -> None:
    """Each program reads a copy of the position of its own, so none sees one that has moved on."""
    program, programs = tl.program_id(0), tl.num_programs(0)
    position = tl.load(copies + program).to(tl.uint64)
    total, start = count.to(tl.int64) * COLUMNS, program.to(tl.int64) * _BLOCK
    while start < total:
        at = start + tl.arange(0, _BLOCK)
        sample, column = at // COLUMNS, at % COLUMNS
        own = rules + column * WIDTH
        kind, span = tl.load(own + _KIND), tl.load(own + _SPAN)
        uniform = _uniform(position, column * count + sample)

        # The column that lowers this one's range is drawn again, since another thread has it.
        other = column - tl.load(own + _MINUS).to(tl.int64)
        taken = _uniform(position, other * count + sample) * tl.load(rules + other * WIDTH + _SPAN)
        taken = tl.where(other < column, tl.load(rules + other * WIDTH + _LOW) + tl.floor(taken), 0)
        value = tl.where(kind == _WHOLE, tl.floor(uniform * (span - taken)), uniform * span)
        if HAS_NORMAL:
            value = tl.where(kind == _NORMAL, _as_normal(uniform) * span, value)
        if WIDTH > _FIRST_THRESHOLD:
            thresholds, reached = tl.load(own + _THRESHOLDS).to(tl.int32), tl.zeros_like(at)
            for index in range(WIDTH - _FIRST_THRESHOLD):
                threshold = tl.load(own + _FIRST_THRESHOLD + index)
                reached += ((index < thresholds) & (uniform >= threshold)).to(tl.int64)
            value = tl.where(thresholds > 0, reached.to(tl.float64), value)
        tl.store(drawn + at, (tl.load(own + _LOW) + value).to(tl.float32), at < total)
        start += programs * _BLOCK
    tl.debug_barrier()
    mine = program + programs * tl.arange(0, COPIES)
    after = _moved(position, total + tl.zeros_like(mine))
    tl.store(copies + mine, after.to(tl.int64), mine < COPIES)


@triton.jit
def _moved(position: tl.tensor, values: tl.tensor) -> tl.tensor:
    return position + values.to(tl.uint64) * STEP


@triton.jit
def _uniform(position: tl.tensor, index: tl.tensor) -> tl.tensor:
    return (mix(_moved(position, index + 1)) >> 24).to(tl.int64).to(tl.float64) * 2.0**-40


@triton.jit
def _as_normal(uniform: tl.tensor) -> tl.tensor:
    """Take Newton's steps, as the host does."""
    x, limit = tl.zeros_like(uniform), tl.full([], _ROOT_OF_2, tl.float64)
    half_root_of_pi = tl.full([], _HALF_ROOT_OF_PI, tl.float64)
    for _ in range(9):
        x += (2 * uniform - 1 - tl.erf(x)) * tl.exp(x * x) * half_root_of_pi
        x = tl.minimum(tl.maximum(x, -limit), limit)
    return x / (2 * limit) + 0.5
