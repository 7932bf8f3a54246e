"""Recording the steps of a vector env in a replay buffer."""

from collections.abc import Mapping
from typing import Any, Generic, TypeVar, cast

import gymnasium as gym
import numpy as np

from vecprep._arrays import tree
from vecprep._arrays.backend import Array, Batch, is_tensor, refuse_in_capture, to_kind, to_numpy
from vecprep._arrays.checks import check_numbers, leaves_of
from vecprep._arrays.rows import copy_of, pick_rows
from vecprep._arrays.types import Keys
from vecprep._core import core_of
from vecprep._core.settings import FixedSetting
from vecprep._persistence.interrupts import Commit, run_or_repair
from vecprep._persistence.saved import State, check_saved_array
from vecprep._persistence.stateful import get_state, prepare_load
from vecprep.replay import ReplayBuffer, RolloutBuffer
from vecprep.wrappers._base import AnyEnv, StepResult, Wrapper, nest_of
from vecprep.wrappers._episodes import UNMOVED, Mode, Reset
from vecprep.wrappers._finals import FinalObservations, find_finals

Leaves = dict[str, Array]
BufferT = TypeVar("BufferT", bound=ReplayBuffer[Any] | RolloutBuffer[Any])


class RecordTransitions(Wrapper, Generic[BufferT]):
    """Adds every real transition to a buffer, and changes nothing that the env returns.

    No transition leads from a final observation to a reset one, under any autoreset mode. With a
    `ReplayBuffer`, put it inside the normalising wrappers, so that the buffer holds raw data. With
    a `RolloutBuffer`, put it outermost, so that the rollout holds what the policy saw.

    Args:
        env: A vector env that gives arrays or tensors.
        buffer: Has as many envs as `env`. Its state is saved with the wrapper's.
        keys: The entries of a nested observation to record, such as `"camera/rgb"`; None for all.
            They keep their nesting.
        autoreset_mode: The env's mode, if it does not say so itself.

    Examples:
        >>> buffer = ReplayBuffer(num_envs=2, capacity=1000)
        >>> envs = RecordTransitions(gym.make_vec("CartPole-v1", num_envs=2), buffer)
        >>> _ = envs.reset(seed=0), envs.step(np.array([0, 1]))
        >>> len(buffer), buffer.sample(8)["next_obs"].shape
        (2, (8, 4))
    """

    keys = FixedSetting[tuple[str, ...] | None]()

    def __init__(
        self,
        env: AnyEnv,
        buffer: BufferT,
        *,
        keys: Keys | None = None,
        autoreset_mode: Mode = None,
    ) -> None:
        self._keys = tree.check_keys(keys)
        super().__init__(env, autoreset_mode, buffer=buffer, keys=self._keys)
        if not isinstance(buffer, ReplayBuffer | RolloutBuffer):
            raise TypeError(
                f"buffer must be a ReplayBuffer or a RolloutBuffer, got {type(buffer).__name__}"
            )
        if buffer.num_envs != self._num_envs:
            raise ValueError(
                f"the buffer has num_envs={buffer.num_envs}, but the env has {self._num_envs}"
            )
        self._buffer, self._shape = buffer, (self._num_envs,)
        self._engine: Any = core_of(cast(Any, buffer))
        self._nests_actions = isinstance(
            self.single_action_space, gym.spaces.Dict | gym.spaces.Tuple
        )
        self._sent: Batch = None  # during a step, the policy's actions if a wrapper changed them
        # These are arrays or tensors as the buffer's are. They are replaced, never written to.
        self._all_envs = to_kind(np.ones(self._shape, np.bool_), buffer.device)
        self._obs: Leaves | None = None
        self._restarted: Array | None = None  # the envs that were reset since the last step
        if self._keys is not None:
            tree.select(tree.flatten(nest_of(self.single_observation_space)), self._keys)
        self._check_stack()

    @property
    def buffer(self) -> BufferT:
        """The buffer that is being filled."""
        return self._buffer

    def _after_reset(self, observations: Batch, reset: Reset) -> Batch:
        device = self._buffer.device
        mask = self._all_envs if reset.mask is None else to_kind(reset.mask, device)
        self._engine.end_episodes(mask, truncated=False)
        self._restarted = mask if self._restarted is None else mask | self._restarted
        chosen = _chosen(observations, self._keys)
        try:
            fresh = self._copy("the observation", reset.with_all_envs(chosen))
        except TypeError as error:
            raise TypeError(f"{error}: name the entries to record with keys=") from None
        if self._obs is not None and reset.mask is not None:
            if (held := _shapes(self._obs)) != (given := _shapes(fresh)):
                raise ValueError(
                    f"the last observation has shape {held}, but the env gives {given}, as when "
                    "the loaded state is another env's: reset all envs"
                )
            if self._engine.holds_raw_data or reset.returned_envs(chosen) is not None:
                fresh = _where(mask, fresh, self._obs)
            else:  # the other envs' rows are normalised anew, and the policy acts on those
                self._engine.replace_next_obs(~mask, self._obs, fresh)
        self._obs = fresh
        return observations

    def step(self, actions: Any) -> StepResult:
        """Step the envs and record what happened."""
        if self._obs is None:
            raise gym.error.ResetNeeded("call reset() on RecordTransitions before step()")
        if self._episodes.lost is not None:
            raise self._episodes.reset_needed("RecordTransitions")
        with self._step_lock:
            try:
                refuse_in_capture("a step of RecordTransitions", "capture the buffer's own add")
                given = actions if self._nests_actions else check_numbers("actions", actions)
                given = given if self._sent is None else self._sent
                action = _nest(given, self._copy("actions", given))  # an env may clip them in place
                self._engine.check_room()
            except Exception as error:
                error.add_note(UNMOVED)
                raise
            obs, has_moved = self._obs, True

            def step_and_record() -> StepResult:
                nonlocal has_moved
                try:
                    result = self.env.step(actions)
                except Exception as error:  # only a reset can follow, unless no env has moved
                    has_moved = False
                    self._episodes.failed(error, None)
                    raise
                with self._lock:
                    self._record(obs, action, *result)
                return result

            def skip_step() -> None:
                if has_moved:  # so no transition or n-step window may span this step
                    self._engine.end_episodes(self._all_envs, truncated=False)
                if has_moved and self._obs is obs:
                    self._episodes.skip_next_step()

            return run_or_repair(step_and_record, skip_step)

    def _record(self, obs: Leaves, action: Batch, *result: Any) -> None:
        observations, rewards, terminated, truncated, info = result
        flags = self._episodes.advance(
            terminated, truncated, self._buffer.device, waits_for_reset=True
        )
        ended, mask, dropped = flags.ended, cast(Any, flags.valid), None
        observations = _chosen(observations, self._keys)
        self._obs = next_obs = self._copy("the observation", observations)
        if self._restarted is not None:  # again, since the buffer may have been loaded meanwhile
            self._engine.end_episodes(self._restarted, truncated=False)
            self._restarted = None
        if self._episodes.resets_same_step and (is_tensor(ended) or ended.any()):
            # A termination needs no final observation. A truncation without one is dropped.
            next_obs = _where(ended, self._engine.placeholder_next_obs(obs), next_obs)
            dropped = flags.truncated & ~flags.terminated
            if finals := find_finals(info, terminated, truncated):
                known, last = self._spread(finals, next_obs)
                next_obs, dropped = _where(known & ended, last, next_obs), dropped & ~known
            mask = mask & ~dropped
        batches = _nest(observations, obs), action, rewards, _nest(observations, next_obs)
        self._buffer.add(*batches, flags.terminated, flags.truncated, mask=mask)
        if dropped is not None:
            self._engine.end_episodes(dropped, truncated=True)

    def _copy(self, name: str, batch: Batch) -> Leaves:
        """Copy a batch's leaves to the buffer's device, since an env may reuse its arrays."""
        leaves, device = leaves_of(name, batch, self._shape), self._buffer.device
        return {path: copy_of(to_kind(leaf, device)) for path, leaf in leaves.items()}

    def _spread(self, finals: FinalObservations, like: Leaves) -> tuple[Array, Leaves]:
        """Return which envs have a final observation, and a full batch that holds those."""
        device, known, rows = self._buffer.device, finals.mask, slice(None)
        count = self._num_envs
        if finals.envs is not None:
            known, count = np.zeros(self._shape, np.bool_), len(finals.envs)
            known[finals.envs] = True
            rows = known.cumsum() - 1
        batch = _chosen(finals.batch, self._keys)
        leaves, spread = leaves_of(f"info[{finals.key!r}]", batch, (count,)), {}
        for path, own in like.items():
            if path not in leaves or leaves[path].shape[1:] != own.shape[1:]:
                raise ValueError(
                    f"info[{finals.key!r}] must hold observations of shape "
                    f"{tuple(own.shape[1:])}{tree.where(path)}, as the env's others are"
                )
            leaf = to_kind(leaves[path], device)[rows]
            # Gymnasium casts a batch to the space's dtype, and not the final observations.
            spread[path] = leaf.to(own.dtype) if is_tensor(leaf) else leaf.astype(own.dtype)
        return to_kind(known, device), spread

    def _settings(self) -> dict[str, Any]:
        return {**super()._settings(), "buffer": self._buffer, "keys": self._keys}

    def _contents(self) -> Any:
        return self._obs

    def _fill(self, contents: Any) -> None:
        self._obs = contents

    def _get_state(self) -> State:
        obs = self._obs and {path: to_numpy(leaf) for path, leaf in self._obs.items()}
        running = ~self._episodes.needs_reset.read()
        return {"buffer": get_state(self._buffer), "obs": obs, "running": running}

    def _prepare_load(self, state: State) -> Commit:
        load_buffer = prepare_load(self._buffer, state["buffer"])
        flags = check_saved_array("running flags", state["running"], self._shape, np.bool_)
        obs = None if state["obs"] is None else self._copy("the saved observation", state["obs"])

        def commit() -> None:
            load_buffer()
            if self._obs is None:  # after a reset, the saved observation is out of date
                self._obs = obs
                self._episodes.resume(flags == 0)

        return commit


def _chosen(batch: Batch, keys: tuple[str, ...] | None, path: str = "") -> Batch:
    """Keep the entries at or beneath `keys`, in their nesting."""
    if keys is None or path in keys or not isinstance(batch, Mapping | tuple):
        return batch
    kept = {}
    for key, child in batch.items() if isinstance(batch, Mapping) else enumerate(batch):
        inner = tree.join(path, key)
        if any(tree.is_under(wanted, inner) for wanted in keys):
            kept[key] = _chosen(child, keys, inner)
    if isinstance(batch, Mapping):
        return kept
    children = list(kept.values())
    return tree.tuple_like(batch, children) if len(kept) == len(batch) else tuple(children)


def _nest(batch: Batch, leaves: Leaves) -> Batch:
    return leaves[""] if "" in leaves else tree.replace_leaves(tree.nesting_of(batch), leaves)


def _shapes(leaves: Leaves) -> Any:
    shapes = {path: tuple(leaf.shape) for path, leaf in leaves.items()}
    return shapes.get("", shapes)


def _where(mask: Array, chosen: Leaves, other: Leaves) -> Leaves:
    return {path: pick_rows(mask, leaf, other[path]) for path, leaf in chosen.items()}
