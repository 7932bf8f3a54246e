"""Checks of arguments and batches, with errors that say what was expected and what was given."""

import importlib
import math
import numbers
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import ModuleType
from typing import Any, TypeVar

import numpy as np

from vecprep._arrays import tree
from vecprep._arrays.backend import Array, Batch, dtype_name, is_tensor, takes_device_path

Choice = TypeVar("Choice")

FLOAT_SIZES = {"float16": 2, "bfloat16": 2, "float32": 4, "float64": 8}


def _quoted(name: object) -> str:
    return repr(name)[:120]


def listing(names: Iterable[object], most: int = 20, show: Callable[[Any], str] = _quoted) -> str:
    """Put names into a message, on one line of bounded length."""
    listed = list(names)
    more = f" and {len(listed) - most} more" if len(listed) > most else ""
    return (", ".join(map(show, listed[:most])) + more) or "nothing"


def require(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or name the extra that brings it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] != module.partition(".")[0]:
            raise
        raise ImportError(
            f"this needs {module}, which comes with the extra vecprep[{extra}]; "
            f"in vecprep's folder, run: pip install '.[{extra}]'"
        ) from error


def check_int(name: str, value: Any, low: int | None = None) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    if low is not None and int(value) < low:
        raise ValueError(f"{name} must be at least {low}, got {value}")
    return int(value)


def check_float(
    name: str, value: Any, low: float = -math.inf, high: float = math.inf, *, above: bool = False
) -> float:
    """Require a finite number from `low` to `high`; `above` leaves `low` itself out."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, got {value!r}")
    number = float(value)
    if not (math.isfinite(number) and low <= number <= high) or (above and number == low):
        limits = ["finite"]
        if low > -math.inf:
            limits.append(f"{'above' if above else 'at least'} {low:g}")
        if high < math.inf:
            limits.append(f"at most {high:g}")
        raise ValueError(f"{name} must be {' and '.join(limits)}, got {value}")
    return number


def unwrap_scalar(value: Any) -> Any:
    """Return an array or tensor with no axes as a Python number, and anything else as it is."""
    return value.item() if getattr(value, "shape", None) == () else value


def check_bool(name: str, value: Any) -> bool:
    if not isinstance(value, (bool, np.bool_)):
        raise TypeError(f"{name} must be True or False, got {value!r}")
    return bool(value)


def check_choice(name: str, value: Choice, choices: Sequence[Any]) -> Choice:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, got {value!r}")
    return value


def check_float_dtype(dtype: Any) -> str:
    """Return the name of a result's dtype. None is float32."""
    if dtype is None:
        return "float32"
    try:
        name = dtype if isinstance(dtype, str) and dtype in FLOAT_SIZES else dtype_name(dtype)
    except (TypeError, ValueError, SyntaxError):
        raise TypeError(f"dtype must be a NumPy or torch dtype, got {dtype!r}") from None
    return check_choice("dtype", name, list(FLOAT_SIZES))


def check_shape(name: str, shape: Any) -> tuple[int, ...]:
    """Require a shape; one integer stands for a shape of one axis."""
    sizes = shape if isinstance(shape, (tuple, list)) else (shape,)
    return tuple(check_int(f"each size in {name}", size, 0) for size in sizes)


def check_numbers(name: str, value: Any) -> Array:
    """Require an array or tensor of real numbers; lists and scalars become arrays."""
    if is_tensor(value):
        if value.is_complex():
            raise TypeError(f"{name} must hold real numbers, got dtype {dtype_name(value.dtype)}")
        return value
    if type(value) is not np.ndarray and np.ma.is_masked(value):
        raise TypeError(
            f"{name} is a masked array, whose masked values would count here: pass "
            "array.filled(value), and a mask= where there is one"
        )
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise ValueError(f"{name} must be a rectangular array: {error}") from None
    if array.dtype.kind not in "biuf":
        raise TypeError(
            f"{name} must hold real numbers, got {type(value).__name__} of dtype {array.dtype}"
        )
    return array


def leaves_of(name: str, batch: Batch, leading: tuple[int, ...]) -> dict[str, Array]:
    """Require arrays whose shapes start with `leading`, and return them by path."""
    leaves = {}
    for path, leaf in tree.flatten(batch).items():
        leaves[path] = leaf = check_numbers(name + tree.where(path), leaf)
        if leaf.shape[: len(leading)] != leading:
            expected = ", ".join(map(str, leading))
            raise ValueError(
                f"{name}{tree.where(path)} must have shape ({expected}, ...), "
                f"got {tuple(leaf.shape)}"
            )
    if not leaves:
        raise ValueError(f"{name} must hold at least one array, got {batch!r}")
    return leaves


def check_flags(name: str, value: Any, shape: tuple[int, ...]) -> Array:
    """Require one flag per sample, and return them as booleans. Numbers count as `!= 0`."""
    if type(value) is np.ndarray and value.dtype.kind == "b" and value.shape == shape:
        return value
    flags = check_numbers(name, value)
    if flags.shape != shape:
        raise ValueError(f"{name} must have shape {tuple(shape)}, got {tuple(flags.shape)}")
    return flags.bool() if is_tensor(flags) else flags.astype(np.bool_, copy=False)


def check_mask(name: str, value: Any, shape: tuple[int, ...]) -> Array:
    """Like `check_flags`, but refuse indices or weights unless that needs a device sync."""
    mask = check_numbers(name, value)
    flags = check_flags(name, mask, shape)
    if flags is not mask and not takes_device_path(mask) and (flags != mask).any():
        raise ValueError(f"{name} must hold True and False (or 1 and 0), not indices or weights")
    return flags


def check_one_device(named: Mapping[str, Any]) -> None:
    """Require that no two tensors are on different accelerators. Host data can go to any."""
    placed = [(name, x.device) for name, x in named.items() if is_tensor(x) and not x.is_cpu]
    for name, device in placed[1:]:
        if device != placed[0][1]:
            raise ValueError(
                f"{placed[0][0]} is on {placed[0][1]}, but {name} is on {device}: "
                "move them to one device"
            )
