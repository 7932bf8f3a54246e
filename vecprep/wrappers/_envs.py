"""The envs that wrappers lie on: Gymnasium's vector envs, and batched simulators as they come.

Isaac Lab's are `gym.Env`s, often inside single-env wrappers, and mjlab's are plain classes with
spaces of their own. Both say `is_vector_env = True`.
"""

from typing import Any, Protocol, TypeAlias

import gymnasium as gym
import numpy as np
from gymnasium.vector import VectorEnv, VectorWrapper

from vecprep._core.layers import layers_of


class Simulator(Protocol):
    """A batch of envs that is no `VectorEnv`."""

    @property
    def num_envs(self) -> int: ...

    def step(self, actions: Any, /) -> tuple[Any, Any, Any, Any, Any]: ...


AnyEnv: TypeAlias = VectorEnv | Simulator | gym.Env


def beneath(env: Any) -> list[Any]:
    """List what the vector wrappers lie on, any single-env wrappers there, and last `unwrapped`."""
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
    """Give the size of the batch."""
    return int(env.num_envs if isinstance(env, VectorEnv) else attribute(env, "num_envs"))


def single_spaces(env: Any) -> tuple[gym.Space, gym.Space]:
    """Give one env's spaces of observations and of actions."""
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
    return min(np.iinfo(dtype).max, 2**62)  # or a float could not hold it


def check_env(env: Any, name: str) -> None:
    """Require a batch of envs that all move with each step."""
    kind = type(env).__name__
    if any(type(layer).__name__ == "DictInfoToList" for layer in layers_of(env)):
        raise TypeError(f"{name} needs infos as a dict: put DictInfoToList outside it")
    if isinstance(env, VectorEnv) or attribute(env, "is_vector_env", False):
        core = beneath(env)[-1]
        is_ale = type(core).__name__ == "AtariVectorEnv"
        if getattr(core, "is_async", is_ale and core.batch_size != core.num_envs):
            raise ValueError(
                f"{name} needs all envs in every step, but this pool is asynchronous: its "
                "batch_size is below num_envs. Make it without batch_size"
            )
    elif hasattr(env, "step_wait") and hasattr(env, "env_is_wrapped"):
        raise TypeError(
            f"{name} wraps a gymnasium.vector.VectorEnv, not Stable-Baselines3's {kind}. Make the "
            'envs with gymnasium.make_vec(env_id, num_envs, vectorization_mode="sync", '
            'vector_kwargs={"autoreset_mode": "SameStep"}), wrap those, and give the algorithm '
            "vecprep.envs.to_sb3(envs)"
        )
    elif isinstance(env, gym.Env) and attribute(env, "num_envs", None) is None:
        raise TypeError(
            f"{name} wraps a vector env, but got the single env {env}. Vectorise it first: "
            "gymnasium.make_vec(env_id, num_envs=1) or "
            "gymnasium.vector.SyncVectorEnv([lambda: env])"
        )
    elif isinstance(env, gym.Env):
        raise TypeError(
            f"{name} wraps a vector env, and {env} has num_envs but does not say that it is one. "
            "Put ManiSkill's envs in its ManiSkillVectorEnv, and give a batched env of your own "
            "is_vector_env = True"
        )
    else:
        raise TypeError(
            f"{name} wraps a gymnasium.vector.VectorEnv, or a simulator with "
            f"is_vector_env = True, got {kind}"
        )
