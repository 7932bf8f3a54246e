"""Moments as batched torch operations that never read a value back.

A batch is read as `[sample, outer, feature, inner]`. A device without float64 works in float32,
while its table stays on the CPU.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from vecprep._arrays.backend import has_float64, is_compiling, is_tensor, to_tensor
from vecprep._ops.normalization import Leaf, Part, Scaling, bind_leaves, update_then_apply
from vecprep._ops.numba import moments as on_host
from vecprep._ops.table import (
    FROZEN,
    LARGEST,
    MEAN,
    RETAINED,
    SKIPPED,
    VAR,
    WEIGHT,
    FeatureLayout,
    combine,
)
from vecprep._persistence.interrupts import Commit

_CHUNK_VALUES = 1 << 22  # bounds the float64 temporaries of eager mode to 32 MB each
_SAMPLE_AXES = (0, 1, 3)


def widest_float(device: torch.device) -> torch.dtype:
    return torch.float64 if has_float64(device) else torch.float32


def is_usable(values: Tensor) -> Tensor:
    """Return for each value whether it may enter statistics."""
    return values.abs() <= LARGEST if values.dtype == torch.float64 else values.isfinite()


def _as_samples(x: Tensor, layout: FeatureLayout) -> Tensor:
    return x.reshape(-1, layout.values_per_feature() // layout.inner, layout.features, layout.inner)


def _measure(x: Tensor, mask: Tensor | None) -> Tensor:
    length, outer, _, inner = x.shape
    values = x.detach().to(widest_float(x.device))
    taken = is_usable(values)
    offered: Any = length * outer * inner
    if mask is not None:
        flags = mask[..., None].expand(-1, -1, x[0].numel() // mask.shape[1]).reshape(x.shape)
        taken, offered = taken & flags, flags.sum(_SAMPLE_AXES)
    values = torch.where(taken, values, torch.nan)
    weight = taken.sum(_SAMPLE_AXES)
    divisor = weight.clamp(min=1)
    rough = values.nansum(_SAMPLE_AXES) / divisor
    values.sub_(rough[:, None])
    shift = values.nansum(_SAMPLE_AXES) / divisor  # what rounding left of the mean
    var = values.sub_(shift[:, None]).square_().nansum(_SAMPLE_AXES) / divisor
    rows = [_exact(weight), _exact(rough) + _exact(shift), _exact(var), _exact(offered - weight)]
    moments = torch.nn.functional.pad(torch.stack(rows), (0, 1))
    moments[WEIGHT, -1:] += length if mask is None else _exact(mask.any(1).sum())
    return moments


def _exact(values: Tensor) -> Tensor:
    return (values if has_float64(values.device) else values.cpu()).to(torch.float64)


def _join(total: Tensor, other: Tensor) -> Tensor:
    merged = combine(*total[:SKIPPED], *other[:SKIPPED])
    return torch.stack([*merged, total[SKIPPED] + other[SKIPPED]])


def update(leaf: Leaf, parts: Sequence[Part], learns: Any = True) -> Commit:
    """Measure batches, and return the commit that adds them as one update if a flag `learns`."""
    tensors = [batch for batch, _ in parts if is_tensor(batch)]
    if not tensors:  # a NumPy array beside the batch's tensors
        return on_host.update(leaf, parts)
    table, _, layout, decay = leaf
    moments: Any = None
    device = tensors[0].device
    for batch, mask in parts:
        x = _as_samples(to_tensor(batch, device), layout)
        flags = None if mask is None else to_tensor(mask, device).reshape(x.shape[0], -1)
        chunks: Any = [(x, flags)]
        if not is_compiling() and x.numel() > _CHUNK_VALUES:
            slices = x.split(step := max(1, _CHUNK_VALUES // layout.width))
            masks = [None] * len(slices) if flags is None else flags.split(step)
            chunks = zip(slices, masks, strict=True)
        for chunk in chunks:
            moments = _measure(*chunk) if moments is None else _join(moments, _measure(*chunk))
    values = table.on(moments.device, write=True)
    weight, mean, var, retained = values[WEIGHT], values[MEAN], values[VAR], values[RETAINED]
    learning = values[FROZEN] == 0 if learns is True else (values[FROZEN] == 0) & learns
    if decay is not None:
        samples = moments[WEIGHT] + moments[SKIPPED]
        samples[:-1] /= layout.values_per_feature()
        factor = torch.where(learning, decay.factor(samples), 1.0)
        weight, retained = weight * factor, retained * factor
    merged = combine(weight, mean, var, moments[WEIGHT], moments[MEAN], moments[VAR])
    changed = learning & (moments[WEIGHT] > 0)
    rows = torch.where(changed, torch.stack(merged), torch.stack([weight, mean, var]))
    skipped = values[SKIPPED] + moments[SKIPPED] * learning
    new = torch.cat([rows, skipped[None], retained[None]])

    def write() -> None:
        values[:FROZEN] = new

    return write


def _terms(
    table: Tensor, scaling: Scaling, device: torch.device, work: torch.dtype, inverse: bool
) -> list[Tensor]:
    """Return `shift`, `scale` and `offset`, for `(x - shift) * scale + offset`."""
    mean, scale = scaling.mean_and_spread(table)
    shift, offset = mean.to(work), mean
    if not inverse:
        scale = scale.reciprocal().clamp(max=torch.finfo(work).max)
        offset = (shift - mean) * scale  # the part of the mean that float32 cannot hold
    return [term.to(work).to(device)[:, None] for term in (shift, scale, offset)]


def apply(x: Tensor, leaf: Leaf, scaling: Scaling, out: Any, inverse: bool) -> Tensor:
    """Normalise a batch, or do the inverse."""
    if not is_tensor(x):
        return on_host.apply(x, leaf, scaling, out, inverse)
    dtype, layout = getattr(torch, scaling.dtype), leaf.layout
    if not layout.width or (not is_compiling() and not x.numel()):
        return x.to(dtype, copy=True) if out is None else out
    narrow = (x.dtype == torch.float32 or x.dtype.itemsize <= 2) and dtype != torch.float64
    work = torch.float32 if narrow else widest_float(x.device)
    settings = scaling, x.device, work, inverse
    shift, scale, offset = leaf.table.cached(x.device, settings, lambda t: _terms(t, *settings))
    values = _as_samples(x, layout).to(work)
    result = torch.addcmul(offset, values if inverse else values - shift, scale)
    if scaling.limit < math.inf and not inverse:
        result = result.clamp(-scaling.limit, scaling.limit)
    result = result.to(dtype).reshape(x.shape)
    return result if out is None else out.copy_(result)


bind = partial(bind_leaves, partial(update_then_apply, update, apply))
