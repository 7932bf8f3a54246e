"""How every object hands out and takes back its state.

A *state* is a nest of dicts (with string keys) and lists over JSON values and NumPy arrays. A
`state_dict` is the same with each array packed as bytes, because `torch.load(weights_only=True)`
refuses NumPy arrays and the core must work without torch.

Large arrays stand as `{"dtype": name, "values": array}`, or as a replay buffer's `table`. A piece
gives any view or tensor there, on any device. What it gets back may still be in its file: it has
only `shape`, `dtype` (float32 for bfloat16) and `blocks`, and `copy_saved` reads it in the commit.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import Any, Protocol, Self, TypeAlias, TypeGuard

import numpy as np

from vecprep._batch.backend import is_compiling, is_tensor, to_numpy
from vecprep._batch.locks import hold, holding_still
from vecprep.pickles import Lock, own_class

FORMAT_VERSION = 1

State: TypeAlias = dict[str, Any]
Commit: TypeAlias = Callable[[], None]
"""Puts a checked state in place. It cannot fail, and running it again does no harm."""


class Piece(Protocol):
    """What can be saved: a `Stateful`, or a torch module, which has a `state_dict` of its own."""

    def _get_state(self) -> State: ...

    def _prepare_load(self, state: State) -> Commit: ...


def is_piece(obj: object) -> TypeGuard[Piece]:
    """Tell whether an object has state of its own, and does not merely forward attributes."""
    return any("_prepare_load" in vars(cls) for cls in type(obj).__mro__)


class Stateful(ABC):
    """Something that can be saved and loaded.

    Whatever changes its state holds `_lock`. A save or load takes every `Lock` among a piece's
    attributes, and those of the pieces it holds, so no other thread sees half of a change.

    Against Ctrl-C, a change is one kernel call, or assignments with no call between them, or a
    `Commit` that goes through `run_whole`; or it is undone in an `except BaseException`.
    """

    _lock: Lock

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        piece = super().__new__(cls)
        # Here, since unpickling calls no __init__. What torch.compile builds gets its holder's.
        if not is_compiling():
            # A dict of its own: after `vars(piece)`, the usual kind triples each attribute's cost.
            object.__setattr__(piece, "__dict__", {"_lock": Lock()})
        return piece

    def _changing(self) -> AbstractContextManager[Any]:
        """Give the lock, where `torch.compile`, which cannot trace one, may be watching."""
        return nullcontext() if is_compiling() else self._lock

    @abstractmethod
    def _get_state(self) -> State:
        """Give the state. Arrays may be views, since the locks are held until they are written."""

    @abstractmethod
    def _prepare_load(self, state: State) -> Commit:
        """Check a state, which may be anything, and change nothing until the result is called.

        The commit may keep the arrays, which are writable. A missing entry or one of the wrong
        type may simply raise what Python raises: `prepare_load` reports it as damage.
        """

    def state_dict(self) -> dict[str, Any]:
        """Give a copy of the state, as plain data that pickle and `torch.save` can store."""
        return to_state_dict(self)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Take a state from `state_dict`. If it does not fit, raise and change nothing."""
        unpacked = from_state_dict(state)
        load_whole(lambda: prepare_load(self, unpacked))


def kind_of(obj: object) -> str:
    """Name the vecprep class of an object, which a user's subclass shares."""
    name = own_class(type(obj)).__name__
    return type(obj).__name__ if name in ("Stateful", "Transform") else name


def get_state(obj: Piece) -> State:
    """Give an object's state with its kind. Objects that hold others call this for each."""
    hold(obj)
    return {"kind": kind_of(obj), **obj._get_state()}  # noqa: SLF001


