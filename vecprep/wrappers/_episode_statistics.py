"""Recording each episode's return, length and duration."""

import math
import time
from collections import deque
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from vecprep._arrays.backend import (
    Array,
    Batch,
    host_view,
    is_capturing,
    is_tensor,
    same_kind,
    to_kind,
    to_numpy,
    to_tensor,
)
from vecprep._arrays.checks import check_int, check_numbers
from vecprep._arrays.formulas import as_dtype, library_of
from vecprep._core.layers import layers_of
from vecprep._core.settings import fixed_settings
from vecprep._ops.mirrored import MirroredArray
from vecprep._persistence.interrupts import Commit, run_atomically
from vecprep._persistence.saved import State, check_saved_array
from vecprep.wrappers._base import AnyEnv, StepResult, Wrapper
from vecprep.wrappers._episodes import Mode, Reset
from vecprep.wrappers._normalize_reward import NormalizeReward
from vecprep.wrappers._rewards import TransformReward

# *Totals* are float64 [row, episode]: the seconds, the steps, and each component of the return.
_SECONDS, _STEPS, _RETURNS = range(3)


def _by_key(totals: Array, shape: tuple[int, ...]) -> dict[str, Array]:
    returns = totals[_RETURNS:].T.reshape(totals.shape[1], *shape)
    return {"r": returns, "l": as_dtype(totals[_STEPS], np.int64), "t": totals[_SECONDS]}


