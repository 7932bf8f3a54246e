"""The state file: arrays in safetensors, and everything else as JSON in its metadata."""

import contextlib
import hashlib
import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import safetensors.numpy
from safetensors import SafetensorError, safe_open

from vecprep._batch.backend import is_tensor, to_numpy
from vecprep._batch.stateful import FORMAT_VERSION, State, check_version, reporting_damage
from vecprep._batch.tree import join
from vecprep._batch.types import FilePath

_FORMAT = "vecprep"
_ARRAY = "__array__"  # in the JSON, {"__array__": name} stands for an array
_MAX_DEPTH = 64
_DTYPES = {"BOOL", "F16", "F32", "F64", *(f"{s}{bits}" for s in "IU" for bits in (8, 16, 32, 64))}


def write_states(states: Mapping[str, State], path: FilePath) -> None:
    """Write named states. Whatever happens, `path` holds its old content or all of the new."""
    arrays: dict[str, np.ndarray] = {}
    text = json.dumps(_take_arrays(states, "", arrays, 0))
    metadata = {
        "format": _FORMAT,
        "format_version": str(FORMAT_VERSION),
        "pieces": text,
        "checksum": checksum(text, arrays),
    }
    with _replacing(check_path(path)) as temporary:
        try:
            safetensors.numpy.save_file(arrays, temporary, metadata)
        except SafetensorError as error:
            raise OSError(f"could not write {path}: {error}") from error


def read_states(path: FilePath) -> dict[str, State]:
    """Read named states, once the file has proved to be ours, readable and whole."""
    try:
        # Not mapped: that doubles the memory, and crashes if the file shrinks meanwhile.
        with safe_open(check_file(path), framework="np", backend="pread") as file:
            metadata = file.metadata() or {}
            _check_format(metadata, path)
            names = file.keys()
            if any(file.get_slice(name).get_dtype() not in _DTYPES for name in names):
                raise ValueError(f"{path} is damaged: an array has an unknown dtype")
            with _as_damage(path):
                arrays = {name: file.get_tensor(name) for name in names}
    except SafetensorError as error:
        if is_safetensors(path):
            raise ValueError(f"{path} is damaged or cut off ({error})") from error
        raise ValueError(
            f"{path} is not a vecprep state file; import_normalizer reads other libraries' files"
        ) from error
    with _as_damage(path):
        if metadata["checksum"] != checksum(metadata["pieces"], arrays):
            raise ValueError("its checksum does not match its content")
        states = _put_arrays(json.loads(metadata["pieces"]), arrays, 0)
        if not all(isinstance(state["kind"], str) for state in states.values()):
            raise ValueError("a piece has no kind")
    return states


def checksum(text: str, arrays: Mapping[str, np.ndarray]) -> str:
    """Hash the settings, and each array's name, dtype, shape and bytes."""
    digest = hashlib.sha256(text.encode())
    for name, array in sorted(arrays.items()):
        digest.update(json.dumps([name, array.dtype.name, array.shape]).encode())
        digest.update(array.astype(array.dtype.newbyteorder("<"), copy=False).reshape(-1).data)
    return f"sha256:{digest.hexdigest()}"


def check_path(path: Any) -> Path:
    """Require a path."""
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"expected the path of a file, got {type(path).__name__}")
    return Path(path)


def check_file(path: Any) -> Path:
    """Require an ordinary file that can be read."""
    file = check_path(path)
    _check_ordinary(file)
    file.open("rb").close()  # raises the usual errors, with the name in them
    return file


def is_safetensors(path: FilePath) -> bool:
    """Tell whether a file starts as safetensors files do: a header's length, then JSON."""
    with open(path, "rb") as file:
        return file.read(10)[4:] == b'\0\0\0\0{"'


def is_state_file(path: FilePath) -> bool:
    """Tell whether a file says that it is one of ours."""
    with contextlib.suppress(SafetensorError), safe_open(check_file(path), "np") as file:
        return (file.metadata() or {}).get("format") == _FORMAT
    return False


def _check_ordinary(path: Path) -> None:
    if path.is_dir():
        raise IsADirectoryError(f"expected a file, but {path} is a folder")
    if path.exists() and not path.is_file():
        raise ValueError(f"expected a file, but {path} is a device, pipe or socket")


def _check_format(metadata: Mapping[str, str], path: FilePath) -> None:
    if metadata.get("format") != _FORMAT:
        raise ValueError(f"{path} is a safetensors file, but not a vecprep state file")
    version = metadata.get("format_version", "")
    check_version(int(version) if version.isdecimal() and len(version) < 10 else None, str(path))


@contextlib.contextmanager
def _as_damage(path: FilePath) -> Iterator[None]:
    with reporting_damage(str(path)):
        try:
            yield
        except ValueError as error:
            raise ValueError(f"{path} is damaged: {error}") from error


def _take_arrays(value: Any, path: str, arrays: dict[str, np.ndarray], depth: int) -> Any:
    if depth > _MAX_DEPTH:
        raise ValueError(f"cannot save {path!r}: it is nested more than {_MAX_DEPTH} deep")
    if isinstance(value, np.ndarray) or is_tensor(value):
        value = to_numpy(value)
        if value.dtype.kind not in "biuf" or value.dtype.itemsize > 8:
            raise TypeError(f"cannot save {path!r}: a file holds no arrays of dtype {value.dtype}")
        while path in arrays:  # keys may themselves hold slashes
            path += "_"
        arrays[path] = np.asarray(value, order="C")
        return {_ARRAY: path}
    if isinstance(value, Mapping):
        if _ARRAY in value:
            raise ValueError(f"cannot save the key {join(path, _ARRAY)!r}: that name is reserved")
        return {k: _take_arrays(v, join(path, k), arrays, depth + 1) for k, v in value.items()}
    if isinstance(value, list | tuple):
        return [_take_arrays(v, join(path, i), arrays, depth + 1) for i, v in enumerate(value)]
    return value.item() if isinstance(value, np.generic) else value


def _put_arrays(value: Any, arrays: dict[str, np.ndarray], depth: int) -> Any:
    if depth > _MAX_DEPTH:
        raise ValueError("its settings are nested too deeply")
    if isinstance(value, list):
        return [_put_arrays(child, arrays, depth + 1) for child in value]
    if not isinstance(value, dict):
        return value
    if _ARRAY in value:
        return arrays.pop(value[_ARRAY])  # no two owners for one array
    return {key: _put_arrays(child, arrays, depth + 1) for key, child in value.items()}


@contextlib.contextmanager
def _replacing(path: Path) -> Iterator[Path]:
    """Give a temporary path, whose content takes the place of `path` once it is on the disk."""
    _check_ordinary(path)
    path = Path(os.path.realpath(path))  # write through a link, and keep the link
    path.parent.mkdir(parents=True, exist_ok=True)
    # A folder, so that what a kill leaves behind, safetensors' own scratch file too, is in one.
    with TemporaryDirectory(".tmp", f".{path.name[:50]}.", path.parent) as folder:
        temporary = Path(folder, "new")
        temporary.touch()
        mode = (path if path.exists() else temporary).stat().st_mode
        yield temporary
        _flush(temporary, os.O_RDWR)
        temporary.chmod(mode)
        os.replace(temporary, path)
    with contextlib.suppress(OSError):  # not every system can flush a folder
        _flush(path.parent, os.O_RDONLY)


def _flush(path: Path, flags: int) -> None:
    descriptor = os.open(path, flags)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
