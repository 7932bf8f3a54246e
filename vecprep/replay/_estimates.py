"""The advantages of a stored rollout: where its sums are cut, and what the critic is asked."""

import contextlib
import math
import sys
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from vecprep._arrays.backend import Array, to_kind, to_numpy
from vecprep._arrays.checks import check_numbers
from vecprep._arrays.rows import with_axes
from vecprep.replay._gae import gae
from vecprep.replay._storage.memory import zeros
from vecprep.replay._storage.slots import Slots

ESTIMATES = ("value", "advantage", "return")
UNTOLD = -1  # in place of `first`, where the observations have to be compared
# The most observations in one call of the critic, whose activations take many times their memory.
_CRITIC_BYTES, _CRITIC_ROWS = 1 << 24, 1 << 16


class Finished(NamedTuple):
    """What a finished rollout holds beside its steps."""

    real: np.ndarray
    """The rows of the transitions, with time and env as one axis."""
    estimates: dict[str, Array]


def estimate(
    slots: Slots, held: int, critic: Callable[[Any], Any], gamma: float, lambda_: float
) -> tuple[Finished, Array]:
    """Give the estimates of the first `held` steps, and the mask of those that count."""
    rewards, terminated, truncated, mask = (
        slots.view(name, held) for name in ("reward", "terminated", "truncated", "mask")
    )
    here, real = partial(to_kind, device=slots.device), _transitions(to_numpy(mask), rewards)
    ends, cuts = _for_envs(terminated), _for_envs(truncated)
    follows = _follows(slots, held, real, ends.all(-1) | cuts.all(-1))
    has_value = follows & ~cuts.any(-1)  # where an episode goes on, the next step's value serves
    values, next_values = (
        here(zeros(tuple(rewards.shape), "float32", slots.device)) for _ in range(2)
    )
    _evaluate(critic, slots, "obs", real, values)
    next_values[:-1] = values[1:]
    _evaluate(critic, slots, "next_obs", real & ~has_value & ~ends.all(-1), next_values)
    mask, cut = here(real), truncated | with_axes(here(~follows), truncated.ndim)
    found = gae(
        rewards, values, next_values, terminated, cut, gamma=gamma, lambda_=lambda_, mask=mask
    )
    return Finished(np.flatnonzero(real), dict(zip(ESTIMATES, (values, *found), strict=True))), mask


def _transitions(mask: np.ndarray, rewards: Array) -> np.ndarray:
    """Give the mask, less the rewards that `add` could not refuse without waiting."""
    real = mask & _for_envs(abs(rewards) < math.inf).all(-1)
    if (left_out := mask & ~real).any():
        warnings.warn(
            f"{left_out.sum()} steps had a non-finite reward (env {left_out.sum(0).argmax()} "
            "most often) and were left out of the rollout",
            RuntimeWarning,
            stacklevel=4,
        )
    return real


def _follows(slots: Slots, held: int, real: np.ndarray, ended: Array) -> np.ndarray:
    """Tell for each step whether the next is a transition that starts at its `next_obs`."""
    first, follows = to_numpy(slots.view("first", held)), np.zeros_like(real)
    follows[:-1] = real[1:] & (first[1:] != 1)
    doubtful = (follows & real & ~ended)[:-1] & (first[1:] == UNTOLD)
    if doubtful.any():
        differs = doubtful & _mismatches(slots, held)
        follows[:-1] &= ~differs
        if differs.sum() > max(doubtful.sum() / 2, 2 * slots.shape[1]):
            warnings.warn(
                "obs keeps differing from the previous next_obs, so each step counts as an "
                "outside reset and advantages become 1-step ones. Normalise each observation "
                "once, copy it if the env reuses its array, or pass first=",
                RuntimeWarning,
                stacklevel=4,
            )
    return follows


def _for_envs(flags: Array) -> np.ndarray:
    """Give flags on the host as [time, env, agent]."""
    return to_numpy(flags).reshape(*flags.shape[:2], -1)


def _rows_at_once(slots: Slots) -> int:
    fitting = _CRITIC_BYTES // max(slots.stores["obs"].schema.nbytes, 1)
    return max(slots.shape[1], min(fitting, _CRITIC_ROWS))


def _mismatches(slots: Slots, held: int) -> np.ndarray:
    """Tell for all steps but the last whether `next_obs` differs from the next step's `obs`."""
    num_envs, size = slots.shape[1], _rows_at_once(slots)
    rows = (held - 1) * num_envs
    differs = zeros((rows,), "bool", slots.device)
    for path, column in slots.stores["obs"].columns.items():
        ends, starts = slots.stores["next_obs"].columns[path].data[:rows], column.data[num_envs:]
        for at in (slice(start, min(start + size, rows)) for start in range(0, rows, size)):
            differs[at] |= (ends[at] != starts[at]).any(1)
    return to_numpy(differs).reshape(-1, num_envs)


def _evaluate(critic: Any, slots: Slots, name: str, chosen: np.ndarray, values: Array) -> None:
    """Write the critic's values of the chosen steps' `obs` or `next_obs` into `values`."""
    rows, size = to_kind(np.flatnonzero(chosen), slots.device), _rows_at_once(slots)
    flat, torch = values.reshape(chosen.size, *values.shape[2:]), sys.modules.get("torch")
    for start in range(0, len(rows), size):
        part = rows[start : start + size]
        with contextlib.nullcontext() if torch is None else torch.no_grad():
            found = critic(slots.stores[name].take(part))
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
