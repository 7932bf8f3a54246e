"""Recording each episode's return, length and duration."""

import math
import time
from collections import deque
from functools import partial
from typing import Any

import numpy as np

from vecprep._arrays.backend import (
    Array,
    Batch,
    host_view,
    is_capturing,
    is_tensor,
    to_kind,
    to_numpy,
)
from vecprep._arrays.checks import check_int, check_numbers
from vecprep._arrays.formulas import library_of
from vecprep._arrays.rows import with_axes
from vecprep._core.layers import find_layers
from vecprep._core.settings import fixed_settings
from vecprep._ops.mirrored import MirroredArray
from vecprep._ops.streams import StreamOrder
from vecprep._persistence.interrupts import Commit, all_of, run_atomically
from vecprep._persistence.saved import State, check_saved_array
from vecprep.wrappers._base import AnyEnv, StepResult, Wrapper
from vecprep.wrappers._episodes import Mode, Reset, has_agents
from vecprep.wrappers._normalize_reward import NormalizeReward
from vecprep.wrappers._rewards import TransformReward

Episodes = dict[str, Array]  # returns, lengths and durations, under the keys that `info` has
_ONE = np.array(1)  # quicker to add than a Python number


class _Queues:
    """The last episodes. Those that end on a device stay in ring buffers there until read."""

    def __init__(self, length: int) -> None:
        self.length, self.count = length, 0
        self.queues: dict[str, deque[Any]] = {key: deque(maxlen=length) for key in "rlt"}
        self._rings: Episodes = {}  # the extra last row absorbs the writes of running envs
        self._unread: Any = None  # how many episodes have gone into them
        self._order = StreamOrder()

    def extend(self, episodes: Episodes, count: int, *also: Commit) -> None:
        extending: Commit = partial(
            list, map(deque.extend, self.queues.values(), episodes.values())
        )
        counting = partial(setattr, self, "count", self.count + count)
        run_atomically(extending, counting, *also, is_traced=False)

    def write(self, episodes: Episodes, ended: Any) -> None:
        """Add the episodes that `ended` on a device, without waiting for it."""
        torch, length = library_of(ended), self.length
        if not self._rings or self._unread.device != ended.device:
            self.fetch()
            with torch.inference_mode(False):  # or no step outside it could follow
                rings = {key: x.new_zeros(length + 1, *x.shape[1:]) for key, x in episodes.items()}
                self._rings, self._unread = rings, rings["l"].new_zeros(())
        self._order.join(self._unread)
        numbers = ended.cumsum(0) + self._unread  # from 1
        self._unread.copy_(numbers[-1])
        rows = torch.where(ended & (numbers > self._unread - length), numbers % length, length)
        for key, ring in self._rings.items():
            ring.index_copy_(0, rows, episodes[key])

    def fetch(self) -> None:
        """Move the episodes in the rings to the queues."""
        if self._rings:
            self._order.join_host(self._unread)
        if self._rings and (count := int(self._unread)):
            rows = np.arange(max(count - self.length, 0) + 1, count + 1) % self.length
            episodes = {key: ring.numpy(force=True)[rows] for key, ring in self._rings.items()}
            self.extend(episodes, count, self._unread.zero_)

    def replace(self, episodes: Episodes, count: int) -> None:
        self.fetch()
        self.count = count
        for key, queue in self.queues.items():
            queue.clear()
            queue.extend(episodes.get(key, ()))


def _queue(key: str, doc: str) -> Any:
    def assign(self: Any, queue: deque[Any]) -> None:
        if not isinstance(queue, deque):
            raise TypeError(f"a queue must be a collections.deque, got {type(queue).__name__}")
        self._fetched().queues[key] = queue

    return property(lambda self: self._fetched().queues[key], assign, doc=doc)


