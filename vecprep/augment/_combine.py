"""Compose and OneOf: transforms made of others."""

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from vecprep._batch.checks import check_float
from vecprep._ops.numba.jit import kernel
from vecprep.augment._draws import Field, Stream, count_columns
from vecprep.augment._host import Step, chunk_length, chunks
from vecprep.augment._layout import ChannelAxis, Layout
from vecprep.augment._moves import is_chosen
from vecprep.augment._transform import Transform

Part = tuple[Transform, Layout, slice]
"""A transform, the layout that it is given, and its columns of the table."""


class _Combination(Transform):
    """Draws for all of its transforms at once, and tells them where the channels are."""

    def __init__(
        self, transforms: tuple[Transform, ...], channel_axis: ChannelAxis, seed: int | None
    ) -> None:
        name = type(self).__name__
        if not transforms:
            raise ValueError(f"{name} needs at least one transform; Identity() changes nothing")
        for transform in transforms:
            if not isinstance(transform, Transform):
                raise TypeError(
                    f"{name} takes vecprep transforms as separate arguments, as in "
                    f"{name}(Crop(), Cutout()), got {transform!r}"
                )
        super().__init__(channel_axis=channel_axis, seed=seed)
        named = {part.channel_axis for part in (self, *transforms)} - {"auto"}
        if len(named) > 1:
            raise ValueError(
                f"the transforms disagree on channel_axis, {sorted(named, key=str)}: "
                f"pass it once, to {name}"
            )
        vars(self)["channel_axis"] = named.pop() if named else "auto"
        self.transforms = transforms
        self._works_in_place = all(transform._works_in_place for transform in transforms)
        seeded = [transform._stream for transform in transforms if transform._stream.is_seeded]
        if seed is None and seeded:
            self._stream = Stream([stream.spawn_seed() for stream in seeded])

    def _parts(self, layout: Layout, column: int, *, chained: bool) -> list[Part]:
        parts = []
        for transform in self.transforms:
            result = transform._result(layout)
            stop = column + count_columns(transform._fields(layout))
            parts.append((transform, layout, slice(column, stop)))
            layout, column = result if chained else layout, stop
        return parts


def _fields_of(parts: list[Part]) -> list[Field]:
    return [
        field.under(str(index))
        for index, (transform, layout, _) in enumerate(parts)
        for field in transform._fields(layout)
    ]


class Compose(_Combination):
    """Apply transforms one after another.

    Parameters are named by position, such as `"0/top"`.

    Args:
        *transforms: The transforms, in order.
        channel_axis: Holds for all of them. "auto" takes the axis that any of them names.
        seed: Repeats all their draws. None derives a seed from theirs, if any has one.

    Examples:
        >>> from vecprep.augment import Crop, Cutout
        >>> Compose(Crop(0, size=56), Cutout())(np.zeros((8, 64, 64, 3), np.uint8)).shape
        (8, 56, 56, 3)
    """

    def __init__(
        self, *transforms: Transform, channel_axis: ChannelAxis = "auto", seed: int | None = None
    ) -> None:
        super().__init__(transforms, channel_axis, seed)
        self._cost = sum(transform._cost for transform in transforms)

    def _result(self, layout: Layout) -> Layout:
        for transform in self.transforms:
            layout = transform._result(layout)
        return layout

    def _fields(self, layout: Layout) -> list[Field]:
        return _fields_of(self._parts(layout, 0, chained=True))

    def _centered(self, channel_axis: ChannelAxis) -> Transform:
        return Compose(*(transform._centered(channel_axis) for transform in self.transforms))

    def _value_range(self, low: float, high: float, layout: Layout) -> tuple[float, float]:
        for transform, given, _ in self._parts(layout, 0, chained=True):
            low, high = transform._value_range(low, high, given)
        return low, high

    def _host(self, layout: Layout, column: int) -> Step:
        # Each stage reads one buffer and writes the same or the next: source, scratch, target.
        stages: list[tuple[Step, int, int]] = []
        sizes: list[int] = []
        for transform, given, columns in self._parts(layout, column, chained=True):
            reads = len(sizes)
            if not (stages and transform._works_in_place):
                sizes.append(transform._result(given).nbytes)
            stages.append((transform._host(given, columns.start), reads, len(sizes)))
        scratch_sizes = sizes[:-1]

        def run_stages(buffers: Sequence[np.ndarray], table: np.ndarray, chosen: Any) -> None:
            for stage, reads, writes in stages:
                stage(buffers[reads], buffers[writes], table, chosen)

        def step(source: np.ndarray, target: np.ndarray, table: np.ndarray, chosen: Any) -> None:
            if not scratch_sizes:
                run_stages((source, target), table, chosen)
                return
            length = chunk_length(target, sum(scratch_sizes))
            scratch = [np.empty((length, size), np.uint8) for size in scratch_sizes]
            for part in chunks(len(source), length):
                if part.stop > len(source):
                    scratch = [buffer[: len(source) - part.start] for buffer in scratch]
                run_stages((source[part], *scratch, target[part]), table[part], chosen[part])

        return step

    def _device(self, images: Any, table: Any, layout: Layout) -> Any:
        for transform, given, columns in self._parts(layout, 0, chained=True):
            images = transform._device(images, table[:, columns], given)
        return images


