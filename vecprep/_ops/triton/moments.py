"""Moments on a GPU: one launch to measure all leaves, and one to merge and normalise them."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch._C import _are_functorch_transforms_active, _is_tracing
from torch.compiler import is_compiling

from vecprep._arrays import tree
from vecprep._arrays.backend import forced_path, is_tensor, suits_fused_kernels, to_tensor
from vecprep._ops.binding import BoundStep, signature
from vecprep._ops.device_faults import DeviceFaults
from vecprep._ops.normalization import Normalization
from vecprep._ops.table import MOMENT_ROWS, TABLE_ROWS, FeatureLayout
from vecprep._ops.torch import moments as reference
from vecprep._ops.triton import moment_kernels as kernels
from vecprep._ops.triton import trials
from vecprep._ops.triton.launch import MOST_LEAVES, Constants, Launcher, constant, trusted

_TILE, _WARPS = 2048, 8
_MERGED = 1024  # the most moments of chunks that one program pools
_CHUNK_VALUES = 128  # the fewest of a feature in a chunk, so that scratch stays small
_ENOUGH_PROGRAMS = 256
_MOST_VALUES = 2**31 - 2**24  # the kernels count in int32
_CHUNKS = "measured", "written"
_BYTES = torch.bool, torch.uint8, torch.int8
_DTYPES = {*_BYTES, torch.short, torch.int, torch.long, torch.half, torch.bfloat16}
_DTYPES |= {torch.float, torch.double}


def _describe(layout: FeatureLayout, dtypes: list[torch.dtype], target: torch.dtype) -> Any:
    """Return a leaf's tiling: 128 bytes of a row, or down to 32 to have enough programs."""
    features, itemsize = layout.features, dtypes[0].itemsize
    columns = triton.next_power_of_2(min(features, max(128 // (itemsize * layout.inner), 1)))
    while columns * itemsize > 32 and features * _MERGED < _ENOUGH_PROGRAMS * columns**2 * 0.9:
        columns //= 2
    tiles, are_bytes = triton.cdiv(features, columns), set(dtypes) <= set(_BYTES)
    is_narrow = all(x == torch.float or x.itemsize <= 2 for x in dtypes) and target != torch.double
    return {
        "features": features,
        "inner": layout.inner,
        "values": layout.values_per_feature(),  # in one sample
        "columns": columns,
        "rows": _TILE // columns,
        "tiles": tiles,
        "measured": _MERGED // columns,  # the most chunks in `measure`
        "written": max(_MERGED // columns, 8 * _ENOUGH_PROGRAMS // tiles),  # and in `normalize`
        "sums": tl.int32 if are_bytes else tl.float64,
        "squares": tl.int64 if are_bytes else tl.float64,
        "work": tl.float32 if is_narrow else tl.float64,
    }


def _plan(state: Normalization, sources: Sequence[Tensor], mask: Any, head: Any) -> Any:
    """Return `run(tables, sources, targets)`, or None if the kernels fail their trial.

    `sources` has each leaf's batch, and after those any final observations. To learn, `run` also
    takes the mask and the head.
    """
    count, device = len(state.leaves), sources[0].device
    target, leaves, tiles, settings = getattr(torch, state.scaling.dtype), [], 0, []
    for index, leaf in enumerate(state.leaves.values()):
        own = sources[index::count]
        shape = _describe(leaf.layout, [x.dtype for x in own], target)
        span = 0 if mask is None else own[-1].numel() // math.prod(mask.shape)  # of one flag
        inputs = 0 if head is None else head[0].shape[1]
        leaves.append({**shape, "first_tile": tiles, "span": span, "inputs": inputs})
        tiles += shape["tiles"]
        settings.append(constant(device, (*state.scaling.numbers, *(leaf.decay or (1, 0)))))
    described = Constants(*(Constants(**leaf) for leaf in leaves))
    dtypes = target, *(x.dtype for x in (*sources, *(head or ())))
    variant = described, dtypes, state.learns, state.output, state.faults is None
    trial = functools.partial(trials.try_normalization, bind, sources, mask, head, state)
    if not trusted("normalisation", device, variant, trial):
        return None

    samples = [x.numel() // leaf.layout.width for x in own]
    lengths, longest = (*samples, 0)[:2], max(samples)
    needed = [triton.cdiv(longest * x["values"], max(x["rows"], _CHUNK_VALUES)) for x in leaves]
    measured, written = (max(map(min, needed, (x[most] for x in leaves))) for most in _CHUNKS)
    programs = tiles, written if state.output else 1
    fixed = tuple(settings), *lengths, measured, state.output == "denormalized", described
    if not state.learns:
        return Launcher(kernels.normalize, programs, (*[None] * 5, *fixed), _WARPS)
    faults = None
    if state.faults is not None:
        faults = state.faults.get((device, count)) or DeviceFaults(count, device)
        state.faults[device, count] = faults
    normalize = Launcher(kernels.normalize, programs, (faults and faults.counts, *fixed), _WARPS)
    is_wide = all(x["sums"] == tl.float64 for x in leaves)  # and so takes twice the registers
    warps = 2 * _WARPS if is_wide else _WARPS
    measure = Launcher(kernels.measure, (tiles, measured), (*lengths, described), warps)
    sizes = [
        (TABLE_ROWS + min(measured, x["measured"]) * MOMENT_ROWS, x["features"] + 1) for x in leaves
    ]
    order, always = leaf.table.order, constant(device, True)
    flag = always if state.switch is None else state.switch.flag(device)
    masks_values = mask is not None and math.prod(mask.shape) > samples[-1]

    def learn(tables: Any, sources: Any, targets: Any, mask: Any, head: Any) -> None:
        if faults and not order.is_capturing and (new := faults.poll()) is not None:
            for path in itertools.compress(state.leaves, new):
                state.on_fault(path)
        scratch, offered = tuple(map(tables[0].new_empty, sizes)), None
        if mask is not None:
            mask = to_tensor(mask, device).contiguous()
        if masks_values:  # a sample counts if any of its values does
            offered = mask.reshape(samples[-1], -1).any(1).sum()
            offered = offered + samples[0] if lengths[1] else offered
        switch = flag if order.is_capturing else always
        measure(tables, sources, scratch, switch, mask)
        normalize(tables, sources, targets, scratch, switch, offered, head)  # the one write

    return learn


def bind(state: Normalization, batch: Any, mask: Any, out: Any, finals: Any) -> BoundStep:
    example, paths, has_output = (batch, mask, out, finals), list(state.leaves), bool(state.output)

    def leaves_of(nest: Any) -> tuple[Tensor, ...]:
        return () if nest is None else tuple(map(tree.flatten(nest).__getitem__, paths))

    sources, head = leaves_of(batch) + leaves_of(finals), None if has_output else out
    if len(paths) > MOST_LEAVES or not _suit(sources, head or leaves_of(out)):
        return reference.bind(state, *example)
    may_learn = state.learns or state.switch is not None  # a graph must be able to start learning
    learn: Any = may_learn and _plan(state._replace(learns=True), sources, mask, head)
    use = has_output and not state.learns and _plan(state, sources, None, None)
    if learn is None or use is None:
        return reference.bind(state, *example)
    arrays, device = [leaf.table for leaf in state.leaves.values()], sources[0].device
    expected, lock, learns, order = signature(example), state.lock, state.learns, arrays[0].order
    is_plain, are_contiguous = is_tensor(batch), all(x.is_contiguous() for x in sources)
    allocate: Any = torch.empty_like
    if {x.dtype for x in sources} != {dtype := getattr(torch, state.scaling.dtype)}:
        allocate = functools.partial(allocate, dtype=dtype)

    def step(batch: Any, mask: Any, out: Any, finals: Any) -> Any:
        if is_compiling() or signature((batch, mask, out, finals)) != expected:
            return None
        sources = (batch,) if is_plain and finals is None else leaves_of(batch) + leaves_of(finals)
        if not are_contiguous:
            sources = tuple(map(Tensor.contiguous, sources))
        head, targets = None if has_output else out, None
        if out is not None:  # autograd must notice if it had saved the old values
            torch.autograd.graph.increment_version(head or (targets := leaves_of(out)))
        elif has_output:
            targets = tuple(map(allocate, sources))
        with lock:
            tables: tuple[Tensor, ...] = ()
            for array in arrays:
                tables += (array.on(device, write=learns),)
            if learns or (learn and order.is_capturing):
                learn(tables, sources, targets, mask, head)
            elif use:
                use(tables, sources, targets)
        if targets is None or out is not None:
            return out if has_output else True
        if is_plain:
            return targets[0] if finals is None else targets
        first = tree.replace_leaves(batch, dict(zip(paths, targets, strict=False)))
        last = dict(zip(paths, targets[len(paths) :], strict=False))
        return first if finals is None else (first, tree.replace_leaves(finals, last))

    if not (use and is_plain and are_contiguous and mask is out is finals is None):
        return step
    shape, given, path, array = batch.shape, batch.dtype, forced_path.get(), arrays[0]

    def serve(x: Any, mask: Any, out: Any, finals: Any) -> Any:
        """Take the shortest of all steps, in which the general one's guard and loops would show."""
        if (
            not is_compiling()
            and type(x) is Tensor
            and mask is out is finals is None
            and (x.dtype is given and x.shape == shape and x.device == device)
            and (x.is_contiguous() and forced_path.get() is path)
            and not (x.requires_grad or _is_tracing() or _are_functorch_transforms_active())
        ):
            with lock:
                table = array.on(device)
                if not order.is_capturing:
                    use((table,), (x,), (result := allocate(x),), kind=x.data_ptr() % 16)
                    return result
        return step(x, mask, out, finals)

    return serve


def _suit(sources: Sequence[Any], written: Sequence[Any]) -> bool:
    """Return whether the kernels can read the first tensors, and write the others in place."""
    return (
        all(is_tensor(x) and suits_fused_kernels(x) for x in sources)
        and all(type(x) in (Tensor, torch.nn.Parameter) and x.is_contiguous() for x in written)
        and all(
            x.device == sources[0].device and x.dtype in _DTYPES and 0 < x.numel() < _MOST_VALUES
            for x in (*sources, *written)
        )
    )
