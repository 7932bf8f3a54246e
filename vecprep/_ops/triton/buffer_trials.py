"""The trials of the buffers' kernels: the same steps on a few envs, with the same columns."""

import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vecprep._arrays import tree
from vecprep._ops import faults, sum_tree
from vecprep._ops import ring as at
from vecprep._ops.binding import BoundStep
from vecprep._ops.columns import Column, Columns
from vecprep._ops.device_faults import DeviceFaults
from vecprep._ops.generator import Generator
from vecprep._ops.mirrored import MirroredArray
from vecprep._ops.recorder import Recorder
from vecprep._ops.replay_state import ReplayState
from vecprep._ops.slots import RolloutState
from vecprep._ops.torch import buffers as reference

Bind = Callable[..., BoundStep]

_ENVS, _CAPACITY, _LENGTH = 5, 4, 2


def try_add(bind: Bind, like: Any, modes: Any, example: Sequence[Any]) -> list[Tensor]:
    """`example` has the kernel's arguments, and `modes` are a recorder's or None."""
    state, recorder, written, seeds = _filled(like), None, [], itertools.count()
    for time in (_CAPACITY + 2, _CAPACITY + 3, 0):
        obs, action, _, next_obs, *_ = _step(state, time)
        reward = _noise(next(seeds), 3, example[4])
        flags = [x if x is None else _noise(next(seeds), 3, x) for x in example[5:]]
        reward[0] = torch.nan if reward.is_floating_point() else 0
        if modes:
            needs_reset = MirroredArray(np.arange(_ENVS) == 1)
            recorder = recorder or Recorder(obs, reward.device, needs_reset, *modes)
            obs, flags[3] = recorder, None if example[3][0] is None else _step(state, time, 50)[3]
        step = obs, action, reward, next_obs, *flags
        bind(state, *step)(*step)
    if recorder:
        written = [*recorder.obs.values(), recorder.first, recorder.needs_reset.on(recorder.device)]
    return _comparable(*_contents(state), *written)


def try_sample(bind: Bind, like: ReplayState) -> list[Tensor]:
    sample = bind(state := _filled(like))
    sizes = [(9, 3, None), (4, 3, 3)] if like.starts is None else [(9, 3, _LENGTH)]
    found = tree.flatten(tuple(sample(*each, 0.5) for each in sizes)).values()
    return _comparable(*found, state.generator.array().on(state.cursors.device))


def try_refresh(bind: Bind, like: ReplayState) -> list[Tensor]:
    state = _filled(like._replace(observations=Columns({}, {}), actions=Columns({}, {})))
    step = _step(state, _CAPACITY + 2)
    reference.bind_add(state, *step)(*step)
    bind(state)(1, True)
    return list(state.starts.tree[:3])


def try_update(bind: Bind, like: ReplayState, dtype: torch.dtype) -> list[Tensor]:
    state = _filled(like._replace(observations=Columns({}, {}), actions=Columns({}, {})))
    update = _noise(2, 33, state.cursors[0], 40), _noise(3, 99, state.cursors[0].to(dtype), 40)
    bind(state, *update)(*update)
    return _comparable(*_contents(state))


def try_fetch(bind: Bind, like: Sequence[Tensor]) -> list[Tensor]:
    leaves = [_noise(0, 99, x) for x in like]
    return _comparable(*bind(*leaves)(*leaves)(torch.arange(7, device=like[0].device) * 3 % _ENVS))


def try_advantages(bind: Bind, dtypes: Any, steps: int, envs: int, device: Any) -> list[Tensor]:
    count = torch.arange(steps * envs, device=device).view(steps, envs)
    data = count % 5, count % 3, count % 4, count % 11 == 0, count % 7 == 0, count % 13 > 0
    *given, gamma = (d and x.to(d) for x, d in zip((*data, count % 3 / 2), dtypes, strict=True))
    args = *given, 0.5 if gamma is None else gamma, 0.5
    return bind(0, *args)(*args)


def _comparable(*tensors: Tensor) -> list[Tensor]:
    """Widen uint8, which would count as pixels that may be off by one."""
    return [x.long() if x.dtype is torch.uint8 else x for x in tensors]


