"""Moments on a GPU: one launch to measure a batch, and one to merge it and normalise."""

import functools
import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from vecprep._arrays.backend import is_tensor, refuse_in_capture, suits_fused_kernels, to_tensor
from vecprep._ops.binding import guarded
from vecprep._ops.normalization import Leaf, LeafStep, Normalization, bind_leaves, parts_of
from vecprep._ops.table import MOMENT_ROWS, TABLE_ROWS, Decay, FeatureLayout
from vecprep._ops.torch import moments as reference
from vecprep._ops.triton import moment_kernels as kernels
from vecprep._ops.triton import trials
from vecprep._ops.triton.launch import Launcher, trusted
from vecprep._persistence.interrupts import Commit

_TILE, _WARPS = 2048, 8
_MERGED = 1024  # the most moments of chunks that one program pools
_CHUNK_VALUES = 128  # the fewest of a feature in a chunk, so that scratch stays small
_ENOUGH_PROGRAMS = 256
_MOST_VALUES = 2**31 - 2**24  # the kernels count in int32
_BYTES = torch.bool, torch.uint8, torch.int8
_DTYPES = {*_BYTES, torch.short, torch.int, torch.long, torch.half, torch.bfloat16}
_DTYPES |= {torch.float, torch.double}


class _Variant(NamedTuple):
    """All that makes Triton compile other code."""

    layout: FeatureLayout
    learned: tuple[tuple[torch.dtype, int], ...]  # each dtype, and how many values a flag covers
    applied: tuple[torch.dtype, torch.dtype] | None  # of the input and of the output
    inverse: bool


