"""A normalisation as data, and the part of its bound step that all implementations share."""

import math
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, Literal, NamedTuple, TypeAlias, get_args

import numpy as np

from vecprep._arrays import tree
from vecprep._arrays.backend import Array, Batch, is_compiling
from vecprep._arrays.checks import check_bool, check_choice, check_float, check_float_dtype
from vecprep._ops.binding import BoundStep, guarded
from vecprep._ops.device_faults import DeviceFaults
from vecprep._ops.exposed import ExposedArray
from vecprep._ops.switches import Switch
from vecprep._ops.table import MEAN, VAR, Decay, FeatureLayout
from vecprep._persistence.interrupts import Commit, run_atomically, run_or_repair
from vecprep._persistence.stateful import locked
from vecprep.pickles import Lock

EpsilonMode: TypeAlias = Literal["floor", "var", "std"]  # in the order of the terms of `spread`
Output: TypeAlias = Literal["normalized", "denormalized"] | None

_EPSILON_MODES = get_args(EpsilonMode)


class Scaling:
    """The checked settings of `clip((x - mean) / spread)`.

    Attributes:
        limit: `clip`, or inf for none.
        terms: Those of `table.spread`: `epsilon` for the chosen mode, and 0 for the others.
        numbers: The terms, `center` and `limit`, as kernels read them.
        packed: The same as an array.
    """

    def __init__(
        self, clip: float | None, epsilon: float, epsilon_mode: str, center: bool, dtype: Any
    ) -> None:
        if clip is not None and clip != math.inf:
            self.clip: float | None = check_float("clip", clip, 0, above=True)
        else:
            self.clip = None
        self.epsilon = check_float("epsilon", epsilon, 0, above=True)
        self.epsilon_mode = check_choice("epsilon_mode", epsilon_mode, _EPSILON_MODES)
        self.center = check_bool("center", center)
        self.dtype = check_float_dtype(dtype)
        self.limit = self.clip or math.inf
        self.terms = tuple(self.epsilon * (mode == epsilon_mode) for mode in _EPSILON_MODES)
        self.numbers = (*self.terms, float(self.center), self.limit)
        self.packed = np.array(self.numbers)

    def mean_and_spread(self, table: Any) -> tuple[Any, Any]:
        """Return what is subtracted and what is divided by, for a table that is a tensor."""
        floor, inside, outside = self.terms
        spread = (table[VAR, :-1].clamp(min=floor) + inside).sqrt() + outside
        return table[MEAN, :-1] * float(self.center), spread


class Leaf(NamedTuple):
    """The statistics of one array of a batch."""

    table: ExposedArray
    shape: tuple[int, ...]  # of one sample
    layout: FeatureLayout
    decay: Decay | None


class Normalization(NamedTuple):
    """What a bound step works on, and what it does; see `contract.Moments`."""

    leaves: dict[str, Leaf]  # by path
    scaling: Scaling
    learns: bool
    output: Output
    lock: Lock
    on_skipped: Sequence[Callable[[], object]] = ()  # called once NaN or inf has been left out
    switch: Switch | None = None  # decides in place of `learns` when a CUDA graph is replayed
    # `(path, x, mask)` raises for NaN or inf. Fused kernels report to `faults` instead.
    check_finite: Callable[[str, Array, Array | None], None] | None = None
    faults: dict[Any, DeviceFaults] | None = None  # with a kind for each leaf
    on_fault: Callable[[str], object] = id  # called by a later step, with the leaf's path


Part: TypeAlias = tuple[Array, Array | None]
"""Samples to learn from, and their mask."""

LeafStep: TypeAlias = Callable[[Any, Any, Any, Any, list[Commit]], Any]
"""Takes one leaf's `x`, `mask`, `out` and `finals` as a bound step does, and a list for commits.

A commit returns True if it has skipped values. The step returns the output that the commits will
fill, or a function that computes it after them.
"""


def parts_of(x: Array, mask: Array | None, finals: Array | None) -> list[Part]:
    """Return what a step learns from. With `finals`, the mask is theirs."""
    parts = [(x, mask)] if finals is None else [(x, None), (finals, mask)]
    return [part for part in parts if 0 not in part[0].shape]


def update_then_apply(
    update: Callable[..., Commit], apply: Callable[..., Array], state: Normalization, leaf: Leaf,
    *example: Any,
) -> LeafStep:  # fmt: skip
    """Bind a leaf to an implementation's two general operations, which take any input."""
    inverse = state.output == "denormalized"
    if state.switch is not None:  # a capture could not make the flag
        state.switch.gate(False, example[0])

    def output(x: Array, out: Any, finals: Any) -> Any:
        result = apply(x, leaf, state.scaling, out, inverse)
        return result if finals is None else (result, output(finals, None, None))

    def step(x: Array, mask: Any, out: Any, finals: Any, commits: Any) -> Any:
        learns = state.learns if state.switch is None else state.switch.gate(state.learns, x)
        if learns is not False and (parts := parts_of(x, mask, finals)):
            commits.append(update(leaf, parts, learns))
        return state.output is None or partial(output, x, out, finals)

    return guarded(step, *example, [])  # the list stands for `commits`


