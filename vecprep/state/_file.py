"""The state file: arrays in safetensors, and everything else as JSON in its metadata."""

import contextlib
import json
import os
import zlib
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, BinaryIO

import numpy as np

from vecprep._arrays.backend import is_tensor
from vecprep._arrays.tree import join
from vecprep._arrays.types import FilePath
from vecprep._persistence.blocks import Index, blocks_of
from vecprep._persistence.interrupts import Commit
from vecprep._persistence.loading import Transfer, load_atomically
from vecprep._persistence.locks import with_locks
from vecprep._persistence.saved import (
    FORMAT_VERSION,
    State,
    check_version,
    large_keys,
    reporting_damage,
)
from vecprep.state import _container

_FORMAT = "vecprep"
_ARRAY = "__array__"  # in the JSON, {"__array__": name} stands for an array
_MAX_DEPTH, _MAX_NAME = 64, 500
_MAX_OWNERS = 64  # the places that may name one stored array, since each gets a copy
_ATTEMPTS = 3


def write_states(take: Callable[[], Mapping[str, State]], path: FilePath) -> None:
    """Write the named states from `take`. `path` ends up with its old content or all the new."""
    with _replacing(check_path(path)) as file:
        if not any(with_locks(lambda: _write_once(take, file)) for _ in range(_ATTEMPTS)):
            raise RuntimeError(
                f"{path} was not written, because the state kept changing meanwhile. Compiled "
                "code and CUDA graphs wait for no save: call it from the thread that runs them"
            )


def _write_once(take: Callable[[], Mapping[str, State]], file: BinaryIO) -> bool:
    """Write the states, and return whether they stayed the same: not all changes take locks."""
    states = take()
    text, arrays = _split(states)
    before = _fingerprint(states)
    metadata = {"format": _FORMAT, "format_version": str(FORMAT_VERSION), "pieces": text}
    file.truncate(0)
    _container.write(file, metadata, text, arrays)
    after = take()
    return (text, before) == (_split(after)[0], _fingerprint(after))


def _split(states: Mapping[str, State]) -> tuple[str, dict[str, Any]]:
    """Return the JSON of states, and their arrays by name."""
    arrays: dict[str, Any] = {}
    plain = _take_arrays(states, "", arrays, defaultdict(list))
    _check_limits(plain)
    return json.dumps(plain), arrays


def _check_limits(value: Any, depth: int = 0, length: int = 0) -> None:
    """Bound the paths in JSON: a long name above many entries would be repeated for each."""
    if depth > _MAX_DEPTH or length > _MAX_NAME:
        raise ValueError(
            f"a state may be nested {_MAX_DEPTH} deep, and a path in it have {_MAX_NAME} characters"
        )
    if isinstance(value, dict):
        if isinstance(keys := value.get("keys"), list):  # those of a nesting
            length += max(map(len, map(str, keys)), default=0)
        for key, child in value.items():
            _check_limits(child, depth + 1, length + len(str(key)))
    elif isinstance(value, list):
        for child in value:
            _check_limits(child, depth + 1, length)


def _fingerprint(value: Any, crc: int = 0, large: Collection[str] = ()) -> int:
    """Hash all arrays but a buffer's large ones: a change to those also moves its cursors."""
    if isinstance(value, np.ndarray) or is_tensor(value):
        for block in blocks_of(value):
            crc = zlib.crc32(_container.bytes_of(block), crc)
    elif isinstance(value, Mapping):
        large = large_keys(value, large)
        crc = _fingerprint([child for key, child in value.items() if key not in large], crc, large)
    elif isinstance(value, list | tuple):
        for child in value:
            crc = _fingerprint(child, crc, large)
    return crc


class _Reader:
    """An open file of ours, and its named `states`, which are not known to be whole before `read`.

    Large arrays stay in the file. The others are read at once, and hashed as they are in memory.
    """

    def __init__(self, file: BinaryIO, path: FilePath) -> None:
        if not is_safetensors(path):
            raise ValueError(
                f"{path} is not a vecprep state file; "
                "import_normalizer reads other libraries' files"
            )
        with _as_damage(path, "damaged or cut off"):
            metadata, entries = _container.read_header(file)
        if metadata.get("format") != _FORMAT:
            raise ValueError(f"{path} is a safetensors file, but not a vecprep state file")
        text = metadata.get("format_version", "")
        version = int(text) if text.isdecimal() and len(text) < 10 else None
        check_version(version, str(path))
        with _as_damage(path, "damaged or cut off"):
            self._stored = _container.find_arrays(file, entries)
        self._path, self._metadata, self._owners = path, metadata, Counter[str]()
        self._kept: dict[str, np.ndarray] = {}
        with _as_damage(path, "damaged"):
            _check_limits(plain := json.loads(metadata["pieces"]))
            self.states: dict[str, State] = self._put_arrays(plain)
            if not all(isinstance(state["kind"], str) for state in self.states.values()):
                raise ValueError("an object has no kind")

    def _put_arrays(self, value: Any, large: Collection[str] = (), is_large: bool = False) -> Any:
        if isinstance(value, list):
            return [self._put_arrays(child, large) for child in value]
        if not isinstance(value, dict):
            return value
        if _ARRAY not in value:
            large = large_keys(value, large)
            return {k: self._put_arrays(v, large, k in large) for k, v in value.items()}
        stored = self._stored[name := value[_ARRAY]]
        self._owners[name] += 1
        if self._owners[name] > _MAX_OWNERS:
            raise ValueError("an array has too many owners")
        if is_large:
            return stored
        if name in self._kept:
            return self._kept[name].copy()
        self._kept[name] = stored[...]
        return self._kept[name]

    def read(self, transfers: Sequence[Transfer] = ()) -> None:
        """Go once through the file, feed the transfers, and require that all of it is whole."""
        by_source = defaultdict(list)
        for transfer in transfers:
            by_source[id(transfer.saved)].append(transfer)

        def feed(name: str, index: Index, block: np.ndarray) -> None:
            for transfer in by_source.get(id(self._stored[name]), ()):
                transfer.take(index, block)

        with _as_damage(self._path, "damaged"):
            metadata, arrays = self._metadata, self._stored | self._kept
            if metadata["checksum"] != _container.checksum(metadata["pieces"], arrays, feed):
                raise ValueError("its checksum does not match its content")
            for transfer in transfers:
                transfer.check_taken()


