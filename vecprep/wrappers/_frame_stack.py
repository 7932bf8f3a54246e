"""Stacking the last observations of a vector env."""

from typing import Any, Literal

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Discrete, MultiBinary, MultiDiscrete
from gymnasium.vector.utils import batch_space
from gymnasium.wrappers.utils import create_zero_array

from vecprep._arrays import tree
from vecprep._arrays.backend import Batch, is_tensor, same_kind, to_numpy
from vecprep._arrays.checks import check_choice, check_flags, check_int, check_numbers, listing
from vecprep._arrays.formulas import library_of
from vecprep._arrays.types import Keys
from vecprep._core.settings import FixedSetting
from vecprep._ops import implementation_for
from vecprep._ops.binding import StepCache
from vecprep._ops.frame_ring import FrameRing, FrameState, FrameSteps, Leaves, cast_like
from vecprep._persistence.interrupts import Commit, all_of
from vecprep._persistence.saved import State, check_same_settings, check_saved_array
from vecprep.wrappers._base import AnyEnv, StepResult, Wrapper
from vecprep.wrappers._episodes import Mode, Reset
from vecprep.wrappers._finals import FinalObservations, find_finals
from vecprep.wrappers._spaces import leaf_spaces, map_space


class _Stacks:
    """The rings by path, and the steps bound to them. One assignment replaces them together."""

    def __init__(self, rings: dict[str, FrameRing]) -> None:
        self.rings = rings
        self.steps, self.restarts, self.previews = StepCache(), StepCache(), StepCache()