def _contents(state: Any) -> list[Tensor]:
    cursors, counted = state.cursors.cpu(), state.faults.poll()  # in this order, to wait for both
    stored = [cursors, torch.tensor(0 if counted is None else counted, device="cpu")]
    if isinstance(state, RolloutState):
        return [*stored, *(values for values, _ in state.columns())]
    columns = *state.observations.columns.values(), *state.actions.columns.values()
    return [*stored, state.records, *(values for values, _ in columns), *(state.tree or ())[:3]]


def _noise(seed: int, high: int, like: Tensor, rows: int = _ENVS) -> Tensor:
    """Return seeded rows like a tensor's: numbers below `high`, or one True in `high`."""
    generator = torch.Generator().manual_seed(seed)
    drawn = torch.randint(high, (rows, *like.shape[1:]), generator=generator, device="cpu")
    return (drawn == 0 if like.dtype is torch.bool else drawn).to(like.dtype).to(like.device)


def _step(state: Any, time: int, newest: int = 0) -> tuple[Any, ...]:
    """Return a step that continues the one before. `newest` varies its last frame."""

    def batch(store: Columns, time: int, newest: int = 0) -> dict[str, Tensor]:
        leaves = {}
        for path, (values, (frames, axis)) in store.columns.items():
            seeds = *range(time, time + frames - 1), time + frames - 1 + newest
            parts = [_noise(seed, 99, values) for seed in seeds]
            leaves[path] = torch.cat(parts, axis + 1) if frames > 1 else parts[0]
        return leaves

    zeros = partial(torch.empty, device=state.cursors.device)
    if isinstance(state, RolloutState):
        numbers = [store.columns[""].values for store in state.numbers[:3]]
    else:
        numbers = [zeros(0, *state.reward_shape), *[zeros(0, dtype=torch.bool)] * 2]
    reward, *flags = (_noise(time + 9 * i, 5, x) for i, x in enumerate(numbers))
    obs, next_obs = batch(state.observations, time), batch(state.observations, time + 1, newest)
    return obs, batch(state.actions, time), reward, next_obs, *flags, None, None


def _filled(like: Any) -> Any:
    """Return a small buffer with another's columns: rings that have wrapped, or half a rollout."""

    def small(store: Columns, rows: int = _CAPACITY) -> Columns:
        own = store.columns.items()
        columns = {p: Column(x.new_zeros(_ENVS * rows, *x.shape[1:]), s) for p, (x, s) in own}
        return Columns(dict.fromkeys(columns), columns)

    integers = like.cursors.new_zeros
    state = like._replace(faults=DeviceFaults(faults.KINDS, like.cursors.device))
    state, times = state._replace(actions=small(like.actions)), range(_CAPACITY + 2)
    if isinstance(like, RolloutState):
        state, times = state._replace(cursors=integers(_ENVS), steps=_CAPACITY), times[-2:]
        state = state._replace(
            observations=small(like.observations), next_observations=small(like.observations),
            numbers=list(map(small, like.numbers)),
        )  # fmt: skip
    else:
        columns = like.observations.columns.values()
        slots = _CAPACITY + max((stack.frames for _, stack in columns), default=1)
        state = state._replace(
            cursors=integers(at.CURSORS, _ENVS), slots=slots, n_step=integers(1) + 3,
            records=like.records.new_zeros(_ENVS, _CAPACITY, like.records.shape[2]),
            observations=small(like.observations, slots), generator=Generator(0, counts_draws=True),
        )  # fmt: skip
        if like.tree is not None:
            state = state._replace(tree=_small_tree(like.tree))
    for step in (_step(state, time) for time in times):
        reference.bind_add(state, *step)(*step)
    if getattr(state, "tree", None):
        update = _noise(0, 9, state.cursors[0], 19), _noise(1, 9, state.tree.sums, 19)
        reference.bind_update(state, *update)(*update)
    if starts := getattr(state, "starts", None):
        state = state._replace(starts=starts._replace(tree=_small_tree(starts[0]), length=_LENGTH))
        reference.bind_refresh(state)(_CAPACITY, True)
    return state


def _small_tree(like: sum_tree.MassTree) -> sum_tree.MassTree:
    levels, first, size = sum_tree.tree_size(_ENVS * _CAPACITY)
    memory = like.sums.new_zeros(size), like.sums.new_zeros(1), like.admitted.new_zeros(_ENVS)
    return sum_tree.MassTree._make((*memory, levels, first, *like[5:]))
