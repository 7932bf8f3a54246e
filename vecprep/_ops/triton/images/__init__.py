"""Images on a GPU: one launch for a whole combination, and one more for each jitter's mean."""

import math
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import torch
import triton
from torch import Tensor

from vecprep._arrays.backend import Array, to_tensor
from vecprep._arrays.layout import Layout
from vecprep._arrays.rows import pick_rows
from vecprep._ops.contract_images import Apply
from vecprep._ops.stage import Stage
from vecprep._ops.torch import images as reference
from vecprep._ops.triton.images import pixels, rows
from vecprep._ops.triton.images.draws import bind_draw
from vecprep._ops.triton.images.stages import MOVES, Constants, flatten
from vecprep._ops.triton.launch import Launcher, trusted

__all__ = ["bind", "bind_draw"]

_TRIAL_SAMPLES = 4
_MAX_STAGES = 32  # the time to compile grows with the square of their number
_MAX_SPAN = 2**31 - 2**16  # offsets within a sample are int32

Launch = Callable[[Tensor, Tensor, Tensor], None]
Flat = list[dict[str, Any]]


def bind(stage: Stage) -> Apply:
    stages, fallback = flatten(stage), reference.bind(stage)
    if len(_places(stages, "convolve")) > 1 or len(stages) > _MAX_STAGES:
        return partial(_by_parts, stage, [bind(part) for part in stage.parts])
    known: dict[Any, tuple[str, Launch | None]] = {}
    shape = stage.result.shape

    def apply(images: Tensor, drawn: Array, out: Tensor | None) -> Tensor:
        if images.is_neg() or images.shape[0] == 0:
            return fallback(images, drawn, out)
        if type(drawn) is not Tensor or drawn.device != images.device or drawn.requires_grad:
            drawn = to_tensor(drawn, images.device)
            if drawn.requires_grad and torch.is_grad_enabled():
                return fallback(images, drawn, out)
        target = _like(stage, images, shape) if out is None else out
        key = (images.stride()[1:], target.stride()[1:], _is_aligned(images), _is_aligned(target))
        if key not in known:
            known[key] = (repr((stage, key)), _prepare(stage, stages, images, target))
        variant, run = known[key]
        tried = partial(trial, images, drawn, target)
        if run is None or not trusted("augmentation", images.device, variant, tried):
            return fallback(images, drawn, out)
        run(images, target, drawn.contiguous())
        if out is not None:
            torch.autograd.graph.increment_version(out)  # lets autograd notice the write
        return target

    def trial(images: Tensor, drawn: Tensor, target: Tensor) -> list[Tensor]:
        result = apply(_noise_like(images), drawn[:_TRIAL_SAMPLES], _noise_like(target))
        if not any(each["recolors"] for each in stages):
            return [result]
        # Rounding adds up over several stages, and cuDNN has 10 bits: compare mean levels.
        levels = result.float().flatten(-2).nan_to_num() * (255 / stage.layout.white)
        return [torch.stack([part.mean(-1) for part in levels.chunk(16, -1)]).clamp(0, 255).byte()]

    return apply


def _by_parts(
    stage: Stage, parts: list[Apply], images: Tensor, drawn: Array, out: Tensor | None
) -> Tensor:
    """Run what is too much for one kernel."""
    result, drawn = images, to_tensor(drawn, images.device)
    for index, (apply, (_, columns)) in enumerate(zip(parts, stage.placed(), strict=True)):
        if stage.kind == "chain" or index == 0:
            result = apply(result, drawn[:, columns], None)
        else:
            result = pick_rows(drawn[:, 0] == index, apply(images, drawn[:, columns], None), result)
    return result if out is None else out.copy_(result)


def _like(stage: Stage, images: Tensor, shape: tuple[int, ...]) -> Tensor:
    if not stage.layout.is_transposed_in(images):
        return images.new_empty((images.shape[0], *shape))
    axis, other = stage.layout.channel_sides
    memory = images.new_empty((images.shape[0], *stage.result.transposed().shape))
    return memory.movedim(other, axis)


def _is_aligned(tensor: Tensor) -> bool:
    return (tensor.data_ptr() | tensor.stride(0)) % 4 == 0


def _span(tensor: Tensor) -> int:
    """Give the items from a sample's first to its last."""
    steps = zip(tensor.shape[1:], tensor.stride()[1:], strict=True)
    return 1 + sum((size - 1) * stride for size, stride in steps)


