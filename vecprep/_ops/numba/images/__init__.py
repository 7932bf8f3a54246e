"""Image transforms on the CPU."""

import functools
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from vecprep._arrays.backend import Array, to_numpy
from vecprep._ops.contract import ImageSteps
from vecprep._ops.numba.images.combine import cost_of, function_of
from vecprep._ops.numba.images.draws import draw
from vecprep._ops.numba.images.stages import run, run_part
from vecprep._ops.stage import Apply, Stage, for_each_leaf
from vecprep._ops.threads import is_worth_splitting, split


def bind(
    stages: Sequence[Stage], rules: Mapping[Any, np.ndarray], images: Sequence[Array]
) -> ImageSteps:
    apply = for_each_leaf([make_apply(stage) for stage in stages])
    return ImageSteps(functools.partial(draw, rules, len(images[0])), apply, None)


@functools.lru_cache(maxsize=256)  # each new batch size is bound anew
def make_apply(stage: Stage) -> Apply:
    """Return the function that transforms one leaf, an array or a CPU tensor."""
    function, shape = function_of(stage, 0), stage.result.shape
    work = cost_of(stage) * stage.result.nbytes
    axis, other = stage.layout.channel_sides

    def apply(images: Array, drawn: Array, out: Array | None) -> Array:
        if not isinstance(images, np.ndarray):
            torch = sys.modules["torch"]
            if out is None:
                return torch.from_numpy(apply(images.numpy(), drawn, None))
            apply(images.numpy(), drawn, out.numpy())
            torch.autograd.graph.increment_version(out)  # lets autograd notice the write
            return out
        if not images.flags.c_contiguous and stage.layout.channel_axis:
            moved = np.moveaxis(images, axis, other)
            if moved.flags.c_contiguous:
                target = None if out is None else np.moveaxis(out, axis, other)
                result = make_apply(stage.transposed())(moved, drawn, target)
                return np.moveaxis(result, other, axis) if out is None else out
        count = len(images)
        if out is None:
            out = np.empty((count, *shape), images.dtype)
        if is_worth_splitting(work * count):
            split(run_part, count, work * count, function, images, out, to_numpy(drawn))
        elif count:
            run(function, images, out, to_numpy(drawn))
        return out

    return apply
