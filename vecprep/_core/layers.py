"""The wrappers around an env, whichever library they are from."""

from typing import Any

_INNER = ("env", "venv", "_env")  # Gymnasium's name, Stable-Baselines3's, and skrl's or TorchRL's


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
