"""Finding and choosing the arrays of an HDF5 file, without following links to other files."""

import io
import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, TypeAlias

import numpy as np

from vecprep._arrays import tree
from vecprep._arrays.backend import Batch
from vecprep._arrays.checks import listing, require

Jpeg: TypeAlias = Literal["pillow", "opencv"] | None
"""Who wrote the JPEG frames that an array may hold. OpenCV reverses the order of colours."""
Keys: TypeAlias = str | tuple[str, ...] | None
"""One path, for what lies there; several, for those in their nesting; or None, for everything."""

_MAX_LINKS, _MAX_DEPTH, _MAX_ENTRIES = 16, 16, 4096  # a group can contain itself
_TUPLE_ITEM = re.compile(r"_index_(\d+)")  # how Minari names the items of a tuple
_MAX_JPEG_BYTES = 1 << 28
_JPEG_START, _JPEG_END = b"\xff\xd8\xff", b"\xff\xd9"


@contextmanager
def located_in(place: object) -> Iterator[None]:
    """Prefix errors with `place`. h5py reports damage in several types; all become ValueError."""
    try:
        yield
    except MemoryError:
        raise
    except ValueError as error:
        raise ValueError(f"{place}: {error}") from error.__cause__
    except (OSError, KeyError, RuntimeError, TypeError) as error:
        raise ValueError(f"{place}: damaged or unreadable ({error})") from error


def find_files(path: Path) -> list[Path]:
    """Return the HDF5 files that a path means: itself, a Minari dataset's, or ALOHA's episodes."""
    if path.is_file():
        return [path]
    if not path.exists():
        raise FileNotFoundError(f"no demonstration file at {path}")
    for inside in (path / "data" / "main_data.hdf5", path / "main_data.hdf5"):
        if inside.is_file():
            return [inside]
    if episodes := [file.name for file in path.glob("episode_*.hdf5") if file.is_file()]:
        return [path / name for name in in_natural_order(episodes)]
    raise ValueError(
        f"{path} is neither a file, nor a Minari dataset in HDF5 format, with "
        "data/main_data.hdf5, nor a folder of files named episode_N.hdf5"
    )


@contextmanager
def opened(file: Path) -> Iterator[Any]:
    """Open a file for reading, and name it in every error of this block."""
    h5py = require("h5py", "demos")
    file.open("rb").close()  # raises the usual errors, such as a lack of permission
    with located_in(file):
        if not h5py.is_hdf5(file):
            raise ValueError("not an HDF5 file")
        try:
            root = h5py.File(file, "r")
        except BlockingIOError as error:
            raise ValueError("another process is still writing it") from error
        except OSError as error:
            raise ValueError(f"cut off or damaged ({error})") from error
        with root:
            yield root


def is_group(node: Any) -> bool:
    """Return whether a node is a group, and not an array."""
    return hasattr(node, "keys")


def in_natural_order(names: Any) -> list[str]:
    """Sort names so that demo_2 comes before demo_10."""
    return sorted(names, key=lambda name: re.sub(r"\d+", lambda run: run[0].zfill(20), name))


def list_keys(names: Any) -> str:
    """Put a group's keys into an error message."""
    return f"[{listing(in_natural_order(names))}]"


def child(group: Any, path: str, links: int = 0) -> Any:
    """Return what lies at `path`, or None. h5py's own look-up would follow links to other files."""
    import h5py

    node = group.file if path.startswith("/") else group
    for name in path.split("/"):
        if name in ("", "."):
            continue
        link = node.get(name, getlink=True) if is_group(node) else None
        if link is None:
            return None
        if isinstance(link, h5py.HardLink):
            node = node[name]
        elif not isinstance(link, h5py.SoftLink):
            raise ValueError(f"{name!r} is a link to another file, which is not followed")
        elif links == _MAX_LINKS:
            raise ValueError(f"{name!r} is a link that goes in circles")
        else:
            node = child(node, link.path, links + 1)
    if isinstance(node, h5py.Dataset) and (node.is_virtual or node.external):
        raise ValueError(f"{path!r} keeps its data in another file, which is not followed")
    return node


def first_of(group: Any, names: tuple[str, ...]) -> Any:
    """Return the first of `names` that exists, or None."""
    return next((node for name in names if (node := child(group, name)) is not None), None)


def need(group: Any, *names: str) -> Any:
    """Return the first of `names` that exists."""
    if (node := first_of(group, names)) is None:
        raise ValueError(f"no key {' or '.join(map(repr, names))}; the keys are {list_keys(group)}")
    return node


