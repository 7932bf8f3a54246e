"""Scaling rewards by the spread of time-reversed returns."""

import math
from typing import Any, Self, TypedDict, overload

import numpy as np
from numpy.typing import NDArray

from vecprep._arrays.backend import Array
from vecprep._arrays.checks import (
    check_bool,
    check_choice,
    check_flags,
    check_float,
    check_int,
    check_mask,
    check_numbers,
    check_one_device,
)
from vecprep._arrays.rows import with_axes
from vecprep._arrays.types import ArrayLike, ArrayT, DType, Numbers
from vecprep._ops import implementation_for
from vecprep._ops.exposed import ExposedArray
from vecprep._ops.mirrored import MirroredArray
from vecprep._ops.scaler import Binding, BoundStep, Scaler, Stepped, pack_settings
from vecprep._ops.table import FeatureLayout
from vecprep._persistence.interrupts import Commit, run_atomically
from vecprep._persistence.pickling import Pickled
from vecprep._persistence.saved import (
    State,
    check_same_settings,
    check_saved_array,
    reporting_damage,
)
from vecprep._persistence.stateful import Stateful, get_state, locked, prepare_load
from vecprep.pickles import Lock
from vecprep.stats._masks import check_beside, check_part, masked_like, unmasked
from vecprep.stats._returns import move_axis
from vecprep.stats._running import RunningMeanStd
from vecprep.stats._scaling import Scaling
from vecprep.stats._step import run_jobs

_Listed = Numbers | tuple[Any, ...]
_Flags = ArrayLike | None


class RewardOptions(TypedDict, total=False):
    """The options of `RewardNormalizer` that `NormalizeReward` passes on."""

    shape: int | tuple[int, ...] | None
    clip: float | None
    per_env: bool
    reset_on_done: bool
    dtype: DType | None


