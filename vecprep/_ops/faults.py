"""The errors for values that a buffer refuses.

Shapes and dtypes are checked once, before a step is bound. Values differ from call to call, so the
steps check those themselves, wherever reading them does not wait for a device. A device leaves such
values out and counts them, and `check_counted` raises for them later.
"""

from typing import Any, NoReturn

import numpy as np

from vecprep._arrays import tree
from vecprep._arrays.backend import Array, Batch, is_tensor, takes_device_path, to_numpy
from vecprep._arrays.checks import check_float
from vecprep._arrays.rows import with_axes
from vecprep._ops.columns import Columns
from vecprep._ops.device_faults import DeviceFaults
from vecprep._ops.ring import non_finite_rewards

MISMATCH_ADVICE = (
    "obs keeps differing from the previous next_obs, so no step continues the one before it. If "
    "the env reuses its array, copy obs before the step. If you normalise or augment, do it once "
    "for each observation. If the steps are unrelated, say so with first="
)
_STACK_ADVICE = (
    "Check frame_stack and stack_axis, give an episode's final observation and not the reset one, "
    "and record before any normalisation or augmentation"
)
_ON_DEVICE = (
    "reward must be finite in float32",
    f"next_obs must be obs moved on by one frame, oldest first. {_STACK_ADVICE}",
    MISMATCH_ADVICE,
    "the rollout was full: call clear() before replaying more steps than it holds",
    "priorities must be finite",
    "index must be what this buffer's own sample() gave",
    "beta must be at least 0 and at most 1",
    "no sequence of that length was held any more, so all came back masked out: lower length",
)
KINDS = len(_ON_DEVICE)
BAD_REWARD, BAD_STACK, MISMATCH, OVERFULL, BAD_PRIORITY, BAD_INDEX, BAD_BETA, NO_START = range(
    KINDS
)


def check_counted(faults: DeviceFaults | None) -> None:
    """Raise, once, for what a device is known by now to have left out. This never waits for it."""
    if faults is not None and (counts := faults.poll()) is not None:
        found = (f"{why} ({n} left out)" for why, n in zip(_ON_DEVICE, counts, strict=True) if n)
        raise ValueError(
            f"in an earlier call on the device, {'; and '.join(found)}. This call changed nothing"
        )


def check_rewards(rewards: Array, mask: Array | None) -> Array:
    """Require rewards that are finite in float32. Outside `mask`, replace those that are not."""
    if type(rewards) is not np.ndarray or mask is not None:
        if takes_device_path(rewards) or takes_device_path(mask):
            return rewards
        rewards = to_numpy(rewards)
    if not np.count_nonzero(non_finite := non_finite_rewards(rewards)):
        return rewards
    bad = non_finite if mask is None else non_finite & with_axes(to_numpy(mask), rewards.ndim)
    if bad.any():
        raise ValueError(
            f"reward must be finite in float32, got {rewards[bad][0]} for env "
            f"{bad.nonzero()[0][0]}; nothing was stored"
        )
    return np.where(non_finite, 0, rewards)


def check_stacks(store: Columns, obs: Batch, next_obs: Batch, mask: Array | None) -> None:
    """Require that each stack in `next_obs` is the one in `obs`, shifted by one frame."""
    for path, (_, stack) in store.columns.items():
        if stack.frames == 1:
            continue
        old, new = tree.flatten(obs)[path], tree.flatten(next_obs)[path]
        if any(map(takes_device_path, (old, new, mask))):
            continue
        bad = ~stack.is_shifted(to_numpy(old), to_numpy(new))
        if (bad := bad if mask is None else bad & to_numpy(mask)).any():
            raise ValueError(
                f"next_obs{tree.where(path)} must be obs moved on by one frame, oldest first, and "
                f"is not for env {bad.argmax()}; nothing was stored. {_STACK_ADVICE}"
            )


def check_beta(beta: Any) -> float:
    """Require a number from 0 to 1, or a tensor that holds one."""
    is_one = is_tensor(beta) and beta.numel() == 1
    return check_float("beta", beta.item() if is_one else beta, 0.0, 1.0)


def refuse_update(index: Array, priorities: np.ndarray, place: int) -> NoReturn:
    """Raise for the index or the priority at one place of an update."""
    if not np.isfinite(priorities[place]):
        raise ValueError(
            f"priorities must be finite, got {priorities[place]} in place {place}; none was changed"
        )
    raise ValueError(
        f"index {index[place]} names no transition that this buffer has held: pass the index that "
        "its own sample() gave. No priority was changed"
    )