def bind_leaves(
    bind_leaf: Callable[..., LeafStep], state: Normalization, batch: Batch, mask: Any, out: Any,
    finals: Any,
) -> BoundStep:  # fmt: skip
    """Join a step for each leaf into one, which updates all of their statistics or none."""
    if state.output is None and out is not None:
        return _keeping_outputs(bind_leaves(bind_leaf, state, batch, mask, None, finals), state)
    check_finite = state.check_finite if state.learns else None
    absent, is_traced, lock = dict.fromkeys(state.leaves), is_compiling(), locked(state.lock)
    xs, outs, final_xs = (absent if x is None else tree.flatten(x) for x in (batch, out, finals))
    if xs.get("") is batch and check_finite is None:
        return _bind_plain(bind_leaf(state, state.leaves[""], batch, mask, out, finals), state)
    paths, out_paths, final_paths = (
        None if x is None else set(tree.flatten(x)) for x in (batch, out, finals)
    )
    by_path = type(mask) is dict  # as for `numpy.ma` arrays; such a step is not cached
    steps = {
        path: bind_leaf(
            state, leaf, xs[path], mask[path] if by_path else mask, outs[path], final_xs[path]
        )
        for path, leaf in state.leaves.items()
    }

    def step(batch: Batch, mask: Any, out: Any, finals: Any) -> Any:
        if not is_traced and is_compiling():
            return None
        is_flat = type(batch) is dict and batch.keys() == paths
        xs, outs, final_xs = batch, absent, absent
        if (
            (not is_flat and (xs := tree.flatten(batch)).keys() != paths)
            or (out is not None and (outs := tree.flatten(out)).keys() != out_paths)
            or (finals is not None and (final_xs := tree.flatten(finals)).keys() != final_paths)
        ):
            return None
        commits: list[Commit] = []
        results, is_deferred = {}, False
        with lock:
            for path, leaf_step in steps.items():
                own_mask = mask[path] if by_path else mask
                result = leaf_step(xs[path], own_mask, outs[path], final_xs[path], commits)
                if result is None:
                    return None
                if check_finite is not None:
                    for part in parts_of(xs[path], own_mask, final_xs[path]):
                        check_finite(path, *part)
                results[path] = result
                is_deferred = is_deferred or type(result) is partial
            # A leaf's step takes any number of final observations, so compare the leaves here.
            if finals is not None and not _equally_many(final_xs, state.leaves):
                return None
            skipped = run_atomically(*commits, is_traced=is_traced)
        if not is_traced and True in skipped:
            for warn in state.on_skipped:
                warn()
        if state.output is None:
            return True
        if is_deferred:
            results = {path: x() if type(x) is partial else x for path, x in results.items()}
        if finals is None:
            return {**batch, **results} if is_flat else tree.replace_leaves(batch, results)
        first, second = ({path: pair[i] for path, pair in results.items()} for i in (0, 1))
        return tree.replace_leaves(batch, first), tree.replace_leaves(finals, second)

    return step


def _bind_plain(leaf_step: LeafStep, state: Normalization) -> BoundStep:
    """Do for a plain array what `bind_leaves` does, without the cost of looking at a nesting."""
    is_traced, lock = is_compiling(), locked(state.lock)

    def step(batch: Array, mask: Any, out: Any, finals: Any) -> Any:
        if not is_traced and is_compiling():
            return None
        commits: list[Commit] = []
        with lock:
            if (result := leaf_step(batch, mask, out, finals, commits)) is None:
                return None
            skipped = run_atomically(*commits, is_traced=is_traced)
        if not is_traced and True in skipped:
            for warn in state.on_skipped:
                warn()
        return result() if type(result) is partial else result

    return step


def _keeping_outputs(update: BoundStep, state: Normalization) -> BoundStep:
    """Make an update rescale the linear head that it gets as `out`."""

    def step(batch: Array, mask: Any, head: Any, finals: Any) -> Any:
        if head is None:
            return None
        with locked(state.lock):
            rescale = prepare_rescaling(state.leaves[""].table, state.scaling, *head)
            # After Ctrl-C, or a warning that is an error, the statistics may have moved.
            return run_or_repair(lambda: update(batch, mask, None, None) and rescale(), rescale)

    return step


def prepare_rescaling(table: ExposedArray, scaling: Scaling, weight: Any, bias: Any) -> Commit:
    """Return a commit that restores a linear head's denormalised outputs under new statistics."""
    old_mean, old_std = scaling.mean_and_spread(table.on(weight.device))
    old_weight, old_bias = (
        x.detach().to(old_std.device).to(old_std.dtype, copy=True) for x in (weight, bias)
    )

    def rescale() -> bool:
        mean, std = scaling.mean_and_spread(table.on(weight.device))
        with sys.modules["torch"].no_grad():
            ratio = old_std / std
            weight.copy_((old_weight * ratio[:, None]).to(weight.dtype))
            bias.copy_((old_bias * ratio + (old_mean - mean) / std).to(bias.dtype))
        return True

    return rescale


def _equally_many(arrays: Mapping[str, Array], leaves: Mapping[str, Leaf]) -> bool:
    axes = {arrays[p].shape[: arrays[p].ndim - len(leaf.shape)] for p, leaf in leaves.items()}
    return len(axes) == 1
