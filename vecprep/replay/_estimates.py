"""The advantages of a stored rollout: where episodes end, and which values to bootstrap from."""

import contextlib
import math
import sys
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from vecprep._arrays.backend import Array, is_tensor, to_kind, to_numpy
from vecprep._arrays.checks import check_numbers, leaves_of
from vecprep._arrays.rows import any_from, own_copy, with_axes
from vecprep._ops.faults import MISMATCH_ADVICE
from vecprep._ops.ring import MISMATCH_LIMIT
from vecprep._ops.slots import ROLLOUT, UNKNOWN
from vecprep._persistence.saved import State, check_saved_array
from vecprep.replay._gae import gae
from vecprep.replay._storage.memory import zeros
from vecprep.replay._storage.steps import AGENTS, Steps

ESTIMATES = ("value", "advantage", "return")
# The most observations in one call of the critic, whose activations take many times their memory.
_CRITIC_BYTES, _CRITIC_ROWS = 1 << 24, 1 << 16


class Finished(NamedTuple):
    """What a finished rollout holds beside its steps."""

    steps: int
    rows: np.ndarray
    """The rows of the transitions, with time and env as one axis."""
    estimates: dict[str, Array]
    mask: Array
    """Those rows as flags, [time, env]."""
    episodes: "Episodes | None" = None


class Episodes:
    """Where the episodes of a rollout end and begin, as flags of [time, env] on the host.

    Attributes:
        valid: The transitions.
        terminated: Where all unmasked agents are.
        truncated: Where any unmasked agent is.
        ended: Where all unmasked agents are one or the other.
        next_is_first: Where the next transition begins an episode, with a row for after the last.
    """

    def __init__(self, slots: Steps, held: int, starts: np.ndarray) -> None:
        self._slots, names = slots, (*ROLLOUT[3:], *slots.stores.keys() & {AGENTS})
        views = [to_numpy(slots.view(name, held)) for name in names]
        self.valid, self._given_first, axes = views[2], views[3], max(x.ndim for x in views)
        terminated, truncated, _, _, *masked = (with_axes(x, axes) for x in views)
        alive = ~masked[0] if masked else True
        self.terminated = ~any_from(alive & ~terminated, 2)
        self.truncated = any_from(alive & truncated, 2)
        self.ended = ~any_from(alive & ~terminated & ~truncated, 2)
        self.next_is_first = np.concatenate([starts[None], self.ended & self.valid])
        if not self.valid.all():  # an end is carried over the masked steps that follow it
            numbers = np.arange(1, held + 1)[:, None] * (self.valid | (self._given_first > 0))
            latest = np.maximum.accumulate(numbers)
            self.next_is_first[1:] = np.take_along_axis(self.next_is_first, latest, 0)

    def find_firsts(self, earlier: Any) -> "Episodes":
        """Compare observations, and set `first`, `continues` and `mismatches`.

        `continues` flags the steps whose `next_obs` the following row has. `mismatches` counts, for
        each env, the steps in a row whose `obs` was not the previous `next_obs`. It goes on from
        `earlier`, since one short rollout cannot show that they keep differing.
        """
        valid, given = self.valid, self._given_first
        differs = self._slots.differs(len(valid))[:-1]
        to_compare = (valid & ~self.ended)[:-1] & valid[1:] & (given[1:] == UNKNOWN)
        self.first, self.mismatches = (given > 0) | (self.next_is_first[:-1] & valid), earlier
        self.first[1:] |= (restarts := to_compare & differs)
        self.continues = ~self.ended
        self.continues[:-1] = ~self.first[1:] & (valid[1:] | ~differs)
        if to_compare.any():
            counts, compared = restarts.sum(0), to_compare.sum(0)
            self.mismatches = (earlier + counts) * (counts == compared)
            is_usual = counts.sum() > max(compared.sum() / 2, 2 * len(counts))
            if is_usual or self.mismatches.max() >= MISMATCH_LIMIT:
                raise ValueError(MISMATCH_ADVICE)
        return self

    def follows(self, valid: np.ndarray) -> np.ndarray:
        """Flag the steps whose episode goes on in a following row that is `valid`."""
        follows = np.zeros_like(valid)
        follows[:-1] = valid[1:] & ~self.first[1:]
        return follows


