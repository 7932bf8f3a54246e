"""Scaling the rewards of a vector env."""

from typing import Any, Unpack

import numpy as np
from numpy.typing import NDArray

from vecprep._arrays.backend import Batch, to_numpy
from vecprep._arrays.checks import check_flags, check_numbers, check_one_device
from vecprep._arrays.types import ArrayLike
from vecprep._ops.scaler import Binding, Stepped
from vecprep._persistence.interrupts import Commit, all_of
from vecprep._persistence.saved import State, check_saved_array
from vecprep.stats import RewardNormalizer, RunningMeanStd
from vecprep.stats._rewards import RewardOptions
from vecprep.wrappers._base import AnyEnv, StepResult
from vecprep.wrappers._episodes import Mode, Reset
from vecprep.wrappers._learning import DEFAULT_EPSILON, LearningWrapper, check_bound, is_setting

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
        gamma: float = _DEFAULT_GAMMA,
        epsilon: float = DEFAULT_EPSILON,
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
        settings: dict[str, Any] = dict(options)
        if is_setting(epsilon, DEFAULT_EPSILON, normalizer, "epsilon"):
            settings["epsilon"] = epsilon
        if is_setting(gamma, _DEFAULT_GAMMA, normalizer, "gamma"):
            settings["gamma"] = check_bound("gamma", gamma, 0, 1)
        if normalizer is None:
            normalizer = RewardNormalizer(self._num_envs, **settings)
        else:
            self._check_given(normalizer, RewardNormalizer, settings)
        self._normalizer = normalizer.claim(self._num_envs)
        self._step_lock = self._normalizer.step_lock
        self._binding = Binding()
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
        """The normaliser's `stats`. Assigning vecprep's shares them; Gymnasium's are copied."""
        return self._normalizer.stats

    @return_rms.setter
    def return_rms(self, stats: Any) -> None:
        self._normalizer.replace_stats(stats)

    @property
    def accumulated_reward(self) -> NDArray[np.float64]:
        """Each env's running return, under Gymnasium's name. It may be assigned."""
        return self._normalizer.running().lend()

    @accumulated_reward.setter
    def accumulated_reward(self, returns: ArrayLike) -> None:
        running = self._normalizer.running()
        values = to_numpy(check_numbers("accumulated_reward", returns)).astype(np.float64)
        if values.shape not in ((), running.shape) or not np.isfinite(values).all():
            raise ValueError(
                f"accumulated_reward must be finite and have shape {running.shape}, got {values}"
            )
        with self._step_lock:
            running.assign(np.broadcast_to(values, running.shape))

    def _after_reset(self, observations: Batch, restart: Reset) -> Batch:
        self._normalizer.reset(restart.mask)
        return observations

    def step(self, actions: Any) -> StepResult:
        """Step the envs and scale their rewards."""
        with self._step_lock:
            observations, rewards, terminated, truncated, info = self.env.step(actions)
            bound = self._binding.step  # quicker than calling it as a method
            stepped = bound(rewards, terminated, truncated, self._learning)
            scaled, raw, present = stepped or self._checked_step(rewards, terminated, truncated)
        own = {"raw_reward": raw, "_raw_reward": present}
        return observations, scaled, terminated, truncated, {**info, **own} if info else own

    def _checked_step(self, rewards: Any, terminated: Any, truncated: Any) -> Stepped:
        normalizer, episodes = self._normalizer, self._episodes
        rewards = normalizer.check_step(rewards)
        if rewards.ndim > 1 and (shape := check_numbers("terminated", terminated).shape)[1:]:
            raise ValueError(
                f"rewards must have shape {episodes.shape} or more axes after that, and terminated "
                f"a flag for each env alone; got {tuple(rewards.shape)} and {tuple(shape)}"
            )
        ends = check_flags("terminated", terminated, episodes.shape)
        cuts = check_flags("truncated", truncated, episodes.shape)
        check_one_device({"rewards": rewards, "terminated": ends, "truncated": cuts})
        idle = episodes.needs_reset if episodes.resets_next_step else None
        self._binding.step = normalizer.bind_step(rewards, idle)
        stepped = self._binding.step(rewards, ends, cuts, self._learning)
        return stepped or normalizer.take_step(rewards, ends, cuts, idle, self._learning)

    def _fill(self, contents: Any) -> None:
        super()._fill(contents)
        self._step_lock = self._normalizer.step_lock

    def _get_state(self) -> State:
        return {**super()._get_state(), "idle": self._episodes.needs_reset.read()}

    def _prepare_load(self, state: State) -> Commit:
        idle = check_saved_array("idle flags", state["idle"], (len(state["idle"]),), np.bool_)
        if len(idle) != self._num_envs or not self._episodes.resets_next_step:
            idle = np.zeros(self._num_envs, np.bool_)
        return all_of(super()._prepare_load(state), lambda: self._episodes.resume(idle))
