"""Scaling rewards by the spread of time-reversed returns."""

from types import SimpleNamespace
from typing import Any, Self, TypedDict, overload

import numpy as np
from numpy.typing import NDArray

from vecprep._batch.backend import Array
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
from vecprep._batch.types import ArrayLike, ArrayT, DType, Numbers
from vecprep._ops import implementation_for
from vecprep._ops.scaler import BoundStep, Scaler, unbound
from vecprep.pickles import Pickled, keep_loadable
from vecprep.stats._returns import move_axis
from vecprep.stats._scaling import Scaling
from vecprep.stats.running import RunningMeanStd

_Listed = Numbers | tuple[Any, ...]
_Flags = ArrayLike | None


class RewardOptions(TypedDict, total=False):
    """The options of `RewardNormalizer` that `NormalizeReward` passes on."""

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
        dtype: DType | None = None,
    ) -> None:
        self._num_envs = check_int("num_envs", num_envs, 1)
        self._scaling = Scaling(clip, epsilon, "var", False, dtype)
        self._per_env = check_bool("per_env", per_env)
        self._reset_on_done = check_bool("reset_on_done", reset_on_done)
        self._scaler = Scaler(
            stats=RunningMeanStd(self._num_envs if per_env else ()),
            switch=SimpleNamespace(frozen=False),
            returns=Resident(np.zeros(self._num_envs)),
            settings=Resident(np.zeros(4)),
            dtype=check_choice("dtype", self._scaling.dtype, ("float32", "float64")),
        )
        self._bound: BoundStep = unbound
        self._wrapped = False  # whether a wrapper already keeps its running returns here
        self.gamma = gamma

    @property
    def gamma(self) -> float:
        """The discount; it may be set between steps."""
        return self._gamma

    @gamma.setter
    def gamma(self, value: float) -> None:
        self._gamma, scaling = check_float("gamma", value, 0, 1), self._scaling
        settings = [self._gamma, scaling.epsilon, scaling.limit, self._reset_on_done]
        self._scaler.settings.assign(np.array(settings))

    @property
    def stats(self) -> RunningMeanStd:
        """The statistics of the time-reversed returns."""
        return self._scaler.stats

    @property
    def returns(self) -> NDArray[np.float64]:
        """A copy of each env's running return."""
        return self._scaler.returns.read().copy()

    @property
    def frozen(self) -> bool:
        """Whether `freeze()` has stopped learning."""
        return self._scaler.switch.frozen

    @overload
    def __call__(self, rewards: ArrayT, dones: ArrayLike, mask: _Flags = ...) -> ArrayT: ...
    @overload
    def __call__(self, rewards: _Listed, dones: ArrayLike, mask: _Flags = ...) -> NDArray[Any]: ...
    def __call__(self, rewards: Any, dones: Any, mask: Any = None) -> Any:
        """Learn from one step and scale its rewards.

        Args:
            rewards: One for each env.
            dones: True where this step ends an episode, by termination or truncation.
            mask: False where this step is no transition, as after an end under NEXT_STEP.
        """
        rewards = self.check_step(rewards)
        dones = check_flags("dones", dones, rewards.shape)
        mask = None if mask is None else check_mask("mask", mask, rewards.shape)
        if (stepped := self._bound(rewards, dones, dones, mask, True)) is None:
            self._bound = self.bind_step(rewards, None)
            stepped = self._bound(rewards, dones, dones, mask, True)
        return stepped[0] if stepped else self.take_step(rewards, dones, mask, True)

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
        firsts, dones, mask = (
            None if value is None else move_axis(check(name, value, rewards.shape), axis, 0)
            for name, value, check in [
                ("firsts", firsts, check_flags),
                ("dones", dones, check_flags),
                ("mask", mask, check_mask),
            ]
        )
        return move_axis(self._run(move_axis(rewards, axis, 0), firsts, dones, mask, True), 0, axis)

    def reset(self, mask: _Flags = None) -> None:
        """Restart the running returns, of all envs or where `mask` is True. Statistics stay."""
        flags = None if mask is None else check_mask("mask", mask, (self._num_envs,))
        self._scaler.returns.clear(flags)

    @overload
    def normalize(self, rewards: ArrayT) -> ArrayT: ...
    @overload
    def normalize(self, rewards: _Listed) -> NDArray[Any]: ...
    def normalize(self, rewards: Any) -> Any:
        """Scale rewards of any shape without learning; with `per_env` the last axis is the env."""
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
        self._scaler.switch.frozen = True

    def unfreeze(self) -> None:
        """Learn again."""
        self._scaler.switch.frozen = False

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
        sibling = RewardNormalizer(num_envs, **self.settings())
        sibling._fill((self.stats, self._scaler.switch, sibling.returns, True))
        return sibling

    def replace_stats(self, given: Any) -> None:
        """Internal: share vecprep's statistics from now on, or copy another library's."""
        self._scaler.stats, fill = self.stats.replaced_by(given)
        fill()

    def check_step(self, rewards: Any) -> Array:
        """Internal: require the rewards of one step."""
        rewards, shape = check_numbers("rewards", rewards), (self._num_envs,)
        if rewards.shape != shape:
            raise ValueError(f"rewards must have shape {shape}, got {tuple(rewards.shape)}")
        return rewards

    def bind_step(self, rewards: Array, idle: Resident | None) -> BoundStep:
        """Internal: give the quick step for rewards like these checked ones."""
        return implementation_for(rewards).returns.bind_step(self._scaler, rewards, idle)

    def take_step(self, rewards: Array, dones: Array, real: Array | None, learn: bool) -> Array:
        """Internal: take any checked step, as a rollout of one."""
        real = None if real is None else real[None]
        return self._run(rewards[None], None, dones[None], real, learn)[0]

    def _run(self, rewards: Array, firsts: Any, dones: Any, real: Any, learn: bool) -> Array:
        """Advance the returns through checked `[time, env]`, learn in one update, and scale."""
        operations = implementation_for(rewards).returns
        if not self._reset_on_done:
            firsts = dones = None
        if len(rewards):
            returns = operations.advance(self._scaler, rewards, firsts, dones, real)
            if learn and not self.frozen:
                self.stats.update(returns, real)
        return operations.scale(self._scaler, rewards, False)

    def _scale(self, rewards: Any, *, inverse: bool) -> Array:
        rewards = check_numbers("rewards", rewards)
        if self._per_env and rewards.shape[-1:] != (self._num_envs,):
            raise ValueError(
                f"with per_env, the last axis of rewards must have the {self._num_envs} envs, "
                f"got shape {tuple(rewards.shape)}"
            )
        return implementation_for(rewards).returns.scale(self._scaler, rewards, inverse)

    def statistics(self) -> dict[str, RunningMeanStd]:
        """Internal: give the statistics by path."""
        return {"": self.stats}

    def settings(self) -> dict[str, Any]:
        """Internal: give the constructor's keyword arguments."""
        return {
            "gamma": self._gamma,
            "clip": self._scaling.clip,
            "epsilon": self._scaling.epsilon,
            "per_env": self._per_env,
            "reset_on_done": self._reset_on_done,
            "dtype": self._scaling.dtype,
        }

    def _settings(self) -> dict[str, Any]:
        return {"num_envs": self._num_envs, **self.settings()}

    def _contents(self) -> Any:
        return self.stats, self._scaler.switch, self.returns, self._wrapped

    def _fill(self, contents: Any) -> None:
        self._scaler.stats, self._scaler.switch, returns, self._wrapped = contents
        self._scaler.returns.assign(returns)

    def _upgrade(self, attributes: dict[str, Any]) -> tuple[dict[str, Any], Any]:
        del attributes["_dtype"], attributes["_packed"]
        scaling, pop = attributes.pop("_scaling"), attributes.pop
        own = {name: pop(f"_{name}") for name in ("num_envs", "gamma", "per_env", "reset_on_done")}
        own |= {"clip": scaling.clip, "epsilon": scaling.epsilon, "dtype": scaling.dtype}
        return own, (pop("_stats"), pop("_switch"), pop("_returns").read(), pop("_wrapped"))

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
        returns = check_saved_array("returns", state["returns"], (envs,), np.float64)
        if not np.isfinite(returns).all():
            raise ValueError("the saved returns are damaged: they are not finite")
        if self._per_env and envs != self._num_envs:
            raise ValueError(
                f"the state has a scale for each of {envs} envs, which cannot serve "
                f"{self._num_envs}: with per_env, load it with the same number of envs"
            )
        load_stats = prepare_load(self.stats, state["stats"])

        def commit() -> None:
            load_stats()
            self.gamma, self._scaler.switch.frozen = gamma, self.frozen or frozen
            same = envs == self._num_envs
            self._scaler.returns.assign(returns if same else np.zeros(self._num_envs))

        return commit

    @classmethod
    def from_state(cls, state: State) -> Self:
        """Internal: build a normaliser from a saved state."""
        with reporting_damage("the state of the RewardNormalizer"):
            normalizer = cls(len(state["returns"]), **state["settings"])
        prepare_load(normalizer, state)()
        return normalizer


keep_loadable(__name__, _Switch=SimpleNamespace)
