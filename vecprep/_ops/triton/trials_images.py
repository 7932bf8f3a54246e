"""First-use trials of the image kernels."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from vecprep._arrays.layout import is_word_aligned, sample_span
from vecprep._ops.mirrored import MirroredArray
from vecprep._ops.stage import Apply

_IMAGE_SAMPLES = 4


def try_drawing(draw: Callable[..., Tensor], columns: int, device: torch.device) -> list[Tensor]:
    """Draw enough values for several programs, from a state that wraps around."""
    state = MirroredArray(np.full(2, -1, np.int64))
    return [draw(state, 2 + 1024 // columns, device), state.on(device)]


def try_stage(
    apply: Apply, images: Tensor, drawn: Tensor, target: Tensor, recolors: bool
) -> list[Tensor]:
    """Transform noise that lies in memory as `images` and `target` do."""
    result = apply(_noise_like(images), drawn[:_IMAGE_SAMPLES], _noise_like(target))
    if not recolors:
        return [result]
    # Rounding adds up over several stages, and cuDNN's TF32 has 10 bits: compare mean levels.
    levels = result.float().flatten(-2).nan_to_num() * (255 if result.is_floating_point() else 1)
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