@fixed_settings(["buffer_length", "stats_key"])
class RecordEpisodeStatistics(Wrapper):
    """Reports the raw return, the length and the duration of each episode that ends.

    They are `info["episode"]["r"]`, `["l"]` and `["t"]`, where `info["_episode"]` is True. On the
    host these keys come only in steps that end an episode. On a device they come in every step,
    which never waits; reading a queue does.

    Args:
        env: A vector env that gives arrays or tensors. Its rewards may have axes for agents or
            objectives, and vecprep's wrappers may have changed them.
        buffer_length: How many episodes the queues hold.
        stats_key: The key in `info`, in place of `"episode"`.
        autoreset_mode: The env's mode, if it does not say so itself.

    Examples:
        >>> import gymnasium as gym
        >>> envs = gym.make_vec("CartPole-v1", num_envs=2, max_episode_steps=3)
        >>> envs = RecordEpisodeStatistics(NormalizeReward(envs))
        >>> _ = envs.reset(seed=0), [envs.step(np.array([0, 1])) for _ in range(3)]
        >>> np.array(envs.return_queue)
        array([3., 3.])
    """

    _is_optional = True
    return_queue: deque[Any] = _queue("r", "The returns of the last episodes, oldest first.")
    length_queue: deque[Any] = _queue("l", "Their lengths, in steps.")
    time_queue: deque[Any] = _queue("t", "Their seconds. A CUDA graph has no clock: NaN there.")

    def __init__(
        self,
        env: AnyEnv,
        buffer_length: int = 100,
        stats_key: str = "episode",
        *,
        autoreset_mode: Mode = None,
    ) -> None:
        super().__init__(env, autoreset_mode, buffer_length=buffer_length, stats_key=stats_key)
        self._ended = _Queues(check_int("buffer_length", buffer_length, 1))
        self._stats_key = stats_key
        changers = find_layers(env, TransformReward | NormalizeReward)
        self._first_changer: Any = changers[-1] if changers else None
        self._totals = _zeros((self._num_envs,))  # of the running episodes
        self._device: Any = None  # where the last step counted; None is the host
        self._clock = time.perf_counter()
        self._is_new = True  # until its first step
        # An env that awaits its reset may repeat its flags, but its episode counts once.
        self._waits = not self._episodes.resets_same_step
        self._check_stack()

    @property
    def episode_count(self) -> int:
        """How many episodes have ended."""
        return self._fetched().count

    @episode_count.setter
    def episode_count(self, count: int) -> None:
        self._fetched().count = check_int("episode_count", count, 0)

    @property
    def episode_returns(self) -> np.ndarray:
        """A copy of each env's return so far."""
        return self._totals["r"].read().copy()

    @property
    def episode_lengths(self) -> np.ndarray:
        """A copy of each env's steps so far."""
        return self._totals["l"].read().copy()

    @property
    def episode_start_times(self) -> np.ndarray:
        """When each env's episode began, by `time.perf_counter`."""
        return self._clock - self._totals["t"].read()

    @property
    def prev_dones(self) -> np.ndarray:
        """The envs whose episode has ended, and that are yet to be reset."""
        return self._episodes.needs_reset.read().copy()

    def _fetched(self) -> _Queues:
        with self._lock:
            self._drop_loaded()
            self._ended.fetch()
            return self._ended

    def _tick(self) -> Array:
        """Add the time that has passed to the running episodes, and return their durations."""
        device, last, self._clock = self._device, self._clock, time.perf_counter()
        own = self._totals["t"]
        seconds = own.write() if device is None else own.on(device, write=True)
        seconds += math.nan if device is not None and is_capturing() else self._clock - last
        return seconds

    def _after_reset(self, observations: Batch, reset: Reset) -> Batch:
        self._tick()
        for total in self._totals.values():
            total.clear(None if reset.mask is None else with_axes(reset.mask, len(total.shape)))
        return observations

    def _after_step(self, result: StepResult) -> StepResult:
        observations, rewards, terminated, truncated, info = result
        raw, changer = rewards, self._first_changer
        if changer is not None:
            is_scaled = isinstance(changer, NormalizeReward)
            raw = info["raw_reward"] if is_scaled else changer._raw_rewards  # noqa: SLF001
        if type(raw) is not np.ndarray:
            raw = check_numbers("rewards", raw.filled(0) if np.ma.isMaskedArray(raw) else raw)
        home = rewards.device if is_tensor(rewards) else None
        device = home if home is not None and host_view(rewards.detach()) is None else None
        with self._lock:
            if device != self._device or raw.shape != self._totals["r"].shape or self._is_new:
                self._drop_loaded()
                self._totals = self._totals_for(raw.shape)
                self._device, self._is_new = device, False
            count = self._count_on_host if device is None else self._count_on_device
            report, ended = count(raw, terminated, truncated)
        if report:
            if home is not None:
                report = {key: to_kind(values, home) for key, values in report.items()}
                ended = to_kind(ended, home)
            key = self._stats_key
            given = info.get(key, {})  # ManiSkill has metrics of its own there
            if not isinstance(given, dict) or "r" in given:
                raise ValueError(f"the env's info has {key!r} already: pass another stats_key")
            info = {**info, key: {**given, **report}, f"_{key}": ended}
        return observations, rewards, terminated, truncated, info

    def _count_on_host(self, rewards: Array, terminated: Array, truncated: Array) -> Any:
        """Add a step. Return a report, which is empty if no episode ended, and its mask."""
        flags = self._episodes.advance(terminated, truncated, None, waits_for_reset=self._waits)
        returns, lengths = self._totals["r"].write(), self._totals["l"].write()
        returns += to_numpy(_of_living(rewards, flags.alive))
        lengths += _ONE
        ended, report, last = flags.ended, {}, {}
        if len(envs := ended.nonzero()[0]) and flags.valid is not None:
            envs = (ended := ended & flags.valid).nonzero()[0]
        started = envs[:0] if flags.started is None else flags.started.nonzero()[0]
        if len(envs) or len(started):
            for key, total in ("r", returns), ("l", lengths), ("t", self._tick()):
                if len(envs):
                    report[key] = np.zeros(total.shape, total.dtype)
                    report[key][envs] = last[key] = total[envs]
                total[started] = 0
        if last:
            self._ended.extend(last, len(envs))
        return report, ended

    def _count_on_device(self, rewards: Array, terminated: Array, truncated: Array) -> Any:
        seconds = self._tick()
        device = seconds.device  # the CPU, if that of the rewards lacks float64
        flags = self._episodes.advance(terminated, truncated, device, waits_for_reset=self._waits)
        returns, lengths = (self._totals[key].on(device, write=True) for key in "rl")
        rewards = _of_living(to_kind(rewards, device), flags.alive)
        totals = {"r": returns.add_(rewards), "l": lengths.add_(1), "t": seconds}
        valid: Array = flags.valid
        ended = flags.ended if valid is None else flags.ended & valid
        report = {key: x.where(with_axes(ended, x.ndim), 0) for key, x in totals.items()}
        self._ended.write(report, ended)
        for total in () if (started := flags.started) is None else totals.values():
            total.masked_fill_(with_axes(started, total.ndim), 0)
        return report, ended

    def _totals_for(self, shape: tuple[int, ...]) -> dict[str, MirroredArray]:
        """Return the totals for rewards of this shape, which the first step settles."""
        if shape == (own := self._totals["r"].shape):
            return self._totals
        if shape[:1] != own[:1] or not self._is_new or self.episode_count:
            raise ValueError(f"rewards must have shape {own}, got {tuple(shape)}")
        return _zeros(shape)

    def _drop_loaded(self) -> None:
        """Forget the loaded episodes of training, if this stack evaluates from its first step."""
        if self._is_new and self._evaluating:
            self._ended.replace({}, 0)

    def _settings(self) -> dict[str, Any]:
        own = {"buffer_length": self._ended.length, "stats_key": self._stats_key}
        return {**super()._settings(), **own}

    def _contents(self) -> Any:
        return self._get_state(), self._is_new

    def _fill(self, contents: Any) -> None:
        self._prepare_load(contents[0])()
        self._is_new = contents[1]

    def _get_state(self) -> State:
        running, ended = {key: x.read() for key, x in self._totals.items()}, self._fetched()
        queues = {
            key: np.array(ended.queues[key], x.dtype).reshape(-1, *x.shape[1:])
            for key, x in running.items()
        }
        state = {"running": running, "queues": queues, "count": ended.count}
        return {**state, **self._episodes.saved()}

    def _prepare_load(self, state: State) -> Commit:
        running, queues = state["running"], state["queues"]
        shape, count = running["r"].shape, check_int("the count of episodes", state["count"], 0)
        check_saved_array("ends of episodes", state["waiting"], shape[:1], np.bool_)
        for key, own in self._totals.items():
            dtype, rest = own.read().dtype, shape[1:] if key == "r" else ()
            check_saved_array(f"running {key!r}", running[key], (shape[0], *rest), dtype)
            check_saved_array(f"queue {key!r}", queues[key], (len(queues[key]), *rest), dtype)
        if shape[0] != self._num_envs or (self._evaluating and not self._is_new):
            return all_of()  # this stack does not resume the run that was saved
        totals = self._totals_for(shape)

        def commit() -> None:
            self._totals = totals
            self._ended.replace(queues, count)

        sums = (partial(total.assign, running[key]) for key, total in totals.items())
        return all_of(commit, self._episodes.prepare_resume(state, *sums))


def _of_living(rewards: Array, alive: Array | None) -> Array:
    """Zero the rewards of agents that have ended."""
    if not has_agents(rewards, alive):
        return rewards
    alive = to_kind(alive, rewards.device if is_tensor(rewards) else None)
    return library_of(rewards).where(with_axes(alive, rewards.ndim), rewards, 0)


def _zeros(shape: tuple[int, ...]) -> dict[str, MirroredArray]:
    arrays = np.zeros(shape), np.zeros(shape[0], np.int64), np.zeros(shape[0])
    return dict(zip("rlt", map(MirroredArray, arrays), strict=True))
