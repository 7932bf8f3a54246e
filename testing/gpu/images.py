"""Image transforms with their draws, beside DrQ-v2's shift, kornia and a copy."""

import importlib.util
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from testing.gpu.case import Case
from testing.timing import Contest
from testing.transforms import TRANSFORMS, kornia_peers
from vecprep import augment


def noise(device: str, *shape: int) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    return torch.randint(256, shape, generator=generator, dtype=torch.uint8).to(device)


def _drq_shift(images: Tensor, pad: int) -> Tensor:
    """DrQ-v2's method: repeat the edge, then sample a grid that is moved by whole pixels."""
    count, _, side, _ = images.shape
    padded, full = torch.nn.functional.pad(images, (pad,) * 4, "replicate"), side + 2 * pad
    centres = torch.linspace(1 / full - 1, 1 - 1 / full, full, device=images.device)[:side]
    xs = centres[None, :, None].repeat(side, 1, 1)
    grid = torch.cat([xs, xs.transpose(0, 1)], 2)[None].repeat(count, 1, 1, 1)
    shifts = torch.randint(2 * pad + 1, (count, 1, 1, 2), device=images.device, dtype=images.dtype)
    return torch.nn.functional.grid_sample(padded, grid + shifts * (2 / full), align_corners=False)


def _drq(device: str, tiny: bool) -> Contest:
    images = noise(device, *((3, 9, 12, 12) if tiny else (256, 9, 84, 84)))
    crop = augment.Crop(4, fill="edge", seed=0)
    # It needs floats, and is handed them ready-made.
    peers = {"DrQ-v2's shift": partial(_drq_shift, images.float(), 4)}
    return Contest(partial(crop, images), peers, images.clone)


def _frames(name: str, count: int, device: str, tiny: bool, *, planar: bool = False) -> Contest:
    frames = noise(device, *((2, 32, 32, 3) if tiny else (count, 64, 64, 3)))
    images = frames.movedim(-1, 1).contiguous() if planar else frames
    transform, peers = TRANSFORMS[name](seed=0), {}
    if device != "cpu" and not tiny and importlib.util.find_spec("kornia"):
        peers = kornia_peers(name, frames.cpu().numpy(), device)
    return Contest(partial(transform, images), peers, images.clone)


def _of(
    make: Callable[[], augment.Transform], dtype: torch.dtype, device: str, tiny: bool
) -> Contest:
    images = noise(device, *((3, 3, 12, 12) if tiny else (512, 3, 64, 64)))
    images = images if dtype is torch.uint8 else (images / 255).to(dtype)
    return Contest(partial(make(), images), floor=images.clone)


def _moves() -> augment.Transform:
    either = augment.OneOf(augment.Flip(), augment.Cutout(2, 8), augment.Identity())
    return augment.Compose(augment.Crop(4), either, seed=0)


def _colors() -> augment.Transform:
    either = augment.OneOf(augment.ColorJitter(), augment.RandomConv(), augment.Grayscale())
    return augment.Compose(augment.Crop(4), either, seed=0)


def _shift_by_index(images: Tensor, pad: int) -> Tensor:
    count, channels, side, _ = images.shape
    arange = partial(torch.arange, device=images.device)
    shifts = torch.randint(-pad, pad + 1, (2, count, 1, 1), device=images.device)
    rows, columns = (shifts + arange(side)).clamp(0, side - 1)
    samples, planes = arange(count).view(-1, 1, 1, 1), arange(channels).view(-1, 1, 1)
    return images[samples, planes, rows[..., None], columns[:, :, None]]


def to_floats(shape: tuple[int, ...], dtype: torch.dtype, device: str, tiny: bool) -> Contest:
    """DrQ's shift, from frames as they are stored to a network's inputs."""
    sizes = (3, *(12 if size > 12 else size for size in shape[1:])) if tiny else shape
    images = noise(device, *sizes)
    planar = images if shape[1] < shape[3] else images.movedim(-1, 1)
    to_float = augment.ToFloat(shift=-0.5, dtype=dtype, channels_first=True)
    transform = augment.Compose(augment.Crop(4, fill="edge"), to_float, seed=0)
    peers = {
        "DrQ-v2's shift": lambda: (_drq_shift(planar.float(), 4) / 255 - 0.5).to(dtype),
        "indexing": lambda: (_shift_by_index(planar, 4) / 255 - 0.5).to(dtype),
    }
    return Contest(partial(transform, images), peers, partial(images.to, dtype))


_APART = ("Compose", "ColorJitter")
_lean, _large = partial(Case, lean=True), partial(_frames, "Compose", 8192)
_planar = partial(_large, planar=True)
CASES = [
    _lean("Crop, edge, 256 x 9 x 84 x 84", _drq, 2, at_least=3),
    *[
        _lean(f"Crop and ToFloat, {name}", partial(to_floats, *kind), 2, at_least=3, within=1.5)
        for name, kind in {
            "256 x 9 x 84 x 84": ((256, 9, 84, 84), torch.float32),
            "256 x 9 x 84 x 84 to float16": ((256, 9, 84, 84), torch.float16),
            "2048 frames, channels moved": ((2048, 64, 64, 3), torch.float32),
            "2048 frames, channels moved, to bfloat16": ((2048, 64, 64, 3), torch.bfloat16),
        }.items()
    ],
    _lean("crop and cutout, 8192 frames", _large, 2, within=1.5),
    _lean("crop and cutout, 8192 frames, channels first", _planar, 2, within=1.5),
    *[
        _lean(f"{name}, 2048 frames", partial(_frames, name, 2048), 2)
        for name in TRANSFORMS
        if name not in _APART
    ],
    _lean("ColorJitter, 2048 frames", partial(_frames, "ColorJitter", 2048), 3),
    _lean("crop, then flip or cutout, 512 float32 frames", partial(_of, _moves, torch.float32), 2),
    _lean("crop, then one of three colours, 512 frames", partial(_of, _colors, torch.uint8), 3),
]