def prepare_load(obj: Piece, state: Any) -> Commit:
    """Check a state from `get_state` against an object, and give the step that loads it."""
    expected = kind_of(obj)
    found = state.get("kind") if isinstance(state, Mapping) else None
    if not isinstance(found, str) or found != expected:
        what = f"that of a {found}" if isinstance(found, str) else "something else"
        if isinstance(state, Mapping) and "pieces" in state:
            what = "one from vecprep.state_dict: give that to vecprep.load_state_dict"
        raise ValueError(f"expected the state of a {expected}, got {what}")
    hold(obj)
    with reporting_damage(f"the state of the {expected}"):
        return obj._prepare_load(state)  # noqa: SLF001


@contextmanager
def reporting_damage(what: str) -> Iterator[None]:
    """Turn the errors that malformed data cause into one ValueError."""
    try:
        yield
    except KeyError as error:
        raise ValueError(f"{what} is damaged: it lacks the entry {error}") from error
    except (TypeError, AttributeError, IndexError, OverflowError, RecursionError) as error:
        raise ValueError(f"{what} is damaged: {error}") from error


def all_of(*commits: Commit) -> Commit:
    """Join several checked loads into one."""

    def commit() -> None:
        for step in commits:
            step()

    return commit


def run_whole(commit: Commit) -> None:
    """Run a commit to its end. If Ctrl-C or the like cuts it short, run it again, and raise."""
    try:
        commit()
    except BaseException:
        while True:
            with suppress(KeyboardInterrupt):
                commit()
                break
        raise


def load_whole(prepare: Callable[[], Commit]) -> None:
    """Check and load pieces so that neither a save in another thread nor Ctrl-C splits them."""
    holding_still(lambda: run_whole(prepare()), changes=True)


def large_key(state: Mapping[str, Any]) -> str | None:
    """Name the entry that is a large array in a part of a state, if it has one."""
    if state.keys() == {"dtype", "values"} and isinstance(state["dtype"], str):
        return "values"
    return "table" if "cursors" in state and isinstance(state.get("kind"), str) else None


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
    """Require a saved array of a given shape and dtype."""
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


def to_state_dict(obj: Piece) -> dict[str, Any]:
    """Give an object's state as a `state_dict`."""
    return packed(lambda: get_state(obj))


def packed(take: Callable[[], State]) -> dict[str, Any]:
    """Give what `take` gives as a `state_dict`, with its pieces held still meanwhile."""
    return holding_still(lambda: {"format_version": FORMAT_VERSION, **_pack(take())})


def from_state_dict(state_dict: Any) -> State:
    """Turn a `state_dict` back into a state."""
    if not isinstance(state_dict, Mapping):
        raise TypeError(f"expected a dict from state_dict(), got {type(state_dict).__name__}")
    check_version(state_dict.get("format_version"), "the state dict")
    with reporting_damage("the state dict"):
        return _unpack(state_dict)


def _pack(value: Any) -> Any:
    if isinstance(value, np.ndarray) or is_tensor(value):
        value = to_numpy(value)
        data = value.tobytes() or None  # weights_only refuses empty bytes
        return {"__array__": data, "dtype": value.dtype.str, "shape": list(value.shape)}
    if isinstance(value, Mapping):
        return {key: _pack(child) for key, child in value.items()}
    if isinstance(value, list | tuple):
        return [_pack(child) for child in value]
    return value.item() if isinstance(value, np.generic) else value


def _unpack(value: Any, copy: bool = True) -> Any:
    if isinstance(value, list | tuple):
        return [_unpack(child) for child in value]
    if not isinstance(value, Mapping):
        return value
    if "__array__" not in value:
        large = large_key(value)
        return {key: _unpack(child, key != large) for key, child in value.items()}
    data, dtype, shape = value["__array__"] or b"", np.dtype(value["dtype"]), value["shape"]
    if dtype.kind not in "biuf" or len(data) != math.prod(shape) * dtype.itemsize:
        raise TypeError(f"{len(data)} bytes are no array of shape {shape} and dtype {dtype}")
    return np.frombuffer(data, dtype).reshape(shape).astype(dtype.newbyteorder("="), copy=copy)
