"""Reading another library's file, a pickle or a torch checkpoint, without running any of it."""

import io
import pickle
import re
import warnings
import zipfile
from pathlib import Path
from typing import Any

from vecprep._arrays.checks import listing, require
from vecprep._arrays.types import FilePath
from vecprep.pickles import Lock
from vecprep.state._file import first_bytes, is_safetensors
from vecprep.state.foreign._unpickle import (
    NUMPY_NAMES,
    OversizedError,
    PickledObject,
    RunsCodeError,
    check_limits,
    unpickle,
)

_ZIP = b"PK\x03\x04"
_OLD_TORCH = b"\x80\x02\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19"  # before torch 1.6
_PICKLE = (b"\x80", b"(", b"}", b"]", b"ccopy_reg\n")
_HDF5 = b"\x89HDF\r\n\x1a\n"
_MAX_INFLATION = 100
_MAX_DIRECTORY = 4_000_000  # bytes, which list some 50,000 tensors

# torch refuses these, but rl_games stores its best reward as a NumPy scalar, and users store
# whole RunningMeanStd objects. They are let in as inert stand-ins, never as real objects.
_STAND_INS = [
    (type("PickledObject", (PickledObject,), {"name": name}), name)
    for name in (
        *NUMPY_NAMES,
        "gymnasium.wrappers.utils.RunningMeanStd",
        "stable_baselines3.common.running_mean_std.RunningMeanStd",
    )
]
_STAND_INS_LOCK = Lock()  # torch keeps one list of allowed names for the process


def is_hdf5(path: FilePath) -> bool:
    return first_bytes(path).startswith(_HDF5)


def read_checkpoint(path: FilePath) -> Any:
    """Return a file's content as plain data, tensors and `PickledObject`s."""
    start, file = first_bytes(path), Path(path)
    if is_safetensors(file):
        raise ValueError(
            f"{path} is a safetensors file, which none of the known libraries writes; "
            "read vecprep's own files with load_normalizer"
        )
    if start.startswith(_HDF5):
        raise ValueError(
            f"{path} is an HDF5 file, in which none of the known libraries keeps statistics; "
            "vecprep.replay.DemoBuffer reads demonstrations"
        )
    if not start.startswith((_ZIP, *_PICKLE)):
        found = f"it starts with {start!r}" if start else "it is empty"
        raise ValueError(f"{path} is neither a pickle nor a torch checkpoint: {found}")
    try:
        if start.startswith(_ZIP):
            _check_archive(file)
        elif start.startswith(_OLD_TORCH):
            with file.open("rb") as stream:
                for _ in range(5):  # so many pickles come before the tensors
                    check_limits(stream, hashes_tuples=True)
        with warnings.catch_warnings(action="ignore"):  # about the file's format, not its numbers
            if start.startswith((_ZIP, _OLD_TORCH)):
                return _load_with_torch(file)
            return unpickle(file.read_bytes())
    except RunsCodeError as error:
        raise ValueError(
            f"{path} is refused, because loading it would run code: {error}. If you trust it, "
            "load it with its own library and import the result"
        ) from None
    except OversizedError as error:
        raise ValueError(
            f"{path} is refused, because {error}: load it yourself, and import the statistics"
        ) from None
    except (ImportError, _OtherArchiveError):
        raise
    except Exception as error:  # malformed bytes can make these readers raise almost anything
        cause = f"{type(error).__name__}: {error}".partition("\n")[0][:200]
        raise ValueError(f"{path} is damaged or cut off ({cause})") from error


class _OtherArchiveError(ValueError):
    """A sound zip file that `torch.save` did not write."""


class _ShortReads(io.FileIO):
    """Bounds an archive's directory, which `zipfile` reads in one piece and then parses whole."""

    is_bounded = True

    def read(self, size: int | None = -1) -> bytes:
        if self.is_bounded and (size or 0) > _MAX_DIRECTORY:
            raise OversizedError
        return super().read(size)


def _check_archive(path: Path) -> None:
    with _ShortReads(path) as file, zipfile.ZipFile(file) as archive:
        names, file.is_bounded = archive.namelist(), False
        if "policy.pth" in names:
            raise _OtherArchiveError(
                f"{path} is a Stable-Baselines3 model, which holds no statistics "
                f"(it has {listing(names)}); import the file from VecNormalize.save"
            )
        if any(name.endswith("/constants.pkl") for name in names):
            raise RunsCodeError("it is a TorchScript program")
        if not any(name.endswith("/data.pkl") for name in names):
            raise _OtherArchiveError(f"{path} is no torch checkpoint; it has {listing(names)}")
        declared = sum(entry.file_size for entry in archive.filelist)
        if declared > _MAX_INFLATION * path.stat().st_size:
            raise ValueError("it declares far more data than it holds")
        # torch writes checksums, unless told to leave them 0, but does not check them.
        for entry in archive.filelist:
            if entry.filename == f"{names[0].partition('/')[0]}/data.pkl":  # the one torch reads
                entry.CRC = entry.CRC or None  # type: ignore[assignment]
                with io.BufferedReader(archive.open(entry)) as stream:  # type: ignore[type-var]
                    check_limits(stream, hashes_tuples=True)
            if entry.CRC:
                with archive.open(entry) as stream:
                    while stream.read(1 << 20):
                        pass


def _load_with_torch(path: Path) -> Any:
    torch = require("torch", "torch")
    with _STAND_INS_LOCK, torch.serialization.safe_globals(_STAND_INS), path.open("rb") as file:
        try:
            return torch.load(file, map_location="cpu", weights_only=True)
        except pickle.UnpicklingError as error:
            if not (file.read(1) or zipfile.is_zipfile(file)):
                raise EOFError("the file ends too early") from None
            if refused := re.search(r"GLOBAL (\S+)", str(error)):
                raise RunsCodeError(f"it needs {refused[1][:200]!r}") from None
            if cause := re.search(r"WeightsUnpickler error:\s*(.+)", str(error)):
                raise ValueError(cause[1]) from None  # torch's own text advises an unsafe load
            raise
