"""Images on the host."""

import functools
import sys

import numpy as np

from vecprep._arrays.backend import Array, to_numpy
from vecprep._ops.contract_images import Apply
from vecprep._ops.numba.images.combine import cost_of, step_of
from vecprep._ops.numba.images.draws import bind_draw
from vecprep._ops.numba.images.steps import run, run_part
from vecprep._ops.stage import Stage
from vecprep._ops.threads import is_worth_splitting, split

__all__ = ["bind", "bind_draw"]


def bind(stage: Stage) -> Apply:
    if stage.layout.dtype == "bfloat16":  # NumPy cannot view it
        from vecprep._ops.torch import images as on_tensors

        return on_tensors.bind(stage)
    step, work, shape = step_of(stage, 0), cost_of(stage) * stage.result.nbytes, stage.result.shape
    axis, other = stage.layout.channel_sides
    transposed = functools.cache(lambda: bind(stage.transposed()))

    def apply(images: Array, table: Array, out: Array | None) -> Array:
        if not isinstance(images, np.ndarray):
            torch = sys.modules["torch"]
            if out is None:
                return torch.from_numpy(apply(images.numpy(), table, None))
            apply(images.numpy(), table, out.numpy())
            torch.autograd.graph.increment_version(out)  # lets autograd notice the write
            return out
        if not images.flags.c_contiguous and stage.layout.channel_axis:
            moved = np.moveaxis(images, axis, other)
            if moved.flags.c_contiguous:
                target = None if out is None else np.moveaxis(out, axis, other)
                result = transposed()(moved, table, target)
                return np.moveaxis(result, other, axis) if out is None else out
        count = len(images)
        if out is None:
            out = np.empty((count, *shape), images.dtype)
        if is_worth_splitting(work * count):
            split(run_part, count, work * count, step, images, out, to_numpy(table))
        elif count:
            run(step, images, out, to_numpy(table))
        return out

    return apply
