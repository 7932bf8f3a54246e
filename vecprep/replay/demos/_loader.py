"""Reading demonstrations into the layout of `ring`, as one env that never wraps around."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from vecprep._arrays import tree
from vecprep._ops import ring
from vecprep.replay._storage.memory import TooLargeError, check_fits, format_bytes
from vecprep.replay._storage.store import Schema, Store
from vecprep.replay.demos._formats import Segment
from vecprep.replay.demos._hdf5 import Source

_BLOCK_BYTES = 1 << 25  # read at a time, so that a flat file is not in memory twice
_ADVICE = "choose fewer files, fewer obs_keys or a split"


class _Steps(NamedTuple):
    """For each step of a segment: its reward, its flags, and whether it is stored."""

    reward: np.ndarray
    terminated: np.ndarray
    last: np.ndarray
    kept: np.ndarray


class Loader:
    """Fills stores that are sized from the declared shapes, before anything is read."""

    def __init__(
        self,
        files: str,
        segments: list[Segment],
        schemas: tuple[Schema, Schema],
        max_bytes: int | None,
    ) -> None:
        self._files, self._schemas, self._max_bytes = files, schemas, max_bytes
        self._most_steps = sum(segment.steps for segment in segments)
        self._room = self._most_steps + len(segments)
        check_fits(f"loading {files}", self._check_size(self._room), _ADVICE)
        self.observations = Store.empty(schemas[0], self._room, None)
        self.actions = Store.empty(schemas[1], self._most_steps, None)
        self.records = np.zeros((self._most_steps, ring.FIELDS), np.int32)
        self.steps = self.slots = 0
        self.gaps = 0
        """How often, within an episode, `next_obs` was not the following `obs`."""

    def _check_size(self, slots: int) -> int:
        obs, action = self._schemas
        needed = slots * obs.nbytes + self._most_steps * (action.nbytes + ring.RECORD_BYTES)
        what = f"loading {self._files} needs {format_bytes(needed)}"
        if self._max_bytes is not None and needed > self._max_bytes:
            raise TooLargeError(
                f"{what}, above max_bytes={self._max_bytes:,}: raise it, or {_ADVICE}"
            )
        if slots > ring.MAX_CAPACITY:
            raise TooLargeError(f"{what} and over {ring.MAX_CAPACITY:,} observations: {_ADVICE}")
        return needed

    def read(
        self, root: Any, segment: Segment, time_limit: int | None, advance: Callable[[int], object]
    ) -> None:
        """Append a segment's transitions, and tell `advance` of the steps read."""
        steps = _plan(root, segment, time_limit)
        block = max(1, _BLOCK_BYTES // max(1, sum(schema.nbytes for schema in self._schemas)))
        for start in range(0, segment.steps, block):
            stop = min(start + block, segment.steps)
            self._append(root, segment, _Steps(*(each[start:stop] for each in steps)), start, stop)
            advance(stop - start)

    def _read_obs(self, root: Any, sources: Any, start: int, stop: int) -> list[np.ndarray]:
        leaves = tree.flatten(sources)
        return [
            leaves[path].read(root, start, stop).astype(column.values.dtype, copy=False)
            for path, column in self.observations.columns.items()
        ]

    def _append(self, root: Any, segment: Segment, steps: _Steps, start: int, stop: int) -> None:
        obs = self._read_obs(root, segment.obs, start, stop + 1)  # with the next block's first
        gap, offsets = np.zeros(stop - start, bool), np.arange(stop - start)
        if segment.next_obs is not None:
            next_obs, following = self._read_obs(root, segment.next_obs, start, stop), offsets
            for old, new in zip(obs, next_obs, strict=True):
                gap[: len(old) - 1] |= (_bits(old)[1:] != _bits(new)[: len(old) - 1]).any(axis=1)
            gap &= ~steps.last
        else:  # a termination needs no successor, so where there is none it repeats its own
            has_final = segment.layout.has_final_obs or segment.obs_after_action
            next_obs, following = obs, offsets + (has_final | ~steps.terminated)
        # In a flat file, a gap is an episode's end that nothing flags.
        last = steps.last | gap if segment.layout.is_flat else steps.last
        self.gaps += int((gap & ~last).sum())

        kept = steps.kept.nonzero()[0]
        breaks = (last | gap)[kept]
        slots = self.slots + np.arange(len(kept)) + breaks.cumsum() - breaks
        self.slots += len(kept) + int(breaks.sum())
        self._make_room()
        for column, old, new in zip(self.observations.columns.values(), obs, next_obs, strict=True):
            column.values[slots] = old[kept]
            column.values[slots[breaks] + 1] = new[following[kept][breaks]]

        rows = slice(self.steps, self.steps + len(kept))
        self.steps = rows.stop
        parts = {
            path: source.read(root, start, stop + 1)[kept + segment.obs_after_action]
            for path, source in tree.flatten(segment.action).items()
        }
        if segment.joins_action:
            flat = [part.reshape(len(kept), math.prod(part.shape[1:])) for part in parts.values()]
            parts = {"": np.hstack(flat)}
        for path, column in self.actions.columns.items():
            column.values[rows] = parts[path]
        ending = np.where(steps.terminated, ring.TERMINATED, ring.TRUNCATED)
        self.records[rows, ring.SLOT] = slots
        self.records[rows, ring.REWARD] = steps.reward[kept].view(np.int32)
        self.records[rows, ring.FLAGS] = np.where(breaks, (ending * last)[kept], ring.CONTINUED)

    def _make_room(self) -> None:
        """Grow for the final observations and gaps that no declared shape showed."""
        if self.slots > self._room:
            self._check_size(self.slots)
            more = (self.slots - self._room) * self._schemas[0].nbytes
            check_fits(f"loading the rest of {self._files}", more, _ADVICE)
            self._room = self.slots
            self.observations.resize(self._room)


def _bits(rows: np.ndarray) -> np.ndarray:
    return rows.reshape(len(rows), -1).view(np.uint8)


def _plan(root: Any, segment: Segment, time_limit: int | None) -> _Steps:
    def read(source: Source | None) -> np.ndarray:
        if source is None:
            return np.zeros(segment.steps, np.float32)
        return source.read(root, 0, segment.steps).reshape(-1)

    terminated, reward = read(segment.terminated) != 0, read(segment.rewards)
    if segment.terminated is None:
        terminated[-1] = bool(segment.success)
    last = (read(segment.boundaries) != 0) | (terminated & segment.layout.terminations_end)
    last[-1] = True
    terminated &= last  # robomimic flags every successful step, and d3rlpy may flag two
    if time_limit and segment.hides_time_limits:
        elapsed = np.arange(1, segment.steps + 1)
        since = elapsed - np.maximum.accumulate(elapsed * last)  # steps since the last end
        last |= since % time_limit == 0
    if segment.rewards is None:
        reward[-1] = bool(segment.success)
    if (non_finite := ring.non_finite_rewards(reward)).any():
        step = int(non_finite.argmax())
        in_flat_file = f"row {step}, in episode {last[:step].sum()}"
        place = in_flat_file if segment.layout.is_flat else f"step {step}"
        raise ValueError(f"non-finite reward (in float32) {reward[step]} at {place}")

    steps = _Steps(reward.astype(np.float32), terminated, last, np.ones(segment.steps, bool))
    if segment.obs_after_action:  # each observation goes with the following step
        return _Steps(*(np.roll(each, -1) for each in steps))._replace(kept=~last)
    if segment.next_obs is None and not segment.layout.has_final_obs:
        steps.kept[:] = terminated | ~last  # a time limit's step has no known successor
        last[:-1] |= ~steps.kept[1:]
    return steps
