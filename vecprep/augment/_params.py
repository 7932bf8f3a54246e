"""Parameters as users declare them, and as they see them: arrays by name."""

import math
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from vecprep._arrays.backend import Array, is_compiling, is_tensor, to_numpy, to_tensor
from vecprep._arrays.checks import check_choice, check_float, check_numbers, check_shape
from vecprep._arrays.layout import Size
from vecprep._core.augment.plan import Param, check_values, count_columns, spans

_LARGEST = {"float32": 3e38, "int64": 2**24, "bool": 1}  # float32 holds these whole numbers exactly
_MAX_COLUMNS = 2**24


class Params(dict[str, Any]):
    """Arrays by name, with one row a sample. It remembers the image size that it was drawn for."""

    __module__ = "vecprep.augment"
    image_size: Size | None = None


def at_middle(fields: Sequence[Param]) -> list[Param]:
    """Narrow each parameter to the middle of its range."""
    middles: dict[str | None, float] = {None: 0}
    for field in fields:
        twice = field.low + field.high - middles[field.minus]
        middles[field.name] = twice / 2 if field.dtype == "float32" else twice // 2
    return [Param(f.name, middles[f.name], middles[f.name], f.dtype, f.shape) for f in fields]


def check_declared(owner: str, declared: Any) -> list[Param]:
    """Check what a user's `parameters` returned."""
    if not (isinstance(declared, (list, tuple)) and all(isinstance(p, Param) for p in declared)):
        raise TypeError(f"{owner}.parameters must give a list of Param, got {declared!r}")
    fields: dict[str, Param] = {}
    for field in declared:
        if not isinstance(field.name, str) or field.name in fields:
            raise ValueError(f"{owner}'s parameters need strings that differ as names, got {field}")
        fields[field.name] = _checked(f"{owner}'s parameter {field.name!r}", field, fields)
    if count_columns(list(fields.values())) > _MAX_COLUMNS:
        raise ValueError(f"{owner}'s parameters must be at most {_MAX_COLUMNS} values a sample")
    return list(fields.values())


def _checked(what: str, field: Param, earlier: Mapping[str, Param]) -> Param:
    dtype = check_choice(f"the dtype of {what}", field.dtype, tuple(_LARGEST))
    limits = (0 if dtype == "bool" else -_LARGEST[dtype], _LARGEST[dtype])
    low, high = [
        check_float(f"each bound of {what}", int(x) if isinstance(x, bool) else x, *limits)
        for x in (field.low, field.high)
    ]
    shape, is_whole = check_shape(f"the shape of {what}", field.shape), dtype != "float32"
    weights = tuple([check_float(f"each weight of {what}", x, 0) for x in field.weights])
    most_taken = 0.0
    if field.minus is not None:
        other = earlier.get(field.minus)
        if (
            other is None
            or any(p.dtype != "int64" or p.shape or p.weights for p in (field, other))
            or other.minus
        ):
            raise ValueError(
                f"{what} and its minus must be single, uniform whole numbers, that one first"
            )
        most_taken = other.high
    if low > high - most_taken:
        raise ValueError(
            f"{what} has an empty range: expected low <= high, got {low:g} to {high - most_taken:g}"
        )
    if is_whole and (low % 1 or high % 1 or field.normal):
        raise ValueError(f"{what} is {dtype}, so it needs whole bounds and no normal, got {field}")
    if weights and not (is_whole and len(weights) == high - low + 1 and sum(weights) > 0):
        raise ValueError(f"{what} needs a weight for each whole number in its range, not all 0")
    return Param(field.name, low, high, dtype, shape, weights, field.minus, bool(field.normal))


def to_params(drawn: Array, fields: Sequence[Param], size: Size, like: Array) -> Params:
    """Split the columns by name, into arrays or into tensors on the device of `like`."""
    drawn = to_tensor(drawn, like.device) if is_tensor(like) else to_numpy(drawn)
    params = Params()
    params.image_size = size
    for field, columns in spans(fields):
        values = drawn[:, columns].reshape(len(drawn), *field.shape)
        if is_tensor(values):
            params[field.name] = values.to(getattr(sys.modules["torch"], field.dtype), copy=True)
        else:
            params[field.name] = values.astype(field.dtype)
    return params


def from_params(params: Any, fields: Sequence[Param], size: Size, images: Array) -> Array:
    """Check parameters against a batch, and join them into one array of columns.

    Values on an accelerator or in a compiled graph are not read, as that would stall it.
    """
    count = images.shape[0]
    columns = _check_columns(params, fields, size, count)
    on_accelerator = is_tensor(images) and not images.is_cpu
    if is_compiling() or (on_accelerator and any(is_tensor(c) and not c.is_cpu for c in columns)):
        torch = sys.modules["torch"]
        tensors = [to_tensor(values, images.device, torch.float32) for values in columns]
        return torch.cat([images.new_zeros((count, 0), dtype=torch.float32), *tensors], 1)
    return check_values(np.concatenate([np.empty((count, 0)), *map(to_numpy, columns)], 1), fields)


def _check_columns(params: Any, fields: Sequence[Param], size: Size, count: int) -> list[Array]:
    advice = "draw them with this transform's sample(images)"
    if not isinstance(params, Mapping):
        raise TypeError(f"params must be a dict, got {type(params).__name__}: {advice}")
    names = [field.name for field in fields]
    if set(params) != set(names):
        raise ValueError(f"expected the parameters {names}, got {list(params)}: {advice}")
    drawn_for = params.image_size if isinstance(params, Params) else None
    if drawn_for is not None and drawn_for != size:
        raise ValueError(
            f"the parameters were drawn for images of size {drawn_for}, not {size}: {advice}"
        )
    columns = []
    for field in fields:
        values = params[field.name]
        if not is_compiling():
            values = check_numbers(f"the parameter {field.name!r}", values)
        if tuple(values.shape) != (count, *field.shape):
            raise ValueError(
                f"the parameter {field.name!r} has shape {tuple(values.shape)}, but a batch of "
                f"{count} needs {(count, *field.shape)}: {advice}"
            )
        columns.append(values.reshape(count, math.prod(field.shape)))
    return columns
