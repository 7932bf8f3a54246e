"""Stacking the last observations of a vector env."""

from typing import Any, Literal

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Discrete, MultiBinary, MultiDiscrete
from gymnasium.vector.utils import batch_space
from gymnasium.wrappers.utils import create_zero_array

from vecprep._arrays import tree
from vecprep._arrays.backend import (
    Array,
    Batch,
    host_view,
    is_tensor,
    same_kind,
    to_numpy,
    to_tensor,
)
from vecprep._arrays.checks import check_choice, check_int, check_numbers, listing
from vecprep._arrays.types import Keys
from vecprep._persistence.interrupts import Commit, run_atomically
from vecprep._persistence.saved import State, check_same_settings, check_saved_array
from vecprep._persistence.stateful import locked
from vecprep.wrappers._base import AnyEnv, StepResult, Wrapper, map_space, nest_of
from vecprep.wrappers._episodes import Mode, Reset
from vecprep.wrappers._finals import FinalObservations, find_finals
from vecprep.wrappers._frames import Frames

Leaves = dict[str, Array]
Moves = dict[str, tuple[Array, Array]]  # new stacks, and their rows


class FrameStack(Wrapper):
    """Gives each env's last `size` observations, oldest first, as [env, size, ...].

    The stacks, final ones included, are those that Gymnasium's `FrameStackObservation` gives
    around each single env. Every step returns new memory.

    Args:
        env: A vector env that gives arrays or tensors.
        size: The observations in a stack.
        padding: What fills a stack at an episode's start: `"reset"` repeats its first observation,
            and `"zero"` takes zeros, or the nearest value that the space allows.
        keys: The entries of a Dict or Tuple space to stack. None takes all that are arrays.
        autoreset_mode: The env's mode, if it does not say so itself.

    Examples:
        >>> envs = FrameStack(gym.make_vec("CartPole-v1", num_envs=8), 3, padding="zero")
        >>> stacks, info = envs.reset(seed=0)
        >>> stacks.shape, stacks[0].any(axis=1)
        ((8, 3, 4), array([False, False,  True]))
    """

    def __init__(
        self,
        env: AnyEnv,
        size: int,
        *,
        padding: Literal["reset", "zero"] = "reset",
        keys: Keys | None = None,
        autoreset_mode: Mode = None,
    ) -> None:
        super().__init__(env, autoreset_mode, size=size, padding=padding, keys=keys)
        self._size = check_int("size", size, 1)
        self._padding = check_choice("padding", padding, ("reset", "zero"))
        self._keys = tree.check_keys(keys)
        space = self.single_observation_space
        self._spaces = self._paths = _pick_arrays(space, self._keys)
        self._set_observation_space(map_space(self._stacked_space, space))
        self._frames: dict[str, Frames] = {}
        self._bound: Any = None  # the step of a plain array
        self._check_stack()

    @property
    def size(self) -> int:
        """The observations in a stack."""
        return self._size

    def _stacked_space(self, path: str, space: gym.Space) -> gym.Space:
        return batch_space(space, self._size) if path in self._spaces else space

    def _after_reset(self, observations: Batch, restart: Reset) -> Batch:
        leaves = self._leaves("the observation", restart.whole(observations), self._num_envs)
        mask = np.ones(self._num_envs, np.bool_) if restart.mask is None else restart.mask
        frames = self._frames_for(leaves)
        moves = {path: own.restart(leaves[path], mask) for path, own in frames.items()}
        self._keep(frames, moves)
        if (envs := restart.listed(observations)) is not None:
            moves = {path: (stacks[envs], rows) for path, (stacks, rows) in moves.items()}
        return _stacked(observations, moves)

    def step(self, actions: Any) -> StepResult:
        """Step the envs, and stack the new observations and any final ones."""
        if not self._frames:
            raise gym.error.ResetNeeded("call reset() on FrameStack before step()")
        with self._step_lock:
            observations, rewards, terminated, truncated, info = self.env.step(actions)
            episodes, bound = self._episodes, self._bound
            has_finals = info and episodes.resets_same_step
            finals = find_finals(info, terminated, truncated) if has_finals else None
            if bound is not None and finals is None:
                stacks = bound(observations, terminated, truncated, episodes.needs_reset.write())
                if stacks is not None:
                    episodes.stepped = True
                    return stacks, rewards, terminated, truncated, info
            leaves = self._leaves("the observation", observations, self._num_envs)
            with locked(self._lock):
                frames = self._frames_for(leaves)
                if finals is not None:
                    info = finals.replaced(info, self._stack_finals(frames, finals))
                device = next(iter(frames.values())).device
                started = episodes.starts(terminated, truncated, device)
                moves = {path: own.push(leaves[path], started) for path, own in frames.items()}
                self._keep(
                    frames,
                    moves,
                    (terminated, truncated, device) if episodes.resets_next_step else (),
                )
        return _stacked(observations, moves), rewards, terminated, truncated, info

    def _stack_finals(self, frames: dict[str, Frames], finals: FinalObservations) -> Batch:
        count = self._num_envs if finals.envs is None else len(finals.envs)
        last = self._leaves(f"info[{finals.key!r}]", finals.batch, count)
        moves = {path: own.push(last[path], None, finals.envs) for path, own in frames.items()}
        return _stacked(finals.batch, moves)

    def _leaves(self, name: str, batch: Batch, count: int) -> Leaves:
        """Give the entries to stack, checked; CPU tensors that take the host path, as arrays."""
        given, leaves = tree.flatten(batch), {}
        for path, space in self._spaces.items():
            if path not in given:
                raise ValueError(
                    f"{name} lacks the space's entry {path!r}: it has {listing(given)}"
                )
            leaf = given[path]
            if type(leaf) is not np.ndarray:
                view = host_view(leaf)
                leaf = check_numbers(name, leaf) if view is None else view
            if leaf.shape != (count, *space.shape):
                raise ValueError(
                    f"the env's space promises {name} in shape {(count, *space.shape)}"
                    f"{tree.where(path)}, got {tuple(leaf.shape)}"
                )
            leaves[path] = leaf
        return leaves

    def _frames_for(self, leaves: Leaves) -> dict[str, Frames]:
        """Give the frames held, moved to the kind of these if they are of another."""
        frames = dict(self._frames)
        for path, leaf in leaves.items():
            own = frames.get(path)
            if own is None or not own.suits(leaf):
                held = leaf[:, None][:, [0] * self._size] if own is None else own.stacks()
                if is_tensor(leaf):
                    frames[path] = self._hold(path, to_tensor(held, leaf.device, leaf.dtype))
                else:
                    frames[path] = self._hold(path, to_numpy(held).astype(leaf.dtype, copy=False))
        return frames

    def _hold(self, path: str, stacks: Array) -> Frames:
        zero = self._padding == "zero"
        return Frames(stacks, np.asarray(create_zero_array(self._spaces[path])) if zero else None)

    def _keep(self, frames: dict[str, Frames], moves: Moves, flags: tuple[Any, ...] = ()) -> None:
        episodes, bound = self._episodes, self._bound
        if (plain := frames.get("")) and plain is not self._frames.get(""):
            bound = (
                plain.bind(episodes.resets_next_step)
                if episodes.resets_next_step or episodes.resets_same_step
                else None
            )

        def commit() -> None:
            if flags:
                episodes.advance(*flags)
            for path, (_, rows) in moves.items():
                frames[path].rows[...] = rows
            self._frames, self._bound = frames, bound

        run_atomically(commit)

    def _settings(self) -> dict[str, Any]:
        own = {"size": self._size, "padding": self._padding, "keys": self._keys}
        return {**super()._settings(), **own}

    def _contents(self) -> Leaves:
        return {path: to_numpy(own.stacks()) for path, own in self._frames.items()}

    def _fill(self, contents: Leaves) -> None:
        self._keep({path: self._hold(path, stacks) for path, stacks in contents.items()}, {})

    def _get_state(self) -> State:
        return {
            "settings": {"size": self._size, "padding": self._padding},
            "stacks": self._contents(),
            "waiting": self._episodes.needs_reset.read(),
        }

    def _prepare_load(self, state: State) -> Commit:
        check_same_settings(state["settings"], {"size": self._size, "padding": self._padding})
        count, stacks = len(state["waiting"]), state["stacks"]
        waiting = check_saved_array("ends of episodes", state["waiting"], (count,), np.bool_)
        if stacks.keys() != self._spaces.keys() and stacks:
            raise ValueError(f"the state stacks {listing(stacks)}, not {listing(self._spaces)}")
        for path, saved in stacks.items():
            shape = (count, self._size, *self._spaces[path].shape)
            check_saved_array(f"stack{tree.where(path)}", saved, shape, saved.dtype)
        # After a reset, the envs are where they are, not where they were.
        resumes = not self._frames and count == self._num_envs and stacks
        frames = {path: self._hold(path, stacks[path]) for path in self._spaces if resumes}

        def commit() -> None:
            if frames:
                self._episodes.resume(waiting)
                self._keep(frames, {})

        return commit


def _stacked(batch: Batch, moves: Moves) -> Batch:
    def stack(path: str, given: Any) -> Any:
        if path not in moves:
            return given
        stacks = moves[path][0]
        return same_kind(stacks, given) if type(stacks) is np.ndarray else stacks

    return tree.map_leaves(stack, batch)


def _pick_arrays(space: gym.Space, keys: tuple[str, ...] | None) -> dict[str, Any]:
    leaves = tree.flatten(nest_of(space))
    arrays = {
        path: leaves[path]
        for path in tree.select(leaves, keys)
        if isinstance(leaves[path], Box | Discrete | MultiBinary | MultiDiscrete)
    }
    for path in keys or ():
        if path in leaves and path not in arrays:
            raise TypeError(f"FrameStack stacks arrays, got {leaves[path]}{tree.where(path)}")
    if not arrays:
        raise TypeError(f"FrameStack stacks arrays, but the space is {space}")
    return arrays
