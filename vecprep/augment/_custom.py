"""A user's code as a stage: what it is passed, and what it must return."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from vecprep._arrays.backend import Array, dtype_name, is_tensor, to_numpy, to_tensor
from vecprep._arrays.checks import require
from vecprep._arrays.layout import Layout
from vecprep._arrays.rows import move_axis
from vecprep._core.augment.plan import Param, Plan, make_plan
from vecprep.augment._params import to_params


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


def function_plan(function: Callable[[Any], Any], image: Layout) -> Plan:
    """Return the plan of a plain function."""
    name = getattr(function, "__name__", type(function).__name__)
    return make_plan("custom", image, image, [], lambda x, _: _call(name, function, x, image.shape))


def methods_plan(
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
        stack, channel_axis = math.prod(image.stack), image.channel_axis or -3
        frames = move_axis(images, channel_axis, -3).reshape(-1, image.channels, *image.size)
        if stack > 1:
            drawn = (
                drawn.repeat_interleave(stack, 0) if is_tensor(drawn) else drawn.repeat(stack, 0)
            )
        params, shape = to_params(drawn, fields, image.size, frames), (image.channels, *result.size)
        frames = _call(f"{name}.{method}", lambda x: methods[method](x, params), frames, shape)
        frames = move_axis(frames, -3, channel_axis).reshape(-1, *result.shape)
        if not is_tensor(frames):
            return np.ascontiguousarray(frames)
        if image.is_transposed_in(images):
            axis, other = image.channel_sides
            return frames.movedim(axis, other).contiguous().movedim(other, axis)
        return frames.contiguous()

    return make_plan("custom", image, result, fields, run)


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
