"""Applying a function to observations, final ones included."""

from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np

from vecprep._arrays import tree
from vecprep._arrays.backend import Batch, is_tensor
from vecprep._arrays.rows import copy_of
from vecprep.wrappers._base import AnyEnv, StepResult
from vecprep.wrappers._episodes import Reset
from vecprep.wrappers._finals import FinalObservations, find_finals, with_rows
from vecprep.wrappers._function import FunctionWrapper
from vecprep.wrappers._spaces import check_fit


class TransformObservation(FunctionWrapper):
    """Applies a function to each batch of observations, and to the final ones.

    Args:
        env: A vector env that gives arrays or tensors.
        func: Takes a batch, which always has a row for every env, and returns one.
        observation_space: The space of the batches that `func` returns, if it differs.
        single_observation_space: That of one env. Either space implies the other.

    Examples:
        >>> position = gym.spaces.Box(-4.8, 4.8, (1,))
        >>> envs = gym.make_vec("CartPole-v1", num_envs=4)
        >>> envs = TransformObservation(envs, lambda x: x[:, :1], None, position)
        >>> envs.reset(seed=0)[0].shape
        (4, 1)
    """

    _paths = ("",)
    _takes_any_rows = False  # a user's function may need a row for every env

    def __init__(
        self,
        env: AnyEnv,
        func: Callable[[Any], Any],
        observation_space: gym.Space | None = None,
        single_observation_space: gym.Space | None = None,
    ) -> None:
        batched, single = observation_space, single_observation_space
        self._wrap(env, func=func, observation_space=batched, single_observation_space=single)
        self._declare("observation_space", batched, single)
        self._func = func
        self._check_stack()

    def _apply(self, formula: Callable[[Any], Any], single_space: gym.Space) -> None:
        """End the constructor of a subclass, whose formula treats all rows alike."""
        self._func, self._takes_any_rows = formula, True
        self._set_observation_space(single_space)
        self._check_stack()

    def observations(self, observations: Any) -> Any:
        """Apply `func` to a batch of observations. The result shares no memory with the batch."""
        given = tree.flatten(observations).values()
        return tree.map_leaves(
            lambda _, leaf: copy_of(leaf) if _may_share(leaf, given) else leaf,
            self._func(observations),
        )

    def _after_reset(self, observations: Batch, reset: Reset) -> Batch:
        result = self.observations(reset.with_all_envs(observations))
        space, envs = self.single_observation_space, reset.returned_envs(observations)
        check_fit(f"the observations of {type(self).__name__}", result, space, self._num_envs)
        return result if envs is None else _rows(result, space, envs)

    def _after_step(self, result: StepResult) -> StepResult:
        observations, rewards, terminated, truncated, info = result
        ends = self._episodes.by_env(terminated, truncated)[:2]
        if info and (finals := find_finals(info, *ends)):
            info = {**info, finals.key: self._finals(finals, info[finals.key], observations)}
        return self.observations(observations), rewards, terminated, truncated, info

    def _finals(self, finals: FinalObservations, given: Any, observations: Batch) -> Any:
        """Return the final observations transformed, in the layout that the env used."""
        if finals.envs is None:
            return self.observations(given)
        envs, listed = finals.envs.tolist(), given.copy()
        batch = (
            finals.batch if self._takes_any_rows else with_rows(observations, envs, finals.batch)
        )
        result, space = self.observations(batch), self.single_observation_space
        for row, env in enumerate(envs):
            listed[env] = _rows(result, space, row if self._takes_any_rows else env)
        return listed


def _may_share(leaf: Any, given: Any) -> bool:
    if isinstance(leaf, np.ndarray):
        return leaf.base is not None or any(leaf is other for other in given)
    if not is_tensor(leaf):
        return False
    memory = leaf.untyped_storage()  # that of an array cannot be resized
    others = (other.untyped_storage().data_ptr() for other in given if is_tensor(other))
    return not memory.resizable() or memory.data_ptr() in others


def _rows(batch: Batch, space: gym.Space, index: Any) -> Batch:
    """Index a batch. The space tells a Tuple from a batch of text, which is a tuple too."""
    if isinstance(space, gym.spaces.Dict):
        return {key: _rows(batch[key], child, index) for key, child in space.items()}
    if isinstance(space, gym.spaces.Tuple):
        return tuple(_rows(x, child, index) for x, child in zip(batch, space, strict=True))
    return batch[index]
