"""One rollout of an on-policy learner: its steps, their advantages, and minibatches of them."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, Generic, overload

import numpy as np
from numpy.typing import NDArray

from vecprep._arrays.backend import Array, Batch, to_kind, to_numpy
from vecprep._arrays.checks import check_flags, check_float, check_int, check_mask, check_numbers
from vecprep._arrays.rows import with_axes
from vecprep._arrays.types import AnyBatch, ArrayLike, Device, Tensor, TorchDevice
from vecprep._ops import host, implementation_for
from vecprep._ops.ring import unfit_rewards
from vecprep._persistence.interrupts import Commit, all_of
from vecprep._persistence.saved import State, check_same_settings, check_saved_array
from vecprep._persistence.stateful import locked
from vecprep.replay._base import Buffer
from vecprep.replay._draws import Draws, check_saved_count
from vecprep.replay._estimates import ESTIMATES, UNTOLD, Finished, estimate
from vecprep.replay._samples import KindT
from vecprep.replay._storage.column import Spec, check_device
from vecprep.replay._storage.memory import is_host
from vecprep.replay._storage.slots import Slots, check_extras, shuffled
from vecprep.replay._storage.store import Schema

_DEALT = ("obs", "action")
_FLAGS = ("terminated", "truncated", "mask")
_NAMES = (*_DEALT, "next_obs", "reward", "first", *_FLAGS)
_FIRST = Schema(None, {"": Spec((), "int8")})


class RolloutBuffer(Buffer, Generic[KindT]):
    """The steps of one rollout, and minibatches of its transitions with their advantages.

    Wrap the envs in `RecordTransitions`, outermost, and step them until the buffer is `full`. Time
    limits and reset steps are then right under every autoreset mode.

    Args:
        num_envs: How many envs each `add` brings.
        steps: How many steps fill the buffer, reset steps included.
        device: None stores and returns arrays; a torch device, tensors there.
        seed: Repeats the order of the minibatches.

    Examples:
        >>> import gymnasium as gym
        >>> from vecprep.wrappers import RecordTransitions
        >>> rollout = RolloutBuffer(num_envs=2, steps=4)
        >>> envs = RecordTransitions(gym.make_vec("CartPole-v1", num_envs=2), rollout)
        >>> _ = envs.reset(seed=0)
        >>> while not rollout.full:
        ...     _ = envs.step(envs.action_space.sample())
        >>> rollout.finish(lambda obs: np.zeros(len(obs)), gamma=0.5, lambda_=1.0)
        >>> rollout.returns[:, 0].tolist()
        [1.875, 1.75, 1.5, 1.0]
        >>> [batch["obs"].shape for batch in rollout.minibatches(2)]
        [(4, 4), (4, 4)]
        >>> rollout.clear()
    """

    holds_raw_data = False

    @overload
    def __init__(
        self: "RolloutBuffer[NDArray[Any]]", num_envs: int, steps: int, *, device: None = None,
        seed: int | None = None,
    ) -> None: ...  # fmt: skip
    @overload
    def __init__(
        self: "RolloutBuffer[Tensor]", num_envs: int, steps: int, *, device: Device,
        seed: int | None = None,
    ) -> None: ...  # fmt: skip
    def __init__(
        self, num_envs: int, steps: int, *, device: Device | None = None, seed: int | None = None
    ) -> None:
        self._shape = check_int("steps", steps, 1), check_int("num_envs", num_envs, 1)
        self._device, self._draws = check_device(device), Draws(seed)
        place = None if is_host(self._device) else self._device
        self._all = to_kind(np.ones(num_envs, np.bool_), place)
        self._untold = to_kind(np.full(num_envs, UNTOLD, np.int8), place)
        self._slots: Slots | None = None
        self._finished: Finished | None = None
        self._held = 0

    @property
    def num_envs(self) -> int:
        """How many envs each `add` brings."""
        return self._shape[1]

    @property
    def steps(self) -> int:
        """How many steps fill the buffer."""
        return self._shape[0]

    @property
    def device(self) -> TorchDevice | None:
        """The torch device of all that the buffer gives, or None for NumPy."""
        return self._device

    @property
    def full(self) -> bool:
        """Whether it holds `steps` steps, so that `clear` must come before the next."""
        return self._held == self._shape[0]

    @property
    def obs(self) -> Any:
        """A view of what the actions were chosen on, [time, env, ...]."""
        return self._view("obs")

    @property
    def action(self) -> Any:
        """A view of the actions, [time, env, ...]."""
        return self._view("action")

    @property
    def mask(self) -> KindT:
        """A view of which steps are transitions, [time, env]."""
        return self._view("mask")

    @property
    def advantages(self) -> KindT:
        """What `finish` estimated, [time, env, ...], and 0 where `mask` is False."""
        return self._results("advantages").estimates["advantage"]

    @property
    def returns(self) -> KindT:
        """The advantages plus the values, [time, env, ...], and 0 where `mask` is False."""
        return self._results("returns").estimates["return"]

    def _filled_slots(self, wanted: str) -> Slots:
        if self._slots is None or not (self._held or wanted in _NAMES):  # a view may be empty
            raise ValueError(f"the rollout is empty: add steps before asking for {wanted}")
        return self._slots

    def _view(self, name: str) -> Any:
        return self._filled_slots(name).view(name, self._held)

    def _results(self, wanted: str) -> Finished:
        if self._finished is None:
            raise ValueError(f"call finish(critic) after the last step, before asking for {wanted}")
        return self._finished

    def check_room(self) -> None:
        """Internal: raise if the buffer is full. `RecordTransitions` asks before the envs move."""
        if self._held == self._shape[0]:
            raise ValueError(
                f"the rollout is full with {self._held} steps: call finish(critic), learn from "
                "minibatches(), and call clear() before the next step"
            )

    def add(
        self,
        obs: AnyBatch,
        action: AnyBatch,
        reward: ArrayLike,
        next_obs: AnyBatch,
        terminated: ArrayLike,
        truncated: ArrayLike,
        *,
        mask: ArrayLike | None = None,
        first: ArrayLike | None = None,
    ) -> None:
        """Store a copy of one step of every env. A refused step stores nothing.

        Args:
            obs: What the actions were chosen on, [env, ...], nested or not.
            action: [env, ...], nested or not.
            reward: [env], or with axes for agents or objectives; finite.
            next_obs: What followed: at an episode's end the final observation, not the reset one.
            terminated: [env], or with more of the axes of `reward`.
            truncated: Likewise.
            mask: [env]; False where the step is no transition. All of such a row is ignored.
            first: [env]; True where `obs` comes from an outside reset, and False where it is the
                previous `next_obs`. Without it, the two are compared bit by bit.
        """
        self.check_room()
        envs, rewards = self._shape[1:], check_numbers("reward", reward)
        if rewards.shape[:1] != envs:
            raise ValueError(f"reward must have shape ({envs[0]}, ...), got {tuple(rewards.shape)}")
        real = None if mask is None else check_mask("mask", mask, envs)
        if implementation_for(rewards, real) is host:  # free to read
            rewards = _finite_rewards(to_numpy(rewards), real)
        step = {
            "obs": obs,
            "action": action,
            "next_obs": next_obs,
            "reward": rewards,
            "terminated": _check_ends("terminated", terminated, rewards.shape),
            "truncated": _check_ends("truncated", truncated, rewards.shape),
            "mask": self._all if real is None else real,
            "first": self._untold if first is None else check_mask("first", first, envs),
        }
        slots = self._slots or self._allocate(step)
        writes = slots.check(step, exact=("obs", "next_obs"))
        with locked(self._lock):
            slots.write(self._held, writes)
            self._slots, self._held, self._finished = slots, self._held + 1, None

    def _allocate(self, step: dict[str, Batch]) -> Slots:
        schemas = {n: Schema.of(n, x, self._shape[1:], self._device) for n, x in step.items()}
        schemas["next_obs"] = schemas["obs"]
        schemas["reward"] = Schema(None, {"": Spec(tuple(step["reward"].shape[1:]), "float32")})
        schemas["first"] = _FIRST
        what = f"a rollout of {self.steps:,} steps in {self.num_envs:,} envs"
        return Slots.empty(schemas, self._shape, self._device, what, "lower steps")

    def end_episodes(self, mask: Array, *, truncated: bool) -> None:
        """Internal: take note that these envs' episodes are over."""
        if self._held:  # to the advantages, any cut is a truncation
            newest, ended = self._view("truncated")[-1], to_kind(mask, self._device)
            with locked(self._lock):
                newest |= with_axes(ended, newest.ndim)

    def finish(
        self, critic: Callable[[Any], ArrayLike], *, gamma: float = 0.99, lambda_: float = 0.95
    ) -> None:
        """Estimate the advantages and returns of the steps held, as `gae` does.

        Args:
            critic: From a batch of observations to their values, in units of return: [batch], and
                then any further axes that rewards have. It is called without gradients, on large
                batches: once for each transition, and once more where a sum is cut short.
            gamma: The discount.
            lambda_: 0 gives one-step errors, and 1 whole returns less the values.
        """
        gamma, lambda_ = check_float("gamma", gamma, 0, 1), check_float("lambda_", lambda_, 0, 1)
        if not callable(critic):
            raise TypeError(
                f"critic must be a function of a batch of observations, got {type(critic).__name__}"
                "; with values at hand, use vecprep.gae"
            )
        finished, mask = estimate(
            self._filled_slots("finish()"), self._held, critic, gamma, lambda_
        )
        held_mask = self._view("mask")
        with locked(self._lock):
            held_mask[...], self._finished = mask, finished

    def minibatches(
        self, count: int, *, extras: Mapping[str, AnyBatch] | None = None
    ) -> Iterator[dict[str, Any]]:
        """Go once through the transitions, in a new random order.

        Args:
            count: How many minibatches. Their sizes differ by 1 at most, and none is empty.
            extras: More arrays by name, [time, env, ...], such as the old log-probabilities.

        Returns:
            Dicts of `obs`, `action`, `value`, `advantage`, `return` and the extras, each a copy
            shaped [sample, ...].
        """
        count, finished = check_int("count", count, 1), self._results("minibatches")
        if count > self.steps * self.num_envs:
            raise ValueError(
                f"{self.steps} steps in {self.num_envs} envs cannot fill {count} minibatches: "
                "count is their number, not their size"
            )

        def check_current() -> None:
            if self._finished is not finished:
                raise ValueError("the rollout has changed since minibatches() was called")

        carried = {**finished.estimates, **check_extras(extras, (*_DEALT, *ESTIMATES))}
        deal = self._filled_slots("minibatches").dealer(_DEALT, carried, self._held, check_current)
        with locked(self._lock):
            order = shuffled(finished.real, self._draws)
        size, larger = divmod(len(order), count)
        return deal(order, [size + (i < larger) for i in range(min(count, len(order)))])

    def clear(self) -> None:
        """Make room for the next rollout, whose steps will overwrite the views of this one."""
        with locked(self._lock):
            self._held, self._finished = 0, None

    def _get_state(self) -> State:
        return {
            "num_envs": self.num_envs,
            "steps": self.steps,
            "draw": self._draws.position,
            "held": self._held,
            "stores": self._slots.get_state(self._held) if self._slots else {},
            "estimates": self._finished
            and {name: to_numpy(x) for name, x in self._finished.estimates.items()},
            "real": self._finished and self._finished.real,
        }

    def _prepare_load(self, state: State) -> Commit:
        check_same_settings(state, {"num_envs": self.num_envs, "steps": self.steps})
        held = check_saved_count("number of steps", state["held"], self.steps)
        draw, slots, finished = check_saved_count("draw", state["draw"]), None, None
        fill = all_of()
        if held or state["stores"]:
            slots, fill = Slots.prepare_load(
                state["stores"], _NAMES, self._shape, held, self._device, self._slots
            )
            reward_axes = _check_saved_schemas({n: x.schema for n, x in slots.stores.items()})
        if held and state["estimates"] is not None:
            real = check_saved_array("rows", state["real"], (len(state["real"]),), np.int64)
            if ((real < 0) | (real >= held * self.num_envs)).any():
                raise ValueError("the saved rows of the transitions are damaged")
            shape, saved = (held, self.num_envs, *reward_axes), state["estimates"]
            arrays = {n: check_saved_array(n, saved[n], shape, np.float32) for n in ESTIMATES}
            estimates = {name: to_kind(x.copy(), self._device) for name, x in arrays.items()}
            finished = Finished(real.copy(), estimates)

        def commit() -> None:
            self._held, self._finished = 0, None  # should the file fail halfway
            fill()
            self._slots, self._held, self._finished = slots, held, finished
            self._draws.position = draw

        return commit

    def _settings(self) -> dict[str, Any]:
        return {**super()._settings(), "num_envs": self.num_envs, "steps": self.steps}


