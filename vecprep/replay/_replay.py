"""The replay buffer."""

import math
import warnings
from collections.abc import Callable, Mapping
from typing import Any, TypedDict, Unpack, overload

import numpy as np
from numpy.typing import NDArray

from vecprep._arrays import tree
from vecprep._arrays.backend import Array, Batch, host_view, refuse_in_capture, to_kind, to_numpy
from vecprep._arrays.checks import check_flags, check_int, check_mask, check_numbers
from vecprep._arrays.types import AnyBatch, ArrayLike, Device, Tensor
from vecprep._ops import host, implementation_for
from vecprep._ops import ring as at
from vecprep._ops.ring import LEFT_OUT, MISMATCHES, REFUSED, Step
from vecprep._persistence.interrupts import Commit, run_atomically
from vecprep._persistence.saved import State, check_same_settings
from vecprep.replay._samples import KindT
from vecprep.replay._storage.rings import Rings
from vecprep.replay._storage.stacks import FrameCounts, Stacking
from vecprep.replay._storage.store import Schema
from vecprep.replay._transitions import TransitionBuffer

_BOOL, _FLOAT64 = np.dtype(np.bool_), np.dtype(np.float64)


class ReplayOptions(TypedDict, total=False):
    """The keyword arguments of `ReplayBuffer`, but for `device`."""

    n_step: int
    gamma: float
    seed: int | None
    frame_stack: FrameCounts | None
    stack_axis: int


class ReplayBuffer(TransitionBuffer[KindT]):
    """A ring of transitions for each env, sampled uniformly with n-step returns.

    Each observation is stored once: an env has `capacity + 1` slots, an episode of T steps takes
    T + 1 of them, and the oldest go first. Shapes, dtypes and nesting come from the first `add`.

    Args:
        num_envs: How many envs each `add` brings.
        capacity: Steps per env.
        n_step: The most steps that a sampled window spans, which may be set later.
        gamma: The discount, which may be set later.
        device: None stores and returns arrays; a torch device, tensors there.
        seed: Repeats the samples.
        frame_stack: How many frames an observation stacks, or by key such as `{"camera": 3}`.
            Stacks go in and the same stacks come out, while each frame is stored once. With
            stacks of K, there are `capacity + K` slots and an episode takes T + K.
        stack_axis: The axis of a batch that holds the frames, as so many equal parts.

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
        self: "ReplayBuffer[NDArray[Any]]", num_envs: int, capacity: int, *,
        device: None = None, **options: Unpack[ReplayOptions],
    ) -> None: ...  # fmt: skip
    @overload
    def __init__(
        self: "ReplayBuffer[Tensor]", num_envs: int, capacity: int, *,
        device: Device, **options: Unpack[ReplayOptions],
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
        frame_stack: FrameCounts | None = None,
        stack_axis: int = 1,
    ) -> None:
        self._num_envs = check_int("num_envs", num_envs, 1)
        self._capacity = check_int("capacity", capacity, 1)
        super().__init__(n_step, gamma, device, seed)
        self._shape, self._longest = (self._num_envs,), self._capacity
        self._stacking = Stacking(frame_stack, stack_axis, self._capacity)
        self._rings = Rings.empty(self._num_envs, self._stacking, self._device)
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
        count = super().__len__()
        self._report()
        return count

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
            reward: [env], finite. It may have more axes, for agents or objectives.
            next_obs: What followed: at an episode's end the final observation, not the reset one.
            terminated: [env].
            truncated: [env].
            mask: [env]; False where the step is no transition. All of such a row is ignored.
            first: [env]; True where `obs` comes from an outside reset, and False where it is the
                previous `next_obs`. Without it, the two are compared bit by bit.
        """
        with self._lock:
            try:
                status, bound = REFUSED, self._rings.bound
                if bound is not None and self._device is None:
                    status = bound.write(
                        obs, action, reward, next_obs, terminated, truncated, mask, first
                    )
                if status == REFUSED:
                    status = self._write(
                        obs, action, reward, next_obs, terminated, truncated, mask, first
                    )
                self._after_write()
            except BaseException:
                run_atomically(self._after_write)
                raise
        if status == at.STORED_BUT_MISMATCHING and MISMATCHES not in self._warned:
            self._report()

    def _after_write(self) -> None:
        """Bring whatever else a subclass keeps in line with the rings."""

    def _write(self, *given: Any) -> int:
        """Check a step and write it: the route that takes anything."""
        obs, action, reward, next_obs, terminated, truncated, mask, first = given
        ops, shape = self._implementation()[0], self._shape
        self._refuse_on_host(ops, "adding to")
        if ops is host and self._device is not None and (bound := self._rings.bound):
            viewed = [part if (view := host_view(part)) is None else view for part in given]
            if (status := bound.write(*viewed)) != REFUSED:
                return status
        rings = self._rings if self._rings.stores else self._allocate(obs, action, reward)
        observations, actions = rings.stores
        numbers = _on_host if ops is host else self._on_device
        step = Step(
            observations.bits(ops, "obs", obs, shape),
            actions.bits(ops, "action", action, shape, converts=True),
            numbers("reward", reward, shape + rings.reward_shape, _FLOAT64, _check_rewards),
            observations.bits(ops, "next_obs", next_obs, shape),
            numbers("terminated", terminated, shape, _BOOL, check_flags),
            numbers("truncated", truncated, shape, _BOOL, check_flags),
            None if mask is None else numbers("mask", mask, shape, _BOOL, check_mask),
            None if first is None else numbers("first", first, shape, _BOOL, check_mask),
        )
        if ops is not host:
            _refuse_faults(rings, obs, reward, next_obs, mask, skips=is_on_device)
        status = ops.replay.write(rings.on_host if ops is host else rings.on_device, step)
        if status == REFUSED:
            _refuse_faults(rings, obs, reward, next_obs, mask, skips=lambda value: False)
        self._rings = rings
        return status

    def _allocate(self, obs: Batch, action: Batch, reward: Array) -> Rings:
        refuse_in_capture("a buffer's first add", "run the same step once before the capture")
        schemas = (
            Schema.of("obs", obs, self._shape, self._device),
            Schema.of("action", action, self._shape, self._device),
        )
        reward_shape = tuple(check_numbers("reward", reward).shape[1:])
        if not math.prod(reward_shape):
            raise ValueError(f"reward must hold a number for each env, got axes {reward_shape}")
        return Rings.empty(self._num_envs, self._stacking, self._device, reward_shape, schemas)

    def _on_device(self, name: str, value: Any, shape: Any, _: Any, check: Any) -> Array:
        return to_kind(check(name, value, shape), self._device)

    def check_room(self) -> None:
        """Internal: do nothing, since a ring always has room."""

    def end_episodes(self, mask: Array, *, truncated: bool) -> None:
        """Internal: take note that these envs' episodes are over."""
        with self._lock:
            ops, ring = self._implementation()
            mask = to_kind(mask, None if ops is host else self._device)
            run_atomically(lambda: at.end_episodes(ring, mask, truncated=truncated))

    def stand_ins(self, obs: Mapping[str, Array]) -> dict[str, Array]:
        """Internal: give leaves to follow `obs` where a termination has no final observation."""
        stacks = self._stacking.find({path: leaf.shape[1:] for path, leaf in obs.items()})
        return {**obs, **{path: stack.moved_on(obs[path]) for path, stack in stacks.items()}}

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
            stacks = " or a stack that had not moved on by one frame" * (self._stacking.depth > 1)
            warnings.warn(
                f"{cursors[LEFT_OUT].sum()} steps had a non-finite reward{stacks} (env "
                f"{cursors[LEFT_OUT].argmax()} most often) and were left out of the buffer",
                RuntimeWarning,
                stacklevel=3,
            )

    def _get_state(self) -> State:
        self._report()
        sizes = {"num_envs": self._num_envs, "capacity": self._capacity}
        return {**super()._get_state(), **sizes, **self._rings.get_state(self._stacking)}

    def _prepare_load(self, state: State) -> Commit:
        check_same_settings(state, {"num_envs": self._num_envs, "capacity": self._capacity})
        load_draws = super()._prepare_load(state)
        rings, fill = self._rings.prepare_load(state, self._stacking)

        def commit() -> None:
            self._rings, self._seen_filled = rings, False
            fill()
            load_draws()

        return commit

    def _settings(self) -> dict[str, Any]:
        sizes = {"num_envs": self._num_envs, "capacity": self._capacity}
        return {**super()._settings(), **sizes, **self._stacking.settings()}

    def _contents(self) -> State:
        nestings = [store.schema.nesting for store in self._rings.stores]  # JSON loses some keys
        return {**super()._contents(), "nestings": nestings}

    def _fill(self, contents: State) -> None:
        super()._fill(contents)
        for store, nesting in zip(self._rings.stores, contents["nestings"], strict=True):
            store.schema = Schema(nesting, store.schema.specs)


