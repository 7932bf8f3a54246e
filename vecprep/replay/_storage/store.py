"""The rows of a nested batch: what fits in, where they are kept, and how they are saved."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from vecprep._arrays import tree
from vecprep._arrays.backend import Array, Batch, dtype_name, has_float64, to_numpy
from vecprep._arrays.checks import leaves_of
from vecprep._arrays.nesting import from_json, to_json
from vecprep._ops import host, implementation_for
from vecprep._persistence.blocks import copy_saved
from vecprep._persistence.interrupts import Commit, all_of
from vecprep._persistence.saved import State
from vecprep.replay._storage.column import Column, Spec
from vecprep.replay._storage.memory import claiming, is_host, resize
from vecprep.replay._storage.stacks import SINGLE, Stack, Stacking

FLOATS = ("float16", "bfloat16", "float32", "float64")
_INTEGERS = tuple(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))
DTYPES = ("bool", *_INTEGERS, *FLOATS)


def _stored_dtype(dtype: str, device: Any) -> str:
    is_lacking = (
        dtype == "bfloat16" if device is None else dtype == "float64" and not has_float64(device)
    )
    return "float32" if is_lacking else dtype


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
        """Give a schema whose dtypes also hold the rows of `other`, which has no `difference`."""
        specs = {
            path: Spec(shape, np.promote_types(dtype, other.specs[path].dtype).name)
            for path, (shape, dtype) in self.specs.items()
        }
        return Schema(self.nesting, specs)


class Store:
    """One column for each leaf of a schema."""

    def __init__(self, schema: Schema, columns: dict[str, Column], device: Any) -> None:
        self.schema, self.columns, self.device = schema, columns, device
        self._plain = columns[""] if schema.nesting is None else None
        self._has_stacks = any(column.stack.frames > 1 for column in columns.values())

    @classmethod
    def empty(
        cls, schema: Schema, rows: int, device: Any, stacks: Mapping[str, Stack] | None = None
    ) -> "Store":
        """Allocate `rows` rows."""
        columns = {
            path: Column(spec, rows, device, stack=(stacks or {}).get(path, SINGLE))
            for path, spec in schema.specs.items()
        }
        return cls(schema, columns, device)

    def resize(self, rows: int) -> None:
        """Change the number of rows on the host, in place. No view of them may be alive."""
        for column in self.columns.values():
            resize(column.data, (rows, column.width))

    def moved(self, device: Any) -> "Store":
        """Give a NumPy store's rows on `device`; on the CPU they are not copied."""
        columns = {}
        for path, column in self.columns.items():
            spec = Spec(column.shape, _stored_dtype(column.spec.dtype, device))
            columns[path] = Column(
                spec, self.rows, device, column.data if is_host(device) else None
            )
            if not is_host(device):
                copy_saved(columns[path].values(), column.values())
        specs = {path: column.spec for path, column in columns.items()}
        return Store(Schema(self.schema.nesting, specs), columns, device)

    def nest(self, leaves: Mapping[str, Array]) -> Batch:
        """Put leaves into the nesting that batches came in."""
        return tree.replace_leaves(self.schema.nesting, leaves)

    def map(self, function: Callable[[Column], Array]) -> Batch:
        """Build a batch from what `function` gives for each column."""
        return self.nest({path: function(column) for path, column in self.columns.items()})

    def take(self, rows: Array) -> Batch:
        """Copy out some rows, which are int64 on the store's device."""
        ops = implementation_for(rows)
        return self.fetch(ops, to_numpy(rows) if ops is host else rows, (len(rows),))

    def fetch(self, ops: Any, rows: Array, leading: tuple[int, ...], padded: bool = False) -> Batch:
        """Copy out rows that are as `ops` takes them, into a batch that starts with `leading`."""
        if (plain := self._plain) is not None:
            return plain.typed(plain.fetch(ops, rows, padded), leading)
        return self.map(lambda column: column.typed(column.fetch(ops, rows, padded), leading))

    def fetch_halves(
        self, ops: Any, rows: Array, leading: tuple[int, ...], padded: bool = False
    ) -> tuple[Batch, Batch]:
        """Give a batch for each half of `rows`, from one allocation and one call for each leaf."""
        both = {p: c.halves(c.fetch(ops, rows, padded), leading) for p, c in self.columns.items()}
        first, second = ({path: pair[half] for path, pair in both.items()} for half in (0, 1))
        return self.nest(first), self.nest(second)

    def check(
        self, name: str, batch: Batch, leading: tuple[int, ...], *, converts: bool = False
    ) -> list[Array]:
        """Require a batch of this schema, and give its leaves in the order of the columns.

        With `converts`, floats may have any precision, and other dtypes may widen.
        """
        leaves = leaves_of(name, batch, leading)
        if leaves.keys() != self.columns.keys():
            raise ValueError(
                f"{name} must have {tree.describe(self.columns)}, as when the buffer was first "
                f"filled, got {tree.describe(leaves)}"
            )
        for path, (shape, dtype) in self.schema.specs.items():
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
        return [leaves[path] for path in self.columns]

    def bits(
        self, ops: Any, name: str, batch: Batch, leading: tuple[int], converts: bool = False
    ) -> list[Array]:
        """Check a batch, and give its leaves as `ops` writes them."""
        columns = self.columns.values()
        found = self._view_bytes(batch, leading) if ops is host else None
        if found is None:
            checked = self.check(name, batch, leading, converts=converts)
            found = list(map(Column.to_bytes if ops is host else Column.to_words, columns, checked))
        if self._has_stacks:
            return [c.regroup(ops, x, apart=True) for c, x in zip(columns, found, strict=True)]
        return found

    def _view_bytes(self, batch: Batch, leading: tuple[int]) -> list[Any] | None:
        """Nearly every batch is just like the last, and seeing that is far cheaper than `check`."""
        leaves = tree.flatten(batch)
        views = [c.view_bytes(leaves.get(path), leading) for path, c in self.columns.items()]
        return views if len(leaves) == len(views) and all(v is not None for v in views) else None

    def get_state(self, groups: tuple[int, ...], used: int) -> State:
        """View the first `used` entries along axis 1 of the rows, taken as shape `groups`."""
        leaves = []
        for column in self.columns.values():
            values = column.values().reshape(groups + column.held_shape)[:, :used]
            if is_host(self.device) and column.spec.dtype != "bfloat16":
                values = to_numpy(values)
                values.flags.writeable = False  # or a shallow copy would take them over
            leaves.append({"dtype": column.spec.dtype, "values": values})
        return {"nesting": to_json(self.schema.nesting), "leaves": leaves}

    @classmethod
    def prepare_load(
        cls, name: str, state: State, groups: tuple[int, ...], used: int, device: Any,
        own: "Store | None" = None, stacking: Stacking | None = None,
    ) -> tuple["Store", Commit]:  # fmt: skip
        """Check what `get_state` gave; give a store for it, and the step that fills that store.

        It is `own` if that has the saved schema and as many rows. Nothing is in memory twice.
        """
        nesting, rows = from_json(state["nesting"]), math.prod(groups)
        saved = _check_leaves(name, nesting, state["leaves"], (groups[0], used, *groups[2:]))
        shapes = {path: tuple(leaf["values"].shape[len(groups) :]) for path, leaf in saved.items()}
        stacks = dict.fromkeys(saved, SINGLE) | (
            stacking.find(shapes, whole=False) if stacking else {}
        )
        specs = {
            path: Spec(stacks[path].whole_shape(shape), _stored_dtype(saved[path]["dtype"], device))
            for path, shape in shapes.items()
        }
        if own is not None and (own.rows, own.schema.specs, to_json(own.schema.nesting)) != (
            rows, specs, to_json(nesting),
        ):  # fmt: skip
            own = None
        columns, copies = {}, []
        for path, spec in specs.items():
            values, stack = saved[path]["values"], stacks[path]
            is_whole = type(values) is np.ndarray and used == groups[1] and values.flags.carray
            if own is not None:
                columns[path] = own.columns[path]
            elif is_whole and is_host(device) and spec.dtype != "bfloat16":
                columns[path] = Column(spec, rows, device, values, stack)
                continue
            else:
                what, size = f"the saved {name}{tree.where(path)}", spec.nbytes // stack.frames
                with claiming(what, rows * size, device, "load it where there is more memory"):
                    columns[path] = Column(spec, rows, device, stack=stack)
            target = columns[path].values().reshape(groups + shapes[path])[:, :used]
            copies.append(partial(copy_saved, target, values))
        return own or cls(Schema(nesting, specs), columns, device), all_of(*copies)

    @classmethod
    def from_state(
        cls, name: str, state: State, groups: tuple[int, ...], used: int, device: Any
    ) -> "Store":
        """Build a new store of what `get_state` gave."""
        store, fill = cls.prepare_load(name, state, groups, used, device)
        fill()
        return store

    @property
    def rows(self) -> int:
        """How many rows each column has."""
        return len(next(iter(self.columns.values())).data)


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
    if stored in FLOATS:
        return given in DTYPES
    return given not in FLOATS and np.can_cast(given, stored)