def _finite_rewards(rewards: np.ndarray, mask: Array | None) -> np.ndarray:
    """Give rewards as float32, in which those of transitions must be finite."""
    if np.count_nonzero(unfit := unfit_rewards(rewards)):
        bad = unfit if mask is None else unfit & with_axes(to_numpy(mask), unfit.ndim)
        if bad.any():
            raise ValueError(
                f"reward must be finite in float32, got {rewards[bad][0]} for env "
                f"{bad.nonzero()[0][0]}; nothing was stored"
            )
        rewards = np.where(unfit, 0, rewards)
    return rewards.astype(np.float32, copy=False)


def _check_ends(name: str, flags: Any, reward_shape: tuple[int, ...]) -> Array:
    if type(flags) is not np.ndarray:
        flags = check_numbers(name, flags)
    return check_flags(name, flags, reward_shape[: max(flags.ndim, 1)])


def _check_saved_schemas(schemas: dict[str, Schema]) -> tuple[int, ...]:
    """Require what `add` would have allocated, and give the rewards' further axes."""
    axes, dtype = schemas["reward"].specs[""]
    fits = dtype == "float32" and schemas["obs"].specs == schemas["next_obs"].specs
    fits &= schemas["first"] == _FIRST
    for name in _FLAGS:
        shape, dtype = schemas[name].specs[""]
        fits &= dtype == "bool" and shape == (axes[: len(shape)] if name in _FLAGS[:2] else ())
    if not fits:
        raise ValueError("the saved rollout is damaged: its arrays do not fit together")
    return axes
