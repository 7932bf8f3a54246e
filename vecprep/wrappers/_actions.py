"""Applying a function to actions on their way to the env."""

from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box
from gymnasium.vector.utils import batch_space

from vecprep._arrays import tree
from vecprep._arrays.backend import Array
from vecprep._arrays.checks import check_numbers
from vecprep._arrays.formulas import Constants
from vecprep._arrays.rows import copy_of
from vecprep._core.layers import find_layers
from vecprep._core.settings import fixed_settings
from vecprep.wrappers._base import AnyEnv, StepResult
from vecprep.wrappers._episodes import UNMOVED
from vecprep.wrappers._function import FunctionWrapper
from vecprep.wrappers._record_transitions import RecordTransitions
from vecprep.wrappers._spaces import BoundError, check_fit, rescaling


class TransformAction(FunctionWrapper):
    """Applies a function to each batch of actions. Buffers record the policy's own actions.

    Args:
        env: A vector env that takes arrays or tensors.
        func: Takes a batch of the policy's actions, and returns one of the env's.
        action_space: The space of the batches that `func` takes, if it differs.
        single_action_space: That of one env. Either space implies the other.
    """

    def __init__(
        self,
        env: AnyEnv,
        func: Callable[[Any], Any],
        action_space: gym.Space | None = None,
        single_action_space: gym.Space | None = None,
    ) -> None:
        batched, single = action_space, single_action_space
        self._wrap(env, func=func, action_space=batched, single_action_space=single)
        self._use(func, batched, single)

    def _use(self, func: Callable[[Any], Any], batched: Any, single: Any) -> None:
        self._func = func
        self._unchecked: Any = self.single_action_space  # None once a result has fitted it
        self._recorders = find_layers(self.env, RecordTransitions)
        if batched is None and isinstance(single, gym.Space):
            batched = batch_space(single, self._num_envs)
        self._declare("action_space", batched, single)
        self._check_stack()

    def _apply(self, formula: Callable[..., Array], constants: Constants, space: Box) -> None:
        """End the constructor of a subclass, which calls `formula(actions, *constants)`."""
        shape = self._num_envs, *space.shape

        def func(actions: Any) -> Array:
            actions = check_numbers("actions", actions)
            if actions.shape != shape and (*actions.shape, 1) != shape:
                raise ValueError(f"actions must have shape {shape}, got {tuple(actions.shape)}")
            return formula(actions.reshape(shape), *constants.beside(actions))

        self._use(func, None, space)

    def actions(self, actions: Any) -> Any:
        """Apply `func` to a batch of actions."""
        return self._func(actions)

    def step(self, actions: Any) -> StepResult:
        """Step the envs with the transformed actions."""
        try:
            # Recorders beneath store the policy's actions, which the outermost action wrapper hands
            # them. They get a copy, since the function may work in place.
            untold = self._recorders and [x for x in self._recorders if x._sent is None]  # noqa: SLF001
            sent = untold and tree.map_leaves(_copy, actions)
            actions = self.actions(actions)
            if self._unchecked is not None:
                what = f"the actions that {type(self).__name__} passes on"
                check_fit(what, actions, self._unchecked, self._num_envs)
                self._unchecked = None
        except Exception as error:
            error.add_note(UNMOVED)
            raise
        try:
            for recorder in untold:
                recorder._sent = sent  # noqa: SLF001
            return super().step(actions)
        finally:
            for recorder in untold:
                recorder._sent = None  # noqa: SLF001


def _copy(path: str, leaf: Any) -> Array:
    return copy_of(check_numbers(f"actions{tree.where(path)}", leaf))


class ClipAction(TransformAction):
    """Clips actions to the bounds of the env's Box, so the policy may send any value."""

    def __init__(self, env: AnyEnv) -> None:
        self._wrap(env)
        space = self._require_box(self.single_action_space)
        unbounded = Box(-np.inf, np.inf, space.shape, space.dtype.type)
        self._apply(lambda x, *bounds: x.clip(*bounds), Constants(space.low, space.high), unbounded)


@fixed_settings(["min_action", "max_action"])
class RescaleAction(TransformAction):
    """Takes actions from `min_action` to `max_action`, and maps them linearly to the env's Box.

    Examples:
        >>> envs = RescaleAction(gym.make_vec("Pendulum-v1", num_envs=2), -1, 1)
        >>> envs.actions(np.float32([[0.5], [-1]])).tolist()
        [[1.0], [-2.0]]
    """

    def __init__(
        self, env: AnyEnv, min_action: float | np.ndarray, max_action: float | np.ndarray
    ) -> None:
        self._wrap(env, min_action=min_action, max_action=max_action)
        space = self._require_box(self.single_action_space)
        if space.dtype.kind != "f":
            raise TypeError(f"rescaled actions are fractions, which {space} does not hold")
        new, constants = rescaling(space, min_action, max_action, "action")
        if (new.low == new.high).any() or (space.low == space.high).any():
            raise BoundError(f"cannot rescale {new} to {space}: the bounds of an action are equal")
        self._apply(lambda x, scale, shift: (x - shift) / scale, constants, new)
