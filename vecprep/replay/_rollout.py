"""One rollout of an on-policy learner: its steps, their advantages, and minibatches of them."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, Generic, overload

import numpy as np
from numpy.typing import NDArray

from vecprep._arrays.backend import refuse_in_capture, to_kind, to_numpy
from vecprep._arrays.checks import check_float, check_int
from vecprep._arrays.types import AnyBatch, ArrayLike, Device, Tensor, TorchDevice
from vecprep._core import HasCore
from vecprep._ops.columns import Shape
from vecprep._ops.faults import check_counted
from vecprep._ops.slots import ROLLOUT
from vecprep._persistence.interrupts import Commit, all_of, run_atomically
from vecprep._persistence.saved import State, check_same_settings, check_saved_array
from vecprep.replay._base import Buffer, assign, check_saved_count
from vecprep.replay._engines import RolloutEngine, rollout_schemas
from vecprep.replay._estimates import ESTIMATES, Finished, estimate, writable
from vecprep.replay._samples import KindT
from vecprep.replay._storage.slots import Slots, shuffled
from vecprep.replay._storage.store import Schema

_IN_MINIBATCHES = ("obs", "action")


class RolloutBuffer(Buffer, HasCore[RolloutEngine], Generic[KindT]):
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
        super().__init__(device, seed)
        self._core = RolloutEngine(self._lock, self._shape, self._device)
        self._finished: Finished | None = None
        self._mismatches: Any = 0  # those of the last rollout that was cleared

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
        return self._core.held == self._shape[0]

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

    @advantages.setter
    def advantages(self, values: ArrayLike) -> None:
        assign("advantages", self.advantages, values, self._device)

    @property
    def returns(self) -> KindT:
        """The advantages plus the values, [time, env, ...], and 0 where `mask` is False."""
        return self._results("returns").estimates["return"]

    @returns.setter
    def returns(self, values: ArrayLike) -> None:
        assign("returns", self.returns, values, self._device)

    def _filled_slots(self, wanted: str) -> Slots:
        is_view = wanted in ROLLOUT  # which may be empty
        if self._core.slots is None or not (self._core.held or is_view):
            raise ValueError(f"the rollout is empty: add steps before asking for {wanted}")
        return self._core.slots

    def _view(self, name: str) -> Any:
        with self._lock:
            self._core.join()
            return self._filled_slots(name).view(name, self._core.held)

    def _results(self, wanted: str) -> Finished:
        if (finished := self._current()) is None:
            raise ValueError(f"call finish(critic) after the last step, before asking for {wanted}")
        return finished

    def _current(self) -> Finished | None:
        """Return the estimates, unless a step has come since."""
        with self._lock:
            self._core.join()
            finished = self._finished
            return finished if finished and finished.steps == self._core.held else None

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
                previous `next_obs`. Without it, `finish` compares the two bit by bit, and raises
                if they keep differing.
        """
        with self._lock:
            self._core.check_room()
            self._core.add(obs, action, reward, next_obs, terminated, truncated, mask, first)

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
        slots, held_mask = self._filled_slots("finish()"), self._view("mask")
        on_host = to_numpy(held_mask)  # which waits, so that every fault has arrived
        check_counted(self._core.faults)
        finished, mask = estimate(slots, on_host, critic, gamma, lambda_, self._mismatches)
        with self._lock:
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
            if self._current() is not finished:
                raise ValueError("the rollout has changed since minibatches() was called")

        slots, taken = self._filled_slots("minibatches"), (*_IN_MINIBATCHES, *ESTIMATES)
        extras = finished.estimates | slots.check_extras(extras, taken, self._core.held)
        with self._lock:
            order = shuffled(finished.rows, self._generator)
        size, larger = divmod(len(order), count)
        sizes = [size + (i < larger) for i in range(min(count, len(order)))]
        return slots.minibatches(_IN_MINIBATCHES, extras, order, sizes, check_current)

    def clear(self) -> None:
        """Make room for the next rollout, whose steps will overwrite the views of this one."""
        refuse_in_capture("clear", "call it between replays")
        with self._lock:
            self._mismatches = self._finished.mismatches if self._finished else 0
            run_atomically(partial(self._hold, 0, None))

    def _hold(self, steps: int, finished: Finished | None) -> None:
        self._core.hold(steps)
        self._finished = finished

    def _get_state(self) -> State:
        self._core.join_host()
        finished = self._current()
        return {
            "num_envs": self.num_envs,
            "steps": self.steps,
            "draw": self._generator.state,
            "held": self._core.held,
            "stores": self._core.slots.get_state(self._core.held) if self._core.slots else {},
            "estimates": finished and {n: to_numpy(x)[:] for n, x in finished.estimates.items()},
            "real": finished and finished.rows,
        }

    def _prepare_load(self, state: State) -> Commit:
        check_same_settings(state, {"num_envs": self.num_envs, "steps": self.steps})
        held = check_saved_count("number of steps", state["held"], self.steps)
        draw, slots, finished = check_saved_count("draw", state["draw"]), None, None
        fill = all_of()
        self._core.join_host()
        if held or state["stores"]:
            own, is_empty = self._core.slots, not self._core.held
            slots, fill = Slots.prepare_load(
                state["stores"], ROLLOUT, self._shape, held, self._device, own, is_empty
            )
            reward_axes = _check_saved_schemas({n: x.schema for n, x in slots.stores.items()})
        self._core.check_reuse(slots is self._core.slots)
        if held and state["estimates"] is not None:
            rows = check_saved_array("rows", state["real"], (len(state["real"]),), np.int64)
            if ((rows < 0) | (rows >= held * self.num_envs)).any():
                raise ValueError("the saved rows of the transitions are damaged")
            shape, saved = (held, self.num_envs, *reward_axes), state["estimates"]
            arrays = {n: check_saved_array(n, saved[n], shape, np.float32) for n in ESTIMATES}
            # Copies only a view, which is what a shallow copy gets from `_get_state`.
            owned = {name: np.require(x, requirements=["O", "W"]) for name, x in arrays.items()}
            estimates = {name: writable(to_kind(x, self._device)) for name, x in owned.items()}
            finished = Finished(held, np.require(rows, requirements=["O", "W"]), estimates)

        def commit() -> None:
            fill()
            self._core.slots, self._core.loads = slots, self._core.loads + 1
            self._hold(held, finished)
            self._generator.state = draw

        return commit

    def _settings(self) -> dict[str, Any]:
        return {**super()._settings(), "num_envs": self.num_envs, "steps": self.steps}


def _check_saved_schemas(schemas: dict[str, Schema]) -> Shape:
    """Require what `add` would have allocated, and return the rewards' further axes."""
    axes, *flags = (schemas[name].specs[""].shape for name in ROLLOUT[3:6])
    flag_axes = (axes[: len(x)] for x in flags)
    expected = rollout_schemas(schemas["obs"], schemas["action"], axes, *flag_axes)
    if any(schemas[name].specs != schema.specs for name, schema in expected.items()):
        raise ValueError("the saved rollout is damaged: its arrays do not fit together")
    return axes