@contextlib.contextmanager
def open_states(path: FilePath) -> Iterator[dict[str, State]]:
    """Yield named states, once the file has proved whole and ours. Large arrays stay in it."""
    with open(check_path(path), "rb") as file:
        (reader := _Reader(file, path)).read()
        yield reader.states


def load_states(path: FilePath, prepare: Callable[[dict[str, State]], Commit]) -> None:
    """Let `prepare` check a file's states, and run its commit if the file proves whole."""

    def check() -> Commit:
        try:
            return prepare(reader.states)
        except ValueError:
            reader.read()  # damage, if there is any, is the cause to name
            raise

    with open(check_path(path), "rb") as file:
        reader = _Reader(file, path)
        load_atomically(check, reader.read)


def check_path(given: Any) -> Path:
    """Require the path of an ordinary file, or of nothing yet."""
    if not isinstance(given, str | os.PathLike):
        raise TypeError(f"expected the path of a file, got {type(given).__name__}")
    path = Path(given)
    if path.is_dir():
        raise IsADirectoryError(f"expected a file, but {path} is a folder")
    if path.exists() and not path.is_file():
        raise ValueError(f"expected a file, but {path} is a device, pipe or socket")
    return path


def first_bytes(path: FilePath) -> bytes:
    """Return enough of a file to tell its format."""
    with check_path(path).open("rb") as file:
        return file.read(16)


def is_safetensors(path: FilePath) -> bool:
    """Return whether a file starts as safetensors files do: a header's length, then JSON."""
    return first_bytes(path)[4:10] == b'\0\0\0\0{"'


def is_state_file(path: FilePath) -> bool:
    """Return whether a file says that it is one of ours."""
    with check_path(path).open("rb") as file, contextlib.suppress(ValueError), reporting_damage(""):
        return _container.read_header(file)[0].get("format") == _FORMAT
    return False


@contextlib.contextmanager
def _as_damage(path: FilePath, how: str) -> Iterator[None]:
    with reporting_damage(str(path)):
        try:
            yield
        except ValueError as error:
            raise ValueError(f"{path} is {how}: {error}") from error


def _take_arrays(value: Any, path: str, arrays: dict[str, Any], owners: Any) -> Any:
    """Return a state as JSON, and put its arrays into `arrays`. `owners` has their names by id."""
    if isinstance(value, np.ndarray) or is_tensor(value):
        if _container.stored_dtype(value) is None:
            raise TypeError(f"cannot save {path!r}: a file holds no arrays of dtype {value.dtype}")
        while path in arrays:  # keys may themselves hold slashes
            path += "_"
        names = owners[id(value)]
        names.append(names[-1] if len(names) % _MAX_OWNERS else path)
        arrays[names[-1]] = value
        return {_ARRAY: names[-1]}
    if isinstance(value, Mapping):
        if _ARRAY in value:
            raise ValueError(f"cannot save the key {join(path, _ARRAY)!r}: that name is reserved")
        return {k: _take_arrays(v, join(path, k), arrays, owners) for k, v in value.items()}
    if isinstance(value, list | tuple):
        return [_take_arrays(v, join(path, i), arrays, owners) for i, v in enumerate(value)]
    return value.item() if isinstance(value, np.generic) else value


@contextlib.contextmanager
def _replacing(path: Path) -> Iterator[BinaryIO]:
    """Yield a new file, whose content takes the place of `path` once it is on the disk."""
    target = Path(os.path.realpath(path))  # write through a link, and keep the link
    target.parent.mkdir(parents=True, exist_ok=True)
    # In a folder, since a temporary file would not get the usual permissions.
    with TemporaryDirectory(".tmp", f".{target.name[:50]}.", target.parent) as folder:
        temporary = Path(folder, "new")
        try:
            with temporary.open("wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
        except OSError as error:
            raise OSError(error.errno, f"could not write {path}: {error.strerror}") from error
        if target.exists():
            temporary.chmod(target.stat().st_mode)
        os.replace(temporary, target)
    with contextlib.suppress(OSError):  # not every system can flush a folder
        descriptor = os.open(target.parent, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
