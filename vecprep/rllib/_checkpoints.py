"""Reading vecprep's part of an algorithm's checkpoint as data, with no code run."""

import os
from collections.abc import Mapping
from typing import Any

from pyarrow.fs import FileSystem, FileType, LocalFileSystem

from vecprep._persistence.saved import check_version, reporting_damage
from vecprep.rllib._ray import STATE_KEY, Algorithm
from vecprep.state.foreign import RunsCodeError, unpickle


def saved_states(algorithm_state: Mapping[str, Any]) -> dict[str, Any]:
    """Return the callbacks' states, by name, from an algorithm's state."""
    what = "vecprep's part of the checkpoint"
    with reporting_damage(what):
        if STATE_KEY not in algorithm_state:
            return {}
        ours = algorithm_state[STATE_KEY]
        check_version(ours["format_version"], what)
        return {**ours["callbacks"]}


def locate(path: Any) -> tuple[Any, str]:
    """Return the file system and the folder of a path, a URI, a Checkpoint or a result with one."""
    path = getattr(path, "checkpoint", path)
    if hasattr(path, "filesystem"):
        return path.filesystem, path.path
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"path must be a folder, a URI or a Checkpoint, got {path!r}")
    if "://" in (name := os.fspath(path)):
        return FileSystem.from_uri(name)
    return LocalFileSystem(), os.path.abspath(name)


def read_states(filesystem: Any, folder: str) -> dict[str, Any]:
    """Return the callbacks' states in a checkpoint, by name."""
    for suffix, parse in (("pkl", unpickle), ("msgpack", _unpack)):
        file = f"{folder}/{Algorithm.STATE_FILE_NAME}.{suffix}"
        if filesystem.get_file_info(file).type != FileType.File:
            continue
        with filesystem.open_input_stream(file) as stream:
            data = stream.read()
        try:
            state = parse(data)
        except RunsCodeError as error:
            raise ValueError(
                f"{file} is refused, because loading it would run code: {error}. If you trust "
                "it, call normalizer_of(Algorithm.from_checkpoint(path))"
            ) from None
        except Exception as error:  # malformed bytes can make a reader raise almost anything
            raise ValueError(f"{file} is damaged: {error}") from error
        return saved_states(state)
    raise FileNotFoundError(
        f"{folder} is no checkpoint of an algorithm: it has no {Algorithm.STATE_FILE_NAME}.pkl; "
        "pass the folder that save_to_path wrote"
    )


def _unpack(data: bytes) -> Any:
    import msgpack  # comes with Ray

    return msgpack.unpackb(data, strict_map_key=False)