class RewardNormalizer(Stateful, Pickled):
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
        self._num_envs = check_int("num_envs", num_envs, 1)
        self._scaling = Scaling(clip, epsilon, "var", False, dtype)
        self._per_env = check_bool("per_env", per_env)
        self._reset_on_done = check_bool("reset_on_done", reset_on_done)
        self._gamma = check_float("gamma", gamma, 0, 1)
        sizes = shape if isinstance(shape, tuple | list) else () if shape is None else (shape,)
        axes = tuple(check_int("each size in shape", size, 1) for size in sizes)
        self._fixed_shape = None if shape is None else axes
        self._env_axis = (self._num_envs,) if per_env else ()  # of the statistics
        self._scaler = Scaler(
            stats=RunningMeanStd(self._env_axis + axes),
            switch={"frozen": False},
            returns=ExposedArray(np.zeros((self._num_envs, *axes))),
            settings=ExposedArray(pack_settings(0, 0, 0, False, None)),
            dtype=check_choice("dtype", self._scaling.dtype, ("float32", "float64")),
        )
        self._hold(self.stats)
        self._binding = Binding()
        self.step_lock = Lock()  # internal: its wrapper's too, which so takes only one in a step
        self._wrapped = False  # whether a wrapper already keeps its running returns here

    @property
    def gamma(self) -> float:
        """The discount; it may be set between steps."""
        return self._gamma

    @gamma.setter
    def gamma(self, value: float) -> None:
        gamma = check_float("gamma", value, 0, 1)
        with self._lock:
            self._gamma = gamma
            run_atomically(lambda: self._hold(self.stats))

    @property
    def stats(self) -> RunningMeanStd:
        """The statistics of the time-reversed returns."""
        return self._scaler.stats

    @property
    def returns(self) -> NDArray[np.float64]:
        """A copy of each env's running return."""
        return self.running().read().copy()

    @property
    def frozen(self) -> bool:
        """Whether `freeze()` has stopped learning."""
        return self._scaler.switch["frozen"]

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
        with locked(self._lock):
            stepped = mask is None and self._binding.step(rewards, dones, dones, True)
            return stepped[0] if stepped else self._checked_step(rewards, dones, mask)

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
        if dones is not None and firsts is not None:
            raise ValueError("pass either dones or firsts, not both")
        axis = check_choice("time_axis", check_int("time_axis", time_axis), (0, 1, -1, -2)) % 2
        given, rewards = rewards, unmasked("rewards", rewards)
        envs = rewards.shape[1 - axis] if rewards.ndim > 1 else None
        if envs != self._num_envs or not self._may_take(rewards.shape[2:]):
            leading = [self._num_envs, "time"] if axis else ["time", self._num_envs]
            expected = ", ".join(map(str, [*leading, *self._shape()]))
            raise ValueError(f"rewards must have shape ({expected}), got {tuple(rewards.shape)}")
        if time_axis < 0 and rewards.ndim > 2:
            raise ValueError("with axes of agents or objectives, time_axis must be 0 or 1")
        flags = {
            "firsts": check_beside(check_flags, "firsts", firsts, rewards, 2),
            "dones": check_beside(check_flags, "dones", dones, rewards, 2),
            "mask": check_part("rewards", given, tuple(rewards.shape[2:]), mask)[0][1],
        }
        check_one_device({"rewards": rewards, **flags})
        firsts, dones, mask = (None if x is None else move_axis(x, axis, 0) for x in flags.values())
        if not self._reset_on_done:
            firsts = dones = None
        steps, operations = move_axis(rewards, axis, 0), implementation_for(rewards).returns
        with locked(self._lock):
            self._take_shape(rewards.shape[2:])
            if len(steps):
                returns, keep = operations.advance(self._scaler, steps, firsts, dones, mask)
                form = FeatureLayout(*[math.prod(self.stats.shape)] * 2)
                learned = [] if self.frozen else [(returns, mask)]
                run_jobs([keep, self.stats.prepare_update(learned, form)], {})
        return masked_like(given, move_axis(operations.scale(self._scaler, steps, False), 0, axis))

    def reset(self, mask: _Flags = None) -> None:
        """Restart the running returns, of all envs or where `mask` is True. Statistics stay."""
        with locked(self._lock):
            running = self.running()
            flags = check_beside(check_mask, "mask", mask, running, 1)
            running.clear(None if flags is None else with_axes(flags, len(running.shape)))

    @overload
    def normalize(self, rewards: ArrayT) -> ArrayT: ...
    @overload
    def normalize(self, rewards: _Listed) -> NDArray[Any]: ...
    def normalize(self, rewards: Any) -> Any:
        """Scale rewards without learning. They end in `stats.shape`, after any other axes."""
        return self._scale(rewards, inverse=False)

    @overload
    def denormalize(self, rewards: ArrayT) -> ArrayT: ...
    @overload
    def denormalize(self, rewards: _Listed) -> NDArray[Any]: ...
    def denormalize(self, rewards: Any) -> Any:
        """Turn scaled rewards back, with no clipping."""
        return self._scale(rewards, inverse=True)

    def freeze(self) -> None:
        """Stop learning. The running returns go on, ready for `unfreeze`."""
        self._scaler.switch["frozen"] = True

    def unfreeze(self) -> None:
        """Learn again."""
        self._scaler.switch["frozen"] = False

    def claim(self, num_envs: int) -> "RewardNormalizer":
        """Internal: give a wrapper this normaliser or, if it is taken, one with its statistics."""
        if not self._wrapped and num_envs == self._num_envs:
            self._wrapped = True
            return self
        if self._per_env and num_envs != self._num_envs:
            raise ValueError(
                f"the normalizer has a scale for each of {self._num_envs} envs, "
                f"which cannot serve {num_envs}"
            )
        sibling = RewardNormalizer(num_envs, shape=self._fixed_shape, **self.settings())
        sibling._fill((self.stats, self._scaler.switch, sibling.returns, True))
        return sibling

    def replace_stats(self, given: Any) -> None:
        """Internal: share vecprep's statistics from now on, or copy another library's."""
        with self._lock:
            if isinstance(given, RunningMeanStd) and (axes := self._axes_in(given.shape)):
                self._take_shape(axes)
            held, fill = self.stats.replaced_by(given)
            run_atomically(lambda: self._hold(held))
            fill()

    def running(self) -> ExposedArray:
        """Internal: give the running returns, in the shape that a sharer may have fixed."""
        if self._scaler.returns.shape[1:] != (axes := self._shape()):
            self._scaler.returns = ExposedArray(np.zeros((self._num_envs, *axes)))
        return self._scaler.returns

    def check_step(self, rewards: Any) -> Array:
        """Internal: require the rewards of one step."""
        rewards = check_numbers("rewards", rewards)
        if rewards.shape[:1] != (self._num_envs,) or not self._may_take(rewards.shape[1:]):
            shape = (self._num_envs, *self._shape())
            raise ValueError(f"rewards must have shape {shape}, got {tuple(rewards.shape)}")
        return rewards

    def bind_step(self, rewards: Array, idle: MirroredArray | None) -> BoundStep:
        """Internal: give the quick step for rewards like these checked ones."""
        with locked(self._lock):
            self._take_shape(rewards.shape[1:])
        return implementation_for(rewards).returns.bind_step(self._scaler, rewards, idle)

    def take_step(self, rewards: Array, ends: Any, cuts: Any, skips: Any, learn: bool) -> Stepped:
        """Internal: take any checked step; see `Returns.step`."""
        step = implementation_for(rewards).returns.step
        with locked(self._lock):
            self._take_shape(rewards.shape[1:])
            return step(self._scaler, rewards, ends, cuts, skips, learn and not self.frozen)

    def _checked_step(self, given: Any, dones: Any, mask: Any) -> Array:
        shape = self.check_step(unmasked("rewards", given)).shape
        (rewards, mask), _ = check_part("rewards", given, tuple(shape[1:]), mask)
        dones = check_beside(check_flags, "dones", check_numbers("dones", dones), rewards, 1)
        check_one_device({"rewards": rewards, "dones": dones})
        if mask is None:
            self._binding.step = self.bind_step(rewards, None)
        stepped = mask is None and self._binding.step(rewards, dones, dones, True)
        stepped = stepped or self.take_step(rewards, dones, dones, mask, True)
        return masked_like(given, stepped[0])

    def _hold(self, stats: RunningMeanStd) -> None:
        """Use these statistics and their lock, and bring the settings up to date."""
        scaler, scaling = self._scaler, self._scaling
        scaler.stats, self._lock = stats, stats.table_lock
        settings = self._gamma, scaling.epsilon, scaling.limit, self._reset_on_done, stats.fading
        scaler.settings.assign(pack_settings(*settings))

    def _shape(self) -> tuple[int, ...]:
        """Give the shape of one env's reward."""
        return self._scaler.stats.shape[len(self._env_axis) :]

    def _may_take(self, axes: tuple[int, ...]) -> bool:
        """Tell whether a reward may have this shape: its own, or any while nothing has fixed it."""
        if axes == (own := self._shape()):
            return True
        is_open = not own and self._fixed_shape is None and 0 not in axes
        return is_open and self.stats.is_blank() and not self.returns.any()

    def _axes_in(self, shape: tuple[int, ...]) -> tuple[int, ...] | None:
        """Give the shape of a reward under statistics of this shape, if they may be taken."""
        axes = shape[len(self._env_axis) :]
        return axes if shape == self._env_axis + axes and self._may_take(axes) else None

    def _take_shape(self, axes: tuple[int, ...]) -> None:
        if axes != self._shape():
            self.stats.take_shape(self._env_axis + tuple(axes))
        self.running()

    def _scale(self, given: Any, *, inverse: bool) -> Array:
        rewards, shape = unmasked("rewards", given), self.stats.shape
        if shape and rewards.shape[-len(shape) :] != shape:
            scales = "env, with per_env" if self._per_env else "agent or objective"
            raise ValueError(
                f"rewards must end in shape {shape}, since there is a scale for each {scales}; "
                f"got shape {tuple(rewards.shape)}"
            )
        scaled = implementation_for(rewards).returns.scale(self._scaler, rewards, inverse)
        return masked_like(given, scaled)

    def statistics(self) -> dict[str, RunningMeanStd]:
        """Internal: give the statistics by path."""
        return {"": self.stats}

    def settings(self) -> dict[str, Any]:
        """Internal: give the constructor's keyword arguments but `shape`."""
        return {
            "gamma": self._gamma,
            "clip": self._scaling.clip,
            "epsilon": self._scaling.epsilon,
            "per_env": self._per_env,
            "reset_on_done": self._reset_on_done,
            "dtype": self._scaling.dtype,
        }

    def _locks(self) -> tuple[Lock, ...]:
        return self._lock, self.step_lock

    def _settings(self) -> dict[str, Any]:
        return {"num_envs": self._num_envs, "shape": self._fixed_shape, **self.settings()}

    def _contents(self) -> Any:
        return self.stats, self._scaler.switch, self.returns, self._wrapped

    def _fill(self, contents: Any) -> None:
        stats, self._scaler.switch, returns, self._wrapped = contents
        self._scaler.returns = ExposedArray(returns)
        self._hold(stats)

    def _get_state(self) -> State:
        return {
            "settings": self.settings(),
            "frozen": self.frozen,
            "returns": self.returns,
            "stats": get_state(self.stats),
        }

    def _prepare_load(self, state: State) -> Commit:
        own = self.settings()
        defining = {name: own[name] for name in ("clip", "epsilon", "per_env")}
        check_same_settings(state["settings"], defining)
        gamma = check_float("the saved gamma", state["settings"]["gamma"], 0, 1)
        frozen, envs = check_bool("frozen", state["frozen"]), len(state["returns"])
        saved = RunningMeanStd.from_state(state["stats"])
        axes = saved.shape[len(self._env_axis) :]
        returns = check_saved_array("returns", state["returns"], (envs, *axes), np.float64)
        if not np.isfinite(returns).all():
            raise ValueError("the saved returns are damaged: they are not finite")
        if self._per_env and envs != self._num_envs:
            raise ValueError(
                f"the state has a scale for each of {envs} envs, which cannot serve "
                f"{self._num_envs}: with per_env, load it with the same number of envs"
            )
        stats = state["stats"]
        if not axes and self._shape() and saved.is_blank():  # saved before the first step
            axes, envs, stats = self._shape(), 0, get_state(RunningMeanStd(self.stats.shape))
        elif self._axes_in(saved.shape) is None:
            raise ValueError(
                f"the saved statistics have shape {saved.shape}, expected {self.stats.shape}"
            )

        def commit() -> None:
            self._take_shape(axes)
            prepare_load(self.stats, stats)()
            self.gamma, self._scaler.switch["frozen"] = gamma, self.frozen or frozen
            running = self.running()
            running.assign(returns if envs == self._num_envs else np.zeros(running.shape))

        return commit

    @classmethod
    def from_state(cls, state: State) -> Self:
        """Internal: build a normaliser from a saved state."""
        with reporting_damage("the state of the RewardNormalizer"):
            normalizer = cls(len(state["returns"]), **state["settings"])
        prepare_load(normalizer, state)()
        return normalizer
