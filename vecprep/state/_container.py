"""The safetensors format, a block at a time.

The library of that name moves only whole, contiguous arrays on the host, and so would need a second
copy of a buffer. A file is the length of a JSON header, that header, and the arrays' bytes.
"""

import hashlib
import json
import math
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, BinaryIO

import numpy as np

from vecprep._arrays.backend import dtype_name, to_numpy
from vecprep._persistence.blocks import Index, blocks

_METADATA = "__metadata__"
_MAX_HEADER, _MAX_VALUES = 8_000_000, 500_000  # room for thousands of normalisers
_CODES = {
    "bool": "BOOL",
    **{f"float{bits}": f"F{bits}" for bits in (16, 32, 64)},
    **{f"{u}int{bits}": f"{u.upper() or 'I'}{bits}" for u in ("", "u") for bits in (8, 16, 32, 64)},
}
_DTYPES = {code: np.dtype(name) for name, code in _CODES.items()}


@dataclass(frozen=True)
class StoredArray:
    """An array in an open file."""

    file: BinaryIO
    start: int
    shape: tuple[int, ...]
    dtype: np.dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def __getitem__(self, index: Any) -> np.ndarray:
        """Read all of it, for `...`, or one of its `blocks`."""
        shape, skipped = self.shape, 0
        if index not in (..., (...,)):
            *outer, rows = index
            shape = (len(range(shape[len(outer)])[rows]), *shape[len(index) :])
            first = (*outer, rows.start, *[0] * len(shape[1:]))
            skipped = int(np.ravel_multi_index(first, self.shape)) * self.dtype.itemsize
        values = np.empty(shape, self.dtype.newbyteorder("<"))
        self.file.seek(self.start + skipped)
        if self.file.readinto(_view_bytes(values)) != values.nbytes:  # type: ignore[attr-defined]
            raise ValueError("the file was cut off while it was being read")
        return values.astype(self.dtype, copy=False)


def stored_dtype(array: Any) -> np.dtype | None:
    """Return the dtype in which a file holds an array or tensor, or None if it cannot."""
    name = dtype_name(array.dtype).replace("bfloat16", "float32")
    return np.dtype(name) if name in _CODES else None


def _view_bytes(array: np.ndarray) -> Any:
    return array.reshape(-1).view(np.uint8).data


def bytes_of(block: np.ndarray) -> Any:
    """Return the bytes that a file holds for a block of an array."""
    return _view_bytes(np.ascontiguousarray(block, block.dtype.newbyteorder("<")))


def checksum(
    text: str, arrays: Mapping[str, Any], pass_on: Callable[[str, Index, np.ndarray], None]
) -> str:
    """Hash a text, and each array's name, dtype, shape and bytes, and pass on each block hashed."""
    digest = hashlib.sha256(text.encode())
    for name, array in sorted(arrays.items()):
        digest.update(json.dumps([name, str(stored_dtype(array)), list(array.shape)]).encode())
        for index in blocks(array.shape):
            block = np.asarray(to_numpy(array[index]), order="C")
            digest.update(bytes_of(block))
            pass_on(name, index, block)
    return f"sha256:{digest.hexdigest()}"


def write(file: BinaryIO, metadata: dict[str, str], text: str, arrays: Mapping[str, Any]) -> None:
    """Write arrays and metadata, which gains the `checksum` of `text` and the arrays."""
    dtypes = {name: np.dtype(stored_dtype(array)) for name, array in arrays.items()}
    entries: dict[str, Any] = {}
    end = 0
    for name in sorted(arrays, key=lambda name: (-dtypes[name].itemsize, name)):  # for alignment
        shape = list(arrays[name].shape)
        start, end = end, end + math.prod(shape) * dtypes[name].itemsize
        code = _CODES[dtypes[name].name]
        entries[name] = {"dtype": code, "shape": shape, "data_offsets": [start, end]}

    def write_block(name: str, _: Index, block: np.ndarray) -> None:
        if name in unbegun:
            file.seek(8 + length + unbegun.pop(name)["data_offsets"][0])
        file.write(bytes_of(block))

    def header(digest: str) -> bytes:
        content = {_METADATA: {**metadata, "checksum": digest}, **entries}
        encoded = json.dumps(content, separators=(",", ":")).encode()
        return encoded + b" " * (-len(encoded) % 8)

    draft = header(checksum("", {}, write_block))
    _check_size(length := len(draft), draft)
    unbegun = dict(entries)
    digest = checksum(text, arrays, write_block)
    file.seek(0)
    file.write(length.to_bytes(8, "little") + header(digest))


def _check_size(length: int, header: bytes) -> None:
    if length > _MAX_HEADER or sum(map(header.count, (b",", b"[", b"{"))) > _MAX_VALUES:
        raise ValueError(
            f"a file holds at most {_MAX_HEADER:,} bytes of names and settings, in "
            f"{_MAX_VALUES:,} values, and this one has more"
        )


def read_header(file: BinaryIO) -> tuple[dict[str, str], dict[str, Any]]:
    """Return the metadata, and the entries for `find_arrays`."""
    file.seek(0)
    length = int.from_bytes(file.read(8), "little")
    if length > os.fstat(file.fileno()).st_size - 8:
        raise ValueError("it ends within its header")
    _check_size(length, b"")
    _check_size(length, header := file.read(length))
    entries = json.loads(header)
    metadata = entries.pop(_METADATA, None) or {}
    if not all(isinstance(value, str) for value in metadata.values()):
        raise ValueError("its metadata are not all text")
    return metadata, entries


def find_arrays(file: BinaryIO, entries: Mapping[str, Any]) -> dict[str, StoredArray]:
    """Require that the entries just read by `read_header` fill the rest of the file exactly."""
    base = end = file.tell()
    arrays = {}
    for name, entry in sorted(entries.items(), key=lambda item: item[1]["data_offsets"]):
        arrays[name] = array = _locate(file, base, entry)
        if entry["data_offsets"] != [end - base, end - base + array.nbytes]:
            raise ValueError("its arrays do not lie side by side")
        end += array.nbytes
    if end != (size := os.fstat(file.fileno()).st_size):
        raise ValueError(f"it has {size:,} bytes, and should have {end:,}")
    return arrays


def _locate(file: BinaryIO, base: int, entry: Mapping[str, Any]) -> StoredArray:
    start, shape = entry["data_offsets"][0], tuple(entry["shape"])
    if entry["dtype"] not in _DTYPES:
        raise ValueError("an array has an unknown dtype")
    if len(shape) > 64 or any(type(n) is not int or not 0 <= n < 2**63 for n in (start, *shape)):
        raise ValueError("an array has an impossible shape or place")
    return StoredArray(file, base + start, shape, _DTYPES[entry["dtype"]])