def _tiling(layout: FeatureLayout, itemsize: int) -> dict[str, int]:
    """Take 128 bytes of a row, or down to 32 where that would leave too few programs."""
    columns = triton.next_power_of_2(min(layout.features, max(128 // (itemsize * layout.inner), 1)))
    while (
        columns * itemsize > 32 and layout.features * _MERGED < _ENOUGH_PROGRAMS * columns**2 * 0.9
    ):
        columns //= 2
    sizes = {
        "VALUES": layout.values_per_feature(),
        "FEATURES": layout.features,
        "INNER": layout.inner,
    }
    return sizes | {"ROWS": _TILE // columns, "COLUMNS": columns}


@functools.lru_cache(256)
def _plan(
    device: torch.device, variant: _Variant, lengths: tuple[int, ...], samples: int
) -> tuple[list[Launcher], tuple[int, int], Launcher]:
    """Return a launch to measure each learned part, the scratch's shape, and the last launch."""
    layout, learned, applied, inverse = variant
    source, target = applied or (learned[0][0], torch.double)
    tiling = _tiling(layout, source.itemsize)
    tiles, most = triton.cdiv(layout.features, tiling["COLUMNS"]), _MERGED // tiling["COLUMNS"]

    def count_chunks(samples: int, most: int) -> int:
        values = samples * layout.values_per_feature()
        return max(min(triton.cdiv(values, max(tiling["ROWS"], _CHUNK_VALUES)), most), 1)

    measures, measured = [], 0
    for (dtype, span), length in zip(learned, lengths, strict=True):
        sums = (tl.int32, tl.int64) if dtype in _BYTES else (tl.float64, tl.float64)
        chunks = count_chunks(length, most // len(learned))
        fixed = length, measured, span, *sums, *tiling.values()
        warps = _WARPS if dtype in _BYTES else 2 * _WARPS  # float64 sums take twice the registers
        measures.append(Launcher(kernels.measure, chunks * tiles, fixed, warps))
        measured += chunks
    narrow = (source == torch.float or source.itemsize <= 2) and target != torch.double
    fixed = samples, measured, inverse, tl.float32 if narrow else tl.float64, most, *tiling.values()
    programs = tiles * count_chunks(samples, max(most, 8 * _ENOUGH_PROGRAMS // tiles))
    last = Launcher(kernels.normalize, programs, fixed, _WARPS)
    return measures, (TABLE_ROWS + measured * MOMENT_ROWS, layout.features + 1), last


@functools.cache  # and never freed, since a captured graph may read it
def _settings(device: torch.device, scaling: tuple[float, ...], decay: Decay | None) -> Tensor:
    refuse_in_capture("a first step with these settings", "run the same step once before it")
    with torch.inference_mode(False):
        return torch.tensor([*scaling, *(decay or (1, 0))], dtype=torch.double, device=device)


def _bind_leaf(
    state: Normalization, leaf: Leaf, x: Any, mask: Any, out: Any, finals: Any
) -> LeafStep:
    example, inputs = (x, mask, out, finals), [x] if finals is None else [x, finals]
    if not (all(_suits(y, x) for y in inputs) and (out is None or out.is_contiguous())):
        return reference.bind_leaf(state, leaf, *example)
    device, layout, dtype = x.device, leaf.layout, getattr(torch, state.scaling.dtype)
    parts = parts_of(x, mask, finals) if state.learns else []
    spans = tuple((y.dtype, 0 if m is None else y.numel() // math.prod(m.shape)) for y, m in parts)
    # The first launch merges what was measured, and each writes one output, if there are any.
    outputs = [(y.dtype, dtype) for y in inputs] if state.output else [None]
    inverse = state.output == "denormalized"
    variants = tuple(
        _Variant(layout, () if i else spans, o, inverse) for i, o in enumerate(outputs)
    )
    trial = functools.partial(trials.try_normalization, bind, state, leaf, *example)
    if not trusted("normalisation", device, variants, trial):
        return reference.bind_leaf(state, leaf, *example)

    lengths = tuple(y.numel() // layout.width for y, _ in parts)
    samples = [y.numel() // layout.width for y in inputs] if state.output else [0]
    plans = [
        _plan(device, variant, lengths if variant.learned else (), count)
        for variant, count in zip(variants, samples, strict=True)
    ]
    (measures, scratch_shape, _), launches = plans[0], [plan[2] for plan in plans]
    settings = _settings(device, state.scaling.numbers, leaf.decay)
    has_partial_samples = any(0 < span < layout.width for _, span in spans)

    def step(x: Tensor, mask: Any, out: Any, finals: Any, commits: list[Commit]) -> Any:
        x, finals = x.contiguous(), None if finals is None else finals.contiguous()
        table, scratch, count = leaf.table.on(device, write=state.learns), None, None
        if state.learns:
            mask = None if mask is None else to_tensor(mask, device).contiguous()
            parts = parts_of(x, mask, finals)
            scratch = torch.empty(scratch_shape, dtype=torch.double, device=device)
            for measure, part in zip(measures, parts, strict=True):
                measure(*part, table, scratch)
            if has_partial_samples:  # a sample counts if any of its values does
                pairs = zip(lengths, parts, strict=True)
                count = sum(
                    n if m is None else m.reshape(n, -1).any(1).sum() for n, (_, m) in pairs
                )
        merge = functools.partial(launches[0], table, settings, scratch, count)
        if state.output is None:
            commits.append(functools.partial(merge, None, None))
            return True
        if out is None:
            out = torch.empty_like(x, dtype=dtype)
        else:  # autograd must notice if it had saved the old values
            torch.autograd.graph.increment_version(out)
        commits.append(functools.partial(merge, x, out))
        if finals is None:
            return out
        last = torch.empty_like(finals, dtype=dtype)
        commits.append(functools.partial(launches[1], table, settings, None, None, finals, last))
        return out, last

    return guarded(step, *example, [])


def _suits(x: Any, like: Any) -> bool:
    if not (is_tensor(x) and suits_fused_kernels(x) and x.device == like.device):
        return False
    return x.dtype in _DTYPES and 0 < x.numel() < _MOST_VALUES


bind = functools.partial(bind_leaves, _bind_leaf)
