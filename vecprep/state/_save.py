"""Saving objects to a file, and loading them from it."""

import os
from collections.abc import Mapping
from functools import partial
from typing import Any

from gymnasium.vector import VectorEnv

from vecprep._arrays.checks import listing
from vecprep._arrays.types import FilePath
from vecprep._core import core_of
from vecprep._core.layers import is_optional
from vecprep._core.rebuilding import rebuild
from vecprep._persistence.interrupts import Commit, all_of
from vecprep._persistence.loading import Visit, load_atomically
from vecprep._persistence.saved import (
    State,
    from_state_dict,
    is_same,
    reporting_damage,
    to_state_dict,
)
from vecprep._persistence.stateful import (
    StatefulObject,
    get_states,
    is_ours,
    kind_of,
    kinds_loaded_by,
    prepare_load,
)
from vecprep.state._file import load_states, open_states, write_states
from vecprep.state._objects import Holder, choose, find_objects, states_in
from vecprep.stats import Normalizer


def save(obj: Holder, path: FilePath) -> None:
    """Write state to one safetensors file. A crash leaves the old file or the new one, whole.

    It may run in another thread than the steps, which wait while the bytes are written.
    It writes into a hidden folder, `.NAME.*.tmp`, which is safe to delete after a crash. A large
    buffer takes under a tenth of its size in extra memory.

    Args:
        obj: A normaliser, buffer, transform or any other stateful object of vecprep's, an env
            with vecprep wrappers anywhere in its stack, or a dict of those.
        path: The file to write or replace. Missing folders are made.

    Raises:
        ValueError: The state is past a limit that `load` also has: a header of 8 MB and 500,000
            values (several thousand normalisers), nesting 64 deep, or 500 characters in a path.

    Examples:
        >>> import numpy as np, tempfile, vecprep
        >>> trained, fresh = vecprep.Normalizer(), vecprep.Normalizer()
        >>> trained.update(np.array([[0.0], [10.0]]))
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     vecprep.save(trained, f"{folder}/stats.safetensors")
        ...     vecprep.load(fresh, f"{folder}/stats.safetensors")
        >>> fresh.stats.mean
        array([5.])
    """
    objects = find_objects(obj)
    write_states(lambda: get_states(objects), path)


def load(obj: Holder, path: FilePath) -> None:
    """Load a file from `save`. Every object is checked before any is changed.

    The file may hold more than `obj` needs. A dict's objects are looked up by name. A lone
    object or a wrapper that the file has under another name is found too, if only one there fits.

    Args:
        obj: One object, an env with vecprep wrappers, or a dict of those.
        path: The file to read.

    Raises:
        ValueError: The file is damaged, foreign or newer, or an object is missing or does not fit.
    """
    if isinstance(obj, str | os.PathLike):
        raise TypeError("the object comes first and the file second: load(envs, path)")
    objects = find_objects(obj, to_load=True)
    load_states(path, partial(_prepare_all, objects, isinstance(obj, Mapping), source=str(path)))


def state_dict(obj: Holder) -> dict[str, Any]:
    """Return a copy of all that `save` would write, as plain data for a checkpoint of your own.

    It passes through pickle, and through `torch.load` with `weights_only=True`.

    Args:
        obj: One object, an env with vecprep wrappers anywhere in its stack, or a dict of those.

    Examples:
        >>> import numpy as np, vecprep
        >>> trained, fresh = vecprep.Normalizer(), vecprep.Normalizer()
        >>> trained.update(np.array([[0.0], [10.0]]))
        >>> vecprep.load_state_dict({"actor": fresh}, vecprep.state_dict({"actor": trained}))
        >>> fresh.stats.mean
        array([5.])
    """
    objects = find_objects(obj)
    return to_state_dict(lambda: {"pieces": get_states(objects)})


def load_state_dict(obj: Holder, state: Mapping[str, Any]) -> None:
    """Load plain data as `load` does a file. Every object is checked before any is changed.

    Args:
        obj: One object, an env with vecprep wrappers, or a dict of those.
        state: From `vecprep.state_dict`, or from one vecprep object's own `state_dict()`.

    Raises:
        ValueError: The state is damaged, foreign or newer, or an object is missing or does not fit.
    """
    if isinstance(obj, Mapping) and type(obj.get("format_version")) is int:
        raise TypeError("the object comes first and the state second: load_state_dict(envs, state)")
    objects, source = find_objects(obj, to_load=True), "the state dict"
    unpacked = from_state_dict(state)
    with reporting_damage(source):
        saved = {unpacked["kind"]: unpacked} if "kind" in unpacked else unpacked["pieces"]
        if not all(type(name) is type(own["kind"]) is str for name, own in saved.items()):
            raise TypeError("an object has no name or no kind")
    load_atomically(lambda: _prepare_all(objects, isinstance(obj, Mapping), saved, source))


