"""Recording the steps of a vector env in a replay buffer."""

from functools import partial
from typing import Any, Generic, TypeVar, cast

import gymnasium as gym
import numpy as np

from vecprep._arrays import tree
from vecprep._arrays.backend import (
    Array,
    Batch,
    is_capturing,
    is_tensor,
    refuse_in_capture,
    to_kind,
    to_numpy,
)
from vecprep._arrays.checks import check_numbers, leaves_of, listing
from vecprep._arrays.formulas import library_of
from vecprep._arrays.rows import copy_of, own_copy, with_axes
from vecprep._arrays.types import Keys
from vecprep._core import core_of
from vecprep._core.settings import FixedSetting
from vecprep._ops import row_reader
from vecprep._ops.binding import BoundStep, StepCache, guarded
from vecprep._ops.info import join_info, split_info
from vecprep._ops.recorder import Leaves, Recorder, nest, record, where
from vecprep._persistence.interrupts import Commit, all_of, run_atomically
from vecprep._persistence.saved import State, check_saved_array
from vecprep._persistence.stateful import get_state, prepare_load
from vecprep.replay import ReplayBuffer, RolloutBuffer
from vecprep.wrappers._base import AnyEnv, StepResult, Wrapper
from vecprep.wrappers._episodes import UNMOVED, Mode, Reset, has_agents
from vecprep.wrappers._order import check_guards
from vecprep.wrappers._spaces import nest_of
from vecprep.wrappers._step_info import final_batch, info_entries

_OWN_ADDS = ReplayBuffer.add, RolloutBuffer.add
BufferT = TypeVar("BufferT", bound=ReplayBuffer[Any] | RolloutBuffer[Any])


