"""The replay buffer."""

import warnings
from typing import Any, overload

import numpy as np
from numpy.typing import NDArray

from vecprep._batch.backend import Array, takes_device_path, to_kind, to_numpy, to_tensor
from vecprep._batch.checks import check_flags, check_int, check_mask, check_numbers
from vecprep._batch.stateful import Commit, State, check_same_settings
from vecprep._batch.types import AnyBatch, ArrayLike, Device, Tensor
from vecprep._ops import host
from vecprep._ops import ring as at
from vecprep._ops.ring import LEFT_OUT, MISMATCHES, Step
from vecprep.pickles import Pickled
from vecprep.replay._rings import Rings
from vecprep.replay._samples import KindT
from vecprep.replay._store import Schema, Store
from vecprep.replay._transitions import TransitionBuffer

_BOOL, _FLOAT64 = np.dtype(np.bool_), np.dtype(np.float64)


class ReplayBuffer(TransitionBuffer[KindT], Pickled):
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

    holds_raw_data = True

    @overload
    def __init__(
        self: "ReplayBuffer[NDArray[Any]]", num_envs: int, capacity: int, *, n_step: int = 1,
        gamma: float = 0.99, device: None = None, seed: int | None = None,
    ) -> None: ...  # fmt: skip
    @overload
    def __init__(
        self: "ReplayBuffer[Tensor]", num_envs: int, capacity: int, *, n_step: int = 1,
        gamma: float = 0.99, device: Device, seed: int | None = None,
    ) -> None: ...  # fmt: skip
    def __init__(
        self,
        num_envs: int,
        capacity: int,
        *,
        n_step: int = 1,
        gamma: float = 0.99,
        device: Device | None = None,
        seed: int | None = None,
    ) -> None:
        self._num_envs = check_int("num_envs", num_envs, 1)
        self._capacity = check_int("capacity", capacity, 1)
        super().__init__(n_step, gamma, device, seed)
        self._shape, self._longest = (self._num_envs,), self._capacity
        self._rings = Rings.empty(self._num_envs, self._capacity, self._device)
        self._warned: set[int] = set()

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
        self._report()
        return super().__len__()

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
            reward: [env], finite.
            next_obs: What followed: at an episode's end the final observation, not the reset one.
            terminated: [env].
            truncated: [env].
            mask: [env]; False where the step is no transition. All of such a row is ignored.
            first: [env]; True where `obs` comes from an outside reset, and False where it is the
                previous `next_obs`. Without it, the two are compared bit by bit.
        """
        rings, shape = self._rings, self._shape
        if not rings.stores:
            named = {"obs": obs, "action": action}
            schemas = [Schema.of(name, batch, shape, self._device) for name, batch in named.items()]
            rings = Rings.empty(self._num_envs, self._capacity, self._device, *schemas)
        ops, (observations, actions) = self._implementation()[0], rings.stores
        bits = Store.to_bytes if ops is host else Store.to_words
        numbers = _on_host if ops is host else self._on_device
        step = Step(
            bits(observations, "obs", obs, shape),
            bits(actions, "action", action, shape, converts=True),
            numbers("reward", reward, shape, _FLOAT64, _check_rewards),
            bits(observations, "next_obs", next_obs, shape),
            numbers("terminated", terminated, shape, _BOOL, check_flags),
            numbers("truncated", truncated, shape, _BOOL, check_flags),
            None if mask is None else numbers("mask", mask, shape, _BOOL, check_mask),
            None if first is None else numbers("first", first, shape, _BOOL, check_mask),
        )
        if ops is not host and not (takes_device_path(reward) or takes_device_path(mask)):
            _require_finite(reward, mask)  # free to read
        status = ops.replay.write(rings.on_host if ops is host else rings.on_device, step)
        if status == at.REFUSED:
            _require_finite(reward, mask)
        self._rings = rings
        if status == at.STORED_BUT_MISMATCHING and MISMATCHES not in self._warned:
            self._report()

    def _on_device(self, name: str, value: Any, shape: tuple[int], _: Any, check: Any) -> Array:
        return to_kind(check(name, value, shape), self._device)

    def check_room(self) -> None:
        """Do nothing, since a ring always has room. `RecordTransitions` asks before each step."""

    def end_episodes(self, mask: Array, *, truncated: bool) -> None:
        """Tell the buffer, as `RecordTransitions` does, that these envs' episodes are over."""
        ops, ring = self._implementation()
        mask = to_numpy(mask) if ops is host else to_tensor(mask, self._device)
        at.end_episodes(ring, mask, truncated=truncated)

    def _report(self) -> None:
        """Warn once of each fault that the cursors have counted."""
        cursors = to_numpy(self._rings.cursors)
        if MISMATCHES not in self._warned and cursors[MISMATCHES].max() >= at.MISMATCH_LIMIT:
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

    def _get_state(self) -> State:
        self._report()
        sizes = {"num_envs": self._num_envs, "capacity": self._capacity}
        return {**super()._get_state(), **sizes, **self._rings.get_state()}

    def _prepare_load(self, state: State) -> Commit:
        check_same_settings(state, {"num_envs": self._num_envs, "capacity": self._capacity})
        load_draws = super()._prepare_load(state)
        rings = Rings.from_state(state, self._num_envs, self._capacity, self._device)

        def commit() -> None:
            load_draws()
            self._rings, self._seen_filled = rings, False

        return commit

    def _settings(self) -> dict[str, Any]:
        sizes = {"num_envs": self._num_envs, "capacity": self._capacity, "n_step": self._n_step}
        return {**sizes, "device": self._device, "seed": 0 if self._draws.is_seeded else None}

    def _contents(self) -> State:
        return {**ReplayBuffer._get_state(self), "place": self._draws.place}

    def _fill(self, contents: State) -> None:
        ReplayBuffer._prepare_load(self, contents)()
        self._draws.place = contents.get("place", self._draws.place)

    def _upgrade(self, attributes: dict[str, Any]) -> tuple[dict[str, Any], State]:
        for name in ("shape", "window", "probe", "seen_filled", "warned", "all", "none", "written"):
            del attributes[f"_{name}"]
        names = ("num_envs", "capacity", "n_step", "device", "gamma", "draw")
        old = {name: attributes.pop(f"_{name}") for name in names}
        stores = attributes.pop("_stores") or ()
        cursors, records, slots = map(attributes.pop, ("_cursors", "_table", "_slots"))
        state = Rings(cursors, records, slots, stores, old["device"]).get_state()
        return {"seed": 0, **{name: old[name] for name in names[:4]}}, {**old, **state}


def _check_rewards(name: str, value: Any, shape: tuple[int, ...]) -> Array:
    rewards = check_numbers(name, value)
    if rewards.shape != shape:
        raise ValueError(f"{name} must have shape {shape}, got {tuple(rewards.shape)}")
    return rewards


def _on_host(name: str, value: Any, shape: tuple[int], dtype: np.dtype, check: Any) -> Array:
    """Give one value for each env as a plain array of `dtype`."""
    if type(value) is not np.ndarray:
        value = to_numpy(check_numbers(name, value))
    if value.dtype == dtype and value.shape == shape and value.flags.carray:
        return value
    return check(name, value, shape).astype(dtype)


def _require_finite(reward: Any, mask: Any) -> None:
    rewards = to_numpy(reward)
    bad = at.unfit_rewards(rewards) & (mask is None or to_numpy(mask) != 0)
    if bad.any():
        raise ValueError(
            f"reward must be finite in float32, got {rewards[bad][0]} for env {bad.argmax()}; "
            "nothing was stored"
        )
