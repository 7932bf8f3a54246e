"""Scaling the rewards of a vector env."""

from functools import partial
from typing import Any, Unpack

import numpy as np
from numpy.typing import NDArray

from vecprep._arrays.backend import Batch, is_tensor, to_kind, to_numpy
from vecprep._arrays.checks import check_flags, check_numbers, check_one_device
from vecprep._arrays.formulas import library_of
from vecprep._arrays.rows import copy_of, with_axes
from vecprep._arrays.types import ArrayLike
from vecprep._core import core_of
from vecprep._core.options import RewardOptions
from vecprep._core.rewards import RewardCore
from vecprep._core.settings import fixed_settings
from vecprep._ops.binding import StepCache
from vecprep._ops.scaler import Scaled
from vecprep._persistence.interrupts import Commit, all_of
from vecprep._persistence.saved import State
from vecprep.stats import RewardNormalizer, RunningMeanStd
from vecprep.wrappers._base import AnyEnv, StepResult
from vecprep.wrappers._episodes import Mode, Reset, has_agents
from vecprep.wrappers._learning import LearningWrapper, check_bound, given_or_new


@fixed_settings(RewardOptions.__annotations__)
class NormalizeReward(LearningWrapper[RewardCore]):
    """Divides rewards by the standard deviation of discounted returns; see `RewardNormalizer`.

    Each reward counts once: under NEXT_STEP, the zero of the step that resets an env is not
    a reward, and nor is a masked value of a masked array. `info["raw_reward"]` holds them unscaled.

    Args:
        env: A vector env that gives arrays or tensors.
        gamma: The learner's discount. None is 0.99, or that of `normalizer`.
        epsilon: Keeps the denominator above 0. None is 1e-8, or that of `normalizer`.
        normalizer: One to use. If another wrapper has it, only the statistics are shared.
        update_running_mean: False scales rewards without learning from them.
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
        env: AnyEnv,
        gamma: float | None = None,
        epsilon: float | None = None,
        *,
        normalizer: RewardNormalizer | None = None,
        update_running_mean: bool = True,
        autoreset_mode: Mode = None,
        **options: Unpack[RewardOptions],
    ) -> None:
        super().__init__(
            env,
            autoreset_mode,
            gamma=gamma,
            epsilon=epsilon,
            normalizer=normalizer,
            update_running_mean=update_running_mean,
            **options,
        )
        if gamma is not None:
            check_bound("gamma", gamma, 0, 1)
        normalizer = given_or_new(
            RewardNormalizer,
            normalizer,
            self._num_envs,
            options={**options},
            epsilon=epsilon,
            gamma=gamma,
        )
        self._use(_claim(normalizer, self._num_envs), update_running_mean)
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
        self._normalizer.gamma = check_bound("gamma", value, 0, 1)

    @property
    def return_rms(self) -> RunningMeanStd:
        """The statistics. Assign vecprep's to share them, or Gymnasium's to copy them."""
        return self._normalizer.stats

    @return_rms.setter
    def return_rms(self, stats: Any) -> None:
        self._core.replace_statistics(stats)

    @property
    def accumulated_reward(self) -> NDArray[np.float64]:
        """Each env's running return, under Gymnasium's name. It may be assigned."""
        return self._core.returns().lend()

    @accumulated_reward.setter
    def accumulated_reward(self, returns: ArrayLike) -> None:
        running = self._core.returns()
        values = to_numpy(check_numbers("accumulated_reward", returns)).astype(np.float64)
        if values.shape not in ((), running.shape) or not np.isfinite(values).all():
            raise ValueError(
                f"accumulated_reward must be finite and have shape {running.shape}, got {values}"
            )
        with self._step_lock:
            running.assign(np.broadcast_to(values, running.shape))

    def _after_reset(self, observations: Batch, reset: Reset) -> Batch:
        self._core.reset(reset.mask)
        return observations

    def step(self, actions: Any) -> StepResult:
        """Step the envs and scale their rewards."""
        # This repeats `Wrapper.step`, since one more call would add a tenth to a small step.
        episodes, learns = self._episodes, self._learner.on
        with self._step_lock:
            if (lost := episodes.lost) is not None and learns and not self._core.frozen:
                raise episodes.reset_needed("NormalizeReward")
            episodes.lost = episodes.all_envs  # until the step is through
            try:
                observations, rewards, terminated, truncated, info = self.env.step(actions)
            except Exception as error:
                episodes.failed(error, lost)
                raise
            step = self._steps.last  # quicker than calling it as a method
            result = step(rewards, terminated, truncated, None, learns)
            scaled, raw, present = result or self._scale(rewards, terminated, truncated, learns)
            episodes.lost = lost
        if self._copies:
            observations, info = self._copied(observations, info)
        own = {"raw_reward": raw, "_raw_reward": present}
        return observations, scaled, terminated, truncated, {**info, **own} if info else own

    def _scale(self, rewards: Any, terminated: Any, truncated: Any, learns: bool) -> Scaled:
        """Check a step that the last bound step did not accept, and scale its rewards."""
        if result := self._steps.lookup(rewards, terminated, truncated, None, learns):
            return result
        episodes, core = self._episodes, self._core
        is_masked = np.ma.isMaskedArray(rewards)
        rewards = rewards if is_masked else core.check_rewards(rewards)
        terminated, truncated, alive = episodes.by_env(terminated, truncated)
        if (by_agent := has_agents(rewards, alive)) or is_masked:
            device = rewards.device if is_tensor(rewards) else None
            flags = episodes.advance(terminated, truncated, device)
            ended, valid = flags.ended, flags.valid
            if by_agent:  # an agent that has ended adds nothing to the statistics
                alive = to_kind(alive, device)
                valid = alive if valid is None else alive & with_axes(valid, alive.ndim)
            scaled = core.step(rewards, ended, valid, learns)
            return scaled, copy_of(rewards), library_of(ended).ones_like(flags.ended)
        terminated = check_flags("terminated", terminated, episodes.shape)
        truncated = check_flags("truncated", truncated, episodes.shape)
        check_one_device({"rewards": rewards, "terminated": terminated, "truncated": truncated})
        bind = partial(self._core.bind, episodes.needs_reset if episodes.resets_next_step else None)
        return self._steps.bind(bind, rewards, terminated, truncated, None, learns)

    def _use(self, normalizer: RewardNormalizer, learns: bool) -> None:
        super()._use(normalizer, learns)
        self._step_lock, self._steps = self._core.step_lock, StepCache()
        self._core.episodes = self._episodes

    def _get_state(self) -> State:
        return {**super()._get_state(), **self._episodes.saved("idle")}

    def _prepare_load(self, state: State) -> Commit:
        resume = self._episodes.prepare_resume(state, key="idle")
        return all_of(super()._prepare_load(state), resume)


def _claim(normalizer: RewardNormalizer, num_envs: int) -> RewardNormalizer:
    """Return this normaliser if no wrapper has it yet, or else one that shares its statistics."""
    core = core_of(normalizer)
    if core.is_wrapped or num_envs != core.num_envs:
        if core.per_env and num_envs != core.num_envs:
            raise ValueError(
                f"the normalizer has a scale for each of {core.num_envs} envs, "
                f"which cannot serve {num_envs}"
            )
        normalizer = RewardNormalizer(num_envs, shape=core.fixed_shape, **core.settings())
        core_of(normalizer).scaler.switch = core.scaler.switch
        core_of(normalizer).use(core.moments)
    core_of(normalizer).is_wrapped = True
    return normalizer
