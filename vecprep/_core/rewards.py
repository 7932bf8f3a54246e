"""The engine of `RewardNormalizer`: each env's running return, and the statistics of those."""

from functools import partial
from typing import Any

import numpy as np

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
from vecprep._arrays.rows import move_axis, with_axes
from vecprep._core.masks import check_reward_flags, check_samples, masked_like, unmasked
from vecprep._core.moments import MomentsCore, check_saved_shape, unwrap
from vecprep._ops import implementation_for
from vecprep._ops.binding import BoundStep, StepCache
from vecprep._ops.exposed import ExposedArray
from vecprep._ops.mirrored import MirroredArray
from vecprep._ops.normalization import Scaling
from vecprep._ops.scaler import ScalerState, pack_settings
from vecprep._ops.switches import Switch, send_switches
from vecprep._persistence.interrupts import Commit, run_atomically
from vecprep._persistence.saved import State, check_same_settings, check_saved_array
from vecprep._persistence.stateful import locked
from vecprep.pickles import Lock


class RewardCore:
    """See `RewardNormalizer` for the arguments.

    Attributes:
        step_lock: Held during a step. A wrapper uses it as its own, and so takes only one lock.
        is_wrapped: Whether a wrapper keeps its running returns here.
        episodes: That wrapper's tracker. Once it has seen a reset, a load keeps the returns.
    """

    def __init__(
        self, num_envs: int, *, shape: Any, gamma: float, clip: float | None, epsilon: float,
        per_env: bool, reset_on_done: bool, dtype: Any,
    ) -> None:  # fmt: skip
        self.num_envs = check_int("num_envs", num_envs, 1)
        self._scaling = Scaling(clip, epsilon, "var", False, dtype)
        self.per_env = check_bool("per_env", per_env)
        self._reset_on_done = check_bool("reset_on_done", reset_on_done)
        self.gamma = check_float("gamma", gamma, 0, 1)
        sizes = shape if isinstance(shape, (tuple, list)) else () if shape is None else (shape,)
        axes = tuple(check_int("each size in shape", size, 1) for size in sizes)
        self.fixed_shape = None if shape is None else axes
        self._env_axis = (self.num_envs,) if per_env else ()  # of the statistics
        self.scaler = ScalerState(
            stats=(moments := MomentsCore(self._env_axis + axes)),
            switch={"frozen": False},
            returns=ExposedArray(np.zeros((self.num_envs, *axes))),
            settings=MirroredArray(pack_settings(0, 0, 0, False, None)),
            dtype=check_choice("dtype", self._scaling.dtype, ("float32", "float64")),
            learner=Switch(self),
        )
        self.use(moments)
        self.step_lock, self.is_wrapped, self._steps = Lock(), False, StepCache()
        self.episodes: Any = None

    @property
    def lock(self) -> Lock:
        return self.moments.lock

    @property
    def frozen(self) -> bool:
        return self.scaler.switch["frozen"]

    def set_frozen(self, frozen: bool) -> None:
        self.scaler.switch["frozen"] = frozen
        send_switches()

    def new_learner(self, on: bool) -> Switch:
        """Return the switch of the one wrapper that keeps its running returns here."""
        self.scaler.learner = Switch(self, on)
        return self.scaler.learner

    def use(self, moments: MomentsCore) -> None:
        """Use these statistics, and bring the settings that kernels read up to date."""
        self.scaler.stats = self.moments = moments
        scaling = self._scaling
        settings = self.gamma, scaling.epsilon, scaling.limit, self._reset_on_done, moments.decay
        self.scaler.settings.assign(pack_settings(*settings))

    def set_gamma(self, gamma: float) -> None:
        gamma = check_float("gamma", gamma, 0, 1)
        with self.lock:
            run_atomically(partial(setattr, self, "gamma", gamma), partial(self.use, self.moments))

    def statistics(self) -> dict[str, MomentsCore]:
        return {"": self.moments}

    def returns(self) -> ExposedArray:
        """Return the running returns, reshaped first if the shared statistics have been."""
        if self.scaler.returns.shape[1:] != (axes := self._reward_shape()):
            self.scaler.returns = ExposedArray(np.zeros((self.num_envs, *axes)))
        return self.scaler.returns

    # Steps

    def step(self, given: Any, dones: Any, mask: Any, learn: bool = True) -> Array:
        with locked(self.moments.lock):
            steps = self._steps
            scaled = steps.last(given, dones, dones, mask, learn)
            if scaled or (scaled := steps.lookup(given, dones, dones, mask, learn)):
                return scaled[0]
            shape = self.check_rewards(unmasked("rewards", given)).shape
            rewards, mask, _ = check_samples("rewards", given, tuple(shape[1:]), mask)
            dones = check_numbers("dones", dones)  # since None would pass as no flags
            dones = check_reward_flags(check_flags, "dones", dones, rewards, 1)
            check_one_device({"rewards": rewards, "dones": dones})
            scaled = steps.bind(partial(self.bind, None), rewards, dones, dones, mask, learn)
            return masked_like(given, scaled[0])

    def check_rewards(self, rewards: Any) -> Array:
        """Require the rewards of one step."""
        rewards = check_numbers("rewards", rewards)
        if rewards.shape[:1] != (self.num_envs,) or not self._may_take(rewards.shape[1:]):
            shape = (self.num_envs, *self._reward_shape())
            raise ValueError(f"rewards must have shape {shape}, got {tuple(rewards.shape)}")
        return rewards

    def bind(self, needs_reset: MirroredArray | None, rewards: Array, *rest: Any) -> BoundStep:
        """Bind a step to checked arguments; see `Returns.bind`."""
        with locked(self.lock):
            self._set_shape(rewards.shape[1:])
        return implementation_for(rewards).returns.bind(self.scaler, needs_reset, rewards, *rest)

    def rollout(self, given: Any, dones: Any, firsts: Any, mask: Any, time_axis: int) -> Array:
        if dones is not None and firsts is not None:
            raise ValueError("pass either dones or firsts, not both")
        axis = check_choice("time_axis", check_int("time_axis", time_axis), (0, 1, -1, -2)) % 2
        rewards = unmasked("rewards", given)
        envs = rewards.shape[1 - axis] if rewards.ndim > 1 else None
        if envs != self.num_envs or not self._may_take(rewards.shape[2:]):
            leading = [self.num_envs, "time"] if axis else ["time", self.num_envs]
            expected = ", ".join(map(str, [*leading, *self._reward_shape()]))
            raise ValueError(f"rewards must have shape ({expected}), got {tuple(rewards.shape)}")
        if time_axis < 0 and rewards.ndim > 2:
            raise ValueError("with axes of agents or objectives, time_axis must be 0 or 1")
        flags = {
            "firsts": check_reward_flags(check_flags, "firsts", firsts, rewards, 2),
            "dones": check_reward_flags(check_flags, "dones", dones, rewards, 2),
            "mask": check_samples("rewards", given, tuple(rewards.shape[2:]), mask)[1],
        }
        check_one_device({"rewards": rewards, **flags})
        firsts, dones, mask = (None if x is None else move_axis(x, axis, 0) for x in flags.values())
        if not self._reset_on_done:
            firsts = dones = None
        steps, learn = move_axis(rewards, axis, 0), not self.frozen
        with locked(self.lock):
            self._set_shape(rewards.shape[2:])
            if len(steps):
                implementation_for(steps).returns.rollout(
                    self.scaler, steps, firsts, dones, mask, learn
                )
        scaled = implementation_for(steps).returns.scale(self.scaler, steps, False)
        return masked_like(given, move_axis(scaled, 0, axis))

    def reset(self, mask: Any) -> None:
        with locked(self.lock):
            returns = self.returns()
            flags = check_reward_flags(check_mask, "mask", mask, returns, 1)
            returns.clear(None if flags is None else with_axes(flags, len(returns.shape)))

    def scale(self, given: Any, *, inverse: bool) -> Array:
        rewards, shape = unmasked("rewards", given), self.moments.shape
        if shape and rewards.shape[-len(shape) :] != shape:
            scales = "env, with per_env" if self.per_env else "agent or objective"
            raise ValueError(
                f"rewards must end in shape {shape}, since there is a scale for each {scales}; "
                f"got shape {tuple(rewards.shape)}"
            )
        scaled = implementation_for(rewards).returns.scale(self.scaler, rewards, inverse)
        return masked_like(given, scaled)

    # Sharing

    def replace_statistics(self, given: Any) -> None:
        """Share vecprep's statistics from now on, or copy another library's."""
        with self.lock:
            if isinstance(unwrap(given), MomentsCore) and (axes := self._axes_in(given.shape)):
                self._set_shape(axes)
            moments, fill = self.moments.prepare_replace(given)
            run_atomically(partial(self.use, moments), fill)

    def _reward_shape(self) -> tuple[int, ...]:
        """Return the shape of one env's reward."""
        return self.moments.shape[len(self._env_axis) :]

    def _may_take(self, axes: tuple[int, ...]) -> bool:
        """Return whether a reward may have this shape. Before the first, any shape may fit."""
        if axes == (own := self._reward_shape()):
            return True
        is_open = not own and self.fixed_shape is None and 0 not in axes
        return is_open and self.moments.is_empty() and not self.returns().read().any()

    def _axes_in(self, shape: tuple[int, ...]) -> tuple[int, ...] | None:
        """Return a reward's shape under statistics of this shape, or None if those do not fit."""
        axes = shape[len(self._env_axis) :]
        return axes if shape == self._env_axis + axes and self._may_take(axes) else None

    def _set_shape(self, axes: tuple[int, ...]) -> None:
        if axes != self._reward_shape():
            self.moments.reshape(self._env_axis + tuple(axes))
        self.returns()

    # Saving

    def settings(self) -> dict[str, Any]:
        """Return the constructor's keyword arguments but `shape`."""
        return {
            "gamma": self.gamma,
            "clip": self._scaling.clip,
            "epsilon": self._scaling.epsilon,
            "per_env": self.per_env,
            "reset_on_done": self._reset_on_done,
            "dtype": self._scaling.dtype,
        }

    def get_state(self) -> State:
        return {
            "settings": self.settings(),
            "frozen": self.frozen,
            "returns": self.returns().read().copy(),
            "stats": self.moments.get_state(),
        }

    def prepare_load(self, state: State) -> Commit:
        own = self.settings()
        defining = {name: own[name] for name in ("clip", "epsilon", "per_env")}
        check_same_settings(state["settings"], defining)
        gamma = check_float("the saved gamma", state["settings"]["gamma"], 0, 1)
        frozen, envs = check_bool("frozen", state["frozen"]), len(state["returns"])
        stats = state["stats"]
        saved = MomentsCore(check_saved_shape(stats["shape"], stats))
        saved.prepare_load(stats)()
        axes = saved.shape[len(self._env_axis) :]
        returns = check_saved_array("returns", state["returns"], (envs, *axes), np.float64)
        if not np.isfinite(returns).all():
            raise ValueError("the saved returns are damaged: they are not finite")
        if self.per_env and envs != self.num_envs:
            raise ValueError(
                f"the state has a scale for each of {envs} envs, which cannot serve "
                f"{self.num_envs}: with per_env, load it with the same number of envs"
            )
        if not axes and self._reward_shape() and saved.is_empty():  # saved before the first step
            axes, envs, stats = self._reward_shape(), 0, MomentsCore(self.moments.shape).get_state()
        elif self._axes_in(saved.shape) is None:
            raise ValueError(
                f"the saved statistics have shape {saved.shape}, expected {self.moments.shape}"
            )

        def commit() -> None:
            self._set_shape(axes)
            self.moments.prepare_load(stats)()
            self.set_gamma(gamma)
            self.set_frozen(self.frozen or frozen)
            running = self.returns()
            if not (self.episodes and self.episodes.was_reset):
                running.assign(returns if envs == self.num_envs else np.zeros(running.shape))

        return commit