class _Queues:
    """The last episodes. Those that end on a device wait there, in a ring, until they are read."""

    def __init__(self, length: int) -> None:
        self.length, self.count = length, 0
        self.queues: dict[str, deque[Any]] = {key: deque(maxlen=length) for key in "rlt"}
        self._ring: Any = None  # totals, and a last column for envs that have not ended
        self._written: Any = None
        self._fetched = 0

    def extend(self, totals: np.ndarray, shape: tuple[int, ...], count: int, *also: Commit) -> None:
        new = _by_key(totals[:, -self.length :], shape)
        extensions = (partial(self.queues[key].extend, values) for key, values in new.items())
        run_atomically(*extensions, partial(setattr, self, "count", self.count + count), *also)

    def write(self, totals: Any, ended: Any, shape: tuple[int, ...]) -> None:
        """Add the episodes that `ended` on a device, without waiting for it."""
        torch, length = library_of(totals), self.length
        if self._ring is None or self._ring.device != totals.device:
            self.fetch(shape)
            with torch.inference_mode(False):  # or no step outside it could follow
                written = totals.new_zeros((), dtype=torch.int64)
                ring = totals.new_zeros(len(totals), length + 1)
            self._ring, self._written, self._fetched = ring, written, 0
        numbers = ended.cumsum(0) + self._written  # from 1
        self._written.copy_(numbers[-1])
        is_kept = ended & (numbers > self._written - length)
        self._ring.index_copy_(1, torch.where(is_kept, numbers % length, length), totals)

    def fetch(self, shape: tuple[int, ...]) -> None:
        """Move the ring's new episodes to the queues."""
        if self._ring is not None and (written := int(self._written)) > self._fetched:
            numbers = np.arange(max(self._fetched, written - self.length), written) + 1
            totals = to_numpy(self._ring)[:, numbers % self.length]
            note = partial(setattr, self, "_fetched", written)
            self.extend(totals, shape, written - self._fetched, note)

    def replace(self, episodes: Mapping[str, Any], count: int) -> None:
        self._fetched, self.count = 0 if self._ring is None else int(self._written), count
        for key, queue in self.queues.items():
            queue.clear()
            queue.extend(episodes.get(key, ()))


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
        changers = [x for x in layers_of(env) if isinstance(x, TransformReward | NormalizeReward)]
        self._first_changer = changers[-1] if changers else None
        self._shape: tuple[int, ...] = ()  # of one env's reward
        self._totals = MirroredArray(np.zeros((_RETURNS + 1, self._num_envs)))
        self._device: Any = None  # where the last step counted; None is the host
        self._clock = time.perf_counter()
        self._has_stepped = self._evaluates = False
        self._check_stack()

    @property
    def return_queue(self) -> deque[Any]:
        """The returns of the last episodes, oldest first."""
        return self._fetched().queues["r"]

    @property
    def length_queue(self) -> deque[Any]:
        """The lengths of the last episodes, in steps."""
        return self._fetched().queues["l"]

    @property
    def time_queue(self) -> deque[Any]:
        """The durations of the last episodes, in seconds. A CUDA graph has no clock: NaN there."""
        return self._fetched().queues["t"]

    @property
    def episode_count(self) -> int:
        """How many episodes have ended."""
        return self._fetched().count

    @property
    def episode_returns(self) -> np.ndarray:
        """A copy of each env's return so far."""
        return _by_key(self._totals.read().copy(), self._shape)["r"]

    @property
    def episode_lengths(self) -> np.ndarray:
        """A copy of each env's steps so far."""
        return _by_key(self._totals.read(), self._shape)["l"]

    def _fetched(self) -> _Queues:
        with self._lock:
            self._ended.fetch(self._shape)
            return self._ended

    def _tick(self) -> Array:
        """Add the time that has passed to the running totals, and return those."""
        device, last, self._clock = self._device, self._clock, time.perf_counter()
        totals = self._totals.write() if device is None else self._totals.on(device, write=True)
        seconds = totals[_SECONDS]
        seconds += math.nan if device is not None and is_capturing() else self._clock - last
        return totals

    def _after_reset(self, observations: Batch, reset: Reset) -> Batch:
        self._tick()
        self._totals.clear(reset.mask)
        return observations

    def step(self, actions: Any) -> StepResult:
        """Step the envs, and report the episodes that end."""
        with self._step_lock:
            observations, rewards, terminated, truncated, info = self._step_env(actions)
            raw, changer = rewards, self._first_changer
            if changer is not None:
                is_scaled = isinstance(changer, NormalizeReward)
                raw = info["raw_reward"] if is_scaled else changer._raw_rewards  # noqa: SLF001
            with self._lock:
                report = self._count(raw, terminated, truncated, rewards)
            self._episodes.lost = None
        if report is not None:
            info = self._with_report(info, *report)
        return observations, rewards, terminated, truncated, info

    def _count(self, raw: Any, terminated: Any, truncated: Any, like: Any) -> Any:
        """Add a step. Return the report and its mask as `like` is, or None if that is empty."""
        raw, episodes = check_numbers("rewards", raw), self._episodes
        if raw.shape != (self._num_envs, *self._shape):
            self._totals, self._shape = self._blank_totals(raw.shape), tuple(raw.shape[1:])
            self._ended = _Queues(self._ended.length)
        device = like.device if is_tensor(like) and host_view(like.detach()) is None else None
        if device != self._device or not self._has_stepped:
            self._device, self._has_stepped = device, True
        totals = self._tick()
        place = None if device is None else totals.device  # the CPU, if the device lacks float64
        waits = not episodes.resets_same_step
        flags = episodes.advance(terminated, truncated, place, waits_for_reset=waits)
        steps, returns = totals[_STEPS], totals[_RETURNS:]
        steps += 1
        returns += to_kind(raw, place).reshape(self._num_envs, -1).T
        ended = flags.ended if flags.valid is None else flags.ended & flags.valid
        started = ~flags.valid if episodes.resets_next_step else flags.started  # type: ignore[operator]
        report = None
        if device is not None:
            self._ended.write(totals, ended, self._shape)
            report, convert = totals.where(ended, 0), partial(to_tensor, device=device)
            if started is not None:
                totals.masked_fill_(started, 0)
        else:
            if len(envs := ended.nonzero()[0]):
                self._fetched().extend(last := totals[:, envs], self._shape, len(envs))
                report, convert = np.zeros(totals.shape), partial(same_kind, template=like)
                report[:, envs] = last
            if started is not None and len(envs := started.nonzero()[0]):
                totals[:, envs] = 0
        if report is None:
            return None
        return {key: convert(x) for key, x in _by_key(report, self._shape).items()}, convert(ended)

    def _blank_totals(self, shape: tuple[int, ...]) -> MirroredArray:
        """Return totals for rewards of another shape, which only the first step can bring."""
        if shape[:1] != (self._num_envs,) or self._has_stepped or self.episode_count:
            expected = self._num_envs, *self._shape
            raise ValueError(f"rewards must have shape {expected}, got {tuple(shape)}")
        return MirroredArray(np.zeros((_RETURNS + math.prod(shape[1:]), self._num_envs)))

    def _with_report(self, info: dict[str, Any], report: Any, mask: Array) -> dict[str, Any]:
        key = self._stats_key
        given = info.get(key, {})  # ManiSkill has metrics of its own there
        if not isinstance(given, Mapping) or not report.keys().isdisjoint(given):
            raise ValueError(f"the env's info has {key!r} already: pass another stats_key")
        return {**info, key: {**given, **report}, f"_{key}": mask}

    def _set_training(self, mode: bool) -> None:
        """A stack that begins by evaluating does not go on from the episodes that were loaded."""
        with self._lock:
            self._evaluates = not mode
            if self._evaluates and not self._has_stepped:
                self._ended.replace({}, 0)

    def _settings(self) -> dict[str, Any]:
        own = {"buffer_length": self._ended.length, "stats_key": self._stats_key}
        return {**super()._settings(), **own}

    def _contents(self) -> State:
        return self._get_state()

    def _fill(self, contents: State) -> None:
        self._prepare_load(contents)()

    def _get_state(self) -> State:
        ended, shapes = self._fetched(), {"r": self._shape, "l": (), "t": ()}
        return {
            **{key: np.float64(ended.queues[key]).reshape(-1, *shapes[key]) for key in shapes},
            "count": ended.count,
            "running": self._totals.read(),
            "waiting": self._episodes.needs_reset.read(),
        }

    def _prepare_load(self, state: State) -> Commit:
        shape, envs = state["r"].shape[1:], len(state["waiting"])
        sizes = {key: (len(state[key]), *(shape if key == "r" else ())) for key in "rlt"}
        sizes["running"] = _RETURNS + math.prod(shape), envs
        saved = {key: check_saved_array(key, state[key], sizes[key], np.float64) for key in sizes}
        waiting = check_saved_array("ends of episodes", state["waiting"], (envs,), np.bool_)
        count = check_int("the count of episodes", state["count"], 0)
        if envs != self._num_envs or (self._evaluates and not self._has_stepped):
            return lambda: None  # it does not resume the run that was saved
        totals = self._totals if shape == self._shape else self._blank_totals((envs, *shape))

        def commit() -> None:
            self._totals, self._shape = totals, shape
            self._ended.replace({**saved, "l": saved["l"].astype(np.int64)}, count)
            if not self._episodes.was_reset:  # else the saved episodes are not the running ones
                totals.assign(saved["running"])
                self._episodes.resume(waiting)

        return commit
