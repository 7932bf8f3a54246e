"""The one module that knows simulators: how each is recognised, and how it behaves.

Wrappers take Gymnasium's vector envs, and batched simulators as they come. Isaac Lab's are
`gym.Env`s, often inside single-env wrappers, and mjlab's are plain classes with spaces of their
own. Both say `is_vector_env = True`.
"""

import contextlib
import inspect
from collections.abc import Callable
from typing import Any, Literal, NamedTuple, Protocol, TypeAlias

import gymnasium as gym
import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv, VectorWrapper

from vecprep._arrays import tree
from vecprep._core.callers import callers
from vecprep._core.layers import layers_of
from vecprep._persistence.stateful import is_ours
from vecprep.wrappers._spaces import leaf_spaces, open_box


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
    low, high = getattr(space, "low", -np.inf), getattr(space, "high", np.inf)
    return open_box(tuple(space.shape), np.dtype(space.dtype), low, high)


class EnvKind(NamedTuple):
    """One row of `_KINDS`. `matches` takes `beneath(env)`, and the other functions `unwrapped`."""

    matches: Callable[[list[Any]], bool]
    partial_reset: Literal["reset_mask", "env_idx", "env_ids"] | None
    """How it is told which envs to reset: by one of two options, by a keyword, or not at all."""
    default_mode: AutoresetMode | None = None
    """Its autoreset mode if it declares none."""
    has_single_envs: bool = False
    """Whether it runs one `gym.Env` for each row, and passes options of `reset` on to those."""
    is_async: Callable[[Any], bool] = lambda core: getattr(core, "is_async", False)
    """Whether a step advances only some of its envs."""
    frames: Callable[[Any], int] = lambda core: 1
    """How many frames it stacks in an observation."""
    reuses_memory: Callable[[Any], bool | None] = lambda core: None
    """Whether a step overwrites the observations that the last one gave; None if unknown."""


def parameters_of(method: Any) -> set[str]:
    """Return the names of a method's parameters, with "**" for any further keywords."""
    with contextlib.suppress(ValueError, TypeError):  # a compiled method has no signature
        parameters = inspect.signature(method).parameters.values()
        return {"**" if each.kind is each.VAR_KEYWORD else each.name for each in parameters}
    return set()


def _is_named(env: Any, name: str) -> bool:
    return any(name in cls.__name__ for cls in type(env).__mro__)


def _is_vector_env(layers: list[Any]) -> bool:
    return any(isinstance(layer, VectorEnv) for layer in layers)


def _takes_env_ids(layers: list[Any]) -> bool:
    return "env_ids" in parameters_of(getattr(layers[-1], "reset", None))


def _resets_natively(core: Any) -> bool:
    return str(getattr(core.reset, "__module__", "")).startswith("gymnasium.envs.")


def _is_like_maniskill(layers: list[Any]) -> bool:
    env = layers[0]
    has_traits = getattr(env, "is_vector_env", False) or hasattr(env, "auto_reset")
    return isinstance(env, VectorEnv) and (has_traits or _is_named(env, "ManiSkill"))


# The first row that matches counts. No simulator is imported, so they are known by their traits.
_KINDS = {
    "Gymnasium's SyncVectorEnv and AsyncVectorEnv": EnvKind(
        lambda layers: isinstance(layers[-1], SyncVectorEnv | AsyncVectorEnv),
        "reset_mask",
        has_single_envs=True,
        reuses_memory=lambda core: not core.copy,
    ),
    "EnvPool": EnvKind(
        lambda layers: _is_named(layers[-1], "EnvPoolMixin"),
        "reset_mask",
        frames=lambda core: core.config.get("stack_num", 1),
    ),
    "ALE": EnvKind(
        lambda layers: _is_named(layers[-1], "AtariVectorEnv"),
        "reset_mask",
        is_async=lambda core: core.batch_size != core.num_envs,
        frames=lambda core: core.single_observation_space.shape[0],
    ),
    "from_rsl_rl": EnvKind(
        lambda layers: _is_named(layers[0], "FromRslRl"), None, reuses_memory=lambda core: True
    ),
    "mjlab, and Isaac Lab's manager-based envs": EnvKind(
        lambda layers: not _is_vector_env(layers) and _takes_env_ids(layers),
        "env_ids",
        AutoresetMode.SAME_STEP,
        reuses_memory=lambda core: True,
    ),
    "Isaac Lab's direct envs": EnvKind(
        lambda layers: not _is_vector_env(layers),
        None,
        AutoresetMode.SAME_STEP,
        reuses_memory=lambda core: True,
    ),
    "a VectorEnv that takes env_ids": EnvKind(_takes_env_ids, "env_ids"),
    "ManiSkill": EnvKind(_is_like_maniskill, "env_idx", reuses_memory=lambda core: True),
    "Gymnasium's native envs, such as CartPoleVectorEnv": EnvKind(
        lambda layers: _resets_natively(layers[-1]), None
    ),
    "any other VectorEnv": EnvKind(lambda layers: True, "reset_mask"),
}


