"""Time-reversed returns, and scaling rewards by their spread."""

from typing import Any, overload

import numpy as np
from numpy.typing import NDArray

from vecprep._arrays.checks import check_flags, check_float, check_int, check_numbers
from vecprep._arrays.rows import move_axis
from vecprep._arrays.types import ArrayLike, ArrayT, DType, Numbers
from vecprep._core import core_of
from vecprep._core.rewards import RewardCore
from vecprep._core.settings import FixedSetting
from vecprep._ops import implementation_for
from vecprep._ops.exposed import ExposedArray
from vecprep.pickles import Lock
from vecprep.stats._running import BackedByCore, RunningMeanStd, public_stats

_Listed = Numbers | tuple[Any, ...]
_Flags = ArrayLike | None


class RewardNormalizer(BackedByCore[RewardCore]):
    """Scales rewards so that returns have a variance near 1.

    Future returns are unknown, so the scale comes from time-reversed ones:

        R   = gamma * R + reward        (in each env; the statistics take R)
        out = clip(reward / sqrt(var(R) + epsilon), -clip, clip)

    The mean is never subtracted, since that would change which policy is best. While the variance
    is at most `epsilon`, rewards are only clipped. A NaN or inf reward adds nothing to `R` and
    counts in `stats.skipped`.

    Args:
        num_envs: The number of envs.
        shape: The shape of one env's reward. Each of its agents or objectives gets its own scale.
            None takes it from the first rewards.
        gamma: The learner's discount.
        clip: The bound on the output, or None.
        epsilon: Keeps the denominator above 0.
        per_env: Gives each env its own scale, for envs that run different tasks.
        reset_on_done: False lets `R` run on across episodes.
        dtype: The dtype of the output: float32 (the default) or float64.

    Examples:
        >>> scaler = RewardNormalizer(2, gamma=0.5)
        >>> scaler([0.0, 8.0], dones=[False, True])
        array([0., 2.], dtype=float32)
        >>> scaler.returns
        array([0., 0.])
    """

    num_envs = FixedSetting[int]()
    shape = FixedSetting[tuple[int, ...] | None]()
    clip = FixedSetting[float | None]()
    epsilon = FixedSetting[float]()
    per_env = FixedSetting[bool]()
    reset_on_done = FixedSetting[bool]()
    dtype = FixedSetting[str]()

    def __init__(
        self,
        num_envs: int,
        *,
        shape: int | tuple[int, ...] | None = None,
        gamma: float = 0.99,
        clip: float | None = 10.0,
        epsilon: float = 1e-8,
        per_env: bool = False,
        reset_on_done: bool = True,
        dtype: DType | None = None,
    ) -> None:
        self._core = RewardCore(
            num_envs, shape=shape, gamma=gamma, clip=clip, epsilon=epsilon, per_env=per_env,
            reset_on_done=reset_on_done, dtype=dtype,
        )  # fmt: skip

    @property
    def gamma(self) -> float:
        """The discount; it may be set between steps."""
        return self._core.gamma

    @gamma.setter
    def gamma(self, value: float) -> None:
        self._core.set_gamma(value)

    @property
    def stats(self) -> RunningMeanStd:
        """The statistics of the running returns."""
        return public_stats(self._core.moments)

    @property
    def returns(self) -> NDArray[np.float64]:
        """A copy of each env's running return."""
        return self._core.returns().read().copy()

    @property
    def frozen(self) -> bool:
        """Whether `freeze()` has stopped learning."""
        return self._core.frozen

    @overload
    def __call__(self, rewards: ArrayT, dones: ArrayLike, mask: _Flags = ...) -> ArrayT: ...
    @overload
    def __call__(self, rewards: _Listed, dones: ArrayLike, mask: _Flags = ...) -> NDArray[Any]: ...
    def __call__(self, rewards: Any, dones: Any, mask: Any = None) -> Any:
        """Learn from one step and scale its rewards.

        Args:
            rewards: `[env]`, and then any axes of agents or objectives. Flags may have those too.
            dones: True where this step ends an episode, by termination or truncation.
            mask: False where this step is no transition, as after an end under NEXT_STEP.
        """
        return self._core.step(rewards, dones, mask)

    @overload
    def rollout(
        self,
        rewards: ArrayT,
        dones: _Flags = ...,
        *,
        firsts: _Flags = ...,
        mask: _Flags = ...,
        time_axis: int = ...,
    ) -> ArrayT: ...
    @overload
    def rollout(
        self,
        rewards: _Listed,
        dones: _Flags = ...,
        *,
        firsts: _Flags = ...,
        mask: _Flags = ...,
        time_axis: int = ...,
    ) -> NDArray[Any]: ...
    def rollout(
        self,
        rewards: Any,
        dones: Any = None,
        *,
        firsts: Any = None,
        mask: Any = None,
        time_axis: int = 0,
    ) -> Any:
        """Learn from a whole rollout in one update, and scale all of it by the result.

        Args:
            rewards: `[time, env]`, or `[env, time]` with `time_axis=1`; then any axes of agents or
                objectives. Flags may have those too.
            dones: True where a step ends an episode. With neither this nor `firsts`, none ends.
            firsts: Instead of `dones`: True where a step begins an episode.
            mask: False where a step is no transition.
            time_axis: Which of the first two axes is time.
        """
        return self._core.rollout(rewards, dones, firsts, mask, time_axis)

    def reset(self, mask: _Flags = None) -> None:
        """Restart the running returns, of all envs or where `mask` is True. Statistics stay."""
        self._core.reset(mask)

    @overload
    def normalize(self, rewards: ArrayT) -> ArrayT: ...
    @overload
    def normalize(self, rewards: _Listed) -> NDArray[Any]: ...
    def normalize(self, rewards: Any) -> Any:
        """Scale rewards without learning. Their shape must end in `stats.shape`."""
        return self._core.scale(rewards, inverse=False)

    @overload
    def denormalize(self, rewards: ArrayT) -> ArrayT: ...
    @overload
    def denormalize(self, rewards: _Listed) -> NDArray[Any]: ...
    def denormalize(self, rewards: Any) -> Any:
        """Turn scaled rewards back, with no clipping."""
        return self._core.scale(rewards, inverse=True)

    def freeze(self) -> None:
        """Stop learning. The running returns go on, ready for `unfreeze`."""
        self._core.set_frozen(True)

    def unfreeze(self) -> None:
        """Resume learning."""
        self._core.set_frozen(False)

    def _locks(self) -> tuple[Lock, ...]:
        return self._core.lock, self._core.step_lock

    def _settings(self) -> dict[str, Any]:
        core = self._core
        return {"num_envs": core.num_envs, "shape": core.fixed_shape, **core.settings()}

    def _contents(self) -> Any:
        return self.stats, self._core.scaler.switch, self.returns, self._core.is_wrapped

    def _fill(self, contents: Any) -> None:
        core = self._core
        stats, core.scaler.switch, returns, core.is_wrapped = contents
        core.scaler.returns = ExposedArray(returns)
        core.use(core_of(stats))


