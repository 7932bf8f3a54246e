"""Reading the callbacks' states, and the normalisers in them, from an algorithm or a checkpoint."""

import itertools
import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Literal, overload

import msgpack  # comes with RLlib, as pyarrow does
from pyarrow.fs import FileSystem, FileType, LocalFileSystem

from vecprep._arrays.checks import check_choice, listing
from vecprep._arrays.types import FilePath
from vecprep._persistence.saved import check_version, reporting_damage
from vecprep.rllib._normalizers import NAMES, Name, by_module, frozen_normalizer
from vecprep.rllib._ray import STATE_KEY, Algorithm
from vecprep.state.foreign import MAX_VALUES, OversizedError, RunsCodeError, unpickle
from vecprep.stats import Normalizer, RewardNormalizer, ValueNormalizer

if TYPE_CHECKING:
    from ray.tune import Checkpoint

_Observations = Literal["observations"]
_Rewards = Literal["rewards"]
_Values = Literal["values"]


@overload
def normalizer_of(
    algorithm: Algorithm, module_id: str | None = ..., *, name: _Observations = ...
) -> Normalizer: ...
@overload
def normalizer_of(
    algorithm: Algorithm, module_id: str | None = ..., *, name: _Rewards
) -> RewardNormalizer: ...
@overload
def normalizer_of(
    algorithm: Algorithm, module_id: str | None = ..., *, name: _Values
) -> ValueNormalizer: ...
def normalizer_of(
    algorithm: Algorithm, module_id: str | None = None, *, name: Name = "observations"
) -> Any:
    """Return a frozen copy of a module's normaliser, as merged after the last iteration.

    Args:
        algorithm: An algorithm that has a `NormalizeCallback`.
        module_id: It may be left out where there is one module.
        name: `"observations"`, `"rewards"` or `"values"`.
    """
    if not isinstance(algorithm, Algorithm):
        raise TypeError(
            f"expected an RLlib Algorithm, got {type(algorithm).__name__}; for a checkpoint, "
            "call normalizer_from_checkpoint"
        )
    states = saved_states(algorithm.get_state(components=STATE_KEY))
    return _normalizer_in(states, module_id, name, "this algorithm")


@overload
def normalizer_from_checkpoint(
    path: "FilePath | Checkpoint", module_id: str | None = ..., *, name: _Observations = ...
) -> Normalizer: ...
@overload
def normalizer_from_checkpoint(
    path: "FilePath | Checkpoint", module_id: str | None = ..., *, name: _Rewards
) -> RewardNormalizer: ...
@overload
def normalizer_from_checkpoint(
    path: "FilePath | Checkpoint", module_id: str | None = ..., *, name: _Values
) -> ValueNormalizer: ...
def normalizer_from_checkpoint(
    path: "FilePath | Checkpoint", module_id: str | None = None, *, name: Name = "observations"
) -> Any:
    """Read a module's normaliser, frozen, from a checkpoint. Ray need not be running.

    The checkpoint is read as data: no code in it runs.

    Args:
        path: The folder or URI of an algorithm's checkpoint, a Tune `Checkpoint`, or what
            `algorithm.save` returned.
        module_id: It may be left out where there is one module.
        name: `"observations"`, `"rewards"` or `"values"`.
    """
    filesystem, folder = locate(path)
    states = read_states(filesystem, folder)
    return _normalizer_in(states, module_id, name, f"the checkpoint {folder}")


def _normalizer_in(states: Mapping[str, Any], module_id: str | None, name: Name, owner: str) -> Any:
    check_choice("name", name, NAMES)
    with reporting_damage(owner):
        modules = by_module(states.get("NormalizeCallback", {}))
        if not any(name in saved for saved in modules.values()):
            raise ValueError(
                f"{owner} has no {name[:-1]} statistics: its config lacks "
                f"NormalizeCallback.of({name}=True), so its {name} are raw"
            )
        if module_id is None and len(modules) == 1:
            (module_id,) = modules
        if module_id is None or module_id not in modules:
            raise ValueError(
                f"module_id must name one of the modules of {owner}, {listing(sorted(modules))}; "
                f"got {module_id!r}"
            )
        if name not in modules[module_id]:
            raise ValueError(f"module {module_id!r} of {owner} takes its {name} raw")
        return frozen_normalizer(name, modules[module_id][name])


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


def _unpack(data: bytes) -> Any:
    containers = itertools.count()

    def counted(container: Any) -> Any:
        if next(containers) > MAX_VALUES:
            raise OversizedError
        return container

    return msgpack.unpackb(data, strict_map_key=False, list_hook=counted, object_hook=counted)


def read_states(filesystem: Any, folder: str) -> dict[str, Any]:
    """Return the callbacks' states in a checkpoint, by name. No code in it runs."""
    for suffix, parse in (("pkl", unpickle), ("msgpack", _unpack)):
        file = f"{folder}/{Algorithm.STATE_FILE_NAME}.{suffix}"
        if filesystem.get_file_info(file).type != FileType.File:
            continue
        with filesystem.open_input_stream(file) as stream:
            data = stream.read()
        try:
            state = parse(data)
        except (RunsCodeError, OversizedError) as error:
            cause = "loading it would run code: " * isinstance(error, RunsCodeError)
            raise ValueError(
                f"{file} is refused, because {cause}{error}. If you trust "
                "it, call normalizer_of(Algorithm.from_checkpoint(path))"
            ) from None
        except Exception as error:  # malformed bytes can make a reader raise almost anything
            raise ValueError(f"{file} is damaged: {error}") from error
        return saved_states(state)
    raise FileNotFoundError(
        f"{folder} is no checkpoint of an algorithm: it has no {Algorithm.STATE_FILE_NAME}.pkl; "
        "pass the folder that save_to_path wrote"
    )
