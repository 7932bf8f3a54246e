"""The replay buffer."""

from collections.abc import Mapping
from typing import Any, TypedDict, Unpack, overload

from numpy.typing import NDArray

from vecprep._arrays.checks import check_int
from vecprep._arrays.types import AnyBatch, ArrayLike, Device, Tensor
from vecprep._core.settings import FixedSetting
from vecprep._ops.info import join_info
from vecprep._persistence.interrupts import Commit
from vecprep._persistence.saved import State, check_same_settings
from vecprep.replay._samples import KindT
from vecprep.replay._storage.rings import Rings
from vecprep.replay._storage.stacks import FrameCounts, Stacking
from vecprep.replay._transitions import TransitionBuffer


class ReplayOptions(TypedDict, total=False):
    """The keyword arguments of `ReplayBuffer`, but for `device`."""

    n_step: int
    gamma: float
    seed: int | None
    frame_stack: FrameCounts | None
    stack_axis: int


class ReplayBuffer(TransitionBuffer[KindT]):
    """Holds each env's last `capacity` steps, and samples them uniformly with n-step returns.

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

    num_envs = FixedSetting[int]()
    capacity = FixedSetting[int]()
    frame_stack = FixedSetting[FrameCounts | None]()
    stack_axis = FixedSetting[int]()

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
        self._longest = self._capacity
        self._stacking = Stacking(frame_stack, stack_axis, self._capacity)
        self._core.rings = Rings.empty(self._num_envs, self._stacking, self._device)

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
            action: [env, ...], nested or not. Any numbers convert to a stored float dtype.
            reward: [env], finite. It may have more axes, for agents or objectives.
            next_obs: What followed: at an episode's end the final observation, not the reset one.
            terminated: [env].
            truncated: [env].
            mask: [env]; False where the step is no transition. All of such a row is ignored.
            first: [env]; True where `obs` comes from an outside reset, and False where it is the
                previous `next_obs`. Without it, the two are compared bit by bit, and eight
                differences in a row are an error.
            info: More arrays by name, [env, ...], to come back under `"info"`.
        """
        core = self._core
        with core.lock:
            if core.faults is not None:
                core.check_room()
            action = action if info is None else join_info(action, info)
            core.add(obs, action, reward, next_obs, terminated, truncated, mask, first)

    def _get_state(self) -> State:
        sizes = {"num_envs": self._num_envs, "capacity": self._capacity}
        return {**super()._get_state(), **sizes, **self._core.rings.get_state()}

    def _prepare_load(self, state: State) -> Commit:
        check_same_settings(state, {"num_envs": self._num_envs})
        load_sampling = super()._prepare_load(state)
        rings, fill = self._core.rings.prepare_load(state)
        self._core.check_reuse(rings is self._core.rings)

        def commit() -> None:
            self._core.rings, self._core.loads = rings, self._core.loads + 1
            fill()
            load_sampling()

        return commit

    def _settings(self) -> dict[str, Any]:
        sizes = {"num_envs": self._num_envs, "capacity": self._capacity}
        return {**super()._settings(), **sizes, **self._stacking.settings()}

    def _contents(self) -> State:
        nestings = [store.nesting for store in self._core.rings.stores]  # JSON loses some keys
        return {**super()._contents(), "nestings": nestings}

    def _fill(self, contents: State) -> None:
        super()._fill(contents)
        for store, nesting in zip(self._core.rings.stores, contents["nestings"], strict=True):
            store.nesting = nesting
