"""The envs that wrappers take: Gymnasium's vector envs, and batched simulators as they come.

Isaac Lab's are `gym.Env`s, often inside single-env wrappers, and mjlab's are plain classes with
spaces of their own. Both say `is_vector_env = True`.
"""

from typing import Any, Protocol, TypeAlias

import gymnasium as gym
import numpy as np
from gymnasium.vector import VectorEnv, VectorWrapper


class Simulator(Protocol):
    """A batch of envs that is not a `VectorEnv`."""

    @property
    def num_envs(self) -> int: ...

    def step(self, actions: Any, /) -> tuple[Any, Any, Any, Any, Any]: ...


AnyEnv: TypeAlias = VectorEnv | Simulator | gym.Env


def beneath(env: Any) -> list[Any]:
    """Return the layers beneath all vector wrappers, from the outside in, down to `unwrapped`."""
    while isinstance(env, VectorWrapper):
        env = env.env
    layers = [env]
    while isinstance(layers[-1], gym.Wrapper):
        layers.append(layers[-1].env)
    core = getattr(layers[-1], "unwrapped", layers[-1])
    return layers if core is layers[-1] else [*layers, core]


def attribute(env: Any, name: str, *default: Any) -> Any:
    """Like `getattr`, on the first layer beneath the vector wrappers that has the name."""
    layers = beneath(env)
    return getattr(next((x for x in layers if hasattr(x, name)), layers[-1]), name, *default)


def count_envs(env: Any) -> int:
    """Return the size of the batch."""
    return int(env.num_envs if isinstance(env, VectorEnv) else attribute(env, "num_envs"))


def single_spaces(env: Any) -> tuple[gym.Space, gym.Space]:
    """Return one env's spaces of observations and of actions."""
    read = getattr if isinstance(env, VectorEnv) else attribute
    observations, actions = (read(env, f"single_{of}_space") for of in ("observation", "action"))
    return _as_gymnasium(observations), _as_gymnasium(actions)


def _as_gymnasium(space: Any) -> gym.Space:
    if isinstance(space, gym.Space):
        return space
    if hasattr(space, "spaces"):
        return gym.spaces.Dict([(key, _as_gymnasium(s)) for key, s in space.spaces.items()])
    shape, dtype = tuple(space.shape), np.dtype(space.dtype)
    low, high = getattr(space, "low", -np.inf), getattr(space, "high", np.inf)
    if dtype.kind != "f":  # mjlab leaves integers unbounded too
        low, high = np.maximum(low, np.iinfo(dtype).min), np.minimum(high, _largest(dtype))
    return gym.spaces.Box(
        np.full(shape, low, dtype), np.full(shape, high, dtype), shape, dtype.type
    )


def _largest(dtype: np.dtype) -> int:
    return min(np.iinfo(dtype).max, 2**62)  # 2**63 - 1 would overflow once rounded to a float
