"""Compose and OneOf: transforms made of others."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from vecprep._arrays.backend import is_compiling
from vecprep._arrays.checks import check_float
from vecprep._arrays.layout import ChannelAxis, Layout, Size, check_channel_axis
from vecprep._core import core_of
from vecprep._core.augment.plan import Param, Plan, count_columns
from vecprep._ops.draws import skip
from vecprep._ops.stage import Stage, chain
from vecprep.augment._custom import function_plan
from vecprep.augment._transform import Transform

TransformLike: TypeAlias = Transform | Callable[[Any], Any]
"""A transform, or a function of images that keeps their shape and dtype."""


class _Function(Transform):
    """A plain function as a part of a combination. It draws for itself, and `center` skips it."""

    _operation = ("custom",)

    def __init__(self, function: Callable[[Any], Any]) -> None:
        super().__init__()
        self._function = function

    def _built_in_plan(self, image: Layout) -> Plan:
        return function_plan(self._function, image)


class _Combination(Transform):
    """Draws for all of its transforms at once, and tells them where the channels are."""

    _operation = ("parts",)

    def __init__(
        self, transforms: tuple[TransformLike, ...], channel_axis: ChannelAxis, seed: int | None
    ) -> None:
        name = type(self).__name__
        if not transforms:
            raise ValueError(f"{name} needs at least one transform; Identity() changes nothing")
        for transform in transforms:
            if isinstance(transform, type) or not callable(transform):
                raise TypeError(
                    f"{name} takes transforms or functions as separate arguments, as in "
                    f"{name}(Crop(), Cutout()), got {transform!r}"
                )
        parts = [t if isinstance(t, Transform) else _Function(t) for t in transforms]
        named = {check_channel_axis(channel_axis), *(p.channel_axis for p in parts)} - {"auto"}
        if len(named) > 1:
            raise ValueError(
                f"the transforms disagree on channel_axis, {sorted(named, key=str)}: "
                f"pass it once, to {name}"
            )
        super().__init__(channel_axis=named.pop() if named else "auto", seed=seed)
        self.transforms = transforms
        self._parts = parts
        cores = [core_of(part) for part in parts]
        self._core.assumes_pixel_range = any(core.assumes_pixel_range for core in cores)
        self._core.converts = any(core.converts for core in cores)
        seeded = [core.generator for core in cores if core.generator.is_seeded]
        if seed is None and seeded:
            self._core.generator.reseed([skip(generator, 1) for generator in seeded])

    def parameters(self, image: Layout) -> Sequence[Param]:
        return self._built_in_plan(image).fields

    def output_size(self, image: Layout) -> Size:
        return self._built_in_plan(image).result.size

    def _construct(self, settings: dict[str, Any]) -> None:
        options = {**settings, "seed": 0}  # without one, the parts' generators would advance
        self._own_class.__init__(self, *options.pop("transforms"), **options)


def _fields_of(plans: list[Plan]) -> list[Param]:
    """Name the parameters of a combination's parts by their positions."""
    return [
        Param(f"{i}/{name}", low, high, dtype, shape, weights, minus and f"{i}/{minus}", normal)
        for i, plan in enumerate(plans)
        for name, low, high, dtype, shape, weights, minus, normal in plan.fields
    ]


class Compose(_Combination):
    """Apply transforms one after another.

    Parameters are named by position, such as `"0/top"`.

    Args:
        *transforms: The transforms, in order. A plain function gets each batch of images in the
            layout and kind in which it came, and must keep its shape and dtype.
        channel_axis: Holds for all of them. "auto" takes the axis that any of them names.
        seed: Repeats all their draws. None derives a seed from theirs, if any has one.

    Examples:
        >>> from vecprep.augment import Crop, Cutout
        >>> Compose(Crop(0, size=56), Cutout())(np.zeros((8, 64, 64, 3), np.uint8)).shape
        (8, 56, 56, 3)
    """

    def __init__(
        self,
        *transforms: TransformLike,
        channel_axis: ChannelAxis = "auto",
        seed: int | None = None,
    ) -> None:
        super().__init__(transforms, channel_axis, seed)

    def _built_in_plan(self, image: Layout, centered: bool = False) -> Plan:
        plans, last_conversion = [], None
        for part in self._parts:
            if last_conversion and core_of(part).assumes_pixel_range and not is_compiling():
                _check_pixel_range(*last_conversion, part)
            plans.append(part._center_plan(image) if centered else part._plan(image))  # noqa: SLF001
            last_conversion = (part, image) if core_of(part).converts else last_conversion
            image = plans[-1].result
        return Plan(chain([plan.stage for plan in plans]), _fields_of(plans))

    def _center_plan(self, image: Layout) -> Plan:
        self._plan(image)  # so that `center` refuses what a call would
        return self._built_in_plan(image, centered=True)

    def output_bounds(self, image: Layout, low: float, high: float) -> tuple[float, float]:
        for part in self._parts:
            low, high = part.output_bounds(image, low, high)
            image = part._plan(image).result  # noqa: SLF001
        return low, high