def identify(env: Any) -> EnvKind:
    """Return the kind of the env that is beneath all wrappers."""
    layers = beneath(env)
    return next(kind for kind in _KINDS.values() if kind.matches(layers))


# Adapters of mjlab and Isaac Lab: the method that takes observations from `unwrapped`, and advice.
_BYPASSING = {
    "RslRlVecEnvWrapper": ("get_observations", "Use vecprep.envs.to_rsl_rl(envs) in its place"),
    "IsaacLabTorchRLWrapper": ("_reset", "Give it the bare env, and put nn.Normalize in the model"),
}


def check_adapter() -> None:
    """From within `unwrapped`, refuse an adapter that would read the simulator's observations."""
    for variables in callers("unwrapped", "__init__", *(name for name, _ in _BYPASSING.values())):
        classes = type(variables.get("self")).__mro__
        for depth, cls in enumerate(classes):
            method, advice = _BYPASSING.get(cls.__name__, ("", ""))
            if method and not any(method in vars(subclass) for subclass in classes[:depth]):
                raise ValueError(
                    f"{cls.__name__}.{method} reads observations from the simulator, behind the "
                    f"wrappers that change them. {advice}"
                )


def autoreset_mode_of(env: Any) -> Any:
    """Return the mode that the env has, which is not always that in its metadata, or None."""
    declared = (getattr(env, "metadata", None) or {}).get("autoreset_mode")
    if declared and any(map(is_ours, layers_of(env))):  # a vecprep wrapper has settled it
        return declared
    # ManiSkill and mjlab can switch autoreset off, and their metadata do not show it.
    config = attribute(env, "cfg", None)
    if attribute(env, "auto_reset", True) is False or getattr(config, "auto_reset", True) is False:
        return AutoresetMode.DISABLED
    own = getattr(beneath(env)[-1], "autoreset_mode", None)
    return own or declared or identify(env).default_mode


def check_declared_spaces(env: Any, observations: Any) -> None:
    """Name the setting at fault if a direct env of Isaac Lab declares shapes that it lacks."""
    if not hasattr(attribute(env, "cfg", None), "observation_space"):
        return
    declared, found = leaf_spaces(single_spaces(env)[0]), tree.flatten(observations)
    settings = {"policy": "cfg.observation_space", "critic": "cfg.state_space"}
    for path in declared | found:
        promised = f"shape {declared[path].shape}" if path in declared else "nothing"
        given = f"shape {tuple(found[path].shape[1:])}" if path in found else "nothing"
        if given != promised and not isinstance(declared.get(path), gym.spaces.Discrete):
            setting = settings.get(path.partition("/")[0], "single_observation_space")
            raise ValueError(
                f"under {path!r} each env gives {given}, but its {setting} declares {promised}. "
                "Isaac Lab builds a direct env's spaces from its config: mend that setting"
            )


def check_env(env: Any, name: str) -> None:
    """Require a batch of envs in which every step advances all of them."""
    kind = type(env).__name__
    if any(type(layer).__name__ == "DictInfoToList" for layer in layers_of(env)):
        raise TypeError(f"{name} needs infos as a dict: put DictInfoToList outside it")
    if isinstance(env, VectorEnv) or attribute(env, "is_vector_env", False):
        if identify(env).is_async(beneath(env)[-1]):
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