class RecordTransitions(Wrapper, Generic[BufferT]):
    """Adds every real transition to a buffer, and changes nothing that the env returns.

    No transition leads from a final observation to a reset one, under any autoreset mode. With a
    `ReplayBuffer`, put it inside the normalising wrappers, so that the buffer holds raw data. With
    a `RolloutBuffer`, put it outermost, so that the rollout holds what the policy saw. If Ctrl-C
    cuts a step short, the next step may be left out too.

    Args:
        env: A vector env that gives arrays or tensors.
        buffer: Has as many envs as `env`. Its state is saved with the wrapper's.
        keys: The entries of a nested observation to record, such as `"camera/rgb"`; None for all.
            They keep their nesting.
        info_keys: Entries of each step's `info` to record too. They come back under `"info"`.
        autoreset_mode: The env's mode, if it does not say so itself.

    Examples:
        >>> buffer = ReplayBuffer(num_envs=2, capacity=1000)
        >>> envs = RecordTransitions(gym.make_vec("CartPole-v1", num_envs=2), buffer)
        >>> _ = envs.reset(seed=0), envs.step(np.array([0, 1]))
        >>> len(buffer), buffer.sample(8)["next_obs"].shape
        (2, (8, 4))
    """

    keys = FixedSetting[tuple[str, ...] | None]()
    info_keys = FixedSetting[tuple[str, ...] | None]()

    def __init__(
        self,
        env: AnyEnv,
        buffer: BufferT,
        *,
        keys: Keys | None = None,
        info_keys: Keys | None = None,
        autoreset_mode: Mode = None,
    ) -> None:
        self._keys, self._info_keys = tree.check_keys(keys), tree.check_keys(info_keys, "info_keys")
        super().__init__(
            env, autoreset_mode, buffer=buffer, keys=self._keys, info_keys=self._info_keys
        )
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
        self._all_envs = to_kind(np.ones(self._shape, np.bool_), buffer.device)
        self._env_rows = to_kind(np.arange(self._num_envs), buffer.device)
        self._recorder: Recorder | None = None
        self._copy_steps = StepCache()
        # The envs that were reset since the last step, and how often the buffer had been loaded.
        self._restarted: tuple[Array, int] | None = None
        if self._keys is not None:
            tree.select(tree.flatten(nest_of(self.single_observation_space)), self._keys)
        self._check_stack()

    @property
    def buffer(self) -> BufferT:
        """The buffer that is being filled."""
        return self._buffer

    @property
    def first(self) -> Any:
        """Where the newest observation begins an episode, [env], on the buffer's device."""
        if self._recorder is None:
            raise gym.error.ResetNeeded("call reset() on RecordTransitions before reading first")
        with self._lock:
            self._engine.join()
            return copy_of(self._recorder.first)

    def _after_reset(self, observations: Batch, reset: Reset) -> Batch:
        device = self._buffer.device
        mask = self._all_envs if reset.mask is None else to_kind(reset.mask, device)
        self._engine.end_episodes(mask, truncated=False)
        earlier, loads = self._restarted or (mask, self._engine.loads)
        self._restarted = mask | earlier, loads
        chosen = tree.pruned(observations, self._keys)
        try:
            fresh = self._copy("the observation", reset.with_all_envs(chosen))
        except TypeError as error:
            raise TypeError(f"{error}: name the entries to record with keys=") from None
        if self._recorder is not None and reset.mask is not None:
            if (held := _shapes(last := self._recorder.obs)) != (given := _shapes(fresh)):
                raise ValueError(
                    f"the last observation has shape {held}, but the env gives {given}, as when "
                    "the loaded state is another env's: reset all envs"
                )
            if self._engine.holds_raw_data or reset.returned_envs(chosen) is not None:
                fresh = where(mask, fresh, last)
            else:  # the other envs' rows are normalised anew, and the policy acts on those
                self._engine.replace_next_obs(~mask, last, fresh)
        self._keep(fresh).first[...] |= mask
        return observations

    def _keep(self, obs: Leaves) -> Recorder:
        """Store the newest observation: in place where it fits, since a CUDA graph reads it."""
        if self._recorder is not None:
            if _formats(self._recorder.obs) == _formats(obs):
                run_atomically(partial(self._recorder.show, obs))
                return self._recorder
            self._engine.order.refuse_change("other observations", "record them in a new buffer")
        episodes = self._episodes
        modes = episodes.resets_next_step, episodes.resets_same_step
        self._recorder = Recorder(obs, self._buffer.device, episodes.needs_reset, *modes)
        self._engine.recorder = self._recorder
        return self._recorder

    def step(self, actions: Any) -> StepResult:
        """Step the envs and record what happened."""
        if self._guards:
            check_guards(self._guards)
        if (recorder := self._recorder) is None:
            raise gym.error.ResetNeeded("call reset() on RecordTransitions before step()")
        if self._episodes.lost is not None:
            raise self._episodes.reset_needed("RecordTransitions")
        with self._step_lock:
            try:
                self._engine.check_room()
                given, steps = actions if self._sent is None else self._sent, self._copy_steps
                if (action := steps.last(given)) is None:  # a copy: an env may clip it in place
                    action = steps.bind(self._bind_copy, self._check_actions(given))
            except Exception as error:
                error.add_note(UNMOVED)
                raise
            is_missed, updates = True, recorder.updates
            try:
                try:
                    result = self.env.step(actions)
                except Exception as error:  # only a reset can follow, unless no env has moved
                    is_missed = False
                    self._episodes.failed(error, None)
                    raise
                with self._lock, self._engine.lock:
                    self._record(recorder, action, *result)
                is_missed = False
            finally:
                if is_missed and not is_capturing():
                    run_atomically(partial(self._skip_step, recorder, recorder.updates != updates))
        return self._copied(*result) if self._copies else result

    def _skip_step(self, recorder: Recorder, has_obs: bool) -> None:
        """Let no transition or n-step window span a step that was not stored."""
        self._engine.end_episodes(self._all_envs, truncated=False)
        recorder.first[...] = has_obs
        if not has_obs:
            self._episodes.skip_next_step()

    def _check_actions(self, actions: Any) -> Batch:
        if self._sent is None and not self._nests_actions:
            actions = check_numbers("actions", actions)
        return nest(actions, leaves_of("actions", actions, self._shape))

    def _bind_copy(self, example: Batch) -> BoundStep:
        leaves, device = tree.flatten(example), self._buffer.device
        if "" in leaves:
            return guarded(copy_of, example)
        if all(is_tensor(x) and x.device == device and x.is_contiguous() for x in leaves.values()):
            read, rows = partial(row_reader, StepCache()), self._env_rows
            return guarded(lambda actions: read((actions,))(rows)[0], example)
        return guarded(partial(tree.map_leaves, lambda _, leaf: copy_of(leaf)), example)

    def _record(self, recorder: Recorder, action: Batch, *result: Any) -> None:
        obs, rewards, terminated, truncated, info = result
        engine, has_final, finals = self._engine, None, None
        if self._keys is not None:
            obs = tree.pruned(obs, self._keys)
        if self._restarted is not None:
            if self._restarted[1] != engine.loads:  # that reset ends the loaded episodes too
                refuse_in_capture("the step after a load", "take one before the capture")
                engine.end_episodes(self._restarted[0], truncated=False)
            self._restarted = None
        *ends, alive = self._episodes.by_env(terminated, truncated)
        if info and recorder.resets_same_step:
            has_final, finals = final_batch(info, self._keys, obs, recorder.obs, *ends)
        if self._info_keys is not None:
            action = join_info(action, self._entries(info, self._info_keys, *ends))
        step = action, rewards, obs, *ends, has_final, finals
        if alive is not None and has_agents(rewards, alive):
            self._record_by_add(recorder, step, (terminated, truncated, alive))
        elif getattr(self._buffer.add, "__func__", None) in _OWN_ADDS:
            engine.add(recorder, *step)
        else:
            self._record_by_add(recorder, step, None)

    def _entries(self, info: Any, keys: tuple[str, ...], *ends: Array) -> Any:
        """Return the entries of a step's info to store, checked."""
        found = info_entries(info, keys, self._episodes.resets_same_step, *ends)
        paths = tree.flatten(found)
        if absent := [key for key in keys if not any(tree.is_under(path, key) for path in paths)]:
            stored = split_info(self._engine.stored_actions()).get("info")
            if stored is None or not self._episodes.needs_reset.read().all():
                raise ValueError(
                    f"the step's info has no {listing(absent)}, only {listing(info)}: correct "
                    "info_keys, or let the env give these in every step. This step was not stored"
                )
            rows = slice(self._num_envs)  # of zeros, for a step that only resets the envs
            return tree.map_leaves(lambda _, x: library_of(x).zeros_like(x[rows]), stored)
        return nest(found, leaves_of("info", found, self._shape))

    def _record_by_add(self, recorder: Recorder, raw: Any, agents: Any) -> None:
        """Store a step through the buffer's public `add`, as copies that a subclass may keep.

        `agents` is None, or each agent's `terminated`, `truncated` and whether it was alive.
        """
        is_replay, device = self._engine.holds_raw_data, recorder.device
        if is_replay and agents:
            raise ValueError(
                "a ReplayBuffer takes terminated and truncated for whole envs, not for each agent: "
                "record in a RolloutBuffer, or let each agent be an env"
            )

        def add(obs: Batch, action: Batch, reward: Any, next_obs: Batch, *flags: Any) -> None:
            batches, (*ends, mask, first) = (obs, action, next_obs), flags
            obs, action, next_obs = (nest(x, self._copy("a step", x)) for x in batches)
            if agents:
                ends, alive = agents[:2], to_kind(agents[2], device)
                mask = with_axes(mask, alive.ndim) & alive
            named = {**split_info(action), "first": None if is_replay else copy_of(first)}
            self._buffer.add(obs, named.pop("action"), reward, next_obs, *ends, mask=mask, **named)

        drop, last = partial(self._engine.end_episodes, truncated=True), recorder.obs
        record(add, drop, self._engine.stacks_in(last), last, device, recorder, *raw)

    def _copy(self, name: str, batch: Batch) -> Leaves:
        """Copy a batch's leaves to the buffer's device, since an env may reuse its arrays."""
        leaves, device = leaves_of(name, batch, self._shape), self._buffer.device
        return {path: own_copy(to_kind(leaf, device)) for path, leaf in leaves.items()}

    def _settings(self) -> dict[str, Any]:
        keys = {"keys": self._keys, "info_keys": self._info_keys}
        return {**super()._settings(), "buffer": self._buffer, **keys}

    def _contents(self) -> Any:
        self._engine.join_host()
        if self._recorder is not None:
            return self._copy("the observation", self._recorder.obs), to_numpy(self.first)

    def _fill(self, contents: Any) -> None:
        if contents is not None:
            self._restore_newest(self._copy("the saved observation", contents[0]), contents[1])

    def _restore_newest(self, obs: Leaves, first: np.ndarray) -> None:
        self._keep(obs).first[...] = to_kind(first, self._buffer.device)

    def _get_state(self) -> State:
        buffer, recorder = get_state(self._buffer), self._recorder
        obs = recorder and {path: to_numpy(leaf) for path, leaf in recorder.obs.items()}
        episodes = self._episodes.saved()
        flags = {
            "running": ~episodes.pop("waiting"),
            "first": recorder and to_numpy(recorder.first),
        }
        return {"buffer": buffer, "obs": obs, **flags, **episodes}

    def _prepare_load(self, state: State) -> Commit:
        load_buffer = prepare_load(self._buffer, state["buffer"])
        running = check_saved_array("running flags", state["running"], self._shape, np.bool_)
        first = np.zeros_like(running) if state.get("first") is None else state["first"]
        check_saved_array("starts of episodes", first, self._shape, np.bool_)
        obs = None if state["obs"] is None else self._copy("the saved observation", state["obs"])
        restore = all_of() if obs is None else partial(self._restore_newest, obs, first)
        resume = self._episodes.prepare_resume({**state, "waiting": running == 0}, restore)
        # Once it has an observation of its own, the saved one is out of date.
        return all_of(load_buffer, resume) if self._recorder is None else load_buffer


def _formats(leaves: Leaves) -> Any:
    return {path: (leaf.shape, leaf.dtype) for path, leaf in leaves.items()}


def _shapes(leaves: Leaves) -> Any:
    shapes = {path: tuple(leaf.shape) for path, leaf in leaves.items()}
    return shapes.get("", shapes)