class OneOf(_Combination):
    """Apply one of several transforms to each sample.

    The parameter `choice` is the position of a sample's transform; those of the transforms are
    named by position, such as `"0/top"`. All must give the same size. Kernels transform each sample
    once. Torch's operations and a user's code run on the whole batch, and the chosen results are
    kept. `center` is that of the first transform.

    Args:
        *transforms: The choices, which may be plain functions as in `Compose`.
        weights: How likely each is, in any scale. None makes them equally likely.
        channel_axis: Holds for all of them. "auto" takes the axis that any of them names.
        seed: Repeats all their draws. None derives a seed from theirs, if any has one.

    Examples:
        >>> from vecprep.augment import Crop, Cutout, Identity
        >>> augment = OneOf(Crop(10), Cutout(10, 29), Identity(), weights=[0, 1, 0])
        >>> augment.sample(np.zeros((4, 64, 64, 3), np.uint8))["choice"]
        array([1, 1, 1, 1])
    """

    def __init__(
        self,
        *transforms: TransformLike,
        weights: Sequence[float] | None = None,
        channel_axis: ChannelAxis = "auto",
        seed: int | None = None,
    ) -> None:
        checked = None if weights is None else _check_weights(weights, len(transforms))
        super().__init__(transforms, channel_axis, seed)
        self.weights = checked

    def _built_in_plan(self, image: Layout) -> Plan:
        plans = [part._plan(image) for part in self._parts]  # noqa: SLF001
        if any(plan.result.size != plans[0].result.size for plan in plans):
            raise ValueError(
                "the transforms of a OneOf must give images of one size, got "
                f"{[plan.result.size for plan in plans]}: Compose each with a Crop or Translate"
            )
        if any(plan.result != plans[0].result for plan in plans):
            raise ValueError(
                "the transforms of a OneOf must give one dtype and order of axes: put ToFloat "
                "after it, as in Compose(OneOf(...), ToFloat())"
            )
        choice = Param("choice", 0, len(plans) - 1, "int64", weights=self.weights or ())
        fields, parts = [choice, *_fields_of(plans)], tuple([plan.stage for plan in plans])
        return Plan(
            Stage("choice", image, plans[0].result, count_columns(fields), (), parts), fields
        )

    def _center_plan(self, image: Layout) -> Plan:
        self._plan(image)  # so that `center` refuses what a call would
        return self._parts[0]._center_plan(image)  # noqa: SLF001

    def output_bounds(self, image: Layout, low: float, high: float) -> tuple[float, float]:
        ranges = [part.output_bounds(image, low, high) for part in self._parts]
        return min(low for low, _ in ranges), max(high for _, high in ranges)


def _check_pixel_range(conversion: Transform, image: Layout, later: Transform) -> None:
    low, high = conversion.output_bounds(image, 0, image.white)
    if image.dtype == "uint8" and (low < -1e-6 or high > 1 + 1e-6):
        raise ValueError(
            f"{later} takes floats as colours from 0 to 1, but {conversion} before it gives "
            f"{low:g} to {high:g}: put ToFloat last"
        )


def _check_weights(weights: Any, count: int) -> tuple[float, ...]:
    if np.shape(weights) != (count,):
        raise ValueError(f"weights must be {count} numbers, one a transform, got {weights!r}")
    checked = tuple(check_float("each weight", weight, 0) for weight in weights)
    check_float("the sum of the weights", sum(checked), 0, above=True)
    return checked
