"""Scaling the rewards of a vector env."""

import sys
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from numpy import ndarray

from vecprep._batch.backend import (
    Array,
    Batch,
    host_view,
    same_kind,
    takes_device_path,
    to_numpy,
)
from vecprep._batch.stateful import Commit, State, all_of, check_saved_array
from vecprep.stats import RewardNormalizer, RunningMeanStd
from vecprep.wrappers._base import StepResult
from vecprep.wrappers._episodes import Restart
from vecprep.wrappers._learning import DEFAULT_EPSILON, LearningWrapper, assigned, is_setting

_DEFAULT_GAMMA = 0.99


class NormalizeReward(LearningWrapper):
    """Scales rewards by the spread of time-reversed returns; see `RewardNormalizer`.

    Every real reward counts once: under NEXT_STEP, the zero of the step that resets an env is not
    a reward. `info["raw_reward"]` holds the unscaled rewards.

    Args:
        env: A vector env that gives arrays or tensors.
        gamma: The learner's discount.
        epsilon: Keeps the denominator above 0.
        normalizer: One to use. If another wrapper has it, only the statistics are shared.
        autoreset_mode: The env's mode, if it does not say so itself.
        **options: Those of `RewardNormalizer`, for a new one.

    Examples:
        >>> import gymnasium as gym
        >>> envs = NormalizeReward(gym.make_vec("CartPole-v1", num_envs=2), gamma=0.5)
        >>> _ = envs.reset(seed=0), envs.step(np.array([0, 1]))
        >>> _, rewards, _, _, info = envs.step(np.array([0, 1]))
        >>> rewards.round(3), info["raw_reward"].tolist()
        (array([4., 4.], dtype=float32), [1.0, 1.0])
    """

    _normalizer: RewardNormalizer

    def __init__(
        self,
        env: VectorEnv,
        gamma: float = _DEFAULT_GAMMA,
        epsilon: float = DEFAULT_EPSILON,
        *,
        normalizer: RewardNormalizer | None = None,
        autoreset_mode: AutoresetMode | str | None = None,
        **options: Any,
    ) -> None:
        super().__init__(
            env, autoreset_mode, gamma=gamma, epsilon=epsilon, normalizer=normalizer, **options
        )
        if is_setting(epsilon, DEFAULT_EPSILON, normalizer, "epsilon"):
            options["epsilon"] = epsilon
        if is_setting(gamma, _DEFAULT_GAMMA, normalizer, "gamma"):
            options["gamma"] = gamma
        if normalizer is None:
            normalizer = RewardNormalizer(self._num_envs, **options)
        else:
            self._check_given(normalizer, RewardNormalizer, options)
        self._normalizer = normalizer._claim(self._num_envs)
        self._all_envs = np.ones(self._num_envs, np.bool_)
        self._all_envs.flags.writeable = False  # every step's info shares it
        self._check_stack()

    @property
    def normalizer(self) -> RewardNormalizer:
        """The normaliser, with this env's running returns."""
        return self._normalizer

    @property
    def gamma(self) -> float:
        """The discount; it may be set between steps."""
        return self._normalizer.gamma

    @gamma.setter
    def gamma(self, value: float) -> None:
        self._normalizer.gamma = value

    @property
    def return_rms(self) -> RunningMeanStd:
        """The normaliser's `stats`. Assigning vecprep's shares them; Gymnasium's are copied."""
        return self._normalizer.stats

    @return_rms.setter
    def return_rms(self, stats: Any) -> None:
        self._normalizer._stats, fill = assigned(self._normalizer.stats, stats)
        fill()

    def _after_reset(self, observations: Batch, restart: Restart) -> Batch:
        self._normalizer.reset(restart.mask)
        return observations

    def step(self, actions: Any) -> StepResult:
        """Step the envs and scale their rewards."""
        observations, rewards, terminated, truncated, info = self.env.step(actions)
        normalizer, episodes, fused = self._normalizer, self._episodes, None
        learn = self._learning and not normalizer._switch.frozen
        if type(rewards) is type(terminated) is type(truncated) is ndarray:
            if (idle := episodes.waiting.writable) is None:
                idle = episodes.waiting.write()
            fused = normalizer._fused(rewards, terminated, truncated, idle, learn, episodes.idles)
        if fused is None:
            scaled, raw, present = self._scale(rewards, terminated, truncated, learn)
        else:
            (scaled, raw), present = fused, self._all_envs
        own = {"raw_reward": raw, "_raw_reward": present}
        return observations, scaled, terminated, truncated, {**info, **own} if info else own

    def _scale(
        self, rewards: Any, terminated: Any, truncated: Any, learn: bool
    ) -> tuple[Array, ...]:
        """Take a step of any kind; give the scaled rewards, the raw ones, and their mask."""
        normalizer, episodes = self._normalizer, self._episodes
        views = host_view(rewards), host_view(terminated), host_view(truncated)
        if not any(view is None for view in views):
            fused = normalizer._fused(*views, episodes.waiting.write(), learn, episodes.idles)
            if fused is not None:
                return tuple(map(sys.modules["torch"].from_numpy, (*fused, self._all_envs.copy())))
        rewards = normalizer._check_rewards(rewards, episodes.shape)
        if takes_device_path(rewards):
            step = episodes.advance(terminated, truncated, rewards.device)
            scaled = normalizer._step(rewards, step.ended, step.real, learn)
            return scaled, rewards.clone(), step.ended.new_ones(episodes.shape)
        values, step = to_numpy(rewards), episodes.advance(terminated, truncated, None)
        scaled = normalizer._step(values, step.ended, step.real, learn)
        return tuple(same_kind(x, rewards) for x in (scaled, values.copy(), self._all_envs.copy()))

    def _get_state(self) -> State:
        return {**super()._get_state(), "idle": self._episodes.waiting.read()}

    def _prepare_load(self, state: State) -> Commit:
        idle = check_saved_array("idle flags", state["idle"], (len(state["idle"]),), np.bool_)
        if len(idle) != self._num_envs or not self._episodes.idles:
            idle = np.zeros(self._num_envs, np.bool_)
        return all_of(super()._prepare_load(state), lambda: self._episodes.resume(idle))
