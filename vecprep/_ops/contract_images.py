"""Part of the contract."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from vecprep._arrays.backend import Array
from vecprep._ops.mirrored import MirroredArray
from vecprep._ops.stage import Stage


class ImageSteps(NamedTuple):
    """What `Images.bind` returns. The steps trust their arguments, so the caller guards them.

    Attributes:
        draw: `draw(state)` returns float32 parameters, `drawn[sample, column]`, under each key of
            `rules`. It advances SplitMix64's state once a value, column after column. The top 40
            bits are u, from 0 to 1, and the value is `low` plus, in float64:

                with thresholds   how many of them u reaches
                WHOLE             floor(u (span - the value `minus` columns earlier, if set))
                REAL              u span
                NORMAL            (clip(normal quantile of u, -2, 2) + 2) span / 4

        apply: `apply(images, drawn, outs)` takes one of each for each stage, with any strides, and
            returns the results. Where an out is None, the result is new, contiguous memory, in
            which `channels_last` and the like are kept. Parameters in host memory must be within
            their ranges. Those on a device cannot be checked, so any value stays in bounds.
        device: Where `draw` puts the parameters. None stands for NumPy arrays.
    """

    draw: Callable[[MirroredArray], dict[Any, Array]]
    apply: Callable[[Sequence[Array], Sequence[Array], Sequence[Array | None]], Sequence[Array]]
    device: Any


class Images(Protocol):
    """Drawing each sample's parameters, and transforming by them. `stage.py` has the data."""

    def bind(
        self, stages: Sequence[Stage], rules: Mapping[Any, np.ndarray], images: Sequence[Array]
    ) -> ImageSteps:
        """Bind to the image leaves of a batch, which are equally long.

        There is a stage for each leaf, or none at all if the caller only draws. Leaves may share
        their parameters, so there can be fewer arrays of rules.
        """