def is_on_device(value: Any) -> bool:
    """Tell whether reading a value could mean waiting for a device."""
    return implementation_for(value) is not host


def _check_rewards(name: str, value: Any, shape: tuple[int, ...]) -> Array:
    rewards = check_numbers(name, value)
    if rewards.shape != shape:
        raise ValueError(f"{name} must have shape {shape}, got {tuple(rewards.shape)}")
    return rewards


def _on_host(name: str, value: Any, shape: Any, dtype: np.dtype, check: Any) -> Array:
    """Give one value for each env as a plain array of `dtype`."""
    if type(value) is not np.ndarray:
        value = to_numpy(check_numbers(name, value))
    if value.dtype == dtype and value.shape == shape and value.flags.carray:
        return value
    return check(name, value, shape).astype(dtype)


def _refuse_faults(
    rings: Rings, obs: Batch, reward: Any, next_obs: Batch, mask: Any, skips: Callable[[Any], bool]
) -> None:
    """Raise for what makes a step unfit, as far as that takes no value which it `skips`."""
    if skips(mask):
        return
    counts = True if mask is None else to_numpy(mask) != 0
    if not skips(reward):
        rewards = to_numpy(reward).reshape(len(reward), -1)
        unfit = at.unfit_rewards(rewards)
        if (bad := unfit.any(1) & counts).any():
            env = bad.argmax()
            raise ValueError(
                f"reward must be finite in float32, got {rewards[env][unfit[env]][0]} for env "
                f"{env}; nothing was stored"
            )
    for path, column in rings.stores[0].columns.items():
        if column.stack.frames == 1:
            continue
        old, new = tree.flatten(obs)[path], tree.flatten(next_obs)[path]
        if skips(old) or skips(new):
            continue
        if (bad := ~column.stack.follows(to_numpy(old), to_numpy(new)) & counts).any():
            raise ValueError(
                f"next_obs{tree.where(path)} must be obs moved on by one frame, oldest first, and "
                f"is not for env {bad.argmax()}; nothing was stored. Check frame_stack and "
                "stack_axis, give an episode's final observation and not the reset one, and "
                "record before any normalisation or augmentation"
            )
