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
from vecprep._ops.triton.images.stages import MOVES, flatten
from vecprep._ops.triton.launch import Constants, Launcher, trusted
from vecprep._ops.triton.trials import try_stage

_MAX_STAGES = 32  # the time to compile grows with the square of their number
_MAX_KNOWN = 256  # batch sizes and strides whose launches one stage keeps
_MAX_SPAN = 2**31 - 2**16  # offsets within a sample are int32

Launch = Callable[[Tensor, Tensor, Tensor], None]
Flat = list[dict[str, Any]]


def bind(
    stages: Sequence[Stage], rules: Mapping[Any, np.ndarray], images: Sequence[Array]
) -> ImageSteps:
    count, device = images[0].shape[0], reference.device_of(images)
    functions = [
        _make_apply(stage)
        if isinstance(leaf, Tensor) and suits_fused_kernels(leaf)
        else reference.make_apply(stage, leaf)
        for stage, leaf in zip(stages, images, strict=False)
    ]
    return ImageSteps(make_draw(rules, count, device), functions, device)


@lru_cache(256)  # each new batch size is bound anew
def _make_apply(stage: Stage) -> Apply:
    stages, fallback = flatten(stage), partial(reference.apply, stage)
    if len(_places(stages, "convolve")) > 1 or len(stages) > _MAX_STAGES:
        return partial(_by_parts, stage, [_make_apply(part) for part in stage.parts])
    known: dict[Any, tuple[str, Launch | None]] = {}
    shape, dtype = stage.result.shape, getattr(torch, stage.result.dtype)

    def apply(images: Tensor, drawn: Array, out: Tensor | None = None) -> Tensor:
        count, device = images.shape[0], images.device
        if images.is_neg() or count == 0:
            return fallback(images, drawn, out)
        if type(drawn) is not Tensor or drawn.device != device or drawn.requires_grad:
            drawn = to_tensor(drawn, device)
            if drawn.requires_grad and torch.is_grad_enabled():
                return fallback(images, drawn, out)
        if out is not None:
            target = out
        elif images.is_contiguous() or not stage.is_transposed_in(images):
            target = images.new_empty((count, *shape), dtype=dtype)
        else:
            target = images.new_empty((count, *stage.result.transposed().shape), dtype=dtype)
            target = target.movedim(*stage.layout.channel_sides[::-1])
        key = count, images.stride(), target.stride(), images.data_ptr() % 4, target.data_ptr() % 4
        if (found := known.get(key)) is None:
            if len(known) >= _MAX_KNOWN:
                known.clear()
            found = known[key] = _prepare(stage, stages, images, target)
        variant, run = found
        trial = partial(try_stage, apply, stages, images, drawn, target)
        if run is None or not trusted("augmentation", device, variant, trial):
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


def _places(stages: Flat, kind: str) -> list[int]:
    return [index for index, stage in enumerate(stages) if stage["kind"] == kind]


def _prepare(
    stage: Stage, stages: Flat, images: Tensor, target: Tensor
) -> tuple[str, Launch | None]:
    """Return the trial's variant and, if a kernel takes them, the launches for such tensors."""
    variant = repr((stage, [(x.stride()[1:], is_word_aligned(x)) for x in (images, target)]))
    if max(sample_span(images), sample_span(target)) > _MAX_SPAN:
        return variant, None
    run = _by_rows(stage, stages, images, target) or _by_pixels(stage, stages, images, target)
    if run is None or images.dtype is not torch.bool:
        return variant, run
    dtype = torch.uint8 if target.dtype is torch.bool else target.dtype
    return variant, lambda x, target, drawn: run(x.view(torch.uint8), target.view(dtype), drawn)


def _by_rows(stage: Stage, stages: Flat, images: Tensor, target: Tensor) -> Launch | None:
    if stage.is_transposed_in(images[0]) and stage.result.is_transposed_in(target[0]):
        stage = stage.transposed()
    elif not (images[0].is_contiguous() and target[0].is_contiguous()):
        return None
    if stage.layout.depth != stage.result.depth or any(s["kind"] not in MOVES for s in stages):
        return None
    aligned = is_word_aligned(images), is_word_aligned(target)
    shape = rows.shape_of(stages, stage.layout, stage.result, aligned)
    constants = (stage.columns, Constants(*[Constants(**each) for each in stages]), shape)
    programs, steps = len(images) * shape.values["tiles"], (images.stride(0), target.stride(0))
    return Launcher(rows.move_rows, programs, (*steps, *constants))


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
    count, steps = len(images) * frames, (images.stride(0), target.stride(0))
    means = [Launcher(pixels.sum_grays, count * parts, (steps[0], *constants, i)) for i in jitters]
    finish = Launcher(pixels.map_pixels, count * tiles, (*steps, *constants, result))

    def run(images: Tensor, target: Tensor, drawn: Tensor) -> None:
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
