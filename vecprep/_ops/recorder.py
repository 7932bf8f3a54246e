"""From an env's raw step to its transitions: which envs made one, and what each led to."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np

from vecprep._arrays import tree
from vecprep._arrays.backend import Array, Batch, host_view, is_tensor, refuse_in_capture, to_kind
from vecprep._arrays.checks import check_flags
from vecprep._arrays.rows import own_copy, pick_rows
from vecprep._ops import ring
from vecprep._ops.binding import BoundStep, StepCache, guarded
from vecprep._ops.columns import Stack, while_current
from vecprep._ops.mirrored import MirroredArray
from vecprep._ops.replay_state import ReplayState
from vecprep._ops.slots import RolloutState

Leaves = dict[str, Array]


class Recorder:
    """What a step leaves for the next. It is written in place, so a CUDA graph can replay a step.

    Attributes:
        obs: The leaves of the observation that the envs show, contiguous and on `device`.
        first: Where that observation begins an episode, on `device` too.
        needs_reset: The envs whose next step is no transition.
        updates: Grows when `record` has taken a step's observation, even if the step was refused.
    """

    def __init__(
        self, obs: Leaves, device: Any, needs_reset: MirroredArray, resets_next_step: bool,
        resets_same_step: bool,
    ) -> None:  # fmt: skip
        self.obs, self.device, self.needs_reset, self.updates = obs, device, needs_reset, 0
        self.resets_next_step, self.resets_same_step = resets_next_step, resets_same_step
        self.first = own_copy(to_kind(np.zeros(needs_reset.shape, np.bool_), device))

    def show(self, obs: Leaves) -> None:
        """Overwrite the observation, as after a reset."""
        for path, leaf in self.obs.items():
            leaf[...] = obs[path]


def record(
    add: Callable[..., Any], drop: Callable[[Array], Any], stacks: Mapping[str, Stack],
    last: Leaves, device: Any, recorder: Recorder, action: Batch, reward: Array, obs: Batch,
    terminated: Array, truncated: Array, has_final: Array | None, finals: Batch | None,
) -> bool:  # fmt: skip
    """Take a raw step, as `Buffers.bind_add` describes, in operations on arrays or tensors.

    `add` stores the transitions, and `drop` flags some envs' previous step as truncated. The work
    is done on `device`, or in NumPy for None. `last` views the recorder's observation there.
    """

    def leaves(batch: Batch) -> Leaves:
        if type(batch) is np.ndarray and device is None:
            return {"": batch}
        return {path: to_kind(leaf, device) for path, leaf in tree.flatten(batch).items()}

    flags = recorder.needs_reset
    terminated = to_kind(check_flags("terminated", terminated, flags.shape), device)
    truncated = to_kind(check_flags("truncated", truncated, flags.shape), device)
    needs_reset = flags.write() if device is None else flags.on(device, write=True)
    ended, mask, dropped = terminated | truncated, ~needs_reset, None
    shown = next_obs = leaves(obs)
    if (same_step := recorder.resets_same_step) and (is_tensor(ended) or ended.any()):
        standing = last | {path: stack.shifted(last[path]) for path, stack in stacks.items()}
        next_obs, dropped = where(ended, standing, shown), truncated & ~terminated
        if finals is not None:
            is_final = ended if has_final is None else ended & to_kind(has_final, device)
            next_obs, dropped = where(is_final, leaves(finals), next_obs), dropped & ~is_final
        mask &= ~dropped
    waiting = ended if recorder.resets_next_step else (ended | ~mask) & (not same_step)
    first = to_kind(recorder.first, device)
    started = ended | needs_reset if same_step else needs_reset & ~waiting
    try:
        old, new = nest(obs, last), nest(obs, next_obs)
        add(old, action, reward, new, terminated, truncated, mask, first)
        if dropped is not None:
            drop(dropped)
    finally:  # if Ctrl-C cuts this short, `updates` tells the caller so
        for path, leaf in last.items():
            leaf[...] = shown[path]
        needs_reset[...], first[...] = waiting, started
        recorder.updates += 1
    return True


def bind_record(
    bind_add: Callable[..., BoundStep], state: ReplayState | RolloutState, *example: Any
) -> BoundStep:
    """Bind the step for raw steps, from an implementation's step for transitions."""
    recorder, steps = example[0], StepCache()
    last, device = {path: host_view(leaf) for path, leaf in recorder.obs.items()}, None
    if any(view is None for view in last.values()):
        last, device = recorder.obs, recorder.device
    drop: Any = lambda envs: None  # noqa: E731 - a rollout has the step itself, flagged and masked
    stacks = {}
    if is_replay := isinstance(state, ReplayState):
        drop = partial(ring.end_episodes, state.cursors, state.records, truncated=True)
        columns = state.observations.columns.items()
        stacks = {path: stack for path, (_, stack) in columns if stack.frames > 1}

    def add(*step: Any) -> Any:
        step = (*step[:-1], None) if is_replay else step  # it compares: it may have been loaded
        return steps.last(*step) or steps.bind(partial(bind_add, state), *step)

    def step(given: Recorder, *raw: Any) -> bool | None:
        if device is None:
            refuse_in_capture("adding to a buffer on the host", "construct it with device='cuda'")
        return record(add, drop, stacks, last, device, given, *raw) if given is recorder else None

    return while_current(state.cursors, guarded(step, *example))


def nest(like: Batch, leaves: Leaves) -> Batch:
    """Put leaves into the nesting of a batch."""
    return leaves[""] if "" in leaves else tree.replace_leaves(tree.nesting_of(like), leaves)


def where(mask: Array, chosen: Leaves, other: Leaves) -> Leaves:
    return {path: pick_rows(mask, leaf, other[path]) for path, leaf in chosen.items()}
