"""A whole step of normalisation as one kernel call, for batches that gain nothing from threads."""

import sys
from functools import cache, partial
from typing import Any

import numba
import numpy as np
from numpy import empty, ndarray  # a step is so short that looking these up would show

from vecprep._arrays.backend import host_view, same_kind, to_numpy
from vecprep._ops import threads
from vecprep._ops.normalization import Leaf, LeafStep, Normalization
from vecprep._ops.numba import moment_kernels as kernels
from vecprep._ops.numba.direct import matcher
from vecprep._ops.numba.simd import LANES
from vecprep._ops.table import Decay
from vecprep._persistence.interrupts import Commit

MANY_ROWS = 256  # from here on, rows narrower than a vector are worth joining
CHUNK_VALUES = 1 << 14  # the most that is converted or copied at once

_DTYPES = frozenset(map(np.dtype, ("float32", "float64", "uint8")))
_BOOL = np.dtype(np.bool_)
_NO_UPDATE = -1.0  # in place of the decay factor


@cache
def _compiled(by_columns: bool, source: np.dtype, target: np.dtype, is_masked: bool) -> Any:
    """Return a kernel's entry point, which skips Numba's check of the arguments' types."""
    x, out = (numba.from_dtype(dtype)[:, ::1] for dtype in (source, target))
    rest = numba.float64[:, ::1], numba.intp, numba.float64[::1], numba.float64
    kernel = kernels.step_by_columns if by_columns else kernels.learn_and_apply
    return kernel.compile((x, out, *rest, numba.intp[::1] if is_masked else numba.types.none))


def _readable(value: Any) -> Any:
    """Return an array or CPU tensor as a C-ordered array, or None if that takes a large copy."""
    x = value if type(value) is ndarray else host_view(value)
    if x is None or x.flags.carray:
        return x
    return x.copy() if x.size <= CHUNK_VALUES else None  # Gymnasium's native envs are transposed


def _viewed(value: Any, shape: tuple[int, ...], dtype: np.dtype) -> Any:
    """Return an array or CPU tensor as an array, if it is C-ordered, of this shape and dtype."""
    x = value if type(value) is ndarray else host_view(value)
    return x if x is not None and x.shape == shape and x.dtype == dtype and x.flags.carray else None


def bind_one_kernel(
    state: Normalization, leaf: Leaf, x: Any, mask: Any, out: Any, finals: Any
) -> LeafStep | None:
    """Return a leaf's step for these arguments, or None if one kernel cannot serve them.

    Without `commits` the step runs its kernel at once, and so is the bound step of a plain batch.
    """
    if state.output != "normalized" or state.scaling.dtype not in ("float32", "float64"):
        return None
    if finals is None:
        step = _bind(state, leaf, x, mask is not None, out is not None)
    else:
        step = _bind_with_finals(state, leaf, x, mask is not None)
    return None if step is None or step(x, mask, out, finals, []) is None else step