class OneOf(_Combination):
    """Apply one of several transforms to each sample.

    The parameter `choice` is the position of a sample's transform; those of the transforms are
    named by position, such as `"0/top"`. All must give the same size. On the host each sample is
    transformed once. On a device every transform runs on the whole batch, because sorting the
    samples would make the host wait. `center` is that of the first transform.

    Args:
        *transforms: The choices.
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
        *transforms: Transform,
        weights: Sequence[float] | None = None,
        channel_axis: ChannelAxis = "auto",
        seed: int | None = None,
    ) -> None:
        checked = None if weights is None else _check_weights(weights, len(transforms))
        super().__init__(transforms, channel_axis, seed)
        self.weights = checked
        self._cost = sum(transform._cost for transform in transforms) // len(transforms)

    def _result(self, layout: Layout) -> Layout:
        results = [transform._result(layout) for transform in self.transforms]
        if any(result.size != results[0].size for result in results):
            raise ValueError(
                "the transforms of a OneOf must give images of one size, got "
                f"{[result.size for result in results]}: Compose each with a Crop or Translate"
            )
        return results[0]

    def _fields(self, layout: Layout) -> list[Field]:
        choice = Field("choice", 0, len(self.transforms) - 1, weights=self.weights or ())
        return [choice, *_fields_of(self._parts(layout, 1, chained=False))]

    def _centered(self, channel_axis: ChannelAxis) -> Transform:
        return self.transforms[0]._centered(channel_axis)

    def _value_range(self, low: float, high: float, layout: Layout) -> tuple[float, float]:
        ranges = [transform._value_range(low, high, layout) for transform in self.transforms]
        return min(low for low, _ in ranges), max(high for _, high in ranges)

    def _host(self, layout: Layout, column: int) -> Step:
        parts = self._parts(layout, column + 1, chained=False)
        choices = [transform._host(layout, columns.start) for transform, _, columns in parts]

        def step(source: np.ndarray, target: np.ndarray, table: np.ndarray, chosen: Any) -> None:
            flags = np.zeros((len(choices), len(source)), np.bool_)
            _sort_samples(table, column, chosen, flags)
            for index, choice in enumerate(choices):
                choice(source, target, table, flags[index])

        return step

    def _device(self, images: Any, table: Any, layout: Layout) -> Any:
        choice = table[:, 0].reshape(-1, 1, 1, 1, 1)
        result = None
        for index, (transform, _, columns) in enumerate(self._parts(layout, 1, chained=False)):
            own = transform._device(images, table[:, columns], layout)
            result = sys.modules["torch"].where(choice == index, own, result) if index else own
        return result


def _check_weights(weights: Any, count: int) -> tuple[float, ...]:
    if np.shape(weights) != (count,):
        raise ValueError(f"weights must be {count} numbers, one a transform, got {weights!r}")
    checked = tuple(check_float("each weight", weight, 0) for weight in weights)
    check_float("the sum of the weights", sum(checked), 0, above=True)
    return checked


@kernel
def _sort_samples(table: np.ndarray, column: int, chosen: np.ndarray, flags: np.ndarray) -> None:
    for sample in range(len(table)):
        flags[int(table[sample, column]), sample] = is_chosen(chosen, sample)
