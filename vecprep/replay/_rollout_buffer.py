"""One rollout of an on-policy learner: its steps, their advantages, and minibatches of them."""

import contextlib
import math
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Generic, NamedTuple, overload

import numpy as np
from numpy.typing import NDArray

from vecprep._batch.backend import Array, Batch, to_kind, to_numpy
from vecprep._batch.checks import check_flags, check_float, check_int, check_mask, check_numbers
from vecprep._batch.stateful import (
    Commit,
    State,
    Stateful,
    all_of,
    check_same_settings,
    check_saved_array,
)
from vecprep._batch.types import AnyBatch, ArrayLike, Device, Tensor, TorchDevice
from vecprep._ops import host, implementation_for
from vecprep._ops.ring import unfit_rewards
from vecprep.pickles import Pickled
from vecprep.replay._advantages import gae
from vecprep.replay._column import Spec, check_device
from vecprep.replay._draws import Draws, check_saved_count
from vecprep.replay._memory import is_host, zeros
from vecprep.replay._samples import KindT
from vecprep.replay._slots import Slots, check_extras, shuffled
from vecprep.replay._store import Schema

_DEALT, _ESTIMATES = ("obs", "action"), ("value", "advantage", "return")
_FLAGS = ("terminated", "truncated", "mask")
_NAMES = (*_DEALT, "next_obs", "reward", "first", *_FLAGS)
_UNTOLD = -1  # in place of `first`, where the observations have to be compared
_FIRST = Schema(None, {"": Spec((), "int8")})
# The most observations in one call of the critic, whose activations take many times their memory.
_CRITIC_BYTES, _CRITIC_ROWS = 1 << 24, 1 << 16


class _Finished(NamedTuple):
    real: np.ndarray
    """The rows of the transitions, with time and env as one axis."""
    estimates: dict[str, Array]


class RolloutBuffer(Stateful, Pickled, Generic[KindT]):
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
        self._untold = to_kind(np.full(num_envs, _UNTOLD, np.int8), place)
        self._slots: Slots | None = None
        self._finished: _Finished | None = None
        self._held = 0

    def _flags(self, flags: np.ndarray) -> Array:
        return to_kind(flags, self._device)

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

    def _results(self, wanted: str) -> _Finished:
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
        with self._changing():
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
            newest, ended = self._view("truncated")[-1], self._flags(mask)
            with self._changing():
                newest |= _spread(ended, newest)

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
        slots, rewards = self._filled_slots("finish()"), self._view("reward")
        terminated, truncated = self._view("terminated"), self._view("truncated")
        real = self._transitions()
        follows = self._follows(real)
        # Where an episode goes on, the next step's value serves.
        has_value = follows & ~_for_envs(truncated).any(-1)
        needs_value = real & ~has_value & ~_for_envs(terminated).all(-1)

        values, next_values = (
            to_kind(zeros(tuple(rewards.shape), "float32", self._device), self._device)
            for _ in range(2)
        )
        _evaluate(critic, slots, "obs", real, values)
        next_values[:-1] = values[1:]
        _evaluate(critic, slots, "next_obs", needs_value, next_values)
        mask, cut = self._flags(real), truncated | _spread(self._flags(~follows), truncated)
        step = rewards, values, next_values, terminated, cut
        estimates = values, *gae(*step, gamma=gamma, lambda_=lambda_, mask=mask)
        finished = _Finished(np.flatnonzero(real), dict(zip(_ESTIMATES, estimates, strict=True)))
        held_mask = self._view("mask")
        with self._changing():
            held_mask[...], self._finished = mask, finished

    def _transitions(self) -> np.ndarray:
        """Give the mask, less the rewards that `add` could not refuse without waiting."""
        mask = to_numpy(self._view("mask"))
        real = mask & _for_envs(abs(self._view("reward")) < math.inf).all(-1)
        if (left_out := mask & ~real).any():
            warnings.warn(
                f"{left_out.sum()} steps had a non-finite reward (env {left_out.sum(0).argmax()} "
                "most often) and were left out of the rollout",
                RuntimeWarning,
                stacklevel=3,
            )
        return real

    def _follows(self, real: np.ndarray) -> np.ndarray:
        """Tell for each step whether the next is a transition that starts at its `next_obs`."""
        first, follows = to_numpy(self._view("first")), np.zeros_like(real)
        follows[:-1] = real[1:] & (first[1:] != 1)
        ended = _for_envs(self._view("terminated")).all(-1)
        ended |= _for_envs(self._view("truncated")).all(-1)
        doubtful = (follows & real & ~ended)[:-1] & (first[1:] == _UNTOLD)
        if doubtful.any():
            differs = doubtful & _mismatches(self._filled_slots("finish()"), self._held)
            follows[:-1] &= ~differs
            if differs.sum() > max(doubtful.sum() / 2, 2 * self.num_envs):
                warnings.warn(
                    "obs keeps differing from the previous next_obs, so each step counts as an "
                    "outside reset and advantages become 1-step ones. Normalise each observation "
                    "once, copy it if the env reuses its array, or pass first=",
                    RuntimeWarning,
                    stacklevel=3,
                )
        return follows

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

        carried = {**finished.estimates, **check_extras(extras, (*_DEALT, *_ESTIMATES))}
        deal = self._filled_slots("minibatches").dealer(_DEALT, carried, self._held, check_current)
        with self._changing():
            order = shuffled(finished.real, self._draws)
        size, larger = divmod(len(order), count)
        return deal(order, [size + (i < larger) for i in range(min(count, len(order)))])

    def clear(self) -> None:
        """Make room for the next rollout, whose steps will overwrite the views of this one."""
        with self._changing():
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
            arrays = {n: check_saved_array(n, saved[n], shape, np.float32) for n in _ESTIMATES}
            estimates = {name: to_kind(x.copy(), self._device) for name, x in arrays.items()}
            finished = _Finished(real.copy(), estimates)

        def commit() -> None:
            self._held, self._finished = 0, None  # should the file fail halfway
            fill()
            self._slots, self._held, self._finished = slots, held, finished
            self._draws.position = draw

        return commit

    def _settings(self) -> dict[str, Any]:
        sizes = {"num_envs": self.num_envs, "steps": self.steps}
        return {**sizes, "device": self._device, "seed": 0 if self._draws.is_seeded else None}

    def _contents(self) -> State:
        return {**RolloutBuffer._get_state(self), "place": self._draws.place}

    def _fill(self, contents: State) -> None:
        RolloutBuffer._prepare_load(self, contents)()
        self._draws.place = contents["place"]


