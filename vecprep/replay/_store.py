"""The rows of a nested batch: what fits in, where they are kept, and how they are saved."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from vecprep._batch import tree
from vecprep._batch.backend import Array, Batch, dtype_name, to_kind, to_numpy
from vecprep._batch.checks import leaves_of
from vecprep._batch.nesting import from_json, to_json
from vecprep._batch.stateful import State
from vecprep._ops import host, implementation_for
from vecprep.pickles import Record, keep_loadable
from vecprep.replay._column import Column, Spec, is_host
from vecprep.replay._memory import claiming

keep_loadable(__name__, Layout=Record)

FLOATS = ("float16", "bfloat16", "float32", "float64")
_INTEGERS = tuple(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))
DTYPES = ("bool", *_INTEGERS, *FLOATS)


def _stored_dtype(dtype: str, device: Any) -> str:
    return "float32" if dtype == "bfloat16" and device is None else dtype


def _describe_keys(paths: Any) -> str:
    return "a plain array" if list(paths) == [""] else f"the keys {sorted(paths)}"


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
            return f"has {_describe_keys(other.specs)}, not {_describe_keys(self.specs)}"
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

    @classmethod
    def empty(cls, schema: Schema, rows: int, device: Any) -> "Store":
        """Allocate `rows` rows."""
        columns = {path: Column(spec, rows, device) for path, spec in schema.specs.items()}
        return cls(schema, columns, device)

    def __setstate__(self, state: dict[str, Any]) -> None:
        schema = state.get("schema") or state["layout"]  # the second is release 0.1.0's
        Store.__init__(
            self, Schema(schema.nesting, schema.specs), state["columns"], state["device"]
        )

    def resize(self, rows: int) -> None:
        """Change the number of rows on the host, in place. No view of them may be alive."""
        for column in self.columns.values():
            column.data.resize((rows, column.width), refcheck=False)

    def moved(self, device: Any) -> "Store":
        """Give a NumPy store's rows on `device`; on the CPU they are not copied."""
        columns = {}
        for path, column in self.columns.items():
            rows, values = len(column.data), column.values()
            columns[path] = Column(column.spec, rows, device, values if is_host(device) else None)
            if not is_host(device):
                columns[path].values().copy_(to_kind(values, "cpu"))
        return Store(self.schema, columns, device)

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

    def fetch(self, ops: Any, rows: Array, leading: tuple[int, ...]) -> Batch:
        """Copy out rows that are as `ops` takes them, into a batch that starts with `leading`."""
        if self._plain is not None:
            return self._plain.typed(self._plain.fetch(ops, rows), leading)
        return self.map(lambda column: column.typed(column.fetch(ops, rows), leading))

    def fetch_halves(self, ops: Any, rows: Array, leading: tuple[int, ...]) -> tuple[Batch, Batch]:
        """Give a batch for each half of `rows`, from one allocation and one call for each leaf."""
        if self._plain is not None:
            return self._plain.halves(self._plain.fetch(ops, rows), leading)
        both = {path: c.halves(c.fetch(ops, rows), leading) for path, c in self.columns.items()}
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
                f"{name} must have {_describe_keys(self.columns)}, as when the buffer was first "
                f"filled, got {_describe_keys(leaves)}"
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

    def to_bytes(
        self, name: str, batch: Batch, leading: tuple[int], *, converts: bool = False
    ) -> list[np.ndarray]:
        """Check a batch, and give its leaves as kernels read them."""
        # Nearly every batch is just like the last, and seeing that is far cheaper than `check`.
        if self._plain is not None:
            if (view := self._plain.view_bytes(batch, leading)) is not None:
                return [view]
        elif len(leaves := tree.flatten(batch)) == len(self.columns):
            views = [c.view_bytes(leaves.get(path), leading) for path, c in self.columns.items()]
            if len(found := [view for view in views if view is not None]) == len(views):
                return found
        checked = self.check(name, batch, leading, converts=converts)
        return list(map(Column.to_bytes, self.columns.values(), checked))

    def to_words(
        self, name: str, batch: Batch, leading: tuple[int], *, converts: bool = False
    ) -> list[Array]:
        """Check a batch, and give its leaves in the form of `words`."""
        checked = self.check(name, batch, leading, converts=converts)
        return list(map(Column.to_words, self.columns.values(), checked))

    def get_state(self, groups: tuple[int, ...], used: int) -> State:
        """Give the first `used` entries along axis 1 of the rows, taken as shape `groups`."""
        leaves = []
        for column in self.columns.values():
            values = column.values().reshape(groups + column.shape)[:, :used]
            leaves.append({"dtype": column.spec.dtype, "values": to_numpy(values)})
        return {"nesting": to_json(self.schema.nesting), "leaves": leaves}

    @classmethod
    def from_state(
        cls, name: str, state: State, groups: tuple[int, ...], used: int, device: Any
    ) -> "Store":
        """Check what `get_state` gave, and build a store of it. Whole arrays are not copied."""
        nesting = from_json(state["nesting"])
        paths, leading = list(tree.flatten(nesting)), (groups[0], used, *groups[2:])
        if not paths or len(paths) != len(state["leaves"]):
            raise ValueError(f"the saved {name} is damaged: its keys and its arrays do not match")
        rows, columns = math.prod(groups), {}
        for path, leaf in zip(paths, state["leaves"], strict=True):
            values, dtype = leaf["values"], leaf["dtype"]
            if (
                dtype not in DTYPES
                or values.dtype != _stored_dtype(dtype, None)
                or values.shape[: len(leading)] != leading
            ):
                raise ValueError(
                    f"the saved {name}{tree.where(path)} is damaged: expected a shape that starts "
                    f"with {leading} and dtype {dtype}, got {values.shape} and {values.dtype}"
                )
            spec = Spec(values.shape[len(leading) :], _stored_dtype(dtype, device))
            whole = used == groups[1] and values.flags.carray
            if whole and is_host(device) and spec.dtype != "bfloat16":
                columns[path] = Column(spec, rows, device, values)
                continue
            what = f"the saved {name}{tree.where(path)}"
            with claiming(what, rows * spec.nbytes, device, "load it where there is more memory"):
                columns[path] = column = Column(spec, rows, device)
            target = column.values().reshape(groups + spec.shape)
            for group, part in enumerate(values):  # a device gets no second copy of the whole
                target[group, :used] = column.convert(part)
        specs = {path: column.spec for path, column in columns.items()}
        return cls(Schema(nesting, specs), columns, device)


def _is_convertible(given: str, stored: str) -> bool:
    if stored in FLOATS:
        return given in DTYPES
    return given not in FLOATS and np.can_cast(given, stored)
