"""The trials that kernels must pass on first use. `launch.trusted` runs them.

Each takes an area's `bind`, and a state and arguments to imitate. It runs that kind of step on
small data of its own, and returns all that was written.
"""

import math
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vecprep._arrays.backend import to_tensor
from vecprep._arrays.layout import is_word_aligned, sample_span
from vecprep._arrays.tree import flatten
from vecprep._ops.binding import BoundStep
from vecprep._ops.exposed import ExposedArray
from vecprep._ops.frame_ring import FrameRing, FrameState
from vecprep._ops.mirrored import MirroredArray
from vecprep._ops.normalization import Normalization
from vecprep._ops.scaler import ScalerState, pack_settings
from vecprep._ops.stage import Apply
from vecprep._ops.table import FROZEN, MEAN, VAR, WEIGHT, Decay, empty_table
from vecprep.pickles import Lock

Bind = Callable[..., BoundStep]


def try_normalization(
    bind: Bind, sources: Sequence[Tensor], mask: Any, head: Any, like: Normalization
) -> list[Tensor]:
    """Take one step. `sources` has each leaf's batch, and after those any final observations."""
    rng, device, leaves = np.random.default_rng(0), sources[0].device, {}
    widths = [leaf.layout.width for leaf in like.leaves.values()]
    for path, leaf in like.leaves.items():
        start = empty_table(features := leaf.layout.features)
        start[: VAR + 1, :-1], start[FROZEN, 1:-1:7] = rng.uniform(1, 50, (3, features)), 1
        leaves[path] = leaf._replace(table=ExposedArray(start), shape=(leaf.layout.width,))
    faults: Any = None if like.faults is None else {}
    state = Normalization(leaves, like.scaling, like.learns, like.output, Lock(), faults=faults)

    def draw(dtype: torch.dtype, columns: int) -> Tensor:
        size = min(max(4096 // max(widths), 3), 150), columns
        values = rng.integers(0, 2 if dtype == torch.bool else 100, size) * 1.25
        values[0, 0] = np.nan if dtype.is_floating_point else 0
        return to_tensor(values, device, dtype)

    drawn = map(draw, (x.dtype for x in sources), 2 * widths)
    batch, finals = (dict(zip(leaves, drawn, strict=False)) for _ in range(2))
    if mask is not None:
        mask = draw(torch.bool, math.prod(mask.shape) * widths[-1] // sources[-1].numel())
    head = head and tuple(to_tensor(rng.normal(size=x.shape), device, x.dtype) for x in head)
    args = batch, mask, head, finals or None
    result = bind(state, *args)(*args)
    found = [*flatten(result).values()] if state.output else [*(head or ())]
    tables = [leaf.table.on(device) for leaf in leaves.values()]
    return [*found, *(x[:, :-1] for x in tables), *(x[WEIGHT, -1] for x in tables)]


def try_reward_scaling(
    scale: Callable[..., Tensor], like: ScalerState, rewards: Tensor, inverse: bool
) -> list[Tensor]:
    """Scale rewards without a step."""
    return [scale(_scaler(like), _rewards(rewards), inverse)]


def try_reward_steps(
    bind: Bind, like: ScalerState, needs_reset: MirroredArray | None, *example: Any
) -> list[Tensor]:
    """Take a step that learns and one that does not. Some envs end, and some make no transition."""
    rewards, terminated, truncated, mask, _ = example
    rng, scaler, device = np.random.default_rng(2), _scaler(like), rewards.device
    if needs_reset is not None:
        needs_reset = MirroredArray(rng.random(needs_reset.shape) < 0.2)
    elif mask is not None:
        mask = to_tensor(rng.random(mask.shape) < 0.8, device)
    flags = [to_tensor(rng.random(x.shape) < 0.2, device) for x in (terminated, truncated)]
    args = _rewards(rewards), *flags, mask
    step = bind(scaler, needs_reset, *args, True)
    results = *step(*args, True), *step(*args, False)
    table, resets = scaler.stats.table.on(device), [needs_reset.on(device)] if needs_reset else []
    return [*results, scaler.returns.on(device), table[:, :-1], table[WEIGHT], *resets]


def _scaler(like: ScalerState) -> ScalerState:
    """Make a scaler of the same shapes that has seen data, and decays."""
    rng, table = np.random.default_rng(0), empty_table(math.prod(like.stats.shape))
    table[WEIGHT], table[[MEAN, VAR], :-1] = 100, rng.random((2, table.shape[1] - 1))
    decay = Decay(0.999, True)
    leaf = like.stats.leaf._replace(table=ExposedArray(table), decay=decay)
    stats: Any = SimpleNamespace(shape=leaf.shape, table=leaf.table, leaf=leaf, lock=Lock())
    returns, settings = rng.normal(size=like.returns.shape), pack_settings(0.9, 0.1, 3, True, decay)
    return ScalerState(
        stats, {"frozen": False}, ExposedArray(returns), MirroredArray(settings), like.dtype
    )


def _rewards(like: Tensor) -> Tensor:
    values = np.random.default_rng(1).normal(3, 1, like.shape).clip(0)
    if like.is_floating_point():
        values.flat[1::7] = np.nan
    return to_tensor(values, like.device, like.dtype)


_IMAGE_SAMPLES = 4


def try_drawing(make_draw: Any, rules: np.ndarray, device: torch.device) -> list[Tensor]:
    """Draw enough values for several programs, from a state that wraps around."""
    state = MirroredArray(np.full(2, -1, np.int64))
    return [make_draw({"": rules}, 2 + 1024 // len(rules), device)(state)[""], state.on(device)]


def try_stage(
    apply: Apply, stages: list[dict[str, Any]], images: Tensor, drawn: Tensor, target: Tensor
) -> list[Tensor]:
    """Transform noise that lies in memory as `images` and `target` do."""
    result = apply(_noise_like(images), drawn[:_IMAGE_SAMPLES], _noise_like(target))
    if not any(stage["recolors"] for stage in stages):
        return [result]
    if stages[-1]["kind"] == "convert":
        settings = stages[-1]["settings"].values
        result = (result.float() - settings[1]) / settings[0]
    # Rounding adds up over several stages, and cuDNN's TF32 has 10 bits: compare mean levels.
    levels = result.float().flatten(-2).nan_to_num() * (255 if images.is_floating_point() else 1)
    return [torch.stack([part.mean(-1) for part in levels.chunk(16, -1)]).clamp(0, 255).byte()]


def _noise_like(tensor: Tensor) -> Tensor:
    """Return a few random samples with the same strides and alignment."""
    count, start = min(len(tensor), _IMAGE_SAMPLES), 0 if is_word_aligned(tensor) else 1
    stride = -(-sample_span(tensor) // 16) * 16
    high, size = 2 if tensor.dtype is torch.bool else 256, (count * stride + start,)
    levels = torch.randint(high, size, generator=torch.Generator(), dtype=torch.uint8, device="cpu")
    values = levels / 255 if tensor.is_floating_point() else levels
    memory = values.to(tensor.device, tensor.dtype)
    return memory.as_strided((count, *tensor.shape[1:]), (stride, *tensor.stride()[1:]), start)


def try_frames(
    bind: Any, device: torch.device, dtypes: Any, widths: Any, size: int, repeats: bool,
    ends: bool, waits: bool,
) -> list[Tensor]:  # fmt: skip
    """Take a step of three envs, of which one starts an episode."""
    rings, frames = {}, {}
    for path, dtype, width in zip(map(str, range(len(dtypes))), dtypes, widths, strict=True):
        numbers = (torch.arange(3 * (size + 1) * width, device=device) % 97).to(dtype)
        stacks, newest = numbers.view(3, -1, width).split(size, 1)
        rings[path] = FrameRing.holding(stacks, None if repeats else np.ones(width))
        frames[path] = newest[:, 0]
    waiting, ended = MirroredArray(np.arange(3) == 0), torch.arange(3, device=device) == 1
    args = frames, ended, ended
    state = FrameState(rings, waiting, waits, ends and not waits, Lock())
    found = [*bind(state, args).step(*args).values(), *(x.stacks() for x in rings.values())]
    return [*(x.double() for x in found), waiting.on(device)]
