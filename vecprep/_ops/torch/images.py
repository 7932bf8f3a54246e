"""Images in torch's operations. A stage sees them as `[sample, plane, height, width, depth]`."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vecprep._arrays.backend import Array, refuse_in_capture, to_tensor
from vecprep._ops.contract import ImageSteps
from vecprep._ops.mirrored import MirroredArray
from vecprep._ops.numba import images as on_host
from vecprep._ops.stage import BLUE_WEIGHT, RED_WEIGHT, Apply, Stage, run_parts


def bind(
    stages: Sequence[Stage], rules: Mapping[Any, np.ndarray], images: Sequence[Array]
) -> ImageSteps:
    device = device_of(images)
    functions = [make_apply(stage, images[index]) for index, stage in enumerate(stages)]
    return ImageSteps(partial(draw, rules, images[0].shape[0], device), functions, device)


def device_of(images: Sequence[Array]) -> torch.device:
    """Return where to draw for some leaves: on an accelerator, if any of them is on one."""
    devices = [leaf.device for leaf in images if isinstance(leaf, Tensor)]
    return [*[device for device in devices if device.type != "cpu"], *devices][0]


def draw(
    rules: Mapping[Any, np.ndarray], count: int, device: torch.device, state: MirroredArray
) -> dict[Any, Tensor]:
    """Draw on the CPU and upload: one copy, where SplitMix64 in torch takes twenty operations."""
    if not any(map(len, rules.values())):
        return {key: torch.empty((count, 0), dtype=torch.float32, device=device) for key in rules}
    advice = "the fused kernels do not serve here, so call sample() before it and apply() in it"
    refuse_in_capture("a draw on the host", advice)
    return {key: to_tensor(own, device) for key, own in on_host.draw(rules, count, state).items()}


def make_apply(stage: Stage, leaf: Array) -> Apply:
    """Return the function that transforms one leaf. A batch of tensors may hold arrays too."""
    return partial(apply, stage) if isinstance(leaf, Tensor) else on_host.make_apply(stage)


def apply(stage: Stage, images: Tensor, drawn: Array, out: Tensor | None) -> Tensor:
    layout, count = stage.layout, images.shape[0]
    dtype = getattr(torch, stage.result.dtype)
    if count == 0:
        result = images.to(dtype, copy=True).reshape(0, *stage.result.shape)
    elif stage.is_transposed_in(images):
        axis, other = layout.channel_sides
        result = apply(stage.transposed(), images.movedim(axis, other), drawn, None)
        result = result.movedim(other, axis)
    else:
        planes = images.reshape(count, layout.planes, layout.height, layout.width, layout.depth)
        drawn = to_tensor(drawn, images.device)
        if images.requires_grad:  # autograd saves `drawn`, which a wrapper later overwrites
            drawn = drawn.clone()
        if layout.dtype in ("uint16", "uint32", "uint64"):  # few torch operations take these
            signed = planes.view(getattr(torch, layout.dtype[1:]))
            result = _run(stage, signed, drawn).view(dtype)
        else:
            result = _run(stage, planes, drawn)
        result = result.reshape(count, *stage.result.shape).contiguous()
    return result if out is None else out.copy_(result)


def _run(stage: Stage, images: Tensor, drawn: Tensor) -> Tensor:
    if stage.parts:
        return run_parts(stage, [partial(_run, part) for part in stage.parts], images, drawn)
    if stage.kind in _ON_PLANES:
        return _ON_PLANES[stage.kind](stage, images, drawn)
    count, planes, height, width, depth = images.shape
    channels = 1 if stage.kind == "intensity" else 3
    frames = images.movedim(4, 2).reshape(count, -1, channels, height, width)
    dtype = torch.promote_types(images.dtype, torch.float32)
    frames = frames.to(dtype, memory_format=torch.contiguous_format)
    result = _ON_FRAMES[stage.kind](stage, frames, drawn.to(dtype))
    result = (result if stage.layout.is_float else result.round()).to(images.dtype)
    return result.reshape(count, planes, depth, height, width).movedim(2, 4)


def _where(flags: Tensor, changed: Tensor, images: Tensor) -> Tensor:
    return torch.where(flags.reshape(-1, 1, 1, 1, 1), changed, images)


def _rotate(stage: Stage, images: Tensor, drawn: Tensor) -> Tensor:
    images = _where(drawn % 2 == 1, images.rot90(1, (2, 3)), images)
    return _where(drawn >= 2, images.flip(2, 3), images)


def _window(stage: Stage, images: Tensor, drawn: Tensor) -> Tensor:
    (sign, pad, repeats_edge), result, device = stage.settings, stage.result, images.device
    count, planes, height, width, depth = images.shape
    offsets = drawn.long() * sign - pad
    rows = offsets[:, :1] + torch.arange(result.height, device=device)
    columns = offsets[:, 1:] + torch.arange(result.width, device=device)
    inner_rows, inner_columns = rows.clamp(0, height - 1), columns.clamp(0, width - 1)

    # Rows, then columns: neither index is as large as the batch.
    starts = torch.arange(count * planes, device=device).reshape(count, planes, 1) * height
    lines = images.reshape(-1, width * depth)
    lines = lines.index_select(0, (starts + inner_rows[:, None]).flatten())
    items = inner_columns[:, :, None] * depth + torch.arange(depth, device=device)
    items = items.reshape(count, 1, 1, -1).expand(-1, planes, result.height, -1)
    window = lines.reshape(count, planes, result.height, -1).gather(3, items)
    if not repeats_edge:
        row_is_inside = (rows == inner_rows)[:, None, :, None]
        item_is_inside = (columns == inner_columns).repeat_interleave(depth, 1)[:, None, None]
        if window.is_floating_point():  # a product would keep NaN
            window = torch.where(row_is_inside & item_is_inside, window, 0)
        else:
            window.mul_(row_is_inside.to(window.dtype)).mul_(item_is_inside.to(window.dtype))
    return window.reshape(count, planes, result.height, result.width, depth)


def _cutout(stage: Stage, images: Tensor, drawn: Tensor) -> Tensor:
    layout, device = stage.layout, images.device
    count, planes, height, width, depth = images.shape
    if stage.settings:
        dtype = getattr(torch, layout.dtype)
        parts = [images.new_full((1,), level, dtype=dtype) for level in stage.settings]
        color = torch.stack(parts, 1).view(images.dtype)
    else:
        levels = drawn[:, 4:].double() if layout.dtype == "float64" else drawn[:, 4:]
        color = (levels / (255 / layout.white)).to(images.dtype)
    # Rows of width x depth items keep the innermost loop long.
    items = torch.arange(width * depth, device=device)
    channel = torch.arange(planes, device=device)[:, None] * depth + items % depth
    color = color[:, channel % layout.colors][:, :, None]
    rows = torch.arange(height, device=device) - drawn[:, 2:3]
    columns = items // depth - drawn[:, 3:4]
    in_rows = ((rows >= 0) & (rows < drawn[:, 0:1]))[:, None, :, None]
    in_columns = ((columns >= 0) & (columns < drawn[:, 1:2]))[:, None, None]
    lines = images.reshape(count, planes, height, width * depth)
    if images.dtype is not torch.uint8:
        return torch.where(in_rows & in_columns, color, lines).reshape(images.shape)
    # Sums of bytes wrap around exactly, and on a CPU they are far faster than `where`.
    in_box = in_rows.to(images.dtype) * in_columns.to(images.dtype)
    return (color - lines).mul_(in_box).add_(lines).reshape(images.shape)


def _convert(stage: Stage, images: Tensor, drawn: Tensor) -> Tensor:
    (scale, shift, wide), source = stage.settings, getattr(torch, stage.layout.dtype)
    images = images if images.dtype is source else images.view(source)  # `apply` made it signed
    images = images if stage.layout.depth == stage.result.depth else images.movedim(4, 2)
    values = images.to(getattr(torch, wide), memory_format=torch.contiguous_format, copy=True)
    return values.mul_(scale).add_(shift).to(getattr(torch, stage.result.dtype))


def _luma(frames: Tensor) -> Tensor:
    red, green, blue = frames.split(1, 2)
    return green + (red - green) * RED_WEIGHT + (blue - green) * BLUE_WEIGHT


def _intensity(stage: Stage, frames: Tensor, drawn: Tensor) -> Tensor:
    frames = frames * drawn.reshape(-1, 1, 1, 1, 1)
    return frames if stage.layout.is_float else frames.clamp(0, 255)


def _jitter(stage: Stage, frames: Tensor, drawn: Tensor) -> Tensor:
    white = stage.layout.white
    brightness, contrast, saturation, hue = drawn.reshape(-1, 4, 1, 1, 1).split(1, 1)
    frames = (frames * brightness).clamp(0, white)
    frames = torch.lerp(_luma(frames).mean((3, 4), keepdim=True), frames, contrast).clamp(0, white)
    frames = torch.lerp(_luma(frames), frames, saturation).clamp(0, white)

    red, green, blue = frames.split(1, 2)  # numba/images/colors.py explains this shift of hue
    most, least = frames.amax(2, keepdim=True), frames.amin(2, keepdim=True)
    chroma = most - least
    angle = torch.where(green == most, blue - red + 2 * chroma, red - green + 4 * chroma)
    angle = torch.where(red == most, green - blue, angle)
    offset = (6 * hue - 2 * torch.arange(3, device=frames.device).reshape(3, 1, 1) + 2) % 6 - 5
    distance = ((angle + chroma * offset).abs() - 3 * chroma).abs()
    return (most + chroma - distance).clamp(least, most)


def _convolve(stage: Stage, frames: Tensor, drawn: Tensor) -> Tensor:
    white, side, count = stage.layout.white, stage.settings[0], frames.shape[0]
    groups = (frames - white / 2).transpose(0, 1).flatten(1, 2)  # a group for each sample
    weights, kind = drawn.reshape(count * 3, 3, side, side), frames.device.type
    # Autocast's 8 bits of precision would cost several grey levels.
    with contextlib.nullcontext() if kind == "meta" else torch.autocast(kind, enabled=False):
        groups = torch.nn.functional.conv2d(groups, weights, padding=side // 2, groups=count)
    return (groups + white / 2).clamp(0, white).unflatten(1, (count, 3)).transpose(0, 1)


_Operations = dict[str, Callable[[Stage, Tensor, Tensor], Tensor]]
_ON_PLANES: _Operations = {
    "copy": lambda stage, images, drawn: images.clone(),
    "flip": lambda stage, images, drawn: _where(drawn != 0, images.flip(3), images),
    "rotate": _rotate,
    "window": _window,
    "cutout": _cutout,
    "convert": _convert,
}
_ON_FRAMES: _Operations = {  # floats, as [sample, frame, channel, height, width]
    "grayscale": lambda stage, frames, drawn: _where(drawn != 0, _luma(frames), frames),
    "intensity": _intensity,
    "jitter": _jitter,
    "convolve": _convolve,
}