def _bind(state: Normalization, leaf: Leaf, example: Any, has_mask: bool, has_out: bool) -> Any:
    like = _readable(example)
    if like is None or not like.size or like.dtype not in _DTYPES:
        return None
    statistics, sample, (width, features, inner), decay = leaf
    shape, source, target = like.shape, like.dtype, np.dtype(state.scaling.dtype)
    rows, mask_shape = like.size // width, like.shape[: like.ndim - len(sample)]
    if rows >= MANY_ROWS and width < LANES:
        return None
    work = like.size * target.itemsize
    is_large = work >= threads.MIN_BYTES_PER_THREAD
    itemsize = max(source.itemsize, target.itemsize)
    by_columns = width == features and kernels.suits_columns(rows, width, itemsize)
    kernel = _compiled(by_columns, source, target, has_mask)
    indices = np.arange(rows * has_mask) * (width if by_columns else 1)  # for the kernel's `picked`
    scaling, learns, is_flat = state.scaling.packed, state.learns, shape == (rows, width)
    usual_factor = _decay_factor(decay, rows * learns)
    needs_lock = learns and not by_columns  # that kernel keeps the GIL, which guards the table

    def step(
        batch: Any, mask: Any, out: Any, finals: Any, commits: Any = None, factor: Any = None
    ) -> Any:
        x = batch if type(batch) is ndarray and batch.flags.carray else _readable(batch)
        if x is None or x.shape != shape or finals is not None:
            return None
        # Identity is the quicker test, but an unpickled array has a dtype object of its own.
        if x.dtype is not source and x.dtype != source:
            return None
        if is_large and threads.is_worth_splitting(work):
            return None
        if statistics.writable is None and learns and statistics.order.is_captured:
            return None
        picked = None
        if has_mask:
            if (mask := _viewed(mask, mask_shape, _BOOL)) is None:
                return None
            picked = indices[mask.ravel()]
            if factor is None or not len(picked):
                factor = _decay_factor(decay, len(picked) * learns)
        elif mask is not None:
            return None
        elif factor is None:
            factor = usual_factor
        if has_out:
            if type(out) is not type(batch) or (y := _viewed(out, shape, target)) is None:
                return None
            if (result := out) is not y:  # autograd must notice if it had saved the old values
                sys.modules["torch"].autograd.graph.increment_version(out)
        elif out is not None:
            return None
        else:
            y = empty(shape, target)
            result = y if x is batch else same_kind(y, batch)
        if not is_flat:
            x, y = x.reshape(rows, width), y.reshape(rows, width)
        if needs_lock and commits is None:
            with state.lock:
                skipped = kernel(x, y, statistics.write(), inner, scaling, factor, picked)
        else:
            if (table := statistics.writable) is None:
                table = statistics.write() if learns else statistics.read()
            if commits is not None:
                commits.append(partial(kernel, x, y, table, inner, scaling, factor, picked))
                return result
            skipped = kernel(x, y, table, inner, scaling, factor, picked)
        if skipped:
            for warn in state.on_skipped:
                warn()
        return result

    is_plain = "" in state.leaves and like is example and is_flat and not (has_mask or has_out)
    if not (is_plain and by_columns):
        return step

    def plain_step(
        batch: Any, mask: Any, out: Any, finals: Any, commits: Any = None, factor: Any = None
    ) -> Any:
        """Do the same for the commonest call, whose time goes mostly to the branches above."""
        if (
            type(batch) is not ndarray  # first, since torch.compile can trace no further
            or commits is not None
            or (table := statistics.writable) is None
            or not accepts((batch, mask, out, finals))
        ):
            return step(batch, mask, out, finals, commits, factor)
        result = empty(shape, target)
        if kernel(batch, result, table, inner, scaling, usual_factor, None):
            for warn in state.on_skipped:
                warn()
        return result

    accepts = matcher(example, None, None, None)
    return plain_step


def _bind_with_finals(state: Normalization, leaf: Leaf, example: Any, has_mask: bool) -> Any:
    """Return a step for any number of final observations, which changes from step to step."""
    on_batch = _bind(state, leaf, example, False, False)
    by_shape: dict[Any, Any] = {}
    rows = example.shape[0] if example.shape[1:] == leaf.shape and example.ndim else 0

    def step(batch: Any, mask: Any, out: Any, finals: Any, commits: list[Commit]) -> Any:
        shape = getattr(finals, "shape", None)
        if (on_finals := by_shape.get(shape)) is None:
            if not shape or shape[1:] != leaf.shape:
                return None
            if (on_finals := _bind(state, leaf, finals, has_mask, False)) is None:
                return None
            by_shape[shape] = on_finals
        last: list[Commit] = []
        if (normalized := on_finals(finals, mask, None, None, last, _NO_UPDATE)) is None:
            return None
        if not state.learns:
            result = on_batch(batch, None, out, None, commits)
            commits += last
            return None if result is None else (result, normalized)
        # Two updates equal one if only the first decays. The finals are normalised after both.
        ended = int(np.count_nonzero(to_numpy(mask))) if has_mask else len(finals)
        factor = _decay_factor(leaf.decay, rows + ended)
        on_finals(finals, mask, None, None, commits, factor)
        result = on_batch(batch, None, out, None, commits, 1.0 if ended else factor)
        commits += last
        return None if result is None else (result, normalized)

    return step if on_batch and rows else None


def _decay_factor(decay: Decay | None, samples: int) -> float:
    return _NO_UPDATE if not samples else decay.factor(samples) if decay else 1.0
