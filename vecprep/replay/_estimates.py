"""The advantages of a stored rollout: where episodes end, and which values to bootstrap from."""

import contextlib
import math
import sys
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from vecprep._arrays.backend import Array, is_tensor, to_kind, to_numpy
from vecprep._arrays.checks import check_numbers
from vecprep._arrays.rows import own_copy, with_axes
from vecprep._ops.faults import MISMATCH_ADVICE
from vecprep._ops.ring import MISMATCH_LIMIT
from vecprep._ops.slots import ROLLOUT, UNKNOWN
from vecprep.replay._gae import gae
from vecprep.replay._storage.memory import zeros
from vecprep.replay._storage.slots import Slots

ESTIMATES = ("value", "advantage", "return")
# The most observations in one call of the critic, whose activations take many times their memory.
_CRITIC_BYTES, _CRITIC_ROWS = 1 << 24, 1 << 16


class Finished(NamedTuple):
    """What a finished rollout holds beside its steps."""

    steps: int
    rows: np.ndarray
    """The rows of the transitions, with time and env as one axis."""
    estimates: dict[str, Array]
    mismatches: Any = 0
    """For each env, how often in a row `obs` was not the previous `next_obs`."""


def estimate(
    slots: Slots, mask: np.ndarray, critic: Callable[[Any], Any], gamma: float, lambda_: float,
    mismatches: Any,
) -> tuple[Finished, Array]:  # fmt: skip
    """Return the estimates of the steps that `mask` covers, and the mask of the valid ones."""
    held, names, device = len(mask), ROLLOUT[3:6], slots.working_device()
    on_device = partial(to_kind, device=device)
    rewards, terminated, truncated = (on_device(slots.view(name, held)) for name in names)
    valid = mask & _by_agent(abs(rewards) < math.inf).all(-1)  # as a file may hold NaN
    all_terminated, by_agent = _by_agent(terminated).all(-1), _by_agent(truncated)
    follows, mismatches = _follows(slots, valid, all_terminated | by_agent.all(-1), mismatches)
    has_value = follows & ~by_agent.any(-1)  # the episode goes on, so the next step's value serves
    values, next_values = (zeros(tuple(rewards.shape), "float32", device) for _ in range(2))
    _evaluate(critic, slots, "obs", valid, values)
    next_values[:-1] = values[1:]
    _evaluate(critic, slots, "next_obs", valid & ~has_value & ~all_terminated, next_values)
    mask, truncated = on_device(valid), truncated | with_axes(on_device(~follows), truncated.ndim)
    found = gae(
        rewards, values, next_values, terminated, truncated, gamma=gamma, lambda_=lambda_, mask=mask
    )
    estimates = {
        name: writable(to_kind(x, slots.device))
        for name, x in zip(ESTIMATES, (values, *found), strict=True)
    }
    return Finished(held, np.flatnonzero(valid), estimates, mismatches), to_kind(mask, slots.device)


def writable(values: Array) -> Array:
    """Return values that can be changed in place, also outside torch's inference mode."""
    return own_copy(values) if is_tensor(values) and values.is_inference() else values


def _follows(slots: Slots, valid: np.ndarray, ended: Array, in_a_row: Any) -> tuple[Array, Any]:
    """Return for each step whether the next is a transition that starts at its `next_obs`.

    `in_a_row` counts on from earlier rollouts, since a short one cannot show a steady mismatch.
    """
    held = len(valid)
    first, follows = to_numpy(slots.view("first", held)), np.zeros_like(valid)
    follows[:-1] = valid[1:] & (first[1:] != 1)
    to_compare = (follows & valid & ~ended)[:-1] & (first[1:] == UNKNOWN)
    if to_compare.any():
        differs = to_compare & _mismatches(slots, held)
        follows[:-1] &= ~differs
        counts, compared = differs.sum(0), to_compare.sum(0)
        in_a_row = (in_a_row + counts) * (counts == compared)
        is_usual = counts.sum() > max(compared.sum() / 2, 2 * len(counts))
        if is_usual or in_a_row.max() >= MISMATCH_LIMIT:
            raise ValueError(MISMATCH_ADVICE)
    return follows, in_a_row


def _by_agent(flags: Array) -> np.ndarray:
    """Return flags on the host as [time, env, agent]."""
    return to_numpy(flags).reshape(*flags.shape[:2], -1)


def _rows_at_once(slots: Slots) -> int:
    fitting = _CRITIC_BYTES // max(slots.stores["obs"].schema.nbytes, 1)
    return max(slots.shape[1], min(fitting, _CRITIC_ROWS))


def _mismatches(slots: Slots, held: int) -> np.ndarray:
    """Return for all steps but the last whether `next_obs` differs from the next step's `obs`."""
    num_envs, size = slots.shape[1], _rows_at_once(slots)
    rows = (held - 1) * num_envs
    differs = zeros((rows,), "bool", device := slots.working_device())
    for path in slots.stores["obs"].columns:
        obs, next_obs = (
            to_kind(slots.stores[name].columns[path].bits(), device) for name in ("obs", "next_obs")
        )
        for at in (slice(start, min(start + size, rows)) for start in range(0, rows, size)):
            differs[at] |= (next_obs[at] != obs[num_envs:][at]).any(1)
    return to_numpy(differs).reshape(-1, num_envs)


def _evaluate(critic: Any, slots: Slots, name: str, chosen: np.ndarray, values: Array) -> None:
    """Write the critic's values of the chosen steps' `obs` or `next_obs` into `values`."""
    rows, size = np.flatnonzero(chosen), _rows_at_once(slots)
    flat, torch = values.reshape(chosen.size, *values.shape[2:]), sys.modules.get("torch")
    device = slots.working_device()
    on_device, read = to_kind(rows, device), slots.reader(slots.rows_of(name))
    for start in range(0, len(rows), size):
        part = on_device[start : start + size]
        with contextlib.nullcontext() if torch is None else torch.no_grad():
            found = critic(*read(part))
        if isinstance(found, tuple):
            raise TypeError("the critic gave a tuple: pass a function that gives the values alone")
        found, shape = check_numbers("the critic's values", found), (len(part), *flat.shape[1:])
        if found.shape != shape:
            squeeze = ", so add .squeeze(-1)" if found.shape == (*shape, 1) else ""
            raise ValueError(
                f"the critic must give one value for each reward: shape {shape} for "
                f"{len(part)} observations. It gave {tuple(found.shape)}{squeeze}"
            )
        found = to_kind(found, device)
        flat[part] = found if device is None else found.float()