def estimate(
    slots: Steps, episodes: Episodes, critic: Any, given_values: Any, given_next: Any,
    given_rewards: Any, **options: Any,
) -> Finished:  # fmt: skip
    """Do the work of `RolloutBuffer.finish`. `options` are those of `gae`."""
    held, device = len(episodes.valid), slots.working_device()
    on_device = partial(to_kind, device=device)
    rewards, terminated, truncated = (on_device(slots.view(name, held)) for name in ROLLOUT[2:5])
    # `add` refuses a reward that is not finite, but a load or an assignment may bring one.
    valid = episodes.valid & ~to_numpy(any_from(~(abs(rewards) < math.inf), 2))
    if given_rewards is not None:
        mask = agents_mask(slots, on_device(valid))
        rewards = _check_rewards(given_rewards, device, mask, terminated, truncated)
    values, next_values = (zeros(tuple(rewards.shape), "float32", device) for _ in range(2))
    needs_next = valid & ~episodes.terminated if options["episodic"] else valid
    if critic is not None:
        _evaluate(critic, slots, "obs", valid, values)
        next_values[:-1] = values[1:]
        has_next = episodes.follows(valid) & ~episodes.truncated
        _evaluate(critic, slots, "next_obs", needs_next & ~has_next, next_values)
    else:
        values[...] = _check_values("values", given_values, device, values.shape)
        given_next = _check_values(
            "next_values", given_next, device, values.shape, values.shape[1:]
        )
        next_values[...] = given_next
        if given_next.ndim < values.ndim:
            # If the sum is not episodic, `gae` finds the value after each end but the last.
            continues = episodes.continues if options["episodic"] else episodes.follows(valid)
            inside = on_device(continues[:-1])
            next_values[:-1][inside] = values[1:][inside]
            valid = valid & (continues | ~needs_next) if options["episodic"] else valid
    mask, is_last = agents_mask(slots, on_device(valid)), on_device(~episodes.follows(valid))
    if critic is None or mask.ndim > 2:
        values[~mask] = 0
    truncated = truncated | with_axes(is_last, truncated.ndim)
    found = gae(rewards, values, next_values, terminated, truncated, mask=mask, **options)
    estimates = {
        name: _writable(x, slots.device)
        for name, x in zip(ESTIMATES, (values, *found), strict=True)
    }
    is_same = np.array_equal(valid, episodes.valid)
    mask = slots.view("mask", held) if is_same else to_kind(valid, slots.device)
    return Finished(held, np.flatnonzero(valid), estimates, mask, episodes)


def agents_mask(slots: Steps, mask: Array) -> Array:
    """Given the envs' mask, return the agents' if the rollout has one."""
    if AGENTS not in slots.stores:
        return mask
    masked = to_kind(slots.view(AGENTS, len(mask)), mask.device if is_tensor(mask) else None)
    return with_axes(mask, masked.ndim) & ~masked


def load_finished(saved: State, rows: Any, shape: tuple[int, int], device: Any) -> Finished:
    """Check the saved estimates of [time, env] steps, and the saved rows of their transitions."""
    rows = check_saved_array("rows", rows, (len(rows),), np.int64)
    if rows.min(initial=0) < 0 or rows.max(initial=0) >= math.prod(shape):
        raise ValueError("the saved rows of the transitions are damaged")
    mask, estimates = np.zeros(shape, np.bool_), {}
    mask.reshape(-1)[rows] = True
    own = partial(np.require, requirements=["O", "W"])  # `copy.copy` passes the original's views
    for name in ESTIMATES:
        values = check_saved_array(name, saved[name], shape + saved["value"].shape[2:], np.float32)
        estimates[name] = _writable(own(values), device)
    return Finished(shape[0], own(rows), estimates, to_kind(mask, device))


def _writable(values: Array, device: Any) -> Array:
    """Return values on a device that can be changed in place, also outside inference mode."""
    values = to_kind(values, device)
    return own_copy(values) if is_tensor(values) and values.is_inference() else values


def _check_rewards(rewards: Any, device: Any, mask: Array, *flags: Array) -> Array:
    leading = max((tuple(x.shape) for x in (mask, *flags)), key=len)
    rewards = to_kind(leaves_of("rewards", check_numbers("rewards", rewards), leading)[""], device)
    if (with_axes(mask, rewards.ndim) & ~(abs(rewards) < math.inf)).any():
        raise ValueError("rewards must be finite wherever the rollout's mask is True")
    return rewards


def _check_values(name: str, values: Any, device: Any, *shapes: Any) -> Array:
    """Require one of the shapes."""
    found = tuple((values := check_numbers(name, values)).shape)
    if found not in (shapes := tuple(map(tuple, shapes))):
        squeeze = ", so add .squeeze(-1)" if found[-1:] == (1,) and found[:-1] in shapes else ""
        raise ValueError(
            f"{name} must be one for each reward, of shape {' or '.join(map(str, shapes))}, "
            f"but you gave {found}{squeeze}"
        )
    values = to_kind(values, device)
    return values if device is None else values.float()


def _evaluate(critic: Any, slots: Steps, name: str, chosen: np.ndarray, values: Array) -> None:
    """Write the critic's values of the chosen steps' `obs` or `next_obs` into `values`."""
    fitting = _CRITIC_BYTES // max(slots.stores["obs"].schema.nbytes, 1)
    rows, size = np.flatnonzero(chosen), max(slots.shape[1], min(fitting, _CRITIC_ROWS))
    flat, torch = values.reshape(chosen.size, *values.shape[2:]), sys.modules.get("torch")
    device = slots.working_device()
    on_device, read = to_kind(rows, device), slots.reader(slots.rows_of("obs"))
    for at in (slice(start, start + size) for start in range(0, len(rows), size)):
        obs = read(on_device[at])[0] if name == "obs" else slots.next_obs(rows[at]).batch()
        with contextlib.nullcontext() if torch is None else torch.no_grad():
            found = critic(obs)
        if isinstance(found, tuple):
            raise TypeError("the critic gave a tuple: pass a function that gives the values alone")
        shape = len(rows[at]), *flat.shape[1:]
        flat[on_device[at]] = _check_values("the critic's values", found, device, shape)
