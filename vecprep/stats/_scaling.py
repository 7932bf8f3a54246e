"""The settings that turn statistics into a normalisation."""

import math
from typing import Any, Literal, TypeAlias, get_args

import numpy as np

from vecprep._arrays.backend import dtype_name
from vecprep._arrays.checks import check_bool, check_choice, check_float

EpsilonMode: TypeAlias = Literal["floor", "var", "std"]  # in the order of the terms of `spread`

_EPSILON_MODES = get_args(EpsilonMode)
_OUTPUT_DTYPES = ("float16", "bfloat16", "float32", "float64")


class Scaling:
    """Checked settings, in the forms that each backend reads."""

    def __init__(
        self, clip: float | None, epsilon: float, epsilon_mode: str, center: bool, dtype: Any
    ) -> None:
        if clip is not None and clip != math.inf:
            self.clip: float | None = check_float("clip", clip, 0, above=True)
        else:
            self.clip = None
        self.epsilon = check_float("epsilon", epsilon, 0, above=True)
        self.epsilon_mode = check_choice("epsilon_mode", epsilon_mode, _EPSILON_MODES)
        self.center = check_bool("center", center)
        self.dtype = _check_dtype(dtype)
        self.limit = self.clip or math.inf
        self.terms = tuple(self.epsilon * (mode == epsilon_mode) for mode in _EPSILON_MODES)
        self.numbers = (*self.terms, float(self.center), self.limit)
        self.packed = np.array(self.numbers)


def _check_dtype(dtype: Any) -> str:
    if dtype is None:
        return "float32"
    try:
        name = dtype if isinstance(dtype, str) and dtype in _OUTPUT_DTYPES else dtype_name(dtype)
    except (TypeError, ValueError, SyntaxError):
        raise TypeError(f"dtype must be a NumPy or torch dtype, got {dtype!r}") from None
    return check_choice("dtype", name, _OUTPUT_DTYPES)
