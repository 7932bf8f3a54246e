"""The wrappers around an env, whichever library they are from."""

from collections import Counter
from contextlib import suppress
from typing import Any

from gymnasium.error import AlreadyPendingCallError, ClosedEnvironmentError
from gymnasium.vector import AsyncVectorEnv

from vecprep._persistence.stateful import is_ours, kind_of

_INNER = ("env", "venv", "_env")  # Gymnasium's name, Stable-Baselines3's, and skrl's or TorchRL's
_STATISTICS = {"obs_rms": "NormalizeObservation", "return_rms": "NormalizeReward"}  # Gymnasium's


def layers_of(env: Any) -> list[Any]:
    """List `env` and all that it wraps, from the outside in."""
    layers: dict[int, Any] = {}
    while env is not None and id(env) not in layers:
        layers[id(env)] = env
        # Its own attributes first: a wrapper that forwards `env` would skip the one beneath it.
        own = (getattr(env, "__dict__", {}).get(name) for name in _INNER)
        inner = next((layer for layer in own if layer is not None), None)
        env = getattr(env, "env", None) if inner is None else inner
    return list(layers.values())


def find_layers(env: Any, kind: Any) -> list[Any]:
    return [layer for layer in layers_of(env) if isinstance(layer, kind)]


def is_optional(obj: object) -> bool:
    """Return whether a saved stack may lack this wrapper, which holds nothing that is learned."""
    return getattr(obj, "_is_optional", False)


def is_stateless(obj: Any) -> bool:
    """Return whether a wrapper has nothing at all to save."""
    return is_optional(obj) and not obj._follows_episodes  # noqa: SLF001


def named_wrappers(stack: Any) -> dict[str, Any]:
    """Name the wrappers with state by kind, from the env outwards. Repeats get `_2`, `_3`."""
    named, seen = {}, Counter[str]()
    for wrapper in reversed(layers_of(stack)):
        if is_ours(wrapper) and not is_stateless(wrapper):
            seen[kind := kind_of(wrapper)] += 1
            named[kind if seen[kind] == 1 else f"{kind}_{seen[kind]}"] = wrapper
    return named


def normalizers_in_workers(env: Any) -> list[str]:
    """Name the normalisers in an `AsyncVectorEnv`'s processes. No other thread may be using it."""
    if isinstance(base := layers_of(env)[-1], AsyncVectorEnv):
        with suppress(AlreadyPendingCallError, ClosedEnvironmentError):
            found = (n for key, n in _STATISTICS.items() if any(base.call("has_wrapper_attr", key)))
            return [f"the {name} in each worker" for name in found]
    return []


def refuse_foreign_statistics(stack: Any) -> None:
    """Raise if another library's normaliser is in a stack, or around one of its single envs."""
    layers = layers_of(stack)
    singles = getattr(layers[-1], "__dict__", {}).get("envs") if layers else None
    for single in singles if isinstance(singles, list) else ():
        layers += layers_of(single)
    found = []
    for layer in layers:
        own = getattr(layer, "__dict__", {})
        found += own.get("_normalizers_in_workers", ())
        is_on = own.get("norm_obs", True)  # `VecNormalize` keeps statistics that it does not use
        if not is_ours(layer) and ((is_on and own.keys() & _STATISTICS) or own.get("norm_reward")):
            found.append(f"{type(layer).__module__}.{type(layer).__name__}")
    if found:
        raise ValueError(
            f"the statistics of {found[0]} would be left out, since it is not vecprep's. Use the "
            "wrapper in vecprep.wrappers, for which import_normalizer takes them over; or store "
            "them yourself, and pass only vecprep's parts, such as a wrapper's .normalizer"
        )
