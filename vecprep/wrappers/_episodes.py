"""When episodes end and begin: the one module that knows autoreset modes and partial resets.

An env whose episode ends is reset by its next step (NEXT_STEP), within the step that ends it
(SAME_STEP), or by a partial reset that the user asks for (DISABLED).
"""

import warnings
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np
from gymnasium.vector import AutoresetMode

from vecprep._batch import tree
from vecprep._batch.backend import Array, Batch, to_numpy, to_tensor
from vecprep._batch.checks import check_flags, check_mask
from vecprep._batch.resident import Resident

ModeName = Literal["NextStep", "SameStep", "Disabled", "NEXT_STEP", "SAME_STEP", "DISABLED"]
Mode: TypeAlias = AutoresetMode | ModeName | None


class Step(NamedTuple):
    """What one step meant for each env, as boolean flags."""

    terminated: Array
    truncated: Array
    ended: Array
    real: Array | None
    """Where the step was a transition; None for all envs."""
    started: Array | None
    """Where the step's observation is the first of an episode; None for no env."""


class Restart(NamedTuple):
    """A call of `reset`."""

    mask: Array | None
    """The envs that it restarts; None for all."""
    seed: Any

    def listed(self, observations: Batch) -> np.ndarray | None:
        """Give the env of each row if a partial reset returned only its own, as EnvPool's does."""
        if self.mask is None:
            return None
        rows = len(next(iter(tree.flatten(observations).values())))
        if rows == len(self.mask):
            return None
        envs = np.flatnonzero(to_numpy(self.mask))
        return envs if rows == len(envs) else None

    def whole(self, observations: Batch) -> Batch:
        """Give a row for every env. Only those of the restarted envs have a meaning."""
        if self.listed(observations) is None:
            return observations
        rows = (to_numpy(self.mask).cumsum() - 1).clip(0)
        return tree.map_leaves(lambda _, leaf: leaf[rows], observations)


class Episodes:
    """Where the envs beneath one wrapper are in their episodes.

    Attributes:
        idles: Whether the step after an end only resets the env.
        has_finals: Whether a step that ends an episode gives the next one's first observation.
        waiting: The envs whose episode has ended and that are yet to be reset. Where `idles`, a
            kernel may stand in for `advance`: it skips these envs, then writes the step's ends.
        stepped: Whether `advance` has run since all envs were reset.
    """

    def __init__(self, mode: AutoresetMode, num_envs: int) -> None:
        self.mode, self.shape = mode, (num_envs,)
        self.idles = mode is AutoresetMode.NEXT_STEP
        self.has_finals = mode is AutoresetMode.SAME_STEP
        self.waiting = Resident(np.zeros(num_envs, np.bool_))
        self.stepped = False

    def advance(self, terminated: Any, truncated: Any, device: Any, *, halts: bool = False) -> Step:
        """Take a step's flags, and give their meaning as arrays, or as tensors on `device`.

        With `halts`, an env that nothing resets has no transitions from its end to its reset.
        """
        ends = check_flags("terminated", terminated, self.shape)
        cuts = check_flags("truncated", truncated, self.shape)
        if device is None:
            ends, cuts = to_numpy(ends), to_numpy(cuts)
        else:
            ends, cuts = to_tensor(ends, device), to_tensor(cuts, device)
        ended = ends | cuts
        if self.has_finals or not (self.idles or halts):
            return Step(ends, cuts, ended, None, ended if self.has_finals else None)
        waiting = self.waiting.write() if device is None else self.waiting.on(device, write=True)
        real = ~waiting if device is None else ~waiting.to(device)
        started = ~real if self.idles and self.stepped else None
        waiting[...] = ended if self.idles else ended | ~real
        self.stepped = True
        return Step(ends, cuts, ended, real, started)

    def read_reset(self, seed: Any, options: dict[str, Any] | None) -> Restart:
        """Check a reset's arguments. Call it before the env's `reset`, which removes the mask."""
        mask = None if options is None else options.get("reset_mask")
        return Restart(None if mask is None else check_mask("reset_mask", mask, self.shape), seed)

    def restart(self, restart: Restart) -> None:
        """Note that a reset has been made."""
        self.waiting.clear(restart.mask)
        self.stepped = self.stepped and restart.mask is not None

    def resume(self, waiting: np.ndarray | None) -> None:
        """Take saved flags; None stands for envs that were all just reset."""
        self.waiting.assign(np.zeros(self.shape, np.bool_) if waiting is None else waiting != 0)
        self.stepped = waiting is not None


def find_mode(env: Any, given: Mode) -> AutoresetMode:
    """Give the mode that the user named, or else the env's own."""
    mode = getattr(env.unwrapped, "autoreset_mode", None) if given is None else given
    if mode is None:
        mode = (env.metadata or {}).get("autoreset_mode")
    if mode is None:
        warnings.warn(
            f"{env} does not say how it resets, so NEXT_STEP is assumed; pass autoreset_mode= "
            "to say so",
            stacklevel=4,
        )
        return AutoresetMode.NEXT_STEP
    for known in AutoresetMode:
        if getattr(mode, "value", mode) in (known.value, known.name):
            return known
    choices = ", ".join(repr(known.value) for known in AutoresetMode)
    raise ValueError(f"autoreset_mode must be an AutoresetMode or one of {choices}, got {mode!r}")
