"""What the wrappers that apply a function share: their settings and declared spaces."""

from collections.abc import Callable
from typing import Any

import gymnasium as gym
from gymnasium.spaces import Box, Discrete, MultiDiscrete

from vecprep._arrays import tree
from vecprep._persistence.interrupts import Commit, all_of
from vecprep._persistence.saved import State
from vecprep.wrappers._base import AnyEnv, Wrapper
from vecprep.wrappers._spaces import map_space


class FunctionWrapper(Wrapper):
    """A wrapper that its arguments describe in full, so that it has nothing to save.

    A constructor calls `_wrap` in place of `super().__init__`, since `ClipAction`, for example,
    takes other arguments than its base class.
    """

    _follows_episodes, _is_optional = False, True
    _func: Callable[[Any], Any]

    def _wrap(self, env: AnyEnv, /, **arguments: Any) -> None:
        if not callable(arguments.get("func", callable)):
            raise TypeError(f"func must be a function of a batch, got {arguments['func']!r}")
        self._arguments = dict(arguments)
        Wrapper.__init__(self, env, arguments.pop("autoreset_mode", None), **arguments)

    @property
    def func(self) -> Callable[[Any], Any]:
        """The function that is applied to each batch."""
        return self._func

    @property
    def autoreset_mode(self) -> Any:  # type: ignore[override]
        """The env's mode, or None if nobody has named it."""
        return self._mode

    def _settings(self) -> dict[str, Any]:
        return {"env": self.env, **self._arguments}

    def _get_state(self) -> State:
        return {}

    def _prepare_load(self, state: State) -> Commit:
        return all_of()

    def _require_box(self, space: gym.Space) -> Any:
        if not isinstance(space, Box):
            raise TypeError(f"{type(self).__name__} needs a Box, but the space is {space}")
        return space

    def _declare(self, name: str, batched: gym.Space | None, single: gym.Space | None) -> None:
        """Set the spaces that a user gave as `name` and `single_name`. One implies the other."""
        for space in batched, single:
            if not isinstance(space, gym.Space | None):
                raise TypeError(f"{name} must be a Gymnasium space, got {space!r}")

        def first_row(path: str, space: Any) -> gym.Space:
            if isinstance(space, Box) and space.shape[:1] == (self._num_envs,):
                return Box(space.low[0, ...], space.high[0, ...], dtype=space.low.dtype.type)
            if isinstance(space, MultiDiscrete) and space.shape == (self._num_envs,):
                return Discrete(space.nvec[0], start=space.start[0])
            raise ValueError(
                f"{name} must describe a batch of {self._num_envs}, got {space}"
                f"{tree.where(path)}. Pass one env's space as single_{name}"
            )

        if single is None and batched is not None and batched != getattr(self, name):
            single = map_space(first_row, batched)
        if single is not None:
            setattr(self, f"single_{name}", single)
            setattr(self, name, batched)
