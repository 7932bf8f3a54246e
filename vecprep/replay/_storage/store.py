"""The rows of a nested batch: what fits in, where they are kept, and how they are saved."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from vecprep._arrays import tree
from vecprep._arrays.backend import Batch, dtype_name, has_float64, to_numpy
from vecprep._arrays.checks import FLOAT_SIZES, leaves_of
from vecprep._arrays.nesting import from_json, to_json
from vecprep._ops.columns import Column, Columns, Shape, Stack
from vecprep._persistence.blocks import CopyBlock, copy_block, copy_saved
from vecprep._persistence.interrupts import Commit, all_of
from vecprep._persistence.saved import State
from vecprep.replay._storage.memory import (
    adopt,
    claiming,
    is_host,
    numpy_dtype,
    prepare_fill,
    resize,
    zeros,
)
from vecprep.replay._storage.stacks import Stacking

_INTEGERS = tuple(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))
DTYPES = ("bool", *_INTEGERS, *FLOAT_SIZES)


def _stored_dtype(dtype: str, device: Any) -> str:
    """Return float32 for a dtype that NumPy, or the device, lacks."""
    if device is None:
        return "float32" if dtype == "bfloat16" else dtype
    return "float32" if dtype == "float64" and not has_float64(device) else dtype


class Spec(NamedTuple):
    """The shape and dtype of one row."""

    shape: Shape
    dtype: str

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * numpy_dtype(self.dtype).itemsize


@dataclass(frozen=True)
class Schema:
    """The nesting of a batch, and the shape and dtype of one row of each leaf."""

    nesting: Batch
    specs: dict[str, Spec]

    @classmethod
    def of(cls, name: str, batch: Batch, leading: tuple[int, ...], device: Any) -> "Schema":
        """Take the schema from a first batch."""
        specs = {}
        for path, leaf in leaves_of(name, batch, leading).items():
            dtype = _stored_dtype(dtype_name(leaf.dtype), device)
            if dtype not in DTYPES:
                raise TypeError(f"{name}{tree.where(path)} has dtype {dtype}; use one of {DTYPES}")
            specs[path] = Spec(tuple(leaf.shape[len(leading) :]), dtype)
        return cls(tree.nesting_of(batch), specs)

    @property
    def nbytes(self) -> int:
        """The size of one row."""
        return sum(spec.nbytes for spec in self.specs.values())

    def difference(self, other: "Schema") -> str | None:
        """Say why rows of `other` cannot join these. Numbers may differ in width, not in kind."""
        if other.specs.keys() != self.specs.keys():
            return f"has {tree.describe(other.specs)}, not {tree.describe(self.specs)}"
        for path, own in self.specs.items():
            shape, dtype = other.specs[path]
            if shape != own.shape:
                return f"has shape {shape}{tree.where(path)}, not {own.shape}"
            if dtype.rstrip("0123456789") != own.dtype.rstrip("0123456789"):
                return f"has dtype {dtype}{tree.where(path)}, not {own.dtype}"
        return None

    def widened(self, other: "Schema") -> "Schema":
        """Return a schema whose dtypes also hold the rows of `other`, which has no `difference`."""
        specs = {
            path: Spec(shape, np.promote_types(dtype, other.specs[path].dtype).name)
            for path, (shape, dtype) in self.specs.items()
        }
        return Schema(self.nesting, specs)


class Store(Columns):
    """Allocates, checks and saves the columns of one schema."""

    def __init__(self, nesting: Batch, columns: dict[str, Column], device: Any) -> None:
        super().__init__(nesting, columns)
        self.device = device
        self.specs = {p: Spec(c.shape, dtype_name(c.values.dtype)) for p, c in columns.items()}

    @classmethod
    def empty(
        cls, schema: Schema, rows: int, device: Any, stacks: Mapping[str, Stack] | None = None
    ) -> "Store":
        columns = {}
        for path, (shape, dtype) in schema.specs.items():
            stack = (stacks or {}).get(path, Stack())
            columns[path] = Column(zeros((rows, *stack.frame_shape(shape)), dtype, device), stack)
        return cls(schema.nesting, columns, device)

    @property
    def schema(self) -> Schema:
        return Schema(self.nesting, self.specs)

    @property
    def rows(self) -> int:
        return len(next(iter(self.columns.values())).values)

    def resize(self, rows: int) -> None:
        """Change the number of rows of a NumPy store in place. No view of them may be alive."""
        for values, _ in self.columns.values():
            resize(values, (rows, *values.shape[1:]))

    def moved(self, device: Any) -> "Store":
        """Return a NumPy store's rows on `device`; on the CPU they are not copied."""
        columns = {}
        for path, (values, _) in self.columns.items():
            dtype = _stored_dtype(self.specs[path].dtype, device)
            if is_host(device):
                columns[path] = Column(adopt(values, dtype, device))
            else:
                columns[path] = Column(zeros(values.shape, dtype, device))
                copy_saved(columns[path].values, values)
        return Store(self.nesting, columns, device)

    def check(self, name: str, batch: Batch, leading: Shape, *, converts: bool = False) -> Batch:
        """Require a batch of this schema, and return it with arrays in place of any lists.

        With `converts`, floats may have any precision, and other dtypes may widen.
        """
        leaves = leaves_of(name, batch, leading)
        if leaves.keys() != self.columns.keys():
            raise ValueError(
                f"{name} must have {tree.describe(self.columns)}, as when the buffer was first "
                f"filled, got {tree.describe(leaves)}"
            )
        for path, (shape, dtype) in self.specs.items():
            leaf = leaves[path]
            if leaf.shape != leading + shape:
                raise ValueError(
                    f"{name}{tree.where(path)} must have shape {leading + shape}, "
                    f"got {tuple(leaf.shape)}"
                )
            given = _stored_dtype(dtype_name(leaf.dtype), self.device)
            if given != dtype and not (converts and _is_convertible(given, dtype)):
                raise TypeError(
                    f"{name}{tree.where(path)} must have dtype {dtype}, which the buffer stores "
                    f"since it was first filled, got {given}"
                )
        return tree.replace_leaves(batch, leaves)

    def get_state(self, groups: Shape, used: int) -> State:
        """Reshape the rows to `groups`, and view the first `used` entries along axis 1."""
        leaves = []
        for (rows, _), (_, dtype) in zip(self.columns.values(), self.specs.values(), strict=True):
            values = rows.reshape(groups + rows.shape[1:])[:, :used]
            if is_host(self.device) and dtype != "bfloat16":
                values = to_numpy(values)
                values.flags.writeable = False  # or a shallow copy would take them over
            leaves.append({"dtype": dtype, "values": values})
        return {"nesting": to_json(self.nesting), "leaves": leaves}

    @classmethod
    def prepare_load(
        cls, name: str, state: State, groups: tuple[int, ...], used: int, device: Any,
        own: "Store | None" = None, stacking: Stacking | None = None, *, is_empty: bool = False,
        copy: CopyBlock = copy_block,
    ) -> tuple["Store", Commit]:  # fmt: skip
        """Check a state from `get_state`, and return a store and the commit that fills it.

        It reuses `own` if that has the saved schema and as many rows. A file's rows are in memory
        twice only if they replace others: not in a new store, nor if `own` `is_empty`.
        """
        nesting, rows = from_json(state["nesting"]), math.prod(groups)
        saved = _check_leaves(name, nesting, state["leaves"], (groups[0], used, *groups[2:]))
        shapes = {path: tuple(leaf["values"].shape[len(groups) :]) for path, leaf in saved.items()}
        found = stacking.find(shapes, whole=False) if stacking else {}
        stacks = dict.fromkeys(saved, Stack()) | found
        specs = {
            path: Spec(stacks[path].whole_shape(shape), _stored_dtype(saved[path]["dtype"], device))
            for path, shape in shapes.items()
        }
        wanted = rows, specs, to_json(nesting)
        if own is not None and (own.rows, own.specs, to_json(own.nesting)) != wanted:
            own = None
        columns, copies = {}, []
        for path, spec in specs.items():
            values, stack, shape = saved[path]["values"], stacks[path], (rows, *shapes[path])
            is_whole = type(values) is np.ndarray and used == groups[1] and values.flags.carray
            if own is not None:
                columns[path] = own.columns[path]
            elif is_whole and is_host(device) and spec.dtype != "bfloat16":
                columns[path] = Column(adopt(values.reshape(shape), spec.dtype, device), stack)
                continue
            else:
                what, size = f"the saved {name}{tree.where(path)}", spec.nbytes // stack.frames
                with claiming(what, rows * size, device, "load it where there is more memory"):
                    columns[path] = Column(zeros(shape, spec.dtype, device), stack)
            target = columns[path].values.reshape(groups + shapes[path])[:, :used]
            copies.append(prepare_fill(target, values, is_empty or own is None, copy=copy))
        return own or cls(nesting, columns, device), all_of(*copies)


def _check_leaves(name: str, nesting: Batch, leaves: Any, leading: tuple[int, ...]) -> State:
    """Require saved leaves whose shapes start with `leading`, and list them by path."""
    paths = list(tree.flatten(nesting))
    if not paths or len(paths) != len(leaves):
        raise ValueError(f"the saved {name} is damaged: its keys and its arrays do not match")
    for path, leaf in zip(paths, leaves, strict=True):
        shape, found = tuple(leaf["values"].shape), dtype_name(leaf["values"].dtype)
        if (
            (dtype := leaf["dtype"]) not in DTYPES
            or _stored_dtype(found, None) != _stored_dtype(dtype, None)
            or shape[: len(leading)] != leading
        ):
            raise ValueError(
                f"the saved {name}{tree.where(path)} is damaged: expected a shape that starts "
                f"with {leading} and dtype {dtype}, got {shape} and {found}"
            )
    return dict(zip(paths, leaves, strict=True))


def _is_convertible(given: str, stored: str) -> bool:
    if stored in FLOAT_SIZES:
        return given in DTYPES
    return given not in FLOAT_SIZES and np.can_cast(given, stored)
