"""The image transforms that are timed, and what kornia or plain torch offers in their place."""

from functools import partial

import numpy as np
import torch

from testing.timing import Call
from vecprep import augment

SIDE, PAD, CANVAS = 64, 4, 72
TRANSFORMS = {
    "Crop": partial(augment.Crop, PAD),
    "Crop, edge": partial(augment.Crop, PAD, fill="edge"),
    "Cutout": augment.Cutout,
    "Translate": partial(augment.Translate, CANVAS),
    "Flip": augment.Flip,
    "Rotate90": augment.Rotate90,
    "Grayscale": augment.Grayscale,
    "ColorJitter": augment.ColorJitter,
    "RandomConv": augment.RandomConv,
    "Intensity": augment.Intensity,
    "Compose": partial(augment.Compose, augment.Crop(PAD), augment.Cutout()),
    "OneOf": partial(augment.OneOf, augment.Crop(PAD), augment.Cutout(), augment.Identity()),
}


def kornia_peers(name: str, frames: np.ndarray, device: str) -> dict[str, Call]:
    import kornia.augmentation as ka

    images = (torch.from_numpy(frames).to(device).permute(0, 3, 1, 2) / 255).contiguous()
    if name == "RandomConv":  # neither library has one
        return {
            "torch, a convolution a frame": partial(_convolve_each, images),
            "torch, one grouped convolution": partial(_convolve_grouped, images),
        }
    crop = partial(ka.RandomCrop, (SIDE, SIDE), padding=PAD)
    cutout = partial(ka.RandomErasing, (10**2 / SIDE**2, 30**2 / SIDE**2), (1 / 3, 3), p=1.0)
    makers = {
        "Crop": crop,
        "Crop, edge": partial(crop, padding_mode="replicate"),
        "Cutout": cutout,
        "Translate": partial(ka.RandomCrop, (CANVAS, CANVAS), padding=CANVAS - SIDE),
        "Flip": ka.RandomHorizontalFlip,
        "Rotate90": partial(ka.RandomRotation90, (0, 3), resample="nearest", p=1.0),
        "Grayscale": partial(ka.RandomGrayscale, p=0.5),
        "ColorJitter": partial(ka.ColorJitter, 0.4, 0.4, 0.4, 0.5),
        "Intensity": partial(ka.ColorJitter, 0.1),
        "Compose": lambda: torch.nn.Sequential(crop(), cutout()),
    }  # it has no choice for each sample
    return {"kornia": partial(makers[name]().to(device), images)} if name in makers else {}


def _convolve_each(images: torch.Tensor) -> torch.Tensor:
    weights = torch.empty(len(images), 3, 3, 3, 3, device=images.device).uniform_(-1 / 3, 1 / 3)
    pairs = zip(images.split(1), weights, strict=True)
    return torch.cat([torch.nn.functional.conv2d(*pair, padding=1) for pair in pairs])


def _convolve_grouped(images: torch.Tensor) -> torch.Tensor:
    weights = torch.empty(3 * len(images), 3, 3, 3, device=images.device).uniform_(-1 / 3, 1 / 3)
    groups = images.reshape(1, -1, SIDE, SIDE)
    return torch.nn.functional.conv2d(groups, weights, padding=1, groups=len(images))
