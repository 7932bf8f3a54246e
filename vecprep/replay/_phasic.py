"""The rollouts that Phasic Policy Gradient keeps for its auxiliary phase."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from vecprep._batch import tree
from vecprep._batch.backend import Array, Batch, is_tensor, to_kind, to_tensor
from vecprep._batch.checks import check_bool, check_int, leaves_of
from vecprep._batch.stateful import Commit, State, Stateful, check_same_settings
from vecprep._batch.types import AnyBatch, Device
from vecprep.replay._column import check_device
from vecprep.replay._draws import check_saved_count, first_draw
from vecprep.replay._memory import claiming
from vecprep.replay._rollout import rollout_shape
from vecprep.replay._store import Schema, Store

_NAMES = ("obs", "value_targets")


class PhasicBuffer(Stateful):
    """Keep the observations and value targets of a phase, and deal them out in minibatches.

    Memory is allocated once, by the first `add`, in the dtypes that come: frames stay uint8.

    Args:
        rollouts_per_phase: How many rollouts make an auxiliary phase due.
        cooldown: How many rollouts to ignore after each phase.
        max_phases: After this many phases, free the memory and ignore all rollouts.
        device: None stores and returns arrays; a torch device, tensors there.
        seed: Repeats the order of the minibatches.

    Examples:
        >>> import numpy as np
        >>> buffer = PhasicBuffer(rollouts_per_phase=2, seed=0)
        >>> frames, targets = np.zeros((16, 4, 64, 64, 3), np.uint8), np.zeros((16, 4), np.float32)
        >>> buffer.add(frames, targets), buffer.add(frames, targets)
        (False, True)
        >>> [batch["obs"].shape for batch in buffer.minibatches(4)]
        [(64, 64, 64, 3), (64, 64, 64, 3)]
        >>> buffer.end_phase()
    """

    def __init__(
        self,
        rollouts_per_phase: int = 32,
        *,
        cooldown: int = 0,
        max_phases: int | None = None,
        device: Device | None = None,
        seed: int | None = None,
    ) -> None:
        self._size = check_int("rollouts_per_phase", rollouts_per_phase, 1)
        self._cooldown = check_int("cooldown", cooldown, 0)
        self._max_phases = None if max_phases is None else check_int("max_phases", max_phases, 0)
        self._device = check_device(device)
        self._draw = first_draw(seed)
        self._stores: dict[str, Store] = {}
        self._shape = (0, 0)  # steps and envs
        self._held = self._waiting = self._phases = 0

    def __len__(self) -> int:
        """Count the rollouts held."""
        return self._held

    @property
    def phases(self) -> int:
        """How many phases have ended."""
        return self._phases

    @property
    def obs(self) -> Batch:
        """A view of the observations held, [rollout, time, env, ...]."""
        return self._view("obs")

    @property
    def value_targets(self) -> Batch:
        """A view of the value targets held, [rollout, time, env, ...]."""
        return self._view("value_targets")

    def _view(self, name: str) -> Batch:
        if not self._stores:
            raise ValueError(f"the buffer is empty: it has no {name} before a rollout is stored")
        leading = (self._held, *self._shape)
        rows = self._held * self._shape[0] * self._shape[1]
        return self._stores[name].map(
            lambda column: column.values()[:rows].reshape(leading + column.shape)
        )

    def _is_finished(self) -> bool:
        return self._max_phases is not None and self._phases >= self._max_phases

    def add(self, obs: AnyBatch, value_targets: AnyBatch) -> bool:
        """Store a copy of one rollout, unless a cooldown runs or the last phase has ended.

        Args:
            obs: [time, env, ...], nested or not.
            value_targets: [time, env, ...].

        Returns:
            Whether an auxiliary phase is due. If so, call `end_phase` before the next `add`.
        """
        if self._held == self._size:
            raise ValueError(
                f"the buffer is full with {self._size} rollouts: "
                "run the auxiliary phase and call end_phase() before the next add"
            )
        if self._is_finished():
            return False
        batches = dict(zip(_NAMES, (obs, value_targets), strict=True))
        shape = self._shape if self._stores else rollout_shape("obs", obs)
        stores = self._stores or self._allocate(batches, shape)
        writes = [
            (column, column.convert(leaf))
            for name, store in stores.items()
            for column, leaf in zip(
                store.columns.values(),
                store.check(name, batches[name], shape, converts=name != "obs"),
                strict=True,
            )
        ]
        self._stores, self._shape = stores, shape
        if self._waiting:
            self._waiting -= 1
            return False
        for column, leaf in writes:
            column.values().reshape(self._size, *leaf.shape)[self._held] = leaf
        self._held += 1
        return self._held == self._size

    def _allocate(self, batches: dict[str, Batch], shape: tuple[int, int]) -> dict[str, Store]:
        if 0 in shape:
            raise ValueError(f"a rollout needs at least one step and one env, got shape {shape}")
        schemas = {name: Schema.of(name, batches[name], shape, self._device) for name in _NAMES}
        rows = self._size * shape[0] * shape[1]
        what = f"a phase of {self._size} rollouts of {shape[0]} steps in {shape[1]} envs"
        needed = rows * sum(schema.nbytes for schema in schemas.values())
        with claiming(what, needed, self._device, "lower rollouts_per_phase"):
            return {name: Store.empty(schemas[name], rows, self._device) for name in _NAMES}

    def minibatches(
        self, segments: int, *, extras: Mapping[str, AnyBatch] | None = None, flat: bool = False
    ) -> Iterator[dict[str, Batch]]:
        """Go once through every step held, in a new random order.

        Args:
            segments: The size of a minibatch. A segment is one env's part of one rollout. The last
                minibatch is smaller if the segments held do not divide evenly.
            extras: More arrays by name, [rollout, time, env, ...], such as the old policy's logits.
            flat: Shuffle single steps into minibatches of the same size. Otherwise a minibatch is
                whole segments, one after another, each in time order.

        Returns:
            Dicts of `obs`, `value_targets` and the extras, each a copy shaped [sample, ...].
        """
        segments, flat = check_int("segments", segments, 1), check_bool("flat", flat)
        self._check_not_empty("minibatches")
        extras = {} if extras is None else extras
        if not isinstance(extras, Mapping):
            raise TypeError(f"extras must be a dict of arrays, got {type(extras).__name__}")
        leading = (self._held, *self._shape)
        checked = {}
        for name, extra in extras.items():
            if name in _NAMES:
                raise ValueError(f"extras cannot use the name {name!r}, which the buffer fills")
            checked[name] = tree.nesting_of(extra), leaves_of(f"extras[{name!r}]", extra, leading)

        random = np.random.default_rng(self._draw)
        self._draw += 1
        rows = np.arange(np.prod(leading)).reshape(leading)
        units = rows.reshape(-1) if flat else rows.swapaxes(1, 2).reshape(-1, self._shape[0])
        order = random.permutation(units).reshape(-1)
        return self._deal(order, segments * self._shape[0], checked, self._phases)

    def _deal(
        self, order: np.ndarray, size: int, extras: dict[str, Any], phase: int
    ) -> Iterator[dict[str, Batch]]:
        on_device = None if self._device is None else to_tensor(order, self._device)
        for start in range(0, len(order), size):
            if phase != self._phases:
                raise ValueError("the phase that these minibatches belong to has ended")
            part = slice(start, start + size)
            yield self._minibatch(
                order[part], None if on_device is None else on_device[part], extras
            )

    def _minibatch(self, rows: np.ndarray, on_device: Any, extras: dict[str, Any]) -> Batch:
        steps, num_envs = self._shape

        def pick(leaf: Array) -> Array:  # by three indices, since a reshape could copy it whole
            at: Array = rows
            if is_tensor(leaf):
                at = on_device if leaf.device == self._device else to_tensor(rows, leaf.device)
            picked = leaf[at // (steps * num_envs), at // num_envs % steps, at % num_envs]
            return to_kind(picked, self._device)

        at = rows if on_device is None else on_device
        batch = {name: store.take(at) for name, store in self._stores.items()}
        for name, (nesting, leaves) in extras.items():
            picked = {path: pick(leaf) for path, leaf in leaves.items()}
            batch[name] = tree.replace_leaves(nesting, picked)
        return batch

    def end_phase(self) -> None:
        """Drop the rollouts held, count the phase and start the cooldown."""
        self._check_not_empty("end_phase")
        self._held, self._waiting = 0, self._cooldown
        self._phases += 1
        if self._is_finished():
            self._stores = {}

    def _check_not_empty(self, method: str) -> None:
        if not self._held:
            raise ValueError(f"the buffer is empty: call {method}() once add() has returned True")

    def _get_state(self) -> State:
        groups = (1, self._size, *self._shape)
        return {
            "rollouts_per_phase": self._size,
            "draw": self._draw,
            "held": self._held,
            "waiting": self._waiting,
            "phases": self._phases,
            "shape": list(self._shape),
            "stores": {
                name: store.get_state(groups, self._held) for name, store in self._stores.items()
            },
        }

    def _prepare_load(self, state: State) -> Commit:
        check_same_settings(state, {"rollouts_per_phase": self._size})
        held = check_saved_count("number of rollouts", state["held"], self._size)
        draw, waiting, phases = (
            check_saved_count(name, state[name]) for name in ("draw", "waiting", "phases")
        )
        steps, num_envs = (check_saved_count("shape", size) for size in state["shape"])
        stores = {}
        if held or state["stores"]:
            groups = (1, self._size, check_int("steps", steps, 1), check_int("envs", num_envs, 1))
            for name in _NAMES:
                saved = state["stores"][name]
                stores[name] = Store.from_state(name, saved, groups, held, self._device)

        def commit() -> None:
            self._stores, self._shape, self._draw = stores, (steps, num_envs), draw
            self._held, self._waiting, self._phases = held, waiting, phases

        return commit
