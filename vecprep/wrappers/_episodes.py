"""When episodes end and begin: the one module that knows autoreset modes.

An env whose episode ends is reset by its next step (NEXT_STEP), within the step that ends it
(SAME_STEP), or by a partial reset that the user asks for (DISABLED). If its flags
have axes for agents, its episode ends when the last agent's does.
"""

from functools import partial
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np
from gymnasium.error import ResetNeeded
from gymnasium.vector import AutoresetMode

from vecprep._arrays import tree
from vecprep._arrays.backend import Array, Batch, is_tensor, to_kind, to_numpy, to_tensor
from vecprep._arrays.checks import check_flags, check_numbers
from vecprep._arrays.rows import any_from, with_axes
from vecprep._ops.mirrored import MirroredArray
from vecprep._persistence.interrupts import Commit, all_of
from vecprep._persistence.saved import State, check_saved_array
from vecprep.wrappers._simulators import autoreset_mode_of

ModeName = Literal["NextStep", "SameStep", "Disabled", "NEXT_STEP", "SAME_STEP", "DISABLED"]
Mode: TypeAlias = AutoresetMode | ModeName | None
UNMOVED = "The envs have not moved."  # a note to add to an error; see `has_not_moved`


def has_not_moved(error: Exception) -> bool:
    """Return whether an error came before the envs stepped, so that they need no reset."""
    return UNMOVED in getattr(error, "__notes__", ())


class StepFlags(NamedTuple):
    """What one step meant for each env, as boolean flags."""

    terminated: Array
    truncated: Array
    ended: Array
    valid: Array | None
    """Where the step was a transition; None for all envs."""
    started: Array | None
    """Where the observation is the first of an episode; None if none can be."""
    alive: Array | None
    """The agents that had not ended before the step; None if the flags have no agents."""


class Reset(NamedTuple):
    """A call of `reset`."""

    mask: Array | None
    """The envs that it restarts; None for all."""
    seed: Any

    def others(self, envs: Array | None) -> np.ndarray | None:
        """Return those of the flagged envs that it does not restart, or None if there are none."""
        if envs is None or self.mask is None:
            return None
        others = to_numpy(envs) & ~to_numpy(self.mask)
        return others if others.any() else None

    def returned_envs(self, observations: Batch) -> np.ndarray | None:
        """Return the env of each row if only the restarted envs have one, as with EnvPool."""
        if self.mask is None:
            return None
        arrays = (leaf for leaf in tree.flatten(observations).values() if hasattr(leaf, "shape"))
        rows = len(next(arrays, self.mask))  # other leaves may be text
        if rows == len(self.mask):
            return None
        envs = np.flatnonzero(to_numpy(self.mask))
        return envs if rows == len(envs) else None

    def with_all_envs(self, observations: Batch) -> Batch:
        """Return a row for every env. Only the restarted envs' rows are valid."""
        if self.returned_envs(observations) is None:
            return observations
        rows = (to_numpy(self.mask).cumsum() - 1).clip(0)
        return tree.map_leaves(lambda _, leaf: leaf[rows], observations)


