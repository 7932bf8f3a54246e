"""A user's code as a stage: what it is passed, and what it must return."""

import math
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from vecprep._arrays.backend import Array, dtype_name, is_tensor, to_numpy, to_tensor
from vecprep._arrays.checks import require
from vecprep._arrays.layout import Layout
from vecprep._core.augment.columns import Param, count_columns
from vecprep._core.augment.plan import Plan
from vecprep._ops.stage import Stage
from vecprep.augment._params import to_params


def _plan_of(
    function: Callable[[Array, Array], Array],
    image: Layout,
    result: Layout,
    fields: Sequence[Param],
) -> Plan:
    """Return the plan that runs `function(images, drawn)`."""
    return Plan(Stage("custom", image, result, count_columns(fields), (function,)), fields)


def _call(
    name: str, function: Callable[[Array], Any], images: Array, shape: tuple[int, ...]
) -> Array:
    """Run a user's function on a copy, which it may change, and check what it returns."""
    result = function(images.clone() if is_tensor(images) else images.copy("K"))
    expected, found = _describe(images, (images.shape[0], *shape)), f"a {type(result).__name__}"
    if is_tensor(result) or isinstance(result, np.ndarray):
        found = _describe(result, tuple(result.shape))
    if found == expected and is_tensor(result):
        return result.contiguous() if images.is_contiguous() else result
    if found == expected:
        return np.require(result, images.dtype, ["C", "W"] if images.flags.c_contiguous else ["W"])
    if found.partition(" of shape")[0] == expected.partition(" of shape")[0]:
        raise ValueError(
            f"{name} must give {expected}, got {found}. A Transform's output_size can change that"
        )
    raise TypeError(f"{name} must give {expected}, got {found}")


def _describe(like: Array, shape: tuple[int, ...]) -> str:
    kind = f"a tensor on {like.device}" if is_tensor(like) else "an array"
    return f"{kind} with dtype {dtype_name(like.dtype)} of shape {shape}"


def on_frames(
    name: str,
    methods: dict[str, Callable[..., Any]],
    image: Layout,
    result: Layout,
    fields: Sequence[Param],
) -> Plan:
    """Return the plan of a `transform_torch`, a `transform_numpy`, or both."""

    def run(images: Array, drawn: Array) -> Array:
        method = "transform_torch" if is_tensor(images) else "transform_numpy"
        if method not in methods:
            return _run_as_other_kind(name, run, images, drawn)
        stack, moved = math.prod(image.stack), image.channel_axis == -1
        move = sys.modules["torch"].movedim if is_tensor(images) else np.moveaxis
        frames = move(images, -1, -3) if moved else images
        frames = frames.reshape(-1, image.channels, *image.size)
        if stack > 1:
            drawn = (
                drawn.repeat_interleave(stack, 0) if is_tensor(drawn) else drawn.repeat(stack, 0)
            )
        params, shape = to_params(drawn, fields, image.size, frames), (image.channels, *result.size)
        frames = _call(f"{name}.{method}", lambda x: methods[method](x, params), frames, shape)
        frames = (move(frames, -3, -1) if moved else frames).reshape(-1, *result.shape)
        if not is_tensor(frames):
            return np.ascontiguousarray(frames)
        if image.is_transposed_in(images):
            axis, other = image.channel_sides
            return frames.movedim(axis, other).contiguous().movedim(other, axis)
        return frames.contiguous()

    return _plan_of(run, image, result, fields)


def _run_as_other_kind(name: str, run: Callable[..., Any], images: Array, drawn: Array) -> Array:
    if not is_tensor(images):
        require("torch", "torch")
        return to_numpy(run(to_tensor(images, "cpu"), drawn))
    if not images.is_cpu or images.requires_grad or dtype_name(images.dtype) == "bfloat16":
        gradient = " that needs a gradient" if images.requires_grad else ""
        raise TypeError(
            f"{name} has only transform_numpy, which cannot take a {dtype_name(images.dtype)} "
            f"tensor on {images.device}{gradient}: write transform_torch too"
        )
    return to_tensor(run(images.numpy(), drawn), "cpu")


class Function:
    """A plain function as a part of a combination. It draws for itself, and `center` skips it."""

    def __init__(self, function: Callable[[Any], Any]) -> None:
        self._function = function
        self._name = getattr(function, "__name__", type(function).__name__)

    def _plan(self, image: Layout) -> Plan:
        def run(images: Array, drawn: Array) -> Array:
            return _call(self._name, self._function, images, image.shape)

        return _plan_of(run, image, image, ())

    def _center_plan(self, image: Layout) -> Plan:
        return Plan(Stage("copy", image, image))

    def output_bounds(self, image: Layout, low: float, high: float) -> tuple[float, float]:
        return image.widened(low, high)
