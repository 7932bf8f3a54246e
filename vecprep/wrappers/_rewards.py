"""Applying a function to rewards."""

from collections.abc import Callable
from typing import Any

import numpy as np

from vecprep._arrays.backend import Array, is_tensor
from vecprep._arrays.checks import check_numbers, leaves_of
from vecprep._arrays.formulas import Constants, library_of
from vecprep._arrays.rows import copy_of, with_axes
from vecprep._core.settings import fixed_settings
from vecprep._persistence.interrupts import Commit
from vecprep._persistence.saved import State
from vecprep.wrappers._base import AnyEnv, StepResult
from vecprep.wrappers._episodes import Mode
from vecprep.wrappers._function import FunctionWrapper
from vecprep.wrappers._spaces import BoundError


class TransformReward(FunctionWrapper):
    """Applies a function to each batch of rewards. A step that only resets an env still pays 0.

    Args:
        env: A vector env that gives arrays or tensors.
        func: Takes a batch of rewards, and returns one.
        autoreset_mode: The env's mode, if it does not say so itself.
    """

    _follows_episodes = True  # to know the steps that only reset

    def __init__(
        self, env: AnyEnv, func: Callable[[Any], Any], *, autoreset_mode: Mode = None
    ) -> None:
        self._wrap(env, func=func, autoreset_mode=autoreset_mode)
        self._func, self._raw_rewards = func, None
        self._check_stack()

    def rewards(self, rewards: Any) -> Any:
        """Apply `func` to a copy of a batch of rewards."""
        return self._func(copy_of(rewards))

    def _needs_episodes(self) -> bool:
        return self._follows_episodes and self._episodes.resets_next_step

    def _after_step(self, result: StepResult) -> StepResult:
        observations, raw, terminated, truncated, info = result
        self._raw_rewards = raw = check_numbers("rewards", raw)
        rewards = leaves_of("the result of func", self.rewards(raw), self._episodes.shape)[""]
        if self._needs_episodes():
            device = rewards.device if is_tensor(rewards) else None
            valid = self._episodes.advance(terminated, truncated, device).valid
            rewards = library_of(rewards).where(with_axes(valid, rewards.ndim), rewards, 0)
        return observations, rewards, terminated, truncated, info

    def _get_state(self) -> State:
        return self._episodes.saved()

    def _prepare_load(self, state: State) -> Commit:
        return self._episodes.prepare_resume(state)


@fixed_settings(["min_reward", "max_reward"])
class ClipReward(TransformReward):
    """Clips rewards. A bound is None, a number, or an array for agents or objectives."""

    def __init__(
        self,
        env: AnyEnv,
        min_reward: float | np.ndarray | None = None,
        max_reward: float | np.ndarray | None = None,
        *,
        autoreset_mode: Mode = None,
    ) -> None:
        low = np.array(check_numbers("min_reward", -np.inf if min_reward is None else min_reward))
        high = np.array(check_numbers("max_reward", np.inf if max_reward is None else max_reward))
        if (min_reward is None and max_reward is None) or not (low <= high).all():
            raise BoundError(
                "ClipReward needs min_reward, max_reward or both, in that order of size; "
                f"got {min_reward} and {max_reward}"
            )
        self._follows_episodes = bool((low > 0).any() or (high < 0).any())  # else 0 stays 0
        self._wrap(env, min_reward=min_reward, max_reward=max_reward, autoreset_mode=autoreset_mode)
        bounds = Constants(*map(np.array, np.broadcast_arrays(low, high)))
        numbers = None if low.ndim or high.ndim else (low.item(), high.item())  # keep the dtype
        self._func = lambda rewards: rewards.clip(*(numbers or bounds.beside(rewards)))
        self._raw_rewards = None
        self._check_stack()

    def rewards(self, rewards: Array) -> Array:
        """Return a batch clipped."""
        return self._func(rewards)