def _noise_like(tensor: Tensor) -> Tensor:
    """Give a few random samples with the same strides and alignment."""
    count, start = min(len(tensor), _TRIAL_SAMPLES), 0 if _is_aligned(tensor) else 1
    step = -(-_span(tensor) // 16) * 16
    high, size = 2 if tensor.dtype is torch.bool else 256, (count * step + start,)
    levels = torch.randint(high, size, generator=torch.Generator(), dtype=torch.uint8, device="cpu")
    values = levels / 255 if tensor.is_floating_point() else levels
    memory = values.to(tensor.device, tensor.dtype)
    return memory.as_strided((count, *tensor.shape[1:]), (step, *tensor.stride()[1:]), start)


def _places(stages: Flat, kind: str) -> list[int]:
    return [index for index, stage in enumerate(stages) if stage["kind"] == kind]


def _prepare(stage: Stage, stages: Flat, images: Tensor, target: Tensor) -> Launch | None:
    """Give the launches for tensors with these strides, or None if no kernel takes them."""
    if max(_span(images), _span(target)) > _MAX_SPAN:
        return None
    run = _by_rows(stage, stages, images, target) or _by_pixels(stage, stages, images, target)
    if run is None or images.dtype is not torch.bool:
        return run
    return lambda images, target, drawn: run(
        images.view(torch.uint8), target.view(torch.uint8), drawn
    )


def _by_rows(stage: Stage, stages: Flat, images: Tensor, target: Tensor) -> Launch | None:
    if stage.layout.is_transposed_in(images[0]) and stage.result.is_transposed_in(target[0]):
        stage = stage.transposed()
    elif not (images[0].is_contiguous() and target[0].is_contiguous()):
        return None
    if any(each["kind"] not in MOVES for each in stages):
        return None
    aligned = _is_aligned(images), _is_aligned(target)
    shape = rows.shape_of(stages, stage.layout, stage.result, aligned)
    constants = (stage.columns, Constants(*[Constants(**each) for each in stages]), shape)

    @lru_cache(64)
    def launcher(device: torch.device, count: int, *steps: int) -> Launcher:
        return Launcher(rows.move_rows, count * shape.values["tiles"], (*steps, *constants))

    def run(images: Tensor, target: Tensor, drawn: Tensor) -> None:
        move = launcher(images.device, images.shape[0], images.stride(0), target.stride(0))
        move(images, target, drawn)

    return run


def _by_pixels(stage: Stage, stages: Flat, images: Tensor, target: Tensor) -> Launch | None:
    layout = stage.layout
    source, result = _strides(layout, images), _strides(stage.result, target)
    if source is None or result is None:
        return None
    colors, block = layout.colors, pixels.BLOCK.value
    jitters = _places(stages, "jitter")
    frames = math.prod(layout.stack) * layout.channels // colors
    tiles = triton.cdiv(math.prod(stage.result.size), block)
    parts = min(triton.next_power_of_2(triton.cdiv(math.prod(layout.size), 4 * block)), 32)
    shape = Constants(
        columns=stage.columns,
        colors=colors,
        frames=frames,
        per_stack=layout.channels // colors,
        parts=parts,  # in which a frame's mean is summed
        conv=[*_places(stages, "convolve"), len(stages)][0],
    )
    constants = (Constants(*[Constants(**each) for each in stages]), shape, source)
    wide = torch.float64 if layout.dtype == "float64" else torch.float32

    @lru_cache(64)
    def launchers(device: torch.device, count: int, *steps: int) -> tuple[list[Launcher], Launcher]:
        means = [
            Launcher(pixels.sum_grays, count * parts, (steps[0], *constants, i)) for i in jitters
        ]
        return means, Launcher(pixels.map_pixels, count * tiles, (*steps, *constants, result))

    def run(images: Tensor, target: Tensor, drawn: Tensor) -> None:
        count = images.shape[0] * frames
        means, finish = launchers(images.device, count, images.stride(0), target.stride(0))
        sums = drawn.new_empty(count * len(stages) * parts if means else 0, dtype=wide)
        for add_up in means:
            add_up(images, drawn, sums)
        finish(images, target, drawn, sums)

    return run


def _strides(layout: Layout, tensor: Tensor) -> Constants | None:
    """Give the strides within a sample and its size, unless its stack needs several strides."""
    axis = layout.channel_axis
    frames = tensor[0].unsqueeze(-3) if axis is None else tensor[0].movedim(axis, -3)
    try:
        stack, channel, row, pixel = frames.view(-1, layout.channels, *layout.size).stride()
    except RuntimeError:
        return None
    return Constants(
        stack=stack, channel=channel, row=row, pixel=pixel, height=layout.height, width=layout.width
    )
