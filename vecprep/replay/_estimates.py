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
from vecprep._arrays.rows import with_axes
from vecprep._ops.faults import MISMATCH_ADVICE
from vecprep._ops.ring import MISMATCH_LIMIT
from vecprep._ops.slots import UNKNOWN
from vecprep.replay._gae import gae
from vecprep.replay._storage.memory import numpy_if_host, zeros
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


def estimate(
    slots: Slots, mask: np.ndarray, critic: Callable[[Any], Any], gamma: float, lambda_: float
) -> tuple[Finished, Array]:
    """Return the estimates of the steps that `mask` covers, and the mask of the valid ones."""
    held, names = len(mask), ("reward", "terminated", "truncated")
    rewards, terminated, truncated = (slots.view(name, held) for name in names)
    on_device = partial(to_kind, device=slots.device)
    valid = mask & _by_agent(abs(rewards) < math.inf).all(-1)  # as a file may hold NaN
    all_terminated, by_agent = _by_agent(terminated).all(-1), _by_agent(truncated)
    follows = _follows(slots, held, valid, all_terminated | by_agent.all(-1))
    has_value = follows & ~by_agent.any(-1)  # the episode goes on, so the next step's value serves
    values, next_values = (zeros(tuple(rewards.shape), "float32", slots.device) for _ in range(2))
    _evaluate(critic, slots, "obs", valid, values)
    next_values[:-1] = values[1:]
    _evaluate(critic, slots, "next_obs", valid & ~has_value & ~all_terminated, next_values)
    mask, truncated = on_device(valid), truncated | with_axes(on_device(~follows), truncated.ndim)
    found = gae(
        rewards, values, next_values, terminated, truncated, gamma=gamma, lambda_=lambda_, mask=mask
    )
    estimates = dict(zip(ESTIMATES, map(writable, (values, *found)), strict=True))
    return Finished(held, np.flatnonzero(valid), estimates), mask


def writable(values: Array) -> Array:
    """Return values that can be changed in place, also outside torch's inference mode."""
    if not (is_tensor(values) and values.is_inference()):
        return values
    with sys.modules["torch"].inference_mode(False):
        return values.clone()


def _follows(slots: Slots, held: int, valid: np.ndarray, ended: Array) -> np.ndarray:
    """Return for each step whether the next is a transition that starts at its `next_obs`."""
    first, follows = to_numpy(slots.view("first", held)), np.zeros_like(valid)
    follows[:-1] = valid[1:] & (first[1:] != 1)
    to_compare = (follows & valid & ~ended)[:-1] & (first[1:] == UNKNOWN)
    if to_compare.any():
        differs = to_compare & _mismatches(slots, held)
        follows[:-1] &= ~differs
        counts, compared = differs.sum(0), to_compare.sum(0)
        is_usual = counts.sum() > max(compared.sum() / 2, 2 * len(counts))
        if is_usual or ((counts == compared) & (counts >= MISMATCH_LIMIT)).any():
            raise ValueError(MISMATCH_ADVICE)
    return follows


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
    differs = numpy_if_host(zeros((rows,), "bool", slots.device), slots.device)
    for path in slots.stores["obs"].columns:
        obs, next_obs = (
            numpy_if_host(slots.stores[name].columns[path].bits(), slots.device)
            for name in ("obs", "next_obs")
        )
        for at in (slice(start, min(start + size, rows)) for start in range(0, rows, size)):
            differs[at] |= (next_obs[at] != obs[num_envs:][at]).any(1)
    return to_numpy(differs).reshape(-1, num_envs)


def _evaluate(critic: Any, slots: Slots, name: str, chosen: np.ndarray, values: Array) -> None:
    """Write the critic's values of the chosen steps' `obs` or `next_obs` into `values`."""
    rows, size = np.flatnonzero(chosen), _rows_at_once(slots)
    flat, torch = values.reshape(chosen.size, *values.shape[2:]), sys.modules.get("torch")
    on_device, read = to_kind(rows, slots.device), slots.reader(slots.rows_of(name))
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
        found = to_kind(found, slots.device)
        flat[part] = found if slots.device is None else found.float()
