"""What a formula needs to be written once for arrays and tensors."""

import sys
from typing import Any

import numpy as np

from vecprep._arrays.backend import Array, has_float64, is_tensor, to_tensor


def library_of(values: Array) -> Any:
    """Return torch or NumPy, for the functions that they spell alike."""
    return sys.modules["torch"] if is_tensor(values) else np


def as_dtype(values: Array, dtype: Any) -> Array:
    """Cast to a NumPy dtype, or to torch's of that name. Values that have it are not copied."""
    if not is_tensor(values):
        return values.astype(dtype, copy=False)
    name = np.dtype(dtype).name
    name = "float32" if name == "float64" and not has_float64(values.device) else name
    return values.to(getattr(sys.modules["torch"], name))


class Constants:
    """Arrays that never change. Each device gets its copy once, so no later step uploads any."""

    def __init__(self, *arrays: np.ndarray) -> None:
        self.arrays = arrays
        self._tensors: dict[Any, tuple[Array, ...]] = {}

    def beside(self, values: Array) -> tuple[Array, ...]:
        """Return them as arrays for an array, and on its device for a tensor."""
        if not is_tensor(values):
            return self.arrays
        if (device := values.device) not in self._tensors:
            with sys.modules["torch"].inference_mode(False):  # or autograd could not save them
                self._tensors[device] = tuple(to_tensor(x, device) for x in self.arrays)
        return self._tensors[device]