@dataclass(frozen=True)
class Source:
    """An array in a file, by its declared shape. It holds no handle, so the file may close."""

    name: str
    length: int
    shape: tuple[int, ...]
    dtype: np.dtype
    jpeg: Jpeg = None

    @classmethod
    def of(cls, node: Any, jpeg: Jpeg = None) -> "Source":
        """Require an array of numbers with a time axis."""
        if not getattr(node, "shape", None):
            raise ValueError(f"{node.name!r} must be an array with one entry for each step")
        if jpeg and (shape := _jpeg_shape(node)):
            return cls(node.name, len(node), shape, np.dtype(np.uint8), jpeg)
        if node.dtype.kind not in "biuf" or node.dtype.itemsize > 8:
            raise ValueError(
                f"{node.name!r} holds {node.dtype} and not numbers; "
                "obs_keys and action_keys can leave an entry out"
            )
        return cls(node.name, len(node), node.shape[1:], np.dtype(node.dtype.name))

    @classmethod
    def of_scalars(cls, node: Any) -> "Source":
        """Require one number for each step: (T,) or (T, 1)."""
        source = cls.of(node)
        if math.prod(source.shape) != 1:
            raise ValueError(f"{node.name!r} must hold one number a step, got shape {node.shape}")
        return source

    def read(self, root: Any, start: int, stop: int) -> np.ndarray:
        """Read some steps, in this machine's byte order."""
        with located_in(repr(self.name)):
            rows = root[self.name][start:stop]
            if not self.jpeg:
                return np.ascontiguousarray(rows, self.dtype)
            frames = np.empty((len(rows), *self.shape), np.uint8)
            for index, row in enumerate(rows):
                image, shape = _open_jpeg(row)
                if shape != self.shape:
                    raise ValueError(f"frame {start + index} has shape {shape}, not {self.shape}")
                frames[index] = np.asarray(image)
            return frames[..., ::-1] if self.jpeg == "opencv" and frames.ndim == 4 else frames


def _jpeg_shape(node: Any) -> tuple[int, ...] | None:
    """Return the frames' shape if each row is a JPEG file, of its own length or padded to one."""
    import h5py

    ragged = node.ndim == 1 and h5py.check_vlen_dtype(node.dtype) == np.uint8
    even = node.ndim == 2 and node.dtype == np.uint8 and node.shape[1] <= _MAX_JPEG_BYTES
    if not len(node) or not (ragged or even):
        return None
    row = node[0]
    content = row.tobytes().rstrip(b"\0")
    if not (content.startswith(_JPEG_START) and content.endswith(_JPEG_END)):
        return None
    with located_in(repr(node.name)):
        return _open_jpeg(row)[1]


def _open_jpeg(row: np.ndarray) -> tuple[Any, tuple[int, ...]]:
    """Read a JPEG's header, and return the image and the shape that it will decode to."""
    pillow = require("PIL.Image", "demos")
    try:
        image = pillow.open(io.BytesIO(row.tobytes()), formats=["JPEG"])
    except pillow.DecompressionBombError as error:
        raise ValueError(str(error)) from None
    bands = len(image.getbands())
    return image, (image.height, image.width, *([bands] if bands > 1 else []))


def choose(node: Any, keys: Keys, jpeg: Jpeg) -> Batch:
    """Return the arrays that `keys` picks, as nested `Source`s. No other is opened."""
    if isinstance(keys, str):
        node, keys = _descend(node, keys), None
    for key in keys or ():
        _descend(node, key)
    visited = 0

    def collect(node: Any, path: str) -> Batch:
        nonlocal visited
        visited += 1
        if visited > _MAX_ENTRIES or path.count("/") > _MAX_DEPTH:
            raise ValueError(f"{node.name!r} is nested too deeply or has too many entries")
        if not is_group(node):
            return Source.of(node, jpeg)
        names, children = _names(node), {}
        for key, name in names.items():
            inner = tree.join(path, key)
            if keys is None or any(
                tree.is_under(inner, k) or tree.is_under(k, inner) for k in keys
            ):
                children[key] = collect(need(node, name), inner)
        children = {key: found for key, found in children.items() if found}  # no empty groups
        is_tuple = all(key != name for key, name in names.items())
        return tuple(children.values()) if is_tuple else children

    sources = collect(node, "")
    if not sources:
        raise ValueError(f"{node.name!r} is empty: the demos were recorded without it")
    return sources


def _names(group: Any) -> dict[str, str]:
    """Map the keys that users write to the names in the file: "0" stands for "_index_0"."""
    return {
        item[1] if (item := _TUPLE_ITEM.fullmatch(name)) else name: name
        for name in in_natural_order(group)
    }


def _descend(node: Any, path: str) -> Any:
    for key in path.split("/"):
        names = _names(node) if is_group(node) else {}
        if key not in names:
            found = f"its keys are {list_keys(names)}" if is_group(node) else "it is a plain array"
            raise ValueError(f"{node.name!r} has no key {key!r}: {found}")
        node = need(node, names[key])
    return node


def arrays_in(group: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """List a group's arrays by path, whatever they hold. The caller sets a limit on how many."""
    if path.count("/") > _MAX_DEPTH:
        raise ValueError(f"{group.name!r} is nested too deeply")
    for key, name in _names(group).items():
        if is_group(node := child(group, name)):
            yield from arrays_in(node, tree.join(path, key))
        elif node is not None:
            yield tree.join(path, key), node