def _finite_rewards(rewards: np.ndarray, mask: Array | None) -> np.ndarray:
    """Give rewards as float32, in which those of transitions must be finite."""
    if np.count_nonzero(unfit := unfit_rewards(rewards)):
        bad = unfit if mask is None else unfit & _spread(to_numpy(mask), unfit)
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


def _spread(flags: Array, like: Array) -> Array:
    """Give flags the further axes of `like`, with length 1."""
    return flags.reshape(*flags.shape, *[1] * (like.ndim - flags.ndim))


def _for_envs(flags: Array) -> np.ndarray:
    """Give flags on the host as [time, env, agent]."""
    return to_numpy(flags).reshape(*flags.shape[:2], -1)


def _rows_at_once(slots: Slots) -> int:
    fitting = _CRITIC_BYTES // max(slots.stores["obs"].schema.nbytes, 1)
    return max(slots.shape[1], min(fitting, _CRITIC_ROWS))


def _mismatches(slots: Slots, held: int) -> np.ndarray:
    """Tell for all steps but the last whether `next_obs` differs from the next step's `obs`."""
    num_envs, size = slots.shape[1], _rows_at_once(slots)
    rows = (held - 1) * num_envs
    differs = zeros((rows,), "bool", slots.device)
    for path, column in slots.stores["obs"].columns.items():
        ends, starts = slots.stores["next_obs"].columns[path].data[:rows], column.data[num_envs:]
        for at in (slice(start, min(start + size, rows)) for start in range(0, rows, size)):
            differs[at] |= (ends[at] != starts[at]).any(1)
    return to_numpy(differs).reshape(-1, num_envs)


def _evaluate(critic: Any, slots: Slots, name: str, chosen: np.ndarray, values: Array) -> None:
    """Write the critic's values of the chosen steps' `obs` or `next_obs` into `values`."""
    rows, size = to_kind(np.flatnonzero(chosen), slots.device), _rows_at_once(slots)
    flat, torch = values.reshape(chosen.size, *values.shape[2:]), sys.modules.get("torch")
    for start in range(0, len(rows), size):
        part = rows[start : start + size]
        with contextlib.nullcontext() if torch is None else torch.no_grad():
            found = critic(slots.stores[name].take(part))
        if isinstance(found, tuple):
            raise TypeError("the critic gave a tuple: pass a function that gives the values alone")
        found, shape = check_numbers("the critic's values", found), (len(part), *flat.shape[1:])
        if found.shape != shape:
            squeeze = ", so add .squeeze(-1)" if found.shape == (*shape, 1) else ""
            raise ValueError(
                f"the critic must give one value for each reward: shape {shape} for "
                f"{len(part)} observations. It gave {tuple(found.shape)}{squeeze}"
            )
        found = to_kind(found, slots.device)
        flat[part] = found if slots.device is None else found.float()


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
