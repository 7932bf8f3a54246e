"""Walking a checkpoint, a state dict or a live object, through one interface."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from vecprep.state._objects import is_model
from vecprep.state.foreign._unpickle import PickledObject

_PACKAGES = {
    "stable_baselines3": "sb3",
    "gymnasium": "gymnasium",
    "gym": "gymnasium",
    "rl_games": "rl_games",
    "rsl_rl": "rsl_rl",
    "skrl": "skrl",
}
# Asked for by name, because a scripted module does not list its attributes.
_MODULE_SETTINGS = ("epsilon", "eps", "clip_threshold", "norm_only", "per_channel", "insize")
_UNNAMED = ("env", "venv", "_orig_mod")  # steps that add nothing to a path
_MAX_DEPTH = 40


class Budget:
    """Bounds the work on one source. A small file can refer to one large thing many times."""

    def __init__(self, label: str) -> None:
        self._label, self._entries, self._numbers = label, 2_000_000, 1 << 25
        self._characters = 10_000_000

    def spend(self, *, entries: int = 0, numbers: int = 0, characters: int = 0) -> None:
        self._characters -= characters
        self._entries, self._numbers = self._entries - entries, self._numbers - numbers
        if min(self._entries, self._numbers, self._characters) < 0:
            raise ValueError(
                f"{self._label} is too large to search: pass only the part with the statistics"
            )


@dataclass
class Node:
    """An object or dict, with its key and parent."""

    value: Any
    budget: Budget
    key: Any = ""
    parent: "Node | None" = None
    depth: int = 0

    @property
    def path(self) -> str:
        """The keys that lead to it, such as `"model/running_mean_std"`."""
        if self.parent is None:
            return ""
        own = "" if self.key in _UNNAMED else str(self.key)[:100]
        return "/".join(filter(None, (self.parent.path, own)))

    @property
    def library(self) -> str | None:
        """The library that the node's class, or a base of it, comes from."""
        if isinstance(self.value, PickledObject):
            modules: Iterable[str] = [self.value.name]
        else:
            modules = (str(cls.__module__) for cls in type(self.value).__mro__)
        return next(filter(None, (_PACKAGES.get(name.partition(".")[0]) for name in modules)), None)

    @cached_property
    def fields(self) -> Mapping[Any, Any]:
        """The entries or attributes. A state dict's dotted keys become one level of dicts."""
        fields = self._read_fields()
        self.budget.spend(entries=len(fields))
        return fields

    def _read_fields(self) -> Mapping[Any, Any]:
        value = self.value.state if isinstance(self.value, PickledObject) else self.value
        if isinstance(value, Mapping):
            characters = sum(len(key) for key in value if isinstance(key, str))  # these are copied
            self.budget.spend(entries=len(value), characters=characters)
            return _group_by_prefix(value)
        if isinstance(value, list | tuple):
            return dict(enumerate(value))
        if is_model(value):
            settings = {key: getattr(value, key, None) for key in _MODULE_SETTINGS}
            return {
                **{key: setting for key, setting in settings.items() if setting is not None},
                **dict(value.named_buffers(recurse=False)),
                **dict(value.named_children()),
            }
        return getattr(value, "__dict__", {})

    def has(self, *keys: str) -> bool:
        return all(key in self.fields for key in keys)

    def child(self, key: Any) -> "Node":
        return Node(self.fields.get(key), self.budget, key, self, self.depth + 1)

    def branches(self) -> Iterator["Node"]:
        """Yield those children that may hold statistics."""
        for key, value in self.fields.items() if self.depth < _MAX_DEPTH else ():
            if not isinstance(value, str | int | float):
                child = self.child(key)
                is_container = isinstance(value, Mapping | list | tuple | PickledObject)
                if is_container or is_model(value) or key in _UNNAMED or child.library:
                    yield child


def _group_by_prefix(entries: Mapping[Any, Any]) -> dict[Any, Any]:
    fields: dict[Any, Any] = {}
    groups: dict[str, dict[str, Any]] = {}
    for key, value in entries.items():
        prefix, dot, rest = key.partition(".") if isinstance(key, str) else ("", "", "")
        if dot and prefix not in entries:
            groups.setdefault(prefix, {})[rest] = value
        else:
            fields[key] = value
    return {**fields, **groups}
