"""States as plain data: checking them, and converting them to and from `state_dict`s.

A *state* is a nest of dicts (with string keys) and lists over JSON values and NumPy arrays. A
`state_dict` is the same with each array as bytes, because `torch.load(weights_only=True)` refuses
NumPy arrays, and the core must work without torch.
"""

import math
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeAlias

import numpy as np

from vecprep._arrays.backend import is_tensor, to_numpy
from vecprep._persistence.blocks import blocks_of
from vecprep._persistence.locks import with_locks

FORMAT_VERSION = 2

State: TypeAlias = dict[str, Any]

large_keys_by_kind: dict[str, Collection[str]] = {}
"""What each class declares in `Stateful._large_arrays`."""


def large_keys(state: Mapping[str, Any], outer: Collection[str]) -> Collection[str]:
    """Return the keys of large arrays in a dict of a state. `outer` are its parent dict's."""
    kind = state.get("kind")
    return large_keys_by_kind.get(kind, ()) if isinstance(kind, str) else outer


@contextmanager
def reporting_damage(what: str) -> Iterator[None]:
    """Turn the errors that malformed data cause into one ValueError."""
    try:
        yield
    except KeyError as error:
        raise ValueError(f"{what} is damaged: it lacks the entry {error}") from error
    except (TypeError, AttributeError, IndexError, OverflowError, RecursionError) as error:
        raise ValueError(f"{what} is damaged: {error}") from error


def check_version(version: Any, what: str) -> None:
    """Require a format that this release can read."""
    if type(version) is not int or version < 1:
        raise ValueError(f"{what} is not from vecprep: it has no valid format version")
    if version > FORMAT_VERSION:
        raise ValueError(
            f"{what} has format version {version}, and this vecprep reads up to version "
            f"{FORMAT_VERSION}: upgrade vecprep"
        )


def check_saved_array(name: str, value: Any, shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    if not isinstance(value, np.ndarray):
        raise ValueError(f"the saved {name} must be an array, got {type(value).__name__}")
    if value.shape != tuple(shape) or value.dtype != dtype:
        raise ValueError(
            f"the saved {name} has shape {value.shape} and dtype {value.dtype}; "
            f"expected shape {tuple(shape)} and dtype {np.dtype(dtype)}"
        )
    return value


def check_same_settings(saved: Mapping[str, Any], own: Mapping[str, Any]) -> None:
    """Require that the settings which give a state its meaning are those it was saved with."""
    for name, value in own.items():
        if saved[name] != value:
            raise ValueError(
                f"the state was saved with {name}={saved[name]!r}, but this object has "
                f"{name}={value!r}: construct it with the saved setting"
            )


def is_same(one: Any, other: Any) -> bool:
    """Return whether two states are equal, bit for bit."""
    if one is other or type(one) is not type(other):
        return one is other
    if isinstance(one, dict):
        return one.keys() == other.keys() and all(is_same(one[key], other[key]) for key in one)
    if isinstance(one, list):
        return len(one) == len(other) and all(map(is_same, one, other))
    if not hasattr(one, "shape"):
        return repr(one) == repr(other)
    pairs = zip(blocks_of(one), blocks_of(other), strict=True)
    return one.shape == other.shape and all(a.tobytes() == b.tobytes() for a, b in pairs)


def to_state_dict(read_state: Callable[[], State]) -> dict[str, Any]:
    """Return the result of `read_state` as a `state_dict`, with its objects locked meanwhile."""
    return with_locks(lambda: {"format_version": FORMAT_VERSION, **_pack(read_state(), {})})


def from_state_dict(state_dict: Any) -> State:
    if not isinstance(state_dict, Mapping):
        raise TypeError(f"expected a dict from state_dict(), got {type(state_dict).__name__}")
    check_version(state_dict.get("format_version"), "the state dict")
    with reporting_damage("the state dict"):
        return _unpack(state_dict, ())


def _pack(value: Any, packed: dict[int, Any]) -> Any:
    if isinstance(value, np.ndarray) or is_tensor(value):
        if id(value) not in packed:  # an object that is named twice takes memory once
            array = to_numpy(value)
            data = array.tobytes() or None  # weights_only refuses empty bytes
            packed[id(value)] = {"__array__": data, "dtype": array.dtype.str}
        return {**packed[id(value)], "shape": list(value.shape)}
    if isinstance(value, Mapping):
        return {key: _pack(child, packed) for key, child in value.items()}
    if isinstance(value, list | tuple):
        return [_pack(child, packed) for child in value]
    return value.item() if isinstance(value, np.generic) else value


def _unpack(value: Any, large: Collection[str], copy: bool = True) -> Any:
    if isinstance(value, list | tuple):
        return [_unpack(child, large) for child in value]
    if not isinstance(value, Mapping):
        return value
    if "__array__" not in value:
        large = large_keys(value, large)
        return {key: _unpack(child, large, key not in large) for key, child in value.items()}
    data, dtype, shape = value["__array__"] or b"", np.dtype(value["dtype"]), value["shape"]
    if dtype.kind not in "biuf" or len(data) != math.prod(shape) * dtype.itemsize:
        raise TypeError(f"{len(data)} bytes are no array of shape {shape} and dtype {dtype}")
    return np.frombuffer(data, dtype).reshape(shape).astype(dtype.newbyteorder("="), copy=copy)
