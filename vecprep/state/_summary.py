"""What a file holds, ours or another library's, for the `vecprep` command to show."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from vecprep._arrays.tree import flatten, is_under
from vecprep._arrays.types import FilePath
from vecprep._core.rebuilding import rebuild
from vecprep._persistence.saved import State, reporting_damage
from vecprep.state._container import StoredArray
from vecprep.state._file import is_safetensors, open_states
from vecprep.state._objects import states_in
from vecprep.state.foreign._import import build, find_in
from vecprep.stats import Normalizer, RewardNormalizer, RunningMeanStd, ValueNormalizer

_NORMALIZERS: dict[str, Any] = {
    cls.__name__: cls for cls in (Normalizer, RewardNormalizer, ValueNormalizer)
}


@dataclass
class Item:
    """One saved object, which may lie inside another."""

    name: str
    kind: str
    settings: dict[str, Any] = field(default_factory=dict)
    statistics: dict[str, RunningMeanStd] = field(default_factory=dict)
    """By key; those of a plain array are under `""`."""
    array_bytes: int | None = None
    problem: str | None = None
    """Why another library's statistics cannot be imported."""


def summarize(path: FilePath) -> list[Item]:
    return _own_items(path) if is_safetensors(path) else _foreign_items(path)


def _own_items(path: FilePath) -> list[Item]:
    with open_states(path) as saved:
        states = states_in(saved)
    items, holder = list[Item](), None
    for name, state in states.items():
        item = Item(name, state["kind"], _plain_settings(state), array_bytes=_array_bytes(state))
        with reporting_damage(f"{name!r} in {path}"):
            if item.kind in _NORMALIZERS:
                item.statistics = _statistics(rebuild(_NORMALIZERS[item.kind], state))
                holder = name if item.statistics else holder
            elif item.kind == "RunningMeanStd":
                if name not in saved and holder is not None and is_under(name, holder):
                    continue  # shown with its normaliser
                item.statistics = {"": rebuild(RunningMeanStd, state)}
        items.append(item)
    return items


def _statistics(normalizer: Any) -> dict[str, RunningMeanStd]:
    return {path: stats for path, stats in flatten(normalizer.stats).items() if stats is not None}


def _plain_settings(state: State) -> dict[str, Any]:
    """Gather a state's settings and counters, whether or not it keeps them in one place."""
    nested = state["settings"] if isinstance(state.get("settings"), dict) else {}
    return {
        key: value
        for key, value in {**nested, **state}.items()
        if key != "kind" and isinstance(value, str | int | float | None)
    }


def _array_bytes(value: Any) -> int:
    if isinstance(value, dict | list):
        return sum(map(_array_bytes, value.values() if isinstance(value, dict) else value))
    return value.nbytes if isinstance(value, np.ndarray | StoredArray) else 0


def _foreign_items(path: FilePath) -> list[Item]:
    items = []
    for name, found in find_in(path)[1].items():
        item = Item(name, found.writer)
        try:
            normalizer = build(found, f"{name!r} in {path}", "gymnasium", {})
        except ValueError as error:
            item.problem = str(error)
        else:
            item.statistics = _statistics(normalizer)
            known = ("clip", "epsilon", "epsilon_mode", "center") if found.library else ()
            item.settings = {key: getattr(normalizer, key) for key in known}
        items.append(item)
    if all(item.problem for item in items):
        raise ValueError(items[0].problem)
    return items
