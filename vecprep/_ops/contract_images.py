"""Part of the contract."""

from collections.abc import Callable
from typing import Any, Protocol

import numpy as np

from vecprep._arrays.backend import Array
from vecprep._ops.mirrored import MirroredArray
from vecprep._ops.stage import Stage

Draw = Callable[[MirroredArray, int, Any], Array]
Apply = Callable[[Array, Array, Array | None], Array]


class Images(Protocol):
    """Drawing each sample's parameters, and transforming by them. `stage.py` has the data."""

    def bind_draw(self, rules: np.ndarray) -> Draw:
        """Give `draw(position, count, device)`: float32 parameters, `[sample, column]`.

        It moves SplitMix64's position on by one step a value, column after column. The top 40 bits
        are u, from 0 to 1, and the value is `low` plus, in float64:

            with thresholds   how many of them u reaches
            WHOLE             floor(u (span - the value `minus` columns earlier, if set))
            REAL              u span
            NORMAL            (clip(normal quantile of u, -2, 2) + 2) span / 4
        """

    def bind(self, stage: Stage) -> Apply:
        """Give `apply(images, drawn, out)`, for any strides. Without `out` it gives new memory.

        That is contiguous, unless the images' channels are a transposed view: then so are its own.
        The host trusts the parameters; the others stay in bounds whatever they are.
        """
