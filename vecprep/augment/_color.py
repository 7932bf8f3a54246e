"""What colour transforms share: they see a sample as RGB frames, whatever its layout."""

import sys
from abc import abstractmethod
from functools import partial
from typing import Any

import numpy as np

from vecprep.augment._host import EVERY_SAMPLE, Step
from vecprep.augment._layout import Layout
from vecprep.augment._moves import is_chosen
from vecprep.augment._transform import Transform


class ColorTransform(Transform):
    """A transform of RGB frames. Any 3k channels are k frames."""

    @abstractmethod
    def _kernel(self, layout: Layout) -> Any:
        """Give a kernel of `(frames, height, width, depth, column)` and a step's arguments.

        Its source and target hold uint8, float32 or float64; `frames` counts those of a sample.
        """

    @abstractmethod
    def _recolor(self, frames: Any, table: Any, white: float) -> Any:
        """Transform a float tensor `[sample, frame, 3, height, width]`."""

    def _result(self, layout: Layout) -> Layout:
        name = type(self).__name__
        if not layout.is_rgb:
            raise ValueError(
                f"{name} needs RGB images, 3 channels for each frame, but samples of shape "
                f"{layout.shape} have {layout.channels} with channel_axis={layout.channel_axis}: "
                "pass colour images, or the channel_axis that holds their colours"
            )
        if not (layout.is_float or layout.dtype == "uint8"):
            raise TypeError(f"{name} needs uint8 or float images, got {layout.dtype}")
        return layout

    def _value_range(self, low: float, high: float, layout: Layout) -> tuple[float, float]:
        return min(low, 0), max(high, layout.white)

    def _host(self, layout: Layout, column: int) -> Step:
        frames = layout.planes * layout.depth // 3
        step = partial(self._kernel(layout), frames, *layout.size, layout.depth, column)
        if layout.dtype == "uint8":
            return step
        return partial(_run_on_halves if layout.itemsize == 2 else _run_on_floats, step, layout)

    def _device(self, images: Any, table: Any, layout: Layout) -> Any:
        torch = sys.modules["torch"]
        count, planes, height, width, depth = images.shape
        frames = images.movedim(4, 2).reshape(count, -1, 3, height, width)
        dtype = torch.promote_types(images.dtype, torch.float32)
        frames = frames.to(dtype, memory_format=torch.contiguous_format)
        result = self._recolor(frames, table.to(dtype), layout.white)
        result = (result if layout.is_float else result.round()).to(images.dtype)
        return result.reshape(count, planes, depth, height, width).movedim(2, 4)


def _run_on_floats(
    step: Step, layout: Layout, source: np.ndarray, target: np.ndarray, *rest: np.ndarray
) -> None:
    step(source.view(layout.dtype), target.view(layout.dtype), *rest)


def _run_on_halves(
    step: Step,
    layout: Layout,
    source: np.ndarray,
    target: np.ndarray,
    table: np.ndarray,
    chosen: np.ndarray,
) -> None:
    """Go through float32 a sample at a time, since Numba has no float16."""
    source, target = source.view(layout.dtype), target.view(layout.dtype)
    wide, result = np.empty((2, 1, source.shape[1]), np.float32)
    for sample in range(len(source)):
        if is_chosen(chosen, sample):
            wide[0] = source[sample]
            step(wide, result, table[sample : sample + 1], EVERY_SAMPLE)
            target[sample] = result[0]