class FrameStack(Wrapper):
    """Returns each env's last `size` observations, oldest first, as [env, size, ...].

    The stacks, final ones included, are those that Gymnasium's `FrameStackObservation` gives
    around each single env. Every step returns new memory.

    Args:
        env: A vector env that gives arrays or tensors.
        size: The observations in a stack.
        padding: What fills a stack at an episode's start: `"reset"` repeats its first observation,
            and `"zero"` takes zeros, or the nearest value that the space allows.
        keys: The entries of a Dict or Tuple space to stack. None takes all that are arrays.
        axis: The axis of a batch along which to join the frames, in place of a new one: 1 for
            images with their channels first, or -1 for those with their channels last.
        autoreset_mode: The env's mode, if it does not say so itself.

    Examples:
        >>> envs = FrameStack(gym.make_vec("CartPole-v1", num_envs=8), 3, padding="zero")
        >>> stacks, info = envs.reset(seed=0)
        >>> stacks.shape, stacks[0].any(axis=1)
        ((8, 3, 4), array([False, False,  True]))
    """

    size = FixedSetting[int]()
    padding = FixedSetting[Literal["reset", "zero"]]()
    keys = FixedSetting[tuple[str, ...] | None]()
    axis = FixedSetting[int | None]()

    def __init__(
        self,
        env: AnyEnv,
        size: int,
        *,
        padding: Literal["reset", "zero"] = "reset",
        keys: Keys | None = None,
        axis: Literal[1, -1] | None = None,
        autoreset_mode: Mode = None,
    ) -> None:
        super().__init__(env, autoreset_mode, size=size, padding=padding, keys=keys, axis=axis)
        self._size = check_int("size", size, 1)
        self._padding = check_choice("padding", padding, ("reset", "zero"))
        self._axis = check_choice("axis", axis, (None, 1, -1))
        self._keys = tree.check_keys(keys)
        space = self.single_observation_space
        self._spaces = self._paths = _pick_arrays(space, self._keys)
        self._set_observation_space(map_space(self._stacked_space, space))
        self._held = _Stacks({})
        self._check_stack()

    def _stacked_space(self, path: str, space: gym.Space) -> gym.Space:
        stack = batch_space(space, self._size) if path in self._spaces else space
        if self._axis is None or not isinstance(stack, Box):
            return stack
        low, high = (self._join(path, bound[None])[0, ...] for bound in (stack.low, stack.high))
        return Box(low, high, dtype=low.dtype)

    def _join(self, path: str, stacks: Any) -> Any:
        if path not in self._spaces or stacks.ndim < 3:
            return stacks
        if self._axis == 1 or stacks.ndim == 3:
            return stacks.reshape(len(stacks), -1, *stacks.shape[3:])
        parts = list(stacks.swapaxes(0, 1))
        if stacks.shape[-1] <= 4 and getattr(stacks, "is_cpu", True):  # a few bytes copy slowly
            parts = [frame[..., i : i + 1] for frame in parts for i in range(frame.shape[-1])]
        return library_of(stacks).concatenate(parts, -1)

    def _joined(self, batch: Batch) -> Batch:
        return batch if self._axis is None else tree.map_leaves(self._join, batch)

    def _after_reset(self, observations: Batch, reset: Reset) -> Batch:
        frames = self._leaves("the observation", reset.with_all_envs(observations), self._num_envs)
        mask = np.ones(self._num_envs, np.bool_) if reset.mask is None else reset.mask
        stacks = self._held.restarts.last(frames, mask)
        if stacks is None:
            held = self._fitted_to(frames)
            stacks = held.restarts.bind(lambda *args: self._bind(held, args).restart, frames, mask)
            self._held = held
        if (envs := reset.returned_envs(observations)) is not None:
            stacks = {path: leaf[envs] for path, leaf in stacks.items()}
        return self._joined(tree.replace_leaves(observations, stacks))

    def step(self, actions: Any) -> StepResult:
        """Step the envs, and stack the new observations and any final ones."""
        if not self._held.rings:
            raise gym.error.ResetNeeded("call reset() on FrameStack before step()")
        return super().step(actions)

    def _after_step(self, result: StepResult) -> StepResult:
        observations, rewards, terminated, truncated, info = result
        ends = self._episodes.by_env(terminated, truncated)[:2]
        if info and self._episodes.resets_same_step and (finals := find_finals(info, *ends)):
            info = finals.replaced(info, self._stack_finals(finals, observations))
        stacks = self._held.steps.last(observations, *ends)
        if stacks is None:
            stacks = self._checked_step(observations, *ends)
        if self._axis is not None:
            stacks = self._joined(stacks)
        return stacks, rewards, terminated, truncated, info

    def _checked_step(self, observations: Batch, terminated: Any, truncated: Any) -> Batch:
        if (stacks := self._held.steps.lookup(observations, terminated, truncated)) is not None:
            return stacks
        terminated = check_flags("terminated", terminated, (self._num_envs,))
        truncated = check_flags("truncated", truncated, (self._num_envs,))
        batch, held = self._accept(observations), self._held
        return held.steps.bind(
            lambda *args: self._bind(held, args).step, batch, terminated, truncated
        )

    def _stack_finals(self, finals: FinalObservations, observations: Batch) -> Batch:
        envs = finals.envs
        count = self._num_envs if envs is None else len(envs)
        given = self._leaves(f"info[{finals.key!r}]", finals.batch, count)
        stacks = self._held.previews.last(given, envs)
        if stacks is None:
            self._accept(observations)  # the rings follow the observations, the finals the rings
            held = self._held
            cast = {path: cast_like(given[path], ring.frames) for path, ring in held.rings.items()}
            stacks = held.previews.bind(lambda *args: self._bind(held, args).preview, cast, envs)
            for path, leaf in stacks.items():  # on the host, arrays stay arrays and tensors tensors
                if is_tensor(leaf) != is_tensor(given[path]) and getattr(leaf, "is_cpu", True):
                    stacks[path] = same_kind(to_numpy(leaf), given[path])
        return self._joined(tree.replace_leaves(finals.batch, stacks))

    def _bind(self, held: _Stacks, example: tuple[Any, ...]) -> FrameSteps:
        episodes, leaves = self._episodes, tree.flatten(example[0])
        autoreset = episodes.resets_next_step, episodes.resets_same_step
        state = FrameState(held.rings, episodes.needs_reset, *autoreset, self._lock)
        return implementation_for(*map(leaves.get, held.rings)).frames.bind(state, example)

    def _leaves(self, name: str, batch: Batch, count: int) -> Leaves:
        """Return the leaves to stack, checked."""
        given, leaves = tree.flatten(batch), {}
        for path, space in self._spaces.items():
            if path not in given:
                raise ValueError(
                    f"{name} lacks the space's entry {path!r}: it has {listing(given)}"
                )
            leaf = given[path]
            leaves[path] = leaf = leaf if type(leaf) is np.ndarray else check_numbers(name, leaf)
            if leaf.shape != (count, *space.shape):
                raise ValueError(
                    f"the env's space promises {name} in shape {(count, *space.shape)}"
                    f"{tree.where(path)}, got {tuple(leaf.shape)}"
                )
        return leaves

    def _accept(self, observations: Batch) -> Batch:
        """Return a step's observations checked, and move the rings to where they are."""
        frames = self._leaves("the observation", observations, self._num_envs)
        self._held = self._fitted_to(frames)
        return tree.replace_leaves(observations, frames)

    def _fitted_to(self, frames: Leaves) -> _Stacks:
        """Return the stacks in use if they have the frames' devices and dtypes, or else copies."""
        rings = self._held.rings
        if not rings:
            stacks = {path: leaf[:, None][:, [0] * self._size] for path, leaf in frames.items()}
        elif all(ring.fits(frames[path]) for path, ring in rings.items()):
            return self._held
        else:
            advice = "let reset() and step() give the same"
            self._episodes.needs_reset.order.refuse_change("another dtype or device", advice)
            stacks = {path: cast_like(ring.stacks(), frames[path]) for path, ring in rings.items()}
        return self._holding(stacks)

    def _holding(self, stacks: Leaves) -> _Stacks:
        def padding(path: str) -> np.ndarray | None:
            is_zero = self._padding == "zero"
            return np.asarray(create_zero_array(self._spaces[path])) if is_zero else None

        return _Stacks({path: FrameRing.holding(x, padding(path)) for path, x in stacks.items()})

    def _settings(self) -> dict[str, Any]:
        own = {"size": self._size, "padding": self._padding, "keys": self._keys, "axis": self._axis}
        return {**super()._settings(), **own}

    def _contents(self) -> Leaves:
        rings, order = self._held.rings, self._episodes.needs_reset.order
        for ring in rings.values():
            if is_tensor(ring.rows):
                order.join_host(ring.rows)
        return {path: to_numpy(ring.stacks()) for path, ring in rings.items()}

    def _fill(self, contents: Leaves) -> None:
        self._held = self._holding(contents)

    def _get_state(self) -> State:
        settings = {"size": self._size, "padding": self._padding}
        return {"settings": settings, "stacks": self._contents(), **self._episodes.saved()}

    def _prepare_load(self, state: State) -> Commit:
        check_same_settings(state["settings"], {"size": self._size, "padding": self._padding})
        count, stacks = len(state["waiting"]), state["stacks"]
        resume = self._episodes.prepare_resume(state)
        if stacks.keys() != self._spaces.keys() and stacks:
            raise ValueError(f"the state stacks {listing(stacks)}, not {listing(self._spaces)}")
        for path, saved in stacks.items():
            shape = (count, self._size, *self._spaces[path].shape)
            check_saved_array(f"stack{tree.where(path)}", saved, shape, saved.dtype)
        # Once the envs have been reset, the saved frames are not of their present episodes.
        if self._held.rings or count != self._num_envs or not stacks:
            return all_of()
        held = self._holding({path: stacks[path] for path in self._spaces})
        return all_of(resume, lambda: setattr(self, "_held", held))


def _pick_arrays(space: gym.Space, keys: tuple[str, ...] | None) -> dict[str, Any]:
    leaves = leaf_spaces(space)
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
