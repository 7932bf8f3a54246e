"""The rows of a nested batch: what fits in, where they are kept, and how they are saved."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from vecprep._batch import tree
from vecprep._batch.backend import Array, Batch, dtype_name, to_numpy
from vecprep._batch.checks import check_numbers
from vecprep._batch.stateful import State
from vecprep.replay._column import Column, Spec, is_host, to_kind
from vecprep.replay._memory import TooLargeError, check_fits, format_bytes

FLOATS = ("float16", "bfloat16", "float32", "float64")
_INTEGERS = tuple(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))
DTYPES = ("bool", *_INTEGERS, *FLOATS)


def leaves_of(name: str, batch: Batch, leading: tuple[int, ...]) -> dict[str, Array]:
    """Require arrays whose shapes start with `leading`, and list them by path."""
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


def _stored_dtype(dtype: str, device: Any) -> str:
    return "float32" if dtype == "bfloat16" and device is None else dtype


def _describe_keys(paths: Any) -> str:
    return "a plain array" if list(paths) == [""] else f"the keys {sorted(paths)}"


@dataclass(frozen=True)
class Layout:
    """The nesting of a batch, and the shape and dtype of one row of each leaf."""

    nesting: Batch
    specs: dict[str, Spec]

    @classmethod
    def of(cls, name: str, batch: Batch, leading: tuple[int, ...], device: Any) -> "Layout":
        """Take the layout from a first batch."""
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

    def difference(self, other: "Layout") -> str | None:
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

    def widened(self, other: "Layout") -> "Layout":
        """Give a layout whose dtypes also hold the rows of `other`, which has no `difference`."""
        specs = {
            path: Spec(shape, np.promote_types(dtype, other.specs[path].dtype).name)
            for path, (shape, dtype) in self.specs.items()
        }
        return Layout(self.nesting, specs)


@contextmanager
def claiming(what: str, needed: int, device: Any, advice: str) -> Iterator[None]:
    """Allocate `needed` bytes in this block, or get an error that states them."""
    if is_host(device):
        check_fits(what, needed, advice)
    try:
        yield
    except (MemoryError, RuntimeError) as error:  # torch raises the second
        raise TooLargeError(
            f"{what} needs {format_bytes(needed)}, which {device or 'the host'} cannot give: "
            f"{advice}"
        ) from error


class Store:
    """One column for each leaf of a layout."""

    def __init__(self, layout: Layout, columns: dict[str, Column], device: Any) -> None:
        self.layout, self.columns, self.device = layout, columns, device
        self.plain = columns[""] if layout.nesting is None else None
        """The only column, if batches are not nested."""
        self.data = [column.data for column in columns.values()]

    @classmethod
    def empty(cls, layout: Layout, rows: int, device: Any) -> "Store":
        """Allocate `rows` rows."""
        columns = {path: Column(spec, rows, device) for path, spec in layout.specs.items()}
        return cls(layout, columns, device)

    def resize(self, rows: int) -> None:
        """Change the number of rows on the host, in place. No view of them may be alive."""
        for data in self.data:
            data.resize((rows, data.shape[1]), refcheck=False)

    def moved(self, device: Any) -> "Store":
        """Give a NumPy store's rows on `device`; on the CPU they are not copied."""
        columns = {}
        for path, column in self.columns.items():
            rows, values = len(column.data), column.values()
            columns[path] = Column(column.spec, rows, device, values if is_host(device) else None)
            if not is_host(device):
                columns[path].values().copy_(to_kind(values, "cpu"))
        return Store(self.layout, columns, device)

    def nest(self, leaves: Mapping[str, Array]) -> Batch:
        """Put leaves into the nesting that batches came in."""
        return tree.replace_leaves(self.layout.nesting, leaves)

    def map(self, function: Callable[[Column], Array]) -> Batch:
        """Build a batch from what `function` gives for each column."""
        return self.nest({path: function(column) for path, column in self.columns.items()})

    def check(
        self, name: str, batch: Batch, leading: tuple[int, ...], *, converts: bool = False
    ) -> list[Array]:
        """Require a batch of this layout, and give its leaves in the order of the columns.

        With `converts`, floats may have any precision, and other dtypes may widen.
        """
        leaves = leaves_of(name, batch, leading)
        if leaves.keys() != self.columns.keys():
            raise ValueError(
                f"{name} must have {_describe_keys(self.columns)}, as when the buffer was first "
                f"filled, got {_describe_keys(leaves)}"
            )
        for path, (shape, dtype) in self.layout.specs.items():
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
        if self.plain is not None:
            if (view := self.plain.view_bytes(batch, leading)) is not None:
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

    def words(self) -> list[Array]:
        """View the columns as tensors of integers."""
        return [column.words() for column in self.columns.values()]

    def get_state(self, groups: tuple[int, ...], used: int) -> State:
        """Give the first `used` entries along axis 1 of the rows, taken as shape `groups`."""
        leaves = []
        for column in self.columns.values():
            values = column.values().reshape(groups + column.shape)[:, :used]
            leaves.append({"dtype": column.spec.dtype, "values": to_numpy(values)})
        return {"nesting": _encode(self.layout.nesting), "leaves": leaves}

    @classmethod
    def from_state(
        cls, name: str, state: State, groups: tuple[int, ...], used: int, device: Any
    ) -> "Store":
        """Check what `get_state` gave, and build a store of it. Whole arrays are not copied."""
        nesting = _decode(state["nesting"])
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
        return cls(Layout(nesting, specs), columns, device)


def _is_convertible(given: str, stored: str) -> bool:
    if stored in FLOATS:
        return given in DTYPES
    return given not in FLOATS and np.can_cast(given, stored)


def _encode(nesting: Batch) -> Any:
    """Write a nesting as JSON, which has neither tuples nor integer keys."""
    if isinstance(nesting, Mapping):
        keys = [key if type(key) is int else str(key) for key in nesting]
        return {"keys": keys, "children": [_encode(child) for child in nesting.values()]}
    return None if nesting is None else {"children": [_encode(child) for child in nesting]}


def _decode(saved: Any) -> Batch:
    if saved is None:
        return None
    children = tuple(_decode(child) for child in saved["children"])
    return dict(zip(saved["keys"], children, strict=True)) if "keys" in saved else children
