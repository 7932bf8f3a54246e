"""The replay buffer."""

import warnings
from typing import Any

import numpy as np

from vecprep._batch.backend import Array, Batch, is_tensor, takes_device_path, to_numpy
from vecprep._batch.checks import check_flags, check_int, check_mask, check_numbers
from vecprep._batch.stateful import Commit, State, check_same_settings, check_saved_array
from vecprep.replay import _host, _ring
from vecprep.replay._column import to_kind, zeros
from vecprep.replay._ring import FLAGS, HEAD, LEFT_OUT, MISMATCHES, NEXT, OPEN, USED
from vecprep.replay._sampler import Sampler
from vecprep.replay._store import Layout, Store, claiming

_BOOL, _FLOAT64 = np.dtype(np.bool_), np.dtype(np.float64)


class ReplayBuffer(Sampler):
    """A ring of transitions for each env, sampled uniformly with n-step returns.

    Each observation is stored once: an env has `capacity + 1` slots, an episode of T steps takes
    T + 1 of them, and the oldest go first. Shapes, dtypes and nesting come from the first `add`.

    Args:
        num_envs: How many envs each `add` brings.
        capacity: Steps per env.
        n_step: The most steps that a sampled window spans.
        gamma: The discount, which may be set later.
        device: None stores and returns arrays; a torch device, tensors there.
        seed: Repeats the samples.

    Examples:
        >>> buffer = ReplayBuffer(num_envs=1, capacity=100, n_step=2, gamma=0.5, seed=0)
        >>> buffer.add([0.0], [0], [1.0], [1.0], terminated=[False], truncated=[False])
        >>> buffer.add([1.0], [0], [2.0], [2.0], terminated=[False], truncated=[True])
        >>> batch = buffer.sample(32)
        >>> sorted(set(zip(*(batch[key].tolist() for key in ("obs", "reward", "discount")))))
        [(0.0, 2.0, 0.25), (1.0, 2.0, 0.5)]
    """

    def __init__(
        self,
        num_envs: int,
        capacity: int,
        *,
        n_step: int = 1,
        gamma: float = 0.99,
        device: Any = None,
        seed: int | None = None,
    ) -> None:
        self._num_envs = check_int("num_envs", num_envs, 1)
        self._capacity = check_int("capacity", capacity, 1)
        super().__init__(n_step, gamma, device, seed)
        self._shape, self._slots = (self._num_envs,), self._capacity + 1
        self._window = min(self._n_step, self._capacity)
        self._cursors, self._table = self._allocate_rings()
        self._stores = None
        self._warned: set[int] = set()
        # Arguments that kernels take in place of None, and their scratch space.
        self._all, self._none = np.ones(self._shape, bool), np.zeros(self._shape, bool)
        self._written = np.empty((3, self._num_envs), np.int64)

    @property
    def num_envs(self) -> int:
        """How many envs each `add` brings."""
        return self._num_envs

    @property
    def capacity(self) -> int:
        """Steps per env."""
        return self._capacity

    def __len__(self) -> int:
        """Count the transitions held. On a GPU this waits for the device."""
        cursors = to_numpy(self._cursors)
        self._report(cursors)
        return int(cursors[_ring.HELD].sum())

    def _claiming(self, obs_bytes: int, action_bytes: int) -> Any:
        per_env = self._slots * obs_bytes + self._capacity * (action_bytes + _ring.TRANSITION_BYTES)
        what = f"a buffer of {self._capacity:,} steps for each of {self._num_envs:,} envs"
        if not obs_bytes:
            what += ", before any observation,"
        advice = "lower capacity, which counts steps per env"
        return claiming(what, self._num_envs * per_env, self._device, advice)

    def _allocate_rings(self) -> tuple[Array, Array]:
        with self._claiming(0, 0):
            cursors = zeros((_ring.CURSORS, self._num_envs), "int64", self._device)
            table = zeros((self._num_envs, self._capacity, _ring.FIELDS), "int32", self._device)
        if self._capacity > _ring.MAX_CAPACITY:
            raise ValueError(f"capacity must be at most {_ring.MAX_CAPACITY}, got {self._capacity}")
        cursors[HEAD] = self._capacity  # so that the first observation takes slot 0
        return cursors, table

    def _allocate_stores(self, obs: Batch, action: Batch) -> tuple[Store, Store]:
        obs_layout = Layout.of("obs", obs, self._shape, self._device)
        action_layout = Layout.of("action", action, self._shape, self._device)
        with self._claiming(obs_layout.nbytes, action_layout.nbytes):
            return (
                Store.empty(obs_layout, self._num_envs * self._slots, self._device),
                Store.empty(action_layout, self._num_envs * self._capacity, self._device),
            )

    def add(
        self,
        obs: Batch,
        action: Batch,
        reward: Array,
        next_obs: Batch,
        terminated: Array,
        truncated: Array,
        *,
        mask: Array | None = None,
        first: Array | None = None,
    ) -> None:
        """Store a copy of one step of every env. A refused step stores nothing.

        Args:
            obs: What the actions were chosen on, [env, ...], nested or not.
            action: [env, ...], nested or not.
            reward: [env], finite.
            next_obs: What followed: at an episode's end the final observation, not the reset one.
            terminated: [env].
            truncated: [env].
            mask: [env]; False where the step is no transition. All of such a row is ignored.
            first: [env]; True where `obs` comes from an outside reset, and False where it is the
                previous `next_obs`. Without it, the two are compared bit by bit.
        """
        stores = self._stores or self._allocate_stores(obs, action)
        if self._probe is not None and takes_device_path(self._probe):
            self._add_on_device(
                stores, obs, action, reward, next_obs, terminated, truncated, mask, first
            )
            self._stores = stores
            return

        shape, (observations, actions) = self._shape, stores
        olds = observations.to_bytes("obs", obs, shape)
        news = observations.to_bytes("next_obs", next_obs, shape)
        moves = actions.to_bytes("action", action, shape, converts=True)
        reward = _for_kernel("reward", reward, shape, _FLOAT64, _check_rewards)
        terminated = _for_kernel("terminated", terminated, shape, _BOOL, check_flags)
        truncated = _for_kernel("truncated", truncated, shape, _BOOL, check_flags)
        mask = self._all if mask is None else _for_kernel("mask", mask, shape, _BOOL, check_mask)
        obs_data, action_data, written = observations.data, actions.data, self._written
        if first is not None:
            restart = _for_kernel("first", first, shape, _BOOL, check_mask)
        elif len(olds) == 1:
            restart = self._none
        else:
            restart = self._none.copy()
            for i in range(1, len(olds)):
                _host.mark_mismatches(restart, self._cursors, obs_data[i], olds[i])

        status = _host.add_step(
            self._cursors, self._table, written, obs_data[0], action_data[0],
            olds[0], moves[0], reward, news[0], terminated, truncated, mask, restart, first is None,
        )  # fmt: skip
        if status == _host.REFUSED:
            _require_finite(reward, mask)
        self._stores = stores
        if len(olds) + len(moves) > 2:
            for i in range(1, len(olds)):
                _host.scatter(obs_data[i], olds[i], written, 0)
                _host.scatter(obs_data[i], news[i], written, 1)
            for i in range(1, len(moves)):
                _host.scatter(action_data[i], moves[i], written, 2)
        if status == _host.STORED_BUT_MISMATCHING and MISMATCHES not in self._warned:
            self._report(self._cursors)

    def _add_on_device(self, stores: tuple[Store, Store], *step: Any) -> None:
        from vecprep.replay._device import add_step

        obs, action, reward, next_obs, terminated, truncated, mask, first = step
        shape, device, (observations, actions) = self._shape, self._device, stores
        olds = observations.to_words("obs", obs, shape)
        news = observations.to_words("next_obs", next_obs, shape)
        moves = actions.to_words("action", action, shape, converts=True)
        reward = _check_rewards("reward", reward, shape)
        terminated = to_kind(check_flags("terminated", terminated, shape), device)
        truncated = to_kind(check_flags("truncated", truncated, shape), device)
        mask = None if mask is None else check_mask("mask", mask, shape)
        first = None if first is None else to_kind(check_mask("first", first, shape), device)
        if not (takes_device_path(reward) or takes_device_path(mask)):  # free to read
            _require_finite(to_numpy(reward), self._all if mask is None else to_numpy(mask))
        if not takes_device_path(reward):
            reward = to_kind(reward, "cpu").float()  # not every device has float64
        add_step(
            *self._tensors(),
            list(zip(observations.words(), olds, news, strict=True)),
            list(zip(actions.words(), moves, strict=True)),
            to_kind(reward, device).float(),
            terminated,
            truncated,
            terminated.new_ones(shape) if mask is None else to_kind(mask, device),
            first,
        )

    def _end_episodes(self, mask: Array, *, truncated: bool) -> None:
        """Let no later step continue these envs' episodes, and perhaps flag their last step."""
        cursors, table = self._tensors() if self._uses_torch() else (self._cursors, self._table)
        mask = to_kind(mask, self._device if is_tensor(cursors) else None)
        if truncated:
            envs = (mask | True).cumsum(0) - 1  # an arange, of either kind
            last = (cursors[NEXT] - 1) % self._capacity
            table[envs, last, FLAGS] |= cursors[OPEN] * mask * _ring.TRUNCATED
        cursors[OPEN] *= ~mask

    def _report(self, cursors: np.ndarray) -> None:
        """Warn once of each fault that the cursors have counted."""
        if MISMATCHES not in self._warned and cursors[MISMATCHES].max() >= _ring.MISMATCH_LIMIT:
            self._warned.add(MISMATCHES)
            warnings.warn(
                f"obs keeps differing from the previous next_obs (env "
                f"{cursors[MISMATCHES].argmax()}), so each step counts as an outside reset: n-step "
                "returns become 1-step ones and half the capacity is lost. Store raw observations, "
                "copy them if the env reuses its array, or pass first=",
                RuntimeWarning,
                stacklevel=3,
            )
        if LEFT_OUT not in self._warned and cursors[LEFT_OUT].any():
            self._warned.add(LEFT_OUT)
            warnings.warn(
                f"{cursors[LEFT_OUT].sum()} steps had a non-finite reward (env "
                f"{cursors[LEFT_OUT].argmax()} most often) and were left out of the buffer",
                RuntimeWarning,
                stacklevel=3,
            )

    def _extents(self, cursors: np.ndarray) -> tuple[tuple[tuple[int, int], int], ...]:
        """Give the shape of the observation ring and of the action ring, and their used length."""
        used = int(cursors[USED].max())
        sizes = (self._slots, self._capacity)
        return tuple(((self._num_envs, size), min(used, size)) for size in sizes)

    def _get_state(self) -> State:
        cursors = to_numpy(self._cursors)
        self._report(cursors)
        extents = self._extents(cursors)
        return {
            **super()._get_state(),
            "num_envs": self._num_envs,
            "capacity": self._capacity,
            "cursors": cursors,
            "table": to_numpy(self._table[:, : extents[1][1]]),
            "obs": self._stores and self._stores[0].get_state(*extents[0]),
            "action": self._stores and self._stores[1].get_state(*extents[1]),
        }

    def _prepare_load(self, state: State) -> Commit:
        check_same_settings(state, {"num_envs": self._num_envs, "capacity": self._capacity})
        load_sampler = super()._prepare_load(state)
        shape: tuple[int, ...] = (_ring.CURSORS, self._num_envs)
        saved_cursors = check_saved_array("cursors", state["cursors"], shape, np.int64)
        extents = self._extents(saved_cursors)
        used = extents[1][1]
        shape = (self._num_envs, used, _ring.FIELDS)
        saved_table = check_saved_array("transitions", state["table"], shape, np.int32)
        _ring.check_saved_ring(saved_cursors, saved_table, self._capacity)
        stores = None
        if used or state["obs"] is not None:
            stores = (
                Store.from_state("obs", state["obs"], *extents[0], self._device),
                Store.from_state("action", state["action"], *extents[1], self._device),
            )
        cursors, table = self._allocate_rings()
        device = self._device if is_tensor(table) else None
        cursors[:], table[:, :used] = to_kind(saved_cursors, device), to_kind(saved_table, device)

        def commit() -> None:
            load_sampler()
            self._cursors, self._table, self._stores = cursors, table, stores
            self._seen_filled = False

        return commit


def _check_rewards(name: str, value: Any, shape: tuple[int, ...]) -> Array:
    rewards = check_numbers(name, value)
    if rewards.shape != shape:
        raise ValueError(f"{name} must have shape {shape}, got {tuple(rewards.shape)}")
    return rewards


def _for_kernel(name: str, value: Any, shape: tuple[int], dtype: np.dtype, check: Any) -> Array:
    """Give one value for each env as a plain array of `dtype`."""
    if type(value) is not np.ndarray:
        value = to_numpy(check_numbers(name, value))
    if value.dtype == dtype and value.shape == shape and value.flags.carray:
        return value
    return check(name, value, shape).astype(dtype)


def _require_finite(rewards: np.ndarray, mask: np.ndarray) -> None:
    bad = _ring.unfit_rewards(rewards) & mask
    if bad.any():
        raise ValueError(
            f"reward must be finite in float32, got {rewards[bad][0]} for env {bad.argmax()}; "
            "nothing was stored"
        )