def _prepare_all(
    objects: Mapping[str, StatefulObject], by_name: bool, saved: Mapping[str, State], source: str
) -> Commit:
    """Find and check each object's state. Unless `by_name`, one under another name may serve."""
    states = states_in(saved)
    commits = []
    for name, stateful in objects.items():
        if name in states:
            candidates = [name]
        elif by_name:
            candidates = []
        elif isinstance(stateful, VectorEnv):
            candidates = [other for other in saved if other.endswith(f"/{name}")]
        else:
            for kind in kinds_loaded_by(stateful):
                if candidates := [other for other in states if states[other]["kind"] == kind]:
                    break
        if not candidates:
            if is_optional(stateful) and not all(map(is_optional, objects.values())):
                continue
            advice = _advice(stateful, states)
            raise ValueError(f"{source} holds no {name!r}; it has {listing(saved)}{advice}")
        commits.append(
            _prepare_one(stateful, {other: states[other] for other in candidates}, source)
        )
    return all_of(*commits)


def _advice(stateful: StatefulObject, states: Mapping[str, State]) -> str:
    """Say how to go on if the file has what a wrapper or module holds, though not that itself."""
    normalizer = getattr(stateful, "normalizer", None)
    kinds = {state["kind"] for state in states.values()}
    if is_ours(normalizer) and kind_of(normalizer) in kinds:
        return f". For the statistics alone, load into the {kind_of(stateful)}'s .normalizer"
    return ""


def _one_if_same(states: Mapping[str, State]) -> Mapping[str, State]:
    """Keep only the first name if all stand for one state, as those of a shared object do."""
    first = next(iter(states))
    return (
        {first: states[first]}
        if all(is_same(states[first], s) for s in states.values())
        else states
    )


def _prepare_one(stateful: StatefulObject, candidates: Mapping[str, State], source: str) -> Commit:
    fits, faults, candidates = [], [], _one_if_same(candidates)
    for name, state in candidates.items():
        try:
            if len(candidates) == 1:
                return prepare_load(stateful, state)
            Visit().run(partial(prepare_load, stateful, state))  # a trial, which leaves no trace
            fits.append(name)
        except MemoryError:  # perhaps a ValueError too
            raise
        except ValueError as error:
            faults.append(f"cannot load {name!r} from {source}: {error}")
    if not fits:
        raise ValueError("; ".join(faults[:5]))
    if len(fits) > 1:
        key = fits[0].rpartition("/")[0] if isinstance(stateful, VectorEnv) else fits[0]
        raise ValueError(
            f"several objects in {source} fit this {kind_of(stateful)}: {listing(fits)}; "
            f"choose one with a dict, as in load({{{key!r}: obj}}, path)"
        )
    return prepare_load(stateful, candidates[fits[0]])


def load_normalizer(path: FilePath, name: str | None = None) -> Normalizer:
    """Build a saved `Normalizer` with its settings. No env is needed.

    Calling it does not learn, unless `unfreeze` is called first. Its `update` does, and so does a
    learning wrapper or module that is given it. Calling one that has no statistics raises.

    Args:
        path: A file from `save`. The normaliser may lie in a wrapper or module there.
        name: Which one, if there are several: its path in the file, or any part of that
            path that singles it out, such as its dict key. The error lists the paths.

    Examples:
        >>> import numpy as np, tempfile, vecprep
        >>> trained = vecprep.Normalizer(clip=2.0)
        >>> trained.update(np.array([[0.0], [10.0]]))
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     vecprep.save({"actor": trained}, f"{folder}/stats.safetensors")
        ...     normalizer = vecprep.load_normalizer(f"{folder}/stats.safetensors")
        >>> normalizer.normalize(np.array([[100.0]]))
        array([[2.]], dtype=float32)
    """
    with open_states(path) as saved:
        states = {key: s for key, s in states_in(saved).items() if s["kind"] == "Normalizer"}
    if not states:
        raise ValueError(f"{path} holds no Normalizer; it has {listing(saved)}")
    chosen = choose(_one_if_same(states) if name is None else states, name, str(path))
    with reporting_damage(f"{chosen!r} in {path}"):
        normalizer = rebuild(Normalizer, states[chosen])
    core_of(normalizer).caller.set(False)
    return normalizer
