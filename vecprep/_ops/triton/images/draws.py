"""Drawing parameters on the device, value for value as the host does."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from vecprep._ops import stage as rule
from vecprep._ops.mirrored import MirroredArray
from vecprep._ops.torch import images as reference
from vecprep._ops.triton.launch import Launcher, constant, trusted
from vecprep._ops.triton.splitmix import STEP, mix
from vecprep._ops.triton.trials import try_drawing

_LOW, _SPAN, _KIND, _MINUS = map(tl.constexpr, (rule.LOW, rule.SPAN, rule.KIND, rule.MINUS))
_THRESHOLDS, _FIRST_THRESHOLD = map(tl.constexpr, (rule.THRESHOLDS, rule.FIRST_THRESHOLD))
_WHOLE, _NORMAL = map(tl.constexpr, (rule.WHOLE, rule.NORMAL))
_ROOT_OF_2, _HALF_ROOT_OF_PI = map(tl.constexpr, (math.sqrt(2), math.sqrt(math.pi) / 2))
_BLOCK = tl.constexpr(512)


def make_draw(
    rules: Mapping[Any, np.ndarray], count: int, device: torch.device
) -> Callable[[MirroredArray], dict[Any, Tensor]]:
    """Return `draw(state)`, which takes one launch for each array of rules."""
    tables = [(key, own, own.tobytes()) for key, own in rules.items()]

    @functools.cache
    def launcher(key: Any, copies: int) -> Launcher:
        own = rules[key]
        programs = min(triton.cdiv(count * len(own), _BLOCK.value), copies)
        has_normal = bool((own[:, rule.KIND] == rule.NORMAL).any())
        fixed = constant(device, tuple(own.ravel().tolist())), count, copies, *own.shape, has_normal
        return Launcher(_draw, programs, fixed, enable_fp_fusion=False)

    def draw(state: MirroredArray) -> dict[Any, Tensor]:
        drawn = {}
        for key, own, content in tables:
            drawn[key] = torch.empty((count, len(own)), dtype=torch.float32, device=device)
            if count * len(own) == 0:
                continue
            trial = functools.partial(try_drawing, make_draw, own, device)
            if trusted("drawing augmentations", device, content, trial):
                copies = state.on(device, write=True)
                launcher(key, copies.shape[0])(drawn[key], copies)
            else:
                drawn |= reference.draw({key: own}, count, device, state)
        return drawn

    return draw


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
    """Each program reads its own copy of the state, so none sees one that another has advanced."""
    program, programs = tl.program_id(0), tl.num_programs(0)
    state = tl.load(copies + program).to(tl.uint64)
    total, start = count.to(tl.int64) * COLUMNS, program.to(tl.int64) * _BLOCK
    while start < total:
        at = start + tl.arange(0, _BLOCK)
        sample, column = at // COLUMNS, at % COLUMNS
        own = rules + column * WIDTH
        kind, span = tl.load(own + _KIND), tl.load(own + _SPAN)
        uniform = _uniform(state, column * count + sample)

        # The column that lowers this one's range is drawn again, since another thread has it.
        other = column - tl.load(own + _MINUS).to(tl.int64)
        taken = _uniform(state, other * count + sample) * tl.load(rules + other * WIDTH + _SPAN)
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
    after = _advanced(state, total + tl.zeros_like(mine))
    tl.store(copies + mine, after.to(tl.int64), mine < COPIES)


@triton.jit
def _advanced(state: tl.tensor, values: tl.tensor) -> tl.tensor:
    return state + values.to(tl.uint64) * STEP


@triton.jit
def _uniform(state: tl.tensor, index: tl.tensor) -> tl.tensor:
    return (mix(_advanced(state, index + 1)) >> 24).to(tl.int64).to(tl.float64) * 2.0**-40


@triton.jit
def _as_normal(uniform: tl.tensor) -> tl.tensor:
    """Find the normal quantile by Newton's method, as numba/images/draws.py does."""
    x, limit = tl.zeros_like(uniform), tl.full([], _ROOT_OF_2, tl.float64)
    half_root_of_pi = tl.full([], _HALF_ROOT_OF_PI, tl.float64)
    for _ in range(9):
        x += (2 * uniform - 1 - tl.erf(x)) * tl.exp(x * x) * half_root_of_pi
        x = tl.minimum(tl.maximum(x, -limit), limit)
    return x / (2 * limit) + 0.5
