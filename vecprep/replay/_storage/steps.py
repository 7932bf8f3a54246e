"""The memory of a rollout, which on the host holds each observation once."""

from typing import Any

import numpy as np

from vecprep._arrays.backend import Array, host_view, to_kind, to_numpy
from vecprep._ops.columns import Column
from vecprep._persistence.interrupts import Commit
from vecprep._persistence.saved import State, check_saved_array
from vecprep.replay._storage.memory import claiming, zeros
from vecprep.replay._storage.slots import Slots
from vecprep.replay._storage.store import Store

AGENTS = "masked_agents"  # the store that comes with the first mask that has axes for agents
_RECENT_BYTES, _COMPARED_BYTES = 1 << 18, 1 << 24


class Steps(Slots):
    """Slots of [step, env], and the `next_obs` of each.

    Attributes:
        recent: A ring of `window` steps that takes each `next_obs`. On the host it is short, and
            `pack` empties it. A device has it whole, since it could not pack without waiting.
        packed: How many steps have left the ring. Their `next_obs` is the following step's `obs`,
            except in the rows where the two differ, which are kept separately.
        starts: The envs whose first transition here begins an episode.
    """

    def __init__(self, stores: dict[str, Store], shape: tuple[int, ...], device: Any) -> None:
        super().__init__(stores, shape, device)
        (self.window, num_envs), schema = shape, stores["obs"].schema
        size = max(schema.nbytes * num_envs, 1)
        if device is None or host_view(self.rows_of("mask")) is not None:
            self.window = min(self.window, max(_RECENT_BYTES // size, 2))
        with claiming("a rollout's next_obs", self.window * size, device, "lower steps"):
            self.recent = Store.empty(schema, self.window * num_envs, device)
        self._rows_at_once = max(_COMPARED_BYTES // size, 1) * num_envs
        self.starts = np.ones(num_envs, np.bool_)
        self.clear()

    def clear(self) -> None:
        self.packed = 0
        self._differing: list[tuple[np.ndarray, Store]] = []

    def pack(self, held: int) -> None:
        """Free the ring of all steps but the newest."""
        if len(rows := self._differing_in_ring(held)):
            self._differing.append((rows, self._copy(self.recent, rows % self.recent.rows)))
        self.packed = held - 1

    def newest_next_obs(self, held: int) -> dict[str, Array]:
        """View the leaves of the newest step's `next_obs`."""
        start = (held - 1) % self.window * (num_envs := self.shape[1])
        return {path: x[start : start + num_envs] for path, (x, _) in self.recent.columns.items()}

    def differs(self, held: int) -> np.ndarray:
        """Flag the steps whose `next_obs` is not the following `obs`. The newest has none."""
        flags = np.zeros((held, self.shape[1]), np.bool_)
        for rows in (self._differing_in_ring(held), *(rows for rows, _ in self._differing)):
            flags.reshape(-1)[rows] = True
        flags[-1:] = True
        return flags

    def next_obs(self, rows: np.ndarray) -> Store:
        """Copy out the `next_obs` of ascending rows."""
        obs, num_envs = self.stores["obs"], self.shape[1]
        if not (older := rows.searchsorted(self.packed * num_envs)):
            return self._copy(self.recent, rows % self.recent.rows)
        found, at = self._copy(obs, (rows + num_envs) % obs.rows), np.arange(older, len(rows))
        self._move(found, at, self.recent, rows[at] % self.recent.rows)
        for own, store in self._differing:
            at = rows.searchsorted(own) % len(rows)
            wanted = np.flatnonzero(rows[at] == own)
            self._move(found, at[wanted], store, wanted)
        return found

    def _bits(self, store: Store) -> list[Array]:
        device = self.working_device()
        return [to_kind(store.columns[path].bits(), device) for path in self.recent.columns]

    def _copy(self, store: Store, rows: np.ndarray) -> Store:
        read = self.reader(*(values for values, _ in store.columns.values()))
        columns = map(Column, read(to_kind(rows, self.working_device())))
        return Store(store.nesting, dict(zip(store.columns, columns, strict=True)), self.device)

    def _move(self, target: Store, to: np.ndarray, source: Store, rows: np.ndarray) -> None:
        to, rows = (to_kind(x, self.working_device()) for x in (to, rows))
        for new, old in zip(self._bits(target), self._bits(source), strict=True):
            new[to] = old[rows]

    def _compare(self, store: Store, at: slice, obs_rows: Any) -> Array:
        differs = False
        for own, obs in zip(self._bits(store), self._bits(self.stores["obs"]), strict=True):
            differs = differs | (own[at] != obs[obs_rows]).any(1)
        return differs

    def _differing_in_ring(self, held: int) -> np.ndarray:
        num_envs, size = self.shape[1], self.recent.rows
        first, count = self.packed * num_envs, max(held - 1 - self.packed, 0) * num_envs
        differs, done = zeros((count,), "bool", self.working_device()), 0
        while done < count:
            start, following = (first + done) % size, first + done + num_envs
            rows = min(count - done, size - start, self._rows_at_once)
            parts = slice(start, start + rows), slice(following, following + rows)
            differs[done : done + rows], done = self._compare(self.recent, *parts), done + rows
        return first + np.flatnonzero(to_numpy(differs))

    def get_state(self, held: int) -> State:
        """Under "next_obs" are only the rows that do not follow from `obs`."""
        state, rows = super().get_state(held), np.flatnonzero(self.differs(held))
        next_obs = self.next_obs(rows).get_state((1, len(rows), 1), len(rows))
        return {**state, "next_obs": {**next_obs, "rows": rows}, "starts": self.starts}

    def prepare_next_obs(self, state: State, held: int) -> Commit:
        """Return the commit that loads `next_obs` and `starts`, once `stores` are filled."""
        num_envs, saved = self.shape[1], state["next_obs"]
        starts = state.get("starts", np.zeros(num_envs, np.bool_))
        check_saved_array("starts of episodes", starts, (num_envs,), np.bool_)
        rows, groups = saved.get("rows"), (1, held, num_envs)
        if rows is None:
            rows = np.arange(held * num_envs)
        else:
            groups = (1, len(check_saved_array("rows", rows, (len(rows),), np.int64)), 1)
        newest = np.arange(max(held - 1, 0) * num_envs, held * num_envs)
        older = len(rows) - len(newest)
        store, fill = Store.prepare_load("next_obs", saved, groups, groups[1], self.device)
        is_ordered = (np.diff(rows, prepend=-1) > 0).all() and np.array_equal(rows[older:], newest)
        if not is_ordered or (older and not held) or store.specs != self.recent.specs:
            raise ValueError("the saved rollout is damaged: its next_obs do not fit its steps")

        def commit() -> None:
            fill()
            following = to_kind(rows[:older] + num_envs, self.working_device())
            kept = np.flatnonzero(to_numpy(self._compare(store, slice(older), following)))
            self._move(self.recent, newest % self.recent.rows, store, np.arange(older, len(rows)))
            self._differing, self.starts = [(rows[kept], self._copy(store, kept))], starts.copy()
            self.packed = max(held - 1, 0)

        return commit
