"""Scaling rewards by the spread of time-reversed returns."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numba.core.errors import NumbaError

from vecprep._batch.backend import (
    Array,
    same_kind,
    takes_device_path,
    to_numpy,
    to_tensor,
)
from vecprep._batch.checks import (
    check_bool,
    check_choice,
    check_flags,
    check_float,
    check_int,
    check_mask,
    check_numbers,
)
from vecprep._batch.resident import Resident
from vecprep._batch.stateful import (
    Commit,
    State,
    Stateful,
    check_same_settings,
    check_saved_array,
    get_state,
    prepare_load,
    reporting_damage,
)
from vecprep.stats import _host, _return_kernels, _returns
from vecprep.stats._entry import cast
from vecprep.stats._moments import LARGEST, SKIPPED, VAR
from vecprep.stats._scaling import Scaling
from vecprep.stats.running import RunningMeanStd

_empty, _step_kernel = np.empty, _return_kernels.step  # a step is short enough for lookups to show
_UNREADABLE = (NumbaError, NotImplementedError)  # a dtype such as float16 or object


@dataclass
class _Switch:
    """Shared by the normalisers that share statistics."""

    frozen: bool = False


class RewardNormalizer(Stateful):
    """Scales rewards so that returns have a variance near 1.

    Future returns are unknown, so the scale comes from time-reversed ones:

        R   = gamma * R + reward        (in each env; the statistics take R)
        out = clip(reward / sqrt(var(R) + epsilon), -clip, clip)

    The mean is never subtracted, since that would change which policy is best. While the variance
    is at most `epsilon`, rewards are only clipped. A NaN or inf reward adds nothing to `R` and
    counts in `stats.skipped`.

    Args:
        num_envs: The number of envs.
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
        gamma: float = 0.99,
        clip: float | None = 10.0,
        epsilon: float = 1e-8,
        per_env: bool = False,
        reset_on_done: bool = True,
        dtype: Any = None,
    ) -> None:
        self._num_envs = check_int("num_envs", num_envs, 1)
        self._scaling = Scaling(clip, epsilon, "var", False, dtype)
        self._dtype = np.dtype(check_choice("dtype", self._scaling.dtype, ("float32", "float64")))
        self._per_env = check_bool("per_env", per_env)
        self._reset_on_done = check_bool("reset_on_done", reset_on_done)
        self._stats = RunningMeanStd(self._num_envs if per_env else ())
        self._returns = Resident(np.zeros(self._num_envs))
        self._switch = _Switch()
        self._wrapped = False  # whether a wrapper already keeps its running returns here
        self.gamma = gamma

    @property
    def gamma(self) -> float:
        """The discount; it may be set between steps."""
        return self._gamma

    @gamma.setter
    def gamma(self, value: float) -> None:
        self._gamma = check_float("gamma", value, 0, 1)
        fixed = self._gamma, self._scaling.epsilon, self._scaling.limit, self._reset_on_done
        self._packed = [  # by 2 * learns + idles
            _return_kernels.pack_settings(*fixed, learns, idles)
            for learns in (False, True)
            for idles in (False, True)
        ]

    @property
    def stats(self) -> RunningMeanStd:
        """The statistics of the time-reversed returns."""
        return self._stats

    @property
    def returns(self) -> np.ndarray:
        """A copy of each env's running return."""
        return self._returns.read().copy()

    @property
    def frozen(self) -> bool:
        """Whether `freeze()` has stopped learning."""
        return self._switch.frozen

    def __call__(self, rewards: Array, dones: Array, mask: Array | None = None) -> Array:
        """Learn from one step and scale its rewards.

        Args:
            rewards: One for each env.
            dones: True where this step ends an episode, by termination or truncation.
            mask: False where this step is no transition, as after an end under NEXT_STEP.
        """
        shape = (self._num_envs,)
        rewards = self._check_rewards(rewards, shape)
        dones = check_flags("dones", dones, shape)
        mask = None if mask is None else check_mask("mask", mask, shape)
        return self._step(rewards, dones, mask, not self._switch.frozen)

    def rollout(
        self,
        rewards: Array,
        dones: Array | None = None,
        *,
        firsts: Array | None = None,
        mask: Array | None = None,
        time_axis: int = 0,
    ) -> Array:
        """Learn from a whole rollout in one update, and scale all of it by the result.

        Args:
            rewards: `[time, env]`, or `[env, time]` with `time_axis=1`.
            dones: True where a step ends an episode. With neither this nor `firsts`, none ends.
            firsts: Instead of `dones`: True where a step begins an episode.
            mask: False where a step is no transition.
            time_axis: The axis of time.
        """
        if dones is not None and firsts is not None:
            raise ValueError("pass either dones or firsts, not both")
        axis = check_choice("time_axis", check_int("time_axis", time_axis), (0, 1, -1, -2)) % 2
        rewards = check_numbers("rewards", rewards)
        if rewards.ndim != 2 or rewards.shape[1 - axis] != self._num_envs:
            expected = f"({self._num_envs}, time)" if axis else f"(time, {self._num_envs})"
            raise ValueError(f"rewards must have shape {expected}, got {tuple(rewards.shape)}")
        flags = [
            None if value is None else _returns.time_first(check(name, value, rewards.shape), axis)
            for name, value, check in [
                ("firsts", firsts, check_flags),
                ("dones", dones, check_flags),
                ("mask", mask, check_mask),
            ]
        ]
        steps = _returns.time_first(rewards, axis)
        if len(steps):
            self._advance(steps, flags[0], flags[1], flags[2], not self._switch.frozen)
        return _returns.time_first(self._scale(steps, inverse=False), axis)

    def reset(self, mask: Array | None = None) -> None:
        """Restart the running returns, of all envs or where `mask` is True. Statistics stay."""
        self._returns.clear(None if mask is None else check_mask("mask", mask, (self._num_envs,)))

    def normalize(self, rewards: Array) -> Array:
        """Scale rewards of any shape without learning; with `per_env` the last axis is the env."""
        return self._scale(self._check_rewards(rewards, None), inverse=False)

    def denormalize(self, rewards: Array) -> Array:
        """Turn scaled rewards back, with no clipping."""
        return self._scale(self._check_rewards(rewards, None), inverse=True)

    def freeze(self) -> None:
        """Stop learning. The running returns go on, ready for `unfreeze`."""
        self._switch.frozen = True

    def unfreeze(self) -> None:
        """Learn again."""
        self._switch.frozen = False

    def _claim(self, num_envs: int) -> "RewardNormalizer":
        """Give a wrapper this normaliser or, if its returns are taken, one with its statistics."""
        if not self._wrapped and num_envs == self._num_envs:
            self._wrapped = True
            return self
        if self._per_env and num_envs != self._num_envs:
            raise ValueError(
                f"the normalizer has a scale for each of {self._num_envs} envs, "
                f"which cannot serve {num_envs}"
            )
        sibling = RewardNormalizer(num_envs, **self._settings())
        sibling._stats, sibling._switch, sibling._wrapped = self._stats, self._switch, True
        return sibling

    def _check_rewards(self, rewards: Any, shape: tuple[int, ...] | None) -> Array:
        rewards = check_numbers("rewards", rewards)
        if shape is not None and rewards.shape != shape:
            raise ValueError(f"rewards must have shape {shape}, got {tuple(rewards.shape)}")
        if self._per_env and rewards.shape[-1:] != (self._num_envs,):
            raise ValueError(
                f"with per_env, the last axis of rewards must have the {self._num_envs} envs, "
                f"got shape {tuple(rewards.shape)}"
            )
        return rewards

    def _step(self, rewards: Array, dones: Array, real: Array | None, learn: bool) -> Array:
        """Take one checked step."""
        if not (self._per_env or takes_device_path(rewards)):
            ends = np.ascontiguousarray(to_numpy(dones))
            idle = np.zeros(self._num_envs, np.bool_) if real is None else ~to_numpy(real)
            fused = self._fused(_returns.as_floats(rewards), ends, ends, idle, learn, False)
            if fused is not None:
                return same_kind(fused[0], rewards)
        self._advance(rewards[None], None, dones[None], None if real is None else real[None], learn)
        return self._scale(rewards, inverse=False)

    def _fused(
        self, rewards: Any, ends: Any, cuts: Any, idle: Any, learn: bool, idles: bool
    ) -> tuple[np.ndarray, np.ndarray] | None:
        """Take a step of three unchecked arrays in one kernel, or give None if they do not suit it.

        The result is the scaled rewards and a copy of the raw ones. With `idles`, `idle` becomes
        the envs that ended, whose next step is their reset.
        """
        stats, envs = self._stats, self._num_envs
        if self._per_env or stats._decay is not None:
            return None
        table, returns = stats._table.writable, self._returns.writable
        if table is None or returns is None:
            table = stats._table.write() if learn else stats._table.read()
            returns = self._returns.write()
        out, raw = _empty(envs, self._dtype), _empty(envs, rewards.dtype)
        settings = self._packed[(2 if learn else 0) + (1 if idles else 0)]
        try:
            if _step_kernel(rewards, ends, cuts, idle, returns, table, out, raw, settings):
                return out, raw
        except _UNREADABLE:
            pass
        return None

    def _advance(self, rewards: Array, firsts: Any, dones: Any, real: Any, learn: bool) -> None:
        """Run the returns through checked `[time, env]` steps, and learn from them."""
        if not self._reset_on_done:
            firsts = dones = None
        stats, features = self._stats, self._stats._features
        if takes_device_path(rewards):
            from vecprep.stats import _device

            rewards, running = rewards.detach(), self._returns.on(rewards.device, write=True)
            sums, last = _returns.on_device(rewards, firsts, dones, real, self._gamma, running)
            running.copy_(last.to(running.device))
            if learn:
                sums = sums.masked_fill(~_device.is_usable(rewards), math.nan)
                flags = None if real is None else to_tensor(real, sums.device).reshape(-1, features)
                stats._absorb_on_device(
                    _device.measure([(sums.reshape(-1, 1, features, 1), flags)])
                )
            return
        values = _returns.as_floats(rewards)
        sums = _returns.on_host(values, firsts, dones, real, self._gamma, self._returns.write())
        if learn:
            flags = np.ones(sums.shape, np.bool_) if real is None else to_numpy(real)
            sums[~(flags & (np.abs(values) <= np.float64(LARGEST)))] = np.nan
            flags = flags.reshape(-1, features)
            rows = flags.sum(1) > 0
            moments = _host.measure([(sums.reshape(-1, features), rows)], features, features, 1)
            if moments is not None:
                moments[SKIPPED, :features] -= (~flags[rows]).sum(0)  # idle, not skipped
                stats._absorb(moments)

    def _scale(self, rewards: Array, *, inverse: bool) -> Array:
        scaling = self._scaling
        if takes_device_path(rewards):
            var = self._stats._table.on(rewards.device)[VAR, :-1].reshape(self._stats.shape)
            scaled = _returns.scale_on_device(rewards, var, scaling.epsilon, scaling.clip, inverse)
            return cast(scaled, scaling.dtype)
        out = np.empty(rewards.shape, self._dtype)
        if out.size:
            width = rewards.shape[-1] if rewards.ndim and rewards.shape[-1] > 1 else out.size
            width = self._num_envs if self._per_env else width
            values, limit = _returns.as_floats(rewards), math.inf if inverse else scaling.limit
            _return_kernels.scale(
                values.reshape(-1, width),
                out.reshape(-1, width),
                self._stats._table.read(),
                scaling.epsilon,
                limit,
                inverse,
            )
        return same_kind(out, rewards)

    def statistics(self) -> dict[str, RunningMeanStd]:
        """Internal: give the statistics by path."""
        return {"": self._stats}

    def settings(self) -> dict[str, Any]:
        """Internal: give the constructor's keyword arguments."""
        return self._settings()

    def _settings(self) -> dict[str, Any]:
        """Give the constructor's keyword arguments."""
        return {
            "gamma": self._gamma,
            "clip": self._scaling.clip,
            "epsilon": self._scaling.epsilon,
            "per_env": self._per_env,
            "reset_on_done": self._reset_on_done,
            "dtype": self._scaling.dtype,
        }

    def _get_state(self) -> State:
        return {
            "settings": self._settings(),
            "frozen": self._switch.frozen,
            "returns": self._returns.read(),
            "stats": get_state(self._stats),
        }

    def _prepare_load(self, state: State) -> Commit:
        own = self._settings()
        defining = {name: own[name] for name in ("clip", "epsilon", "per_env")}
        check_same_settings(state["settings"], defining)
        gamma = check_float("the saved gamma", state["settings"]["gamma"], 0, 1)
        frozen, envs = check_bool("frozen", state["frozen"]), len(state["returns"])
        returns = check_saved_array("returns", state["returns"], (envs,), np.float64)
        if not np.isfinite(returns).all():
            raise ValueError("the saved returns are damaged: they are not finite")
        if self._per_env and envs != self._num_envs:
            raise ValueError(
                f"the state has a scale for each of {envs} envs, which cannot serve "
                f"{self._num_envs}: with per_env, load it with the same number of envs"
            )
        load_stats = prepare_load(self._stats, state["stats"])

        def commit() -> None:
            load_stats()
            self.gamma, self._switch.frozen = gamma, self._switch.frozen or frozen
            same = envs == self._num_envs
            self._returns.assign(returns if same else np.zeros(self._num_envs))

        return commit

    @classmethod
    def from_state(cls, state: State) -> "RewardNormalizer":
        """Internal: build a normaliser from a saved state."""
        with reporting_damage("the state of the RewardNormalizer"):
            normalizer = cls(len(state["returns"]), **state["settings"])
        prepare_load(normalizer, state)()
        return normalizer

    _statistics, _from_state = statistics, from_state
