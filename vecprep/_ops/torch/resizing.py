"""Resizing images in torch's operations. No matrix product, which autocast would make coarse."""

import torch

from vecprep._arrays.formulas import Constants


def resize(images: torch.Tensor, taps: Constants) -> torch.Tensor:
    rows, row_weights, columns, column_weights = taps.beside(images)
    blended = _blend(images, 1, rows, row_weights[..., None])
    return _blend(blended, 2, columns, column_weights).round_().to(torch.uint8)


def _blend(x: torch.Tensor, axis: int, picks: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    total = x.index_select(axis, picks[0]) * weights[0]
    for tap in range(1, len(picks)):
        total.addcmul_(x.index_select(axis, picks[tap]), weights[tap])
    return total
