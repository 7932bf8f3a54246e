"""What a transform does to images of one layout, and running that on a single array."""

from collections.abc import Sequence
from functools import cached_property, partial
from itertools import groupby
from typing import Any

import numpy as np

from vecprep._arrays.backend import Array, is_compiling, is_tensor
from vecprep._arrays.rows import copy_of, pick_rows
from vecprep._core.augment.columns import Param
from vecprep._ops import implementation_for
from vecprep._ops.binding import BoundStep, StepCache, guarded
from vecprep._ops.stage import Stage, chain


class Plan:
    """A stage, and the parameters that it takes.

    A user's code is a stage of the kind "custom", whose one setting is `function(images, drawn)`.
    No implementation knows that kind, so a stage that contains one runs here, part by part.

    Attributes:
        key: The entries of a batch whose plans have equal keys share their draw.
    """

    def __init__(self, stage: Stage, fields: Sequence[Param] = ()) -> None:
        self.stage, self.fields = stage, tuple(fields)
        self.layout, self.result = stage.layout, stage.result
        self.is_built_in = _is_built_in(stage)
        # Only a user's parameters can depend on more than the size.
        self.key: tuple[Any, ...] = (
            self.layout.size if self.is_built_in else (*self.layout.size, self.fields)
        )
        self._steps = StepCache()

    def run(self, images: Array, drawn: Array, out: Array | None = None) -> Array:
        """Transform one array or tensor. All three arguments have been checked."""
        result = self._run_built_in(images, drawn) if self.is_built_in else self._run(images, drawn)
        if out is None:
            return result
        out[...] = result
        return out

    def _run_built_in(self, images: Array, drawn: Array) -> Array:
        result = self._steps.last(images, drawn)
        if result is None:
            result = self._steps.bind(partial(_make_step, self.stage), images, drawn)
        return result

    def _run(self, images: Array, drawn: Array) -> Array:
        if images.shape[0] == 0:
            return copy_of(images).reshape(0, *self.result.shape)
        if self.stage.kind == "custom":
            return self.stage.settings[0](images, drawn)
        result = images
        for index, (plan, columns) in enumerate(self._split() if is_compiling() else self._parts):
            own = drawn[:, columns]
            own = own.contiguous() if is_tensor(own) else np.ascontiguousarray(own)
            if self.stage.kind == "chain" or index == 0:
                result = plan.run(result, own)
            else:
                result = pick_rows(drawn[:, 0] == index, plan.run(images, own), result)
        return result

    def _split(self) -> list[tuple["Plan", slice]]:
        """Return the parts and their columns. Built-in neighbours in a chain become one part."""
        parts = list(self.stage.parts)
        if self.stage.kind == "chain":
            runs = [(built_in, list(run)) for built_in, run in groupby(parts, key=_is_built_in)]
            parts = [p for built_in, run in runs for p in ([chain(run)] if built_in else run)]
        placed = self.stage._replace(parts=tuple(parts)).placed()
        return [(Plan(part), columns) for part, columns in placed]

    _parts = cached_property(_split)


def _is_built_in(stage: Stage) -> bool:
    return stage.kind != "custom" and all([_is_built_in(part) for part in stage.parts])  # noqa: C419


def _make_step(stage: Stage, images: Array, drawn: Array) -> BoundStep:
    apply = implementation_for(images, keeps_dtype=True).images.bind([stage], {}, [images]).apply
    return guarded(lambda images, drawn: apply([images], [drawn], [None])[0], images, drawn)
