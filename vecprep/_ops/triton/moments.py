"""Moments on a GPU: one launch to measure a batch, and one to merge it and normalise."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from vecprep._arrays.backend import is_tensor, refuse_in_capture, suits_fused_kernels, to_tensor
from vecprep._ops.contract import Job, Part, Scaling
from vecprep._ops.exposed import ExposedArray
from vecprep._ops.table import (
    FROZEN,
    MOMENT_ROWS,
    TABLE_ROWS,
    VAR,
    Decay,
    FeatureLayout,
    empty_table,
)
from vecprep._ops.torch import moments as reference
from vecprep._ops.triton import moment_kernels as kernels
from vecprep._ops.triton.launch import Launcher, trusted

_TILE, _WARPS = 2048, 8
_MERGED = 1024  # the most moments of pieces that one program pools
_PIECE_VALUES = 128  # the fewest of a feature in a piece, so that notes are small beside a batch
_ENOUGH_PROGRAMS = 256
_MOST_VALUES = 2**31 - 2**24  # the kernels count in int32
_BYTES = torch.bool, torch.uint8, torch.int8
_DTYPES = {*_BYTES, torch.short, torch.int, torch.long, torch.half, torch.bfloat16}
_DTYPES |= {torch.float, torch.double}


class _Variant(NamedTuple):
    """All that makes Triton compile other code."""

    form: FeatureLayout
    learned: tuple[tuple[torch.dtype, int], ...]  # each dtype, and how many values a flag covers
    applied: tuple[torch.dtype, torch.dtype] | None  # of the input and of the output
    inverse: bool


def _tiling(form: FeatureLayout, itemsize: int) -> dict[str, int]:
    """Take 128 bytes of a row, or down to 32 where that would leave too few programs."""
    columns = triton.next_power_of_2(min(form.features, max(128 // (itemsize * form.inner), 1)))
    while columns * itemsize > 32 and form.features * _MERGED < _ENOUGH_PROGRAMS * columns**2 * 0.9:
        columns //= 2
    sizes = {"VALUES": form.values_per_feature, "FEATURES": form.features, "INNER": form.inner}
    return sizes | {"ROWS": _TILE // columns, "COLUMNS": columns}


@functools.lru_cache(256)
def _plan(
    device: torch.device, variant: _Variant, lengths: tuple[int, ...], samples: int
) -> tuple[list[Launcher], tuple[int, int], Launcher]:
    """Give a launch for each learned part, the shape of their notes, and the last launch."""
    form, learned, applied, inverse = variant
    source, target = applied or (learned[0][0], torch.double)
    tiling = _tiling(form, source.itemsize)
    tiles, most = triton.cdiv(form.features, tiling["COLUMNS"]), _MERGED // tiling["COLUMNS"]

    def count_pieces(samples: int, most: int) -> int:
        values = samples * form.values_per_feature
        return max(min(triton.cdiv(values, max(tiling["ROWS"], _PIECE_VALUES)), most), 1)

    measures, noted = [], 0
    for (dtype, span), length in zip(learned, lengths, strict=True):
        sums = (tl.int32, tl.int64) if dtype in _BYTES else (tl.float64, tl.float64)
        pieces = count_pieces(length, most // len(learned))
        fixed = length, noted, span, *sums, *tiling.values()
        warps = _WARPS if dtype in _BYTES else 2 * _WARPS  # float64 sums take twice the registers
        measures.append(Launcher(kernels.measure, pieces * tiles, fixed, warps))
        noted += pieces
    narrow = (source == torch.float or source.itemsize <= 2) and target != torch.double
    fixed = samples, noted, inverse, tl.float32 if narrow else tl.float64, most, *tiling.values()
    programs = tiles * count_pieces(samples, max(most, 8 * _ENOUGH_PROGRAMS // tiles))
    last = Launcher(kernels.normalize, programs, fixed, _WARPS)
    return measures, (TABLE_ROWS + noted * MOMENT_ROWS, form.features + 1), last


@functools.cache  # and never freed, since a captured graph may read it
def _settings(device: torch.device, scaling: tuple[float, ...], decay: Decay | None) -> Tensor:
    refuse_in_capture("a first step with these settings", "run the same step once before it")
    with torch.inference_mode(False):
        return torch.tensor([*scaling, *(decay or (1, 0))], dtype=torch.double, device=device)


def _prepare(
    table: ExposedArray,
    form: FeatureLayout,
    scaling: Scaling | None,
    decay: Decay | None,
    parts: Sequence[Part],
    x: Any = None,
    out: Any = None,
    inverse: bool = False,
) -> Job | None:
    """Measure contiguous parts, and give the launch that merges them and normalises `x`.

    Give None if the kernels cannot be trusted with that.
    """
    device, learned, lengths = (parts[0][0] if parts else x).device, [], []
    for batch, mask in parts:
        learned.append((batch.dtype, 0 if mask is None else batch.numel() // mask.numel()))
        lengths.append(batch.numel() // form.width)
    variant = _Variant(form, tuple(learned), None if x is None else (x.dtype, out.dtype), inverse)
    if not trusted("normalisation", device, variant, lambda: _try(device, variant, scaling, decay)):
        return None
    samples = 0 if x is None else x.numel() // form.width
    measures, shape, last = _plan(device, variant, tuple(lengths), samples)
    settings = _settings(device, scaling.numbers if scaling else (0,) * 5, decay)
    values, notes, count = table.on(device, write=bool(parts)), None, None
    if parts:
        notes = torch.empty(shape, dtype=torch.double, device=device)
        for measure, part in zip(measures, parts, strict=True):
            measure(*part, values, notes)
        if any(0 < span < form.width for _, span in learned):
            pairs = zip(lengths, parts, strict=True)
            count = sum(n if m is None else m.reshape(n, -1).any(1).sum() for n, (_, m) in pairs)
    return functools.partial(last, values, settings, notes, count, x, out)


def _try(device: torch.device, variant: _Variant, scaling: Any, decay: Any) -> list[Tensor]:
    """Take two steps, since a launch that is repeated goes another way."""
    form, learned, applied, inverse = variant
    rng, rows = np.random.default_rng(0), min(max(4096 // form.width, 3), 150)
    start = empty_table(form.features)
    start[: VAR + 1, :-1], start[FROZEN, 1:-1:7] = rng.uniform(1, 50, (3, form.features)), 1
    table, results = ExposedArray(start), []

    def draw(dtype: torch.dtype, width: int) -> Tensor:
        values = rng.integers(0, 2 if dtype == torch.bool else 100, (rows, width)) * 1.25
        values[0, 0] = np.nan if dtype.is_floating_point else 0
        return to_tensor(values, device, dtype)

    for _ in range(2):
        parts = [
            (draw(dtype, form.width), draw(torch.bool, form.width // span) if span else None)
            for dtype, span in learned
        ]
        x, out = (draw(dtype, form.width) for dtype in applied) if applied else (None, None)
        if job := _prepare(table, form, scaling, decay, parts, x, out, inverse):
            job()
        else:
            if parts:
                reference.update(table, parts, form, decay)()
            if x is not None:
                reference.apply(x, table, form, scaling, out, inverse)
        results += [] if out is None else [out]
    values = table.on(device)
    return [*results, values[:, :-1], values[0, -1]]


def _suits(x: Tensor) -> bool:
    return x.dtype in _DTYPES and 0 < x.numel() < _MOST_VALUES


def update(
    table: ExposedArray, parts: Sequence[Part], form: FeatureLayout, decay: Decay | None
) -> Job:
    """See `Moments.update`."""
    device = next(batch.device for batch, _ in parts if is_tensor(batch))
    tensors: list[Any] = [
        tuple(None if x is None else to_tensor(x, device).contiguous() for x in part)
        for part in parts
    ]
    job = all(_suits(x) for x, _ in tensors) and _prepare(table, form, None, decay, tensors)
    return job or reference.update(table, tensors, form, decay)


def apply(
    x: Tensor, table: ExposedArray, form: FeatureLayout, scaling: Scaling, out: Any, inverse: bool
) -> Tensor:
    """See `Moments.apply`."""
    if _suits(x) and (out is None or out.is_contiguous()):
        result = x.new_empty(x.shape, dtype=getattr(torch, scaling.dtype)) if out is None else out
        if job := _prepare(table, form, scaling, None, (), x.contiguous(), result, inverse):
            job()
            if out is not None:  # autograd must notice if it had saved the old values
                torch.autograd.graph.increment_version(out)
            return result
    return reference.apply(x, table, form, scaling, out, inverse)


class Step:
    """A step in two launches, or in one if it does not learn."""

    def __init__(
        self,
        table: ExposedArray,
        shape: tuple[int, ...],
        form: FeatureLayout,
        scaling: Scaling,
        decay: Decay | None,
        lock: Any,
        warn: Callable[[], object],
    ) -> None:
        self._sample, self._dtype, self._lock = shape, getattr(torch, scaling.dtype), lock
        self._prepare = functools.partial(_prepare, table, form, scaling, decay)

    def _takes(self, x: Any) -> bool:
        if not (isinstance(x, Tensor) and suits_fused_kernels(x) and x.ndim):
            return False
        return x.shape[1:] == self._sample and _suits(x) and x.is_contiguous()

    def run(self, batch: Any, learn: bool, jobs: list[Job] | None = None) -> Tensor | None:
        if not self._takes(batch):
            return None
        out = torch.empty_like(batch, dtype=self._dtype)
        with self._lock:
            job = self._prepare([(batch, None)] if learn else (), batch, out)
            if job is None:
                return None
            job() if jobs is None else jobs.append(job)
        return out

    def run_with_finals(
        self, batch: Any, finals: Any, mask: Any, jobs: list[Job]
    ) -> tuple[Tensor, Tensor] | None:
        if not (self._takes(batch) and self._takes(finals) and batch.device == finals.device):
            return None
        if mask is not None:
            if mask.shape != finals.shape[:1] or (is_tensor(mask) and mask.device != batch.device):
                return None
            mask = to_tensor(mask, batch.device, torch.bool).contiguous()
        out, last = (torch.empty_like(x, dtype=self._dtype) for x in (batch, finals))
        both = self._prepare([(batch, None), (finals, mask)], batch, out)
        if both is None or (second := self._prepare((), finals, last)) is None:
            return None
        jobs += both, second
        return out, last
