"""Finding the objects in what a user hands over, and the states in what a file holds."""

import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, TypeAlias

from gymnasium.vector import VectorEnv

from vecprep._arrays.checks import listing
from vecprep._arrays.tree import join
from vecprep._core.layers import named_wrappers, refuse_foreign_statistics
from vecprep._persistence.saved import State
from vecprep._persistence.stateful import StatefulObject, is_ours, kind_of

if TYPE_CHECKING:
    from torch.nn import Module

Holder: TypeAlias = "StatefulObject | Module | VectorEnv[Any, Any, Any] | Mapping[str, Any]"
"""One object, a wrapper stack, or a dict of those."""


def find_objects(
    obj: Any, *, inside_models: bool = False, to_load: bool = False
) -> dict[str, StatefulObject]:
    """Name every object in one object, a wrapper stack, or a dict of those or of further dicts.

    A lone object and each wrapper are named by their kind, such as `"NormalizeReward"`; repeats
    get `_2`, `_3`, counted outwards from the env. Dict keys go in front: `"env/NormalizeReward"`.
    A lone object in a dict has just its key.

    Args:
        obj: What to search. It, and every value of a dict, must hold at least one object.
        inside_models: Also search torch modules, whose objects are named by attribute path.
        to_load: Allow other libraries' normalisers, since nothing of them can be lost.
    """
    objects: dict[str, StatefulObject] = {}
    for name, stateful in _walk(obj, "", inside_models, to_load):
        if name in objects:
            raise ValueError(f"two objects share the name {name!r}; rename one of their keys")
        objects[name] = stateful
    return objects


def _walk(obj: Any, prefix: str, inside_models: bool, to_load: bool) -> Iterator[tuple[str, Any]]:
    if isinstance(obj, Mapping):
        found: list[tuple[str, Any]] = []
        for key, child in obj.items():
            if not isinstance(key, str) or not key:
                raise TypeError(f"the names of objects must be non-empty strings, got {key!r}")
            found += _walk(child, join(prefix, key), inside_models, to_load)
    elif is_ours(obj) and not isinstance(obj, VectorEnv):
        found = [(prefix or kind_of(obj), obj)]
    elif is_model(obj) and inside_models:
        modules = obj.named_modules()
        found = [(join(prefix, name), module) for name, module in modules if is_ours(module)]
    else:
        found = [(join(prefix, name), wrapper) for name, wrapper in named_wrappers(obj).items()]
        if not to_load:
            refuse_foreign_statistics(obj)
    if not found:
        what = f"the {type(obj).__name__}" + (f" named {prefix!r}" if prefix else "")
        advice = (
            "a model's weights and statistics are in its own state_dict()"
            if is_model(obj) and not inside_models
            else "expected a vecprep object, an env in vecprep wrappers, or a dict of those"
        )
        raise TypeError(f"{what} has no vecprep state: {advice}")
    yield from found


def is_model(obj: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(obj, torch.nn.Module)


def states_in(saved: Mapping[str, State]) -> dict[str, State]:
    """List by path the states of saved objects and of the objects they hold, at any depth."""
    return {**dict(_nested_states(saved, "")), **saved}


def _nested_states(value: Any, path: str) -> Iterator[tuple[str, State]]:
    if isinstance(value, dict) and isinstance(value.get("kind"), str):
        yield path, value
    if isinstance(value, dict | list):
        for key, child in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _nested_states(child, join(path, key))


def choose(names: Iterable[str], name: str | None, source: str) -> str:
    """Pick the only normaliser in `names`, or the only one whose path `name` is a part of."""
    names = list(names)
    if name is not None and not isinstance(name, str):
        raise TypeError(f"name must be a string or None, got {name!r}")
    if name in names:
        return str(name)
    part = (name or "").replace(".", "/").strip("/")
    paths = {path: f"/{path.replace('.', '/')}/" for path in names}
    # Whole steps of a path come first, so that "critic" does not also mean "target_critic".
    for pattern in (f"/{part}/", f"/{part}", part) if part else ("",):
        matches = [path for path in names if pattern in paths[path]]
        if len(matches) == 1:
            return matches[0]
        if matches:
            raise ValueError(f"{source} holds several normalisers; name one of {listing(matches)}")
    raise ValueError(f"{source} holds no normaliser named {name!r}; it has {listing(names)}")
