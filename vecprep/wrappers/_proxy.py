"""Showing an env or a simulator, with its spaces and attributes, as a Gymnasium vector env."""

import contextlib
from collections.abc import Collection
from typing import TYPE_CHECKING, Any

import gymnasium as gym
from gymnasium.vector import VectorEnv, VectorWrapper
from gymnasium.vector.utils import batch_space

from vecprep._core.layers import find_layers
from vecprep._core.settings import refused
from vecprep._persistence.pickling import own_class
from vecprep._persistence.stateful import kind_of
from vecprep.wrappers._simulators import (
    attribute,
    check_adapter,
    check_env,
    count_envs,
    single_spaces,
)

_SWITCH = "call vecprep.set_training(envs, mode)"
_NO_ENV: Any = VectorEnv()
# Not forwarded: these step or reset the envs, or return observations, bypassing the wrappers.
_WITHHELD = {"env", "obs_buf", "get_obs", "get_observations", "reset_to", "send", "recv", "xla"}
_WITHHELD |= {"async_reset", "reset_async", "reset_wait", "step_async", "step_wait", "observations"}


class EnvProxy(VectorWrapper):
    """A vector wrapper whose batched spaces are batched, and that forwards the env's attributes."""

    _paths: Collection[str] = ()  # the entries of an observation that it makes anew; "" is all
    training: Any = refused("training", f"{_SWITCH}, or set update_running_mean")
    update_running_mean: Any = refused(
        "update_running_mean", f"{_SWITCH}, or set it on each normalising wrapper"
    )
    obs_rms: Any = refused(
        "obs_rms", "it belongs to NormalizeObservation; see vecprep.normalizer_of(envs).stats"
    )
    return_rms: Any = refused("return_rms", "it belongs to NormalizeReward, such as envs.env")

    def __init__(self, env: Any) -> None:
        check_env(env, type(self).__name__)
        super().__init__(_NO_ENV)  # a stand-in, since Gymnasium refuses a simulator
        self.env: Any = env
        self._num_envs = count_envs(env)
        if isinstance(env, EnvProxy):
            return
        observations, actions = single_spaces(env)
        # EnvPool gives one env's spaces as the batched ones, and Isaac Lab batches only a part.
        is_simulator = not isinstance(env, VectorEnv)
        if is_simulator or env.observation_space == observations:
            self._set_observation_space(observations)
        if is_simulator or env.action_space == actions:
            self.single_action_space = actions
            self.action_space = batch_space(actions, self._num_envs)

    if not TYPE_CHECKING:  # a type checker would accept any attribute

        def __getattr__(self, name: str) -> Any:
            """Read a public attribute of the env beneath all wrappers."""
            is_withheld = name.startswith("_") or name in _WITHHELD or hasattr(EnvProxy, name)
            if not is_withheld and "env" in vars(self):
                with contextlib.suppress(AttributeError):
                    return attribute(self.env, name)
            return object.__getattribute__(self, name)  # raises again, with a property's own advice

        def __setattr__(self, name: str, value: Any) -> None:
            """Refuse a setting of an inner wrapper, on which it would have no effect."""
            if name[0] != "_" and name not in vars(self) and not hasattr(type(self), name):
                for inner in find_layers(vars(self).get("env"), EnvProxy):
                    if hasattr(own_class(type(inner)), name):
                        raise AttributeError(f"{name} belongs to {kind_of(inner)}: set it there")
            object.__setattr__(self, name, value)

    def _set_observation_space(self, single: gym.Space) -> None:
        self.single_observation_space, self._observation_space = single, None

    @property
    def observation_space(self) -> gym.Space:
        """The space of a batch. It is built on demand: that of 4096 cameras takes gigabytes."""
        if self._observation_space is None and self._single_observation_space is not None:
            self._observation_space = batch_space(self._single_observation_space, self._num_envs)
        own = self._observation_space
        return self.env.observation_space if own is None else own

    @observation_space.setter
    def observation_space(self, space: gym.Space) -> None:
        self._observation_space = space

    @property
    def num_envs(self) -> int:  # type: ignore[override]
        """The size of the batch."""
        return self._num_envs

    @property
    def unwrapped(self) -> Any:
        """The env or simulator beneath all wrappers."""
        if self._paths:
            check_adapter()
        return getattr(self.env, "unwrapped", self.env)

    @property
    def spec(self) -> Any:  # type: ignore[override]
        """The env's spec, if it has one."""
        return getattr(self.env, "spec", None)

    def __del__(self) -> None:
        """Leave the env open: Gymnasium 1.2 would close it with any copy or refused wrapper."""
