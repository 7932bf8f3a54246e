"""A normalisation with its statistics as constants, in the little Python that TorchScript reads."""

import warnings

import numpy as np
import torch
from torch import Tensor

from vecprep._core.normalizer import NormalizerCore
from vecprep._ops.table import MEAN, VAR, spread

_FLOAT32 = np.finfo(np.float32)


def terms_of(normalizer: NormalizerCore) -> dict[str, Tensor]:
    """Return for each path the mean in float32, its rounding error, and the spread."""
    scaling, channel_axis = normalizer.scaling, normalizer.settings()["channel_axis"]
    statistics, found = normalizer.statistics(), {}
    for path, shape in normalizer.shapes().items():
        table, sizes = statistics[path].table.read()[:, :-1], statistics[path].shape
        if sizes != shape:  # one for each channel
            sizes += (1,) * (len(shape) - channel_axis if channel_axis > 0 else -1 - channel_axis)
        mean = table[MEAN] * scaling.center
        rounded = mean.clip(_FLOAT32.min, _FLOAT32.max).astype(np.float32)
        divisor = np.maximum(spread(table[VAR], *scaling.terms), _FLOAT32.tiny)
        terms = np.stack([rounded, mean - rounded, divisor]).reshape(3, *sizes)
        with warnings.catch_warnings(action="ignore", category=torch.jit.TracerWarning):
            found[path] = torch.tensor(terms, device="cpu")  # a trace is meant to keep it as it is
    return found


def apply(x: Tensor, terms: Tensor, limit: float, dtype: torch.dtype, inverse: bool) -> Tensor:
    """Normalise by the terms of one path, or do the inverse."""
    if torch.jit.is_scripting():
        for axis in range(1, terms.dim()):
            if terms.size(-axis) != 1 and (x.dim() < axis or x.size(-axis) != terms.size(-axis)):
                raise ValueError(f"statistics of shape {terms.shape[1:]} do not fit {x.shape}")
    wide = dtype == torch.float64 or x.dtype in [torch.float64, torch.int32, torch.int64]
    values = x.double() if wide else x.float()
    terms = terms.type_as(values)
    if inverse:
        return torch.addcmul(terms[0] + terms[1], values, terms[2]).to(dtype)
    return ((values - terms[0] - terms[1]) / terms[2]).clamp(-limit, limit).to(dtype)
