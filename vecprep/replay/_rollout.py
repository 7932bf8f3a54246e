"""One rollout of an on-policy learner: its steps, their advantages, and minibatches of them."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, Generic, overload

import numpy as np
from numpy.typing import NDArray

from vecprep._arrays.backend import refuse_in_capture, to_kind, to_numpy
from vecprep._arrays.checks import check_bool, check_int
from vecprep._arrays.types import AnyBatch, ArrayLike, Device, Tensor, TorchDevice
from vecprep._core import HasCore
from vecprep._core.settings import FixedSetting
from vecprep._ops.faults import check_counted
from vecprep._ops.info import join_info, split_info
from vecprep._ops.slots import ROLLOUT
from vecprep._persistence.interrupts import Commit, run_atomically
from vecprep._persistence.saved import State, check_same_settings
from vecprep.replay._base import Buffer, assign, check_saved_count
from vecprep.replay._engines.rollout import RolloutEngine
from vecprep.replay._estimates import (
    ESTIMATES,
    Episodes,
    Finished,
    agents_mask,
    estimate,
    load_finished,
)
from vecprep.replay._minibatches import (
    Read,
    check_extras,
    read_minibatches,
    read_sequences,
    sequence_rows,
    shuffled,
    unflattened,
)
from vecprep.replay._samples import KindT
from vecprep.replay._storage.steps import AGENTS, Steps


class RolloutBuffer(Buffer, HasCore[RolloutEngine], Generic[KindT]):
    """The steps of one rollout, and minibatches of its transitions with their advantages.

    Wrap the envs in `RecordTransitions`, outermost, and step them until the buffer is `full`. Time
    limits and reset steps are then right under every autoreset mode. The host stores each
    observation once, and a GPU twice.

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

    num_envs = FixedSetting[int]()
    steps = FixedSetting[int]()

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
        self._mismatches: Any = 0  # the count of `Episodes`, carried from rollout to rollout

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
        return split_info(self._view("action"))["action"]

    @property
    def info(self) -> Any:
        """Views of the entries that `RecordTransitions` has as `info_keys`, [time, env, ...]."""
        return split_info(self._view("action")).get("info", {})

    @property
    def reward(self) -> KindT:
        """A view of the rewards, [time, env, ...]."""
        return self._view("reward")

    @reward.setter
    def reward(self, values: ArrayLike) -> None:
        assign("reward", self.reward, values, self._device)

    @property
    def terminated(self) -> KindT:
        """A view of the terminations, [time, env, ...]."""
        return self._view("terminated")

    @property
    def truncated(self) -> KindT:
        """A view of the truncations, [time, env, ...], with the steps that a reset cut short."""
        return self._view("truncated")

    @property
    def next_obs(self) -> Any:
        """A copy of what followed, [time, env, ...]: at an episode's end the final observation."""
        with self._lock:
            shape = self._view("mask").shape
            rows = self._filled_slots("obs").next_obs(np.arange(shape[0] * shape[1]))
            return unflattened(rows.batch(), *shape)

    @property
    def first(self) -> KindT:
        """Where `obs` begins an episode, [time, env]. Before `finish`, this waits for a GPU."""
        with self._lock:
            episodes = (finished := self._current()) and finished.episodes
            return to_kind((episodes or self._episodes("first")).first.copy(), self._device)

    @property
    def mask(self) -> KindT:
        """Which steps are transitions, [time, env], with any axes that masks had for agents."""
        with self._lock:
            mask = finished.mask if (finished := self._current()) else self._view("mask")
            return agents_mask(self._filled_slots("mask"), mask)

    @property
    def values(self) -> KindT:
        """The values that `finish` used, [time, env, ...], and 0 where `mask` is False."""
        return self._results("values").estimates["value"]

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

    def _filled_slots(self, wanted: str) -> Steps:
        is_view = wanted in ROLLOUT  # which may be empty
        if self._core.slots is None or not (self._core.held or is_view):
            raise ValueError(f"the rollout is empty: add steps before asking for {wanted}")
        return self._core.slots

    def _view(self, name: str) -> Any:
        with self._lock:
            self._core.join()
            return self._filled_slots(name).view(name, self._core.held)

    def _episodes(self, wanted: str) -> Episodes:
        core, slots = self._core, self._filled_slots(wanted)
        core.join()
        core.forget_firsts()
        episodes = Episodes(slots, core.held, slots.starts & (core.recorder is None))
        episodes.find_firsts(self._mismatches)
        if core.recorder is not None:  # which alone knows whether the envs show a final observation
            episodes.continues[-1:] = ~to_numpy(core.recorder.first)
        return episodes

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
        info: Mapping[str, AnyBatch] | None = None,
    ) -> None:
        """Store a copy of one step of every env. A refused step stores nothing.

        Args:
            obs: What the actions were chosen on, [env, ...], nested or not.
            action: [env, ...], nested or not.
            reward: [env], or with axes for agents or objectives; finite.
            next_obs: What followed: at an episode's end the final observation, not the reset one.
            terminated: [env], or with more of the axes of `reward`.
            truncated: Likewise.
            mask: Likewise; False where the step is no transition. All of such a row is ignored.
            first: [env]; True where `obs` comes from an outside reset, and False where it is the
                previous `next_obs`. Without it, `finish` compares the two bit by bit, and raises
                if they keep differing.
            info: More arrays by name, [env, ...], to come back under `"info"`.
        """
        with self._lock:
            self._core.check_room()
            action = action if info is None else join_info(action, info)
            self._core.add(obs, action, reward, next_obs, terminated, truncated, mask, first)

    def finish(
        self,
        critic: Callable[[Any], ArrayLike] | None = None,
        *,
        values: ArrayLike | None = None,
        next_values: ArrayLike | None = None,
        rewards: ArrayLike | None = None,
        gamma: float | ArrayLike = 0.99,
        lambda_: float = 0.95,
        episodic: bool = True,
    ) -> None:
        """Estimate the advantages and returns of the steps held, as `gae` does.

        Args:
            critic: From a batch of observations to their values, in units of return: [batch], and
                then any further axes that rewards have. It is called without gradients, on large
                batches: once for each transition, and once more where a sum is cut short.
            values: In place of a critic, those of `obs`, shaped like the rewards.
            next_values: With `values`, those of `next_obs`. Or [env, ...], those of what the envs
                show now; a truncated step whose final observation is in no row is then masked out.
            rewards: [time, env, ...], to use in place of the stored ones, which stay.
            gamma: The discount, or an array that broadcasts against the rewards.
            lambda_: 0 gives one-step errors, and 1 whole returns less the values.
            episodic: False sums on through the ends of episodes.
        """
        if (values is None, next_values is None) != (critic is not None,) * 2:
            raise ValueError("pass finish either a critic, or both values= and next_values=")
        if critic is not None and not callable(critic):
            raise TypeError(
                f"critic must be a function of a batch of observations, got {type(critic).__name__}"
                "; with values at hand, pass values= and next_values="
            )
        options = {"gamma": gamma, "lambda_": lambda_, "episodic": check_bool("episodic", episodic)}
        with self._lock:
            slots, episodes = self._filled_slots("finish()"), self._episodes("finish()")
        check_counted(self._core.faults)  # that has waited, so every fault has arrived
        finished = estimate(slots, episodes, critic, values, next_values, rewards, **options)
        with self._lock:
            self._finished = finished

    def minibatches(
        self, count: int, *, extras: Mapping[str, AnyBatch] | None = None
    ) -> Iterator[dict[str, Any]]:
        """Yield `count` minibatches that cover each transition once, in a new random order.

        Args:
            count: How many minibatches. Their sizes differ by 1 at most, and none is empty.
            extras: More arrays by name, [time, env, ...], such as the old log-probabilities.

        Returns:
            Dicts of `obs`, `action`, `value`, `advantage`, `return` and the extras, each a copy
            shaped [sample, ...]. They have any `info`, and `mask` if that has axes for agents.
        """
        count, finished = check_int("count", count, 1), self._results("minibatches")
        if count > self._shape[0] * self._shape[1]:
            raise ValueError(
                f"{self.steps} steps in {self.num_envs} envs cannot fill {count} minibatches: "
                "count is their number, not their size"
            )
        own = {"mask": self.mask} if AGENTS in self._filled_slots("minibatches").stores else {}
        read, rows = self._start_epoch(finished, finished.rows, extras, own)
        size, larger = divmod(len(rows), count)
        return read(rows, [size + (i < larger) for i in range(min(count, len(rows)))])

    def sequences(
        self, count: int, *, length: int | None = None, extras: Mapping[str, AnyBatch] | None = None
    ) -> Iterator[dict[str, Any]]:
        """Yield `count` minibatches of sequences of one env's steps, for a recurrent policy.

        Args:
            count: How many minibatches. Their sizes differ by 1 at most, and none is empty.
            length: The steps in a sequence, or None for all that are held. If too few are left for
                an env's last one, masked steps fill it up.
            extras: More arrays by name, [time, env, ...], such as the states before each step.

        Returns:
            What `minibatches` gives, with `first` and `mask`, shaped [time, sequence, ...].
        """
        count, finished = check_int("count", count, 1), self._results("sequences")
        held, (steps, num_envs) = finished.steps, self._shape
        if (length := held if length is None else check_int("length", length, 1)) > steps:
            raise ValueError(f"length must be at most the rollout's {steps} steps, got {length}")
        if count > (most := -(-held // length) * num_envs):
            raise ValueError(
                f"{most} sequences of {length} steps cannot fill {count} minibatches: lower count, "
                "which is their number and not their size, or lower length"
            )
        own = {"first": self.first, "mask": self.mask}
        rows = sequence_rows(finished.rows, held, num_envs, length)
        read, rows = self._start_epoch(finished, rows, extras, own)
        return read_sequences(read, rows, count, held, num_envs, (*own, *ESTIMATES), self._device)

    def _start_epoch(
        self, finished: Finished, rows: np.ndarray, extras: Any, own: dict[str, Any]
    ) -> tuple[Read, np.ndarray]:
        """Return a function that reads minibatches with `own` and `extras`, and `rows` shuffled."""
        slots = self._filled_slots("minibatches")
        stored = split_info(slots.stores["action"].nesting)
        taken, leading = ("obs", *stored, *ESTIMATES, *own), (finished.steps, self._shape[1])
        extras = finished.estimates | own | check_extras(extras, taken, leading)

        def check_current() -> None:
            if self._current() is not finished:
                raise ValueError("the rollout has changed since its minibatches were asked for")

        def read(order: np.ndarray, sizes: list[int]) -> Iterator[dict[str, Any]]:
            names = "obs", "action"
            for batch in read_minibatches(slots, names, extras, order, sizes, check_current):
                yield batch | split_info(batch["action"]) if "info" in stored else batch

        with self._lock:
            return read, shuffled(rows, self._generator)

    def clear(self) -> None:
        """Make room for the next rollout, whose steps will overwrite the views of this one."""
        refuse_in_capture("clear", "call it between replays")
        with self._lock:
            core, episodes = self._core, self._finished and self._finished.episodes
            self._mismatches = episodes.mismatches if episodes else 0
            if (slots := core.slots) is None:
                return
            starts = np.zeros_like(slots.starts)  # a recorder flags them by itself
            if core.recorder is None:
                if not (episodes and self._current()):
                    episodes = Episodes(slots, core.held, slots.starts)
                starts = episodes.next_is_first[-1]

            def commit() -> None:
                core.hold(0)
                slots.clear()
                self._finished, slots.starts = None, starts

            run_atomically(commit)

    def _get_state(self) -> State:
        self._core.join_host()
        self._core.forget_firsts()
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
        draw, finished = check_saved_count("draw", state["draw"]), None
        load_steps = self._core.prepare_load(state["stores"], held)
        if held and state["estimates"] is not None:
            shape = held, self.num_envs
            finished = load_finished(state["estimates"], state["real"], shape, self._device)

        def commit() -> None:
            load_steps()
            self._finished, self._generator.state = finished, draw

        return commit

    def _settings(self) -> dict[str, Any]:
        return {**super()._settings(), "num_envs": self._shape[1], "steps": self._shape[0]}