@overload
def backward_discounted_sum(
    rewards: ArrayT,
    firsts: ArrayLike,
    gamma: float,
    *,
    initial: ArrayLike | None = ...,
    time_axis: int = ...,
) -> ArrayT: ...
@overload
def backward_discounted_sum(
    rewards: _Listed,
    firsts: ArrayLike,
    gamma: float,
    *,
    initial: ArrayLike | None = ...,
    time_axis: int = ...,
) -> NDArray[Any]: ...
def backward_discounted_sum(
    rewards: Any, firsts: Any, gamma: float, *, initial: Any = None, time_axis: int = 0
) -> Any:
    """Return the discounted sum of the episode's rewards so far, at each step.

        R[t] = rewards[t] + gamma * (0 if firsts[t] else R[t - 1])

    A reward that is not finite adds nothing.

    Args:
        rewards: A time axis, and any others.
        firsts: True where a step is the first of its episode; the shape of `rewards`.
        gamma: The discount, from 0 to 1.
        initial: `R[-1]`, with the shape of one step; None is 0.
        time_axis: The axis of time.

    Returns:
        `R`, as float64 (float32 on a device without it), of the kind and shape of `rewards`.

    Examples:
        >>> backward_discounted_sum([1, 1, 1, 1], [True, False, False, True], 0.5)
        array([1.  , 1.5 , 1.75, 1.  ])
    """
    rewards = check_numbers("rewards", rewards)
    firsts = check_flags("firsts", firsts, rewards.shape)
    gamma = check_float("gamma", gamma, 0, 1)
    if not -rewards.ndim <= check_int("time_axis", time_axis) < rewards.ndim:
        raise ValueError(f"time_axis={time_axis} is no axis of rewards of shape {rewards.shape}")
    steps, firsts = move_axis(rewards, time_axis, 0), move_axis(firsts, time_axis, 0)
    start = None if initial is None else check_numbers("initial", initial)
    if start is not None and start.shape != steps.shape[1:]:
        expected = tuple(steps.shape[1:])
        raise ValueError(f"initial must have shape {expected}, got {tuple(start.shape)}")
    sums = implementation_for(rewards).returns.accumulate(steps, firsts, gamma, start)
    return move_axis(sums, 0, time_axis)
