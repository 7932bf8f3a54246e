"""Images on a GPU: one launch for a whole combination, and one more for each jitter's mean."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache, partial
from typing import Any

import numpy as np
import torch
import triton
from torch import Tensor

from vecprep._arrays.backend import Array, suits_fused_kernels, to_tensor
from vecprep._arrays.layout import Layout, is_word_aligned, sample_span
from vecprep._ops.contract import ImageSteps
from vecprep._ops.stage import Apply, Stage, run_parts
from vecprep._ops.torch import images as reference
from vecprep._ops.triton.images import pixels, rows
from vecprep._ops.triton.images.draws import make_draw
from vecprep._ops.triton.images.stages import MOVES, Constants, flatten
from vecprep._ops.triton.launch import Launcher, trusted
from vecprep._ops.triton.trials import try_stage

_MAX_STAGES = 32  # the time to compile grows with the square of their number
_MAX_SPAN = 2**31 - 2**16  # offsets within a sample are int32

Launch = Callable[[Tensor, Tensor, Tensor], None]
Flat = list[dict[str, Any]]


def bind(
    stages: Sequence[Stage], rules: Mapping[Any, np.ndarray], images: Sequence[Array]
) -> ImageSteps:
    count, device = images[0].shape[0], reference.device_of(images)
    draws = {key: make_draw(own) for key, own in rules.items()}
    functions = [
        _make_apply(stage)
        if isinstance(leaf, Tensor) and suits_fused_kernels(leaf)
        else reference.make_apply(stage, leaf)
        for stage, leaf in zip(stages, images, strict=False)
    ]
    return ImageSteps(
        lambda state: {key: draw(state, count, device) for key, draw in draws.items()},
        functions,
        device,
    )


@lru_cache(256)  # each new batch size is bound anew
def _make_apply(stage: Stage) -> Apply:
    stages, fallback = flatten(stage), partial(reference.apply, stage)
    if len(_places(stages, "convolve")) > 1 or len(stages) > _MAX_STAGES:
        return partial(_by_parts, stage, [_make_apply(part) for part in stage.parts])
    known: dict[Any, tuple[str, Launch | None]] = {}
    shape, recolors = stage.result.shape, any(each["recolors"] for each in stages)

    def apply(images: Tensor, drawn: Array, out: Tensor | None = None) -> Tensor:
        if images.is_neg() or images.shape[0] == 0:
            return fallback(images, drawn, out)
        if type(drawn) is not Tensor or drawn.device != images.device or drawn.requires_grad:
            drawn = to_tensor(drawn, images.device)
            if drawn.requires_grad and torch.is_grad_enabled():
                return fallback(images, drawn, out)
        target = _empty_result(stage, images, shape) if out is None else out
        aligned = is_word_aligned(images), is_word_aligned(target)
        key = (images.stride()[1:], target.stride()[1:], *aligned)
        if key not in known:
            known[key] = (repr((stage, key)), _prepare(stage, stages, images, target))
        variant, run = known[key]
        trial = partial(try_stage, apply, images, drawn, target, recolors)
        if run is None or not trusted("augmentation", images.device, variant, trial):
            return fallback(images, drawn, out)
        run(images, target, drawn.contiguous())
        if out is not None:
            torch.autograd.graph.increment_version(out)  # lets autograd notice the write
        return target

    return apply


def _by_parts(
    stage: Stage, parts: list[Any], images: Tensor, drawn: Array, out: Tensor | None = None
) -> Tensor:
    """Run a combination that is too large for one kernel."""
    result = run_parts(stage, parts, images, to_tensor(drawn, images.device))
    return result if out is None else out.copy_(result)


def _empty_result(stage: Stage, images: Tensor, shape: tuple[int, ...]) -> Tensor:
    if not stage.layout.is_transposed_in(images):
        return images.new_empty((images.shape[0], *shape))
    axis, other = stage.layout.channel_sides
    memory = images.new_empty((images.shape[0], *stage.result.transposed().shape))
    return memory.movedim(other, axis)


def _places(stages: Flat, kind: str) -> list[int]:
    return [index for index, stage in enumerate(stages) if stage["kind"] == kind]


def _prepare(stage: Stage, stages: Flat, images: Tensor, target: Tensor) -> Launch | None:
    """Return the launches for tensors with these strides, or None if no kernel takes them."""
    if max(sample_span(images), sample_span(target)) > _MAX_SPAN:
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
    aligned = is_word_aligned(images), is_word_aligned(target)
    shape = rows.shape_of(stages, stage.layout, stage.result, aligned)
    constants = (stage.columns, Constants(*[Constants(**each) for each in stages]), shape)

    @lru_cache(64)
    def launcher(device: torch.device, count: int, *strides: int) -> Launcher:
        return Launcher(rows.move_rows, count * shape.values["tiles"], (*strides, *constants))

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
        parts=parts,  # the partial sums of a frame's mean
        conv=[*_places(stages, "convolve"), len(stages)][0],
    )
    constants = (Constants(*[Constants(**each) for each in stages]), shape, source)
    wide = torch.float64 if layout.dtype == "float64" else torch.float32

    @lru_cache(64)
    def launchers(
        device: torch.device, count: int, *strides: int
    ) -> tuple[list[Launcher], Launcher]:
        means = [
            Launcher(pixels.sum_grays, count * parts, (strides[0], *constants, i)) for i in jitters
        ]
        return means, Launcher(pixels.map_pixels, count * tiles, (*strides, *constants, result))

    def run(images: Tensor, target: Tensor, drawn: Tensor) -> None:
        count = images.shape[0] * frames
        means, finish = launchers(images.device, count, images.stride(0), target.stride(0))
        sums = drawn.new_empty(count * len(stages) * parts if means else 0, dtype=wide)
        for add_up in means:
            add_up(images, drawn, sums)
        finish(images, target, drawn, sums)

    return run


def _strides(layout: Layout, tensor: Tensor) -> Constants | None:
    """Return the strides within a sample and its size, unless its stack needs several strides."""
    axis = layout.channel_axis
    frames = tensor[0].unsqueeze(-3) if axis is None else tensor[0].movedim(axis, -3)
    try:
        stack, channel, row, pixel = frames.view(-1, layout.channels, *layout.size).stride()
    except RuntimeError:
        return None
    return Constants(
        stack=stack, channel=channel, row=row, pixel=pixel, height=layout.height, width=layout.width
    )
