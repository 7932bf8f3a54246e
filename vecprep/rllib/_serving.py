"""The merged observation statistics, for serving a trained policy."""

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from pyarrow.fs import FileSystem, FileType, LocalFileSystem

from vecprep._batch.stateful import from_state_dict, reporting_damage
from vecprep._batch.types import FilePath
from vecprep.rllib._ray import STATE_KEY, Algorithm
from vecprep.rllib._run import saved_states
from vecprep.state.foreign import RunsCodeError, unpickle
from vecprep.stats import Normalizer

if TYPE_CHECKING:
    from ray.tune import Checkpoint


def normalizer_of(algorithm: Any) -> Normalizer:
    """Give a frozen copy of the observation normaliser, as merged after the last iteration.

    Args:
        algorithm: An algorithm that has a `NormalizeCallback` for observations.
    """
    if not isinstance(algorithm, Algorithm):
        raise TypeError(
            f"expected an RLlib Algorithm, got {type(algorithm).__name__}; for a checkpoint, "
            "call normalizer_from_checkpoint"
        )
    return _normalizer_in(algorithm.get_state(components=STATE_KEY), "this algorithm")


def normalizer_from_checkpoint(path: "FilePath | Checkpoint") -> Normalizer:
    """Read the observation normaliser, frozen, from a checkpoint. Ray need not be running.

    The checkpoint is read as data: no code in it runs.

    Args:
        path: The folder or URI of an algorithm's checkpoint, a Tune `Checkpoint`, or what
            `algorithm.save` returned.
    """
    filesystem, folder = _locate(getattr(path, "checkpoint", path))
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
        return _normalizer_in(state, f"the checkpoint {folder}")
    raise FileNotFoundError(
        f"{folder} is no checkpoint of an algorithm: it has no {Algorithm.STATE_FILE_NAME}.pkl; "
        "pass the folder that save_to_path wrote"
    )


def _locate(path: Any) -> tuple[Any, str]:
    if hasattr(path, "filesystem"):
        return path.filesystem, path.path
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"path must be a folder, a URI or a Checkpoint, got {path!r}")
    if "://" in (name := os.fspath(path)):
        return FileSystem.from_uri(name)
    return LocalFileSystem(), os.path.abspath(name)


def _unpack(data: bytes) -> Any:
    import msgpack  # comes with Ray

    return msgpack.unpackb(data, strict_map_key=False)


def _normalizer_in(algorithm_state: Mapping[str, Any], owner: str) -> Normalizer:
    with reporting_damage(owner):
        saved = saved_states(algorithm_state).get("NormalizeCallback", {})
        if "observations" not in saved:
            raise ValueError(
                f"{owner} has no observation statistics: its config lacks "
                "NormalizeCallback.of(observations=True), so its policy takes them raw"
            )
        normalizer = Normalizer.from_state(from_state_dict(saved["observations"]))
    normalizer.freeze()
    return normalizer
