"""Transforms and the draws of their parameters as data, which every implementation reads."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

from vecprep._arrays.backend import Array
from vecprep._arrays.layout import Layout
from vecprep._arrays.rows import pick_rows

RED_WEIGHT, BLUE_WEIGHT = 0.2125, 0.0721  # of grey: Rec. 709, as scikit-image has it
RECOLORS = ("grayscale", "intensity", "jitter", "convolve")  # the other kinds are exact

LOW, SPAN, KIND, MINUS, THRESHOLDS, FIRST_THRESHOLD = range(6)
"""The entries of a *rule*, the float64 row that says how one column of parameters is drawn."""
REAL, WHOLE, NORMAL = range(3)

Apply: TypeAlias = Callable[[Array, Array, Array | None], Array]
"""`apply(images, drawn, out)` runs one stage on one leaf of a batch."""


class Stage(NamedTuple):
    """A transform of images of one layout, as data. The public classes have the formulas.

    | kind | settings | a sample's parameters |
    |---|---|---|
    | window | sign, pad, repeats edge | top, left: row y is the input's y + sign top - pad |
    | cutout | three levels, or none | height, width, top, left; without levels, R, G, B to 255 |
    | jitter | | brightness, contrast, saturation, hue |
    | convolve | side | the weights, `[out, in, row, column]` |
    | flip, rotate, grayscale, intensity | | one |
    | copy | | none |
    | convert | scale, shift, the dtype to compute in | none |
    | chain | | those of its parts, which run in order |
    | choice | | the index of the part that runs, then those of all parts |

    Only "convert" changes the dtype or the channel axis. Implementations get it as the very last
    stage, outside any choice.
    """

    kind: str
    layout: Layout
    result: Layout
    columns: int = 0
    settings: tuple[Any, ...] = ()
    parts: tuple["Stage", ...] = ()

    def placed(self, column: int = 0) -> list[tuple["Stage", slice]]:
        """Return each part with its parameters' columns, if this stage's start at `column`."""
        start, placed = column + (1 if self.kind == "choice" else 0), []
        for part in self.parts:
            placed.append((part, slice(start, start + part.columns)))
            start += part.columns
        return placed

    def is_transposed_in(self, tensor: Array) -> bool:
        """Return whether a tensor is a view of the input of `transposed`, which then serves."""
        keeps_axes = self.layout.channel_axis == self.result.channel_axis
        return keeps_axes and self.layout.is_transposed_in(tensor)

    def transposed(self) -> "Stage":
        """Return this stage for images whose channels are on the other side."""
        parts = tuple([part.transposed() for part in self.parts])
        layouts = self.layout.transposed(), self.result.transposed()
        return Stage(self.kind, *layouts, self.columns, self.settings, parts)


def chain(parts: list[Stage]) -> Stage:
    """Return the stage that runs these in order."""
    columns = sum([part.columns for part in parts])
    joined = Stage("chain", parts[0].layout, parts[-1].result, columns, (), tuple(parts))
    return parts[0] if len(parts) == 1 else joined


def run_parts(
    stage: Stage, parts: Sequence[Callable[[Array, Array], Array]], images: Array, drawn: Array
) -> Array:
    """Run a chain or a choice by calling each `part(images, drawn)` on the whole batch."""
    result = images
    for index, (run, (_, columns)) in enumerate(zip(parts, stage.placed(), strict=True)):
        if stage.kind == "chain" or index == 0:
            result = run(result, drawn[:, columns])
        else:
            result = pick_rows(drawn[:, 0] == index, run(images, drawn[:, columns]), result)
    return result