class EpisodeTracker:
    """Where the envs beneath one wrapper are in their episodes.

    Attributes:
        resets_next_step: Whether the step after an episode's last one only resets the env.
        resets_same_step: Whether an episode's last step returns the next one's first observation.
        needs_reset: The envs whose episode has ended and that are yet to be reset. With
            `resets_next_step`, a bound step may read and update it instead of `advance`.
        agents: The agents that have ended while their env goes on, or None without agents.
        was_reset: Whether it has seen a reset. After one, a loaded state describes other episodes
            than the running ones, and is not applied here.
        lost: The envs that may have stepped without this tracker seeing the result, or None. It is
            set during a step or a reset, and so stays set if that raises.
    """

    def __init__(self, mode: AutoresetMode, num_envs: int) -> None:
        self.mode, self.shape = mode, (num_envs,)
        self.resets_next_step = mode is AutoresetMode.NEXT_STEP
        self.resets_same_step = mode is AutoresetMode.SAME_STEP
        self.needs_reset = MirroredArray(np.zeros(num_envs, np.bool_))
        self._stepped = self.was_reset = False
        self.all_envs = np.ones(num_envs, np.bool_)
        self.lost: Array | None = None
        self.agents: MirroredArray | None = None

    @property
    def stepped(self) -> bool:
        """Whether the envs may have stepped since a full reset. A CUDA graph's replays count.

        Until then `StepFlags.started` is None, so that a caller draws no random numbers for it.
        """
        return self._stepped or self.needs_reset.order.is_captured

    def by_env(self, terminated: Any, truncated: Any) -> tuple[Any, Any, Array | None]:
        """Reduce flags for each agent to flags for each env. Return those and `StepFlags.alive`.

        It notes which agents have ended, since an env may flag an agent only in its last step.
        """
        if getattr(terminated, "ndim", 0) == getattr(truncated, "ndim", 0) == 1:
            return terminated, truncated, None
        named = {"terminated": terminated, "truncated": truncated}
        named = {name: check_numbers(name, flags) for name, flags in named.items()}
        shape = self.shape + max((tuple(x.shape[1:]) for x in named.values()), key=len)
        if shape == self.shape:
            return terminated, truncated, None
        agents = self.agents or MirroredArray(np.zeros(shape, np.bool_))
        shape, device = agents.shape, terminated.device if is_tensor(terminated) else None
        terminated, truncated = (
            with_axes(to_kind(check_flags(name, x, shape[: x.ndim or 1]), device), len(shape))
            for name, x in named.items()
        )
        self.agents = agents
        done = agents.write() if device is None else agents.on(device, write=True)
        alive, over = ~done, done | terminated | truncated
        ended, is_truncated = ~any_from(~over, 1), any_from(alive & ~terminated, 1)
        done[...] = over & ~with_axes(ended, len(shape))
        return ended & ~is_truncated, ended & is_truncated, alive

    def advance(
        self, terminated: Any, truncated: Any, device: Any, *, waits_for_reset: bool = False
    ) -> StepFlags:
        """Record a step's flags, and return them as arrays, or as tensors on `device`.

        With `waits_for_reset`, a step is invalid in every mode where `needs_reset` is set, and
        without autoreset that lasts from an episode's end until its reset.
        """
        terminated, truncated, alive = self.by_env(terminated, truncated)
        terminated = check_flags("terminated", terminated, self.shape)
        truncated = check_flags("truncated", truncated, self.shape)
        if device is None:
            terminated, truncated = to_numpy(terminated), to_numpy(truncated)
        else:
            terminated, truncated = to_tensor(terminated, device), to_tensor(truncated, device)
        ended = terminated | truncated
        started = ended if self.resets_same_step else None
        if not (self.resets_next_step or waits_for_reset):
            return StepFlags(terminated, truncated, ended, None, started, alive)
        needs_reset: Array = (
            self.needs_reset.write() if device is None else self.needs_reset.on(device, write=True)
        )
        valid = ~needs_reset
        if self.resets_next_step:
            started, needs_reset[...] = ~valid if self.stepped else None, ended
        else:
            needs_reset[...] = False if self.resets_same_step else ended | ~valid
        self._stepped = True
        return StepFlags(terminated, truncated, ended, valid, started, alive)

    def reset(self, reset: Reset) -> None:
        self.needs_reset.clear(mask := reset.mask)
        if self.agents is not None:
            self.agents.clear(None if mask is None else with_axes(mask, len(self.agents.shape)))
        self._stepped, self.was_reset = self._stepped and reset.mask is not None, True

    def failed(self, error: Exception, lost: Array | None) -> None:
        """After an error in the env's step, mark all envs lost, or only `lost` if none stepped."""
        self.lost = lost if has_not_moved(error) else self.all_envs

    def skip_next_step(self) -> None:
        """After a step that was missed, make the next invalid. Without autoreset, await a reset."""
        self.resume(self.all_envs)
        if self.mode is AutoresetMode.DISABLED:
            self.lost = self.all_envs

    def reset_needed(self, name: str) -> ResetNeeded:
        """Return the error for a step while some envs are lost."""
        return ResetNeeded(
            f"an earlier step or reset raised, so {name} does not know where the envs are in their "
            "episodes: call reset() before the next step"
        )

    def resume(self, ended: np.ndarray | None, stepped: bool = True, agents: Any = None) -> None:
        """Set `needs_reset`, where None stands for envs that were all just reset."""
        self.needs_reset.assign(np.zeros(self.shape, np.bool_) if ended is None else ended != 0)
        self._stepped = stepped and ended is not None
        if agents is not None:
            self.agents = MirroredArray(agents)

    def saved(self, key: str = "waiting") -> State:
        """Return the entries of a wrapper's state that say which envs and agents have ended."""
        agents = {} if self.agents is None else {"ended_agents": self.agents.read().copy()}
        return {key: self.needs_reset.read(), **agents}

    def prepare_resume(self, state: State, *also: Commit, key: str = "waiting") -> Commit:
        """Return the commit that loads those entries, and then runs `also`.

        It does nothing if they describe other episodes: after a reset, or for another `num_envs`.
        """
        ended, agents = state[key], state.get("ended_agents")
        shape = self.shape if ended is None else (len(ended),)
        if ended is not None:
            check_saved_array("ends of episodes", ended, shape, np.bool_)
        if agents is not None:
            check_saved_array("ends of agents", agents, shape + agents.shape[1:], np.bool_)
        if self.was_reset or shape != self.shape:
            return all_of()
        return all_of(partial(self.resume, ended, True, agents), *also)

    def contents(self) -> tuple[Any, ...]:
        """Return the arguments of `fill`, for a pickle."""
        agents = self.agents and self.agents.read().copy()
        lost = None if self.lost is None else to_numpy(self.lost)
        return self.needs_reset.read().copy(), self.stepped, agents, self.was_reset, lost

    def fill(
        self,
        ended: Any,
        stepped: bool,
        agents: Any = None,
        was_reset: bool = False,
        lost: Any = None,
    ) -> None:
        self.resume(ended, stepped, agents)
        self.was_reset, self.lost = was_reset, lost


def has_agents(rewards: Any, alive: Array | None) -> bool:
    """Return whether agents have their own flags and rewards, and not just one for the team."""
    if alive is None or (rewards := check_numbers("rewards", rewards)).ndim == 1:
        return False
    if rewards.shape[: alive.ndim] != alive.shape:
        raise ValueError(
            f"rewards must be one for each env, or start with the shape of the flags, "
            f"{tuple(alive.shape)}; got {tuple(rewards.shape)}"
        )
    return True


def find_mode(env: Any, given: Mode) -> AutoresetMode:
    """Return the mode that the user named, or else the env's own."""
    mode = autoreset_mode_of(env) if given is None else given
    if mode is None:
        raise ValueError(
            f"{env} does not say when it resets: set its metadata['autoreset_mode'], or give the "
            "innermost wrapper autoreset_mode='NextStep', 'SameStep' or 'Disabled'"
        )
    for known in AutoresetMode:
        if getattr(mode, "value", mode) in (known.value, known.name):
            return known
    choices = ", ".join(repr(known.value) for known in AutoresetMode)
    raise ValueError(f"autoreset_mode must be an AutoresetMode or one of {choices}, got {mode!r}")
