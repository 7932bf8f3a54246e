"""The device path: the kernels' work as batched torch operations that never read a value back.

A batch is read as `[sample, outer, feature, inner]`. A device without float64 works in float32,
while its table stays on the CPU.
"""

from collections.abc import Iterable

import torch
from torch import Tensor

from vecprep._batch.backend import has_float64, is_compiling
from vecprep._ops.table import FROZEN, LARGEST, MEAN, RETAINED, SKIPPED, VAR, WEIGHT, combine
from vecprep.stats._scaling import Scaling

_CHUNK_VALUES = 1 << 22  # bounds the float64 temporaries of eager mode to 32 MB each
_SAMPLE_AXES = (0, 1, 3)


def widest_float(device: torch.device) -> torch.dtype:
    """Give the most exact dtype that a device has."""
    return torch.float64 if has_float64(device) else torch.float32


def is_usable(values: Tensor) -> Tensor:
    """Tell for each value whether it may enter statistics."""
    return values.abs() <= LARGEST if values.dtype == torch.float64 else values.isfinite()


def _measure_chunk(x: Tensor, mask: Tensor | None) -> Tensor:
    length, outer, _, inner = x.shape
    values = x.detach().to(widest_float(x.device))
    taken = is_usable(values) if mask is None else is_usable(values) & mask[:, None, :, None]
    values = torch.where(taken, values, torch.nan)
    weight = taken.sum(_SAMPLE_AXES)
    divisor = weight.clamp(min=1)
    rough = values.nansum(_SAMPLE_AXES) / divisor
    values.sub_(rough[:, None])
    shift = values.nansum(_SAMPLE_AXES) / divisor  # what rounding left of the mean
    var = values.sub_(shift[:, None]).square_().nansum(_SAMPLE_AXES) / divisor
    skipped = (length if mask is None else mask.sum(0)) * (outer * inner) - weight
    rows = [_exact(weight), _exact(rough) + _exact(shift), _exact(var), _exact(skipped)]
    moments = torch.nn.functional.pad(torch.stack(rows), (0, 1))
    moments[WEIGHT, -1:] += length if mask is None else _exact(mask.any(1).sum())
    return moments


def _exact(values: Tensor) -> Tensor:
    return (values if has_float64(values.device) else values.cpu()).to(torch.float64)


def measure(parts: Iterable[tuple[Tensor, Tensor | None]]) -> Tensor:
    """Give the moments of batches together. A mask is `[sample, 1]` or `[sample, feature]`."""
    found = []
    for x, mask in parts:
        if is_compiling() or x.numel() <= _CHUNK_VALUES:
            found.append(_measure_chunk(x, mask))
            continue
        step = max(1, _CHUNK_VALUES * len(x) // x.numel())
        for start in range(0, len(x), step):
            flags = None if mask is None else mask[start : start + step]
            found.append(_measure_chunk(x[start : start + step], flags))
            found = [_join(*found)]
    return _join(*found)


def _join(total: Tensor, *others: Tensor) -> Tensor:
    for other in others:
        merged = combine(*total[:SKIPPED], *other[:SKIPPED])
        total = torch.stack([*merged, total[SKIPPED] + other[SKIPPED]])
    return total


def absorb(table: Tensor, moments: Tensor, fade: Tensor | None) -> None:
    """Multiply a table's weights by `fade` and add moments, in place."""
    weight, mean, var, retained = table[WEIGHT], table[MEAN], table[VAR], table[RETAINED]
    learning = table[FROZEN] == 0
    if fade is not None:
        factor = torch.where(learning, fade, 1.0)
        weight, retained = weight * factor, retained * factor
    merged = combine(weight, mean, var, moments[WEIGHT], moments[MEAN], moments[VAR])
    changed = learning & (moments[WEIGHT] > 0)
    rows = torch.where(changed, torch.stack(merged), torch.stack([weight, mean, var]))
    skipped = table[SKIPPED] + moments[SKIPPED] * learning
    table[:FROZEN] = torch.cat([rows, skipped[None], retained[None]])


def mean_and_spread(table: Tensor, scaling: Scaling) -> tuple[Tensor, Tensor]:
    """Give what a normalisation subtracts and what it divides by, for each feature."""
    floor, inside, outside = scaling.terms
    spread = (table[VAR, :-1].clamp(min=floor) + inside).sqrt() + outside
    return table[MEAN, :-1] * float(scaling.center), spread


def apply(x: Tensor, table: Tensor, scaling: Scaling, inverse: bool) -> Tensor:
    """Normalise a batch whose last two axes are `[feature, inner]`, or do the inverse."""
    dtype = getattr(torch, scaling.dtype)
    narrow = (x.dtype == torch.float32 or x.dtype.itemsize <= 2) and dtype != torch.float64
    work = torch.float32 if narrow else widest_float(x.device)
    mean, spread = mean_and_spread(table, scaling)

    def term(values: Tensor) -> Tensor:
        return values.to(work).to(x.device)[:, None]

    if inverse:
        return torch.addcmul(term(mean), x.to(work), term(spread)).to(dtype)
    scale = spread.reciprocal().clamp(max=torch.finfo(work).max)
    # In float32 the offset carries the part of the mean that the subtraction cannot hold.
    offset = (mean.to(work).to(torch.float64) - mean) * scale
    result = (x.to(work) - term(mean)).mul_(term(scale)).add_(term(offset))
    if scaling.clip is not None:
        result = result.clamp(-scaling.clip, scaling.clip)
    return result.to(dtype)
