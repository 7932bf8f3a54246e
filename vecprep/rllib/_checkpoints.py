"""Reading the callbacks' states, and the normalisers in them, from an algorithm or a checkpoint."""

import itertools
import os
import pickle
from collections.abc import Collection, Mapping
from typing import Any, Literal, overload

import msgpack  # comes with RLlib, as pyarrow does
from pyarrow.fs import FileSystem, FileType, LocalFileSystem
from ray.tune import Checkpoint

from vecprep._arrays.checks import check_choice, listing
from vecprep._arrays.types import FilePath
from vecprep._persistence.interrupts import Commit, all_of
from vecprep._persistence.saved import check_version, reporting_damage
from vecprep.rllib._normalizers import NAMES, Name, Normalizers, by_module, frozen_normalizer
from vecprep.rllib._ray import PIPELINE, STATE_KEY, Algorithm, unpack_with_arrays
from vecprep.state.foreign import MAX_VALUES, OversizedError, RunsCodeError, unpickle
from vecprep.stats import Normalizer, RewardNormalizer, ValueNormalizer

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
    run = getattr(algorithm, "vecprep_run", None)  # `get_state` would copy every callback's state
    states = {"NormalizeCallback": run.normalizers.get_state()} if run else {}
    return _normalizer_in(states, module_id, name, "this algorithm")


@overload
def normalizer_from_checkpoint(
    path: FilePath | Checkpoint, module_id: str | None = ..., *, name: _Observations = ...
) -> Normalizer: ...
@overload
def normalizer_from_checkpoint(
    path: FilePath | Checkpoint, module_id: str | None = ..., *, name: _Rewards
) -> RewardNormalizer: ...
@overload
def normalizer_from_checkpoint(
    path: FilePath | Checkpoint, module_id: str | None = ..., *, name: _Values
) -> ValueNormalizer: ...
def normalizer_from_checkpoint(
    path: FilePath | Checkpoint, module_id: str | None = None, *, name: Name = "observations"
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
        modules = _statistics_in(states)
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


def _statistics_in(states: Mapping[str, Any]) -> Mapping[str, Any]:
    return by_module(states.get("NormalizeCallback", {}))


def _in_words(names: Collection[str]) -> str:
    if not names:
        return "without NormalizeCallback"
    shown = (f"{name}={name in names}" for name in NAMES if name != "values" or name in names)
    return f"with NormalizeCallback.of({', '.join(shown)})"


def check_normalized_alike(own: Normalizers, states: Mapping[str, Any]) -> None:
    """Require that a whole checkpoint normalised what an algorithm does."""
    saved = {name for module in _statistics_in(states).values() for name in module}
    if saved != own.options.keys():
        raise ValueError(
            f"the checkpoint was trained {_in_words(saved)}, and its weights depend on that, but "
            f"this algorithm is built {_in_words(own.options)}: build it in the same way"
        )


def prepare_warm_start(
    own: Normalizers, module_ids: Collection[str], component: str, filesystem: Any, folder: str
) -> Commit:
    """Check the statistics that go with one component, which are in the checkpoint around it."""
    parts = component.split("/")
    if parts[0] not in ("learner_group", "env_runner", PIPELINE) or "module_to_env" in component:
        return all_of()
    root, *inside = folder.rstrip("/").rsplit("/", len(parts))
    is_inside = inside[:-1] == parts[:-1] and _state_files(filesystem, root)
    states = read_states(filesystem, root, trusted=True) if is_inside else {}
    with reporting_damage(f"the checkpoint {root}"):
        saved = _statistics_in(states)
        if parts[-2:-1] == ["rl_module"]:
            saved = {parts[-1]: saved.get(folder.rstrip("/").rpartition("/")[2], {})}
        elif not any(saved.values()):
            saved = {module_id: {} for module_id in module_ids}
        given = {name for name, options in own.options.items() if "normalizer" in options}
        for module_id, names in saved.items():
            # A new scale of rewards changes no action.
            if (own.names(module_id) ^ names.keys()) - {"rewards"} - given:
                cause = f"was trained {_in_words(names)}" if is_inside else "is in no checkpoint"
                raise ValueError(
                    f"{folder} {cause}, but module {module_id!r} is built "
                    f"{_in_words(own.names(module_id))}, so weights and statistics would not "
                    "match. Restore from inside the checkpoint of an algorithm that normalises "
                    "alike, or take weights alone with algorithm.learner_group.set_weights"
                )
        return own.prepare_load({"modules": saved})


def saved_states(algorithm_state: Mapping[str, Any]) -> dict[str, Any]:
    """Return the callbacks' states, by name, from an algorithm's state."""
    what = "vecprep's part of the checkpoint"
    with reporting_damage(what):
        if STATE_KEY not in algorithm_state:
            return {}
        ours = algorithm_state[STATE_KEY]
        check_version(ours["format_version"], what)
        return {**ours["callbacks"]}


def locate(path: Any, filesystem: Any = None) -> tuple[Any, str]:
    """Return the file system and the folder of a path, a URI, a Checkpoint or a result with one."""
    if filesystem is not None:
        return filesystem, os.fspath(path)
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


def _state_files(filesystem: Any, folder: str) -> list[str]:
    files = [f"{folder}/{Algorithm.STATE_FILE_NAME}.{suffix}" for suffix in ("pkl", "msgpack")]
    return [file for file in files if filesystem.get_file_info(file).type == FileType.File]


def read_states(filesystem: Any, folder: str, *, trusted: bool = False) -> dict[str, Any]:
    """Return the callbacks' states in a checkpoint, by name.

    No code in it runs, unless it is `trusted`, as one that RLlib is about to restore is.
    """
    for file in _state_files(filesystem, folder):
        parsers = (pickle.loads, unpack_with_arrays) if trusted else (unpickle, _unpack)
        parse: Any = parsers[file.endswith("msgpack")]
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
