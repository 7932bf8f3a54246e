"""What all wrappers share: following the env through `reset` and `step`, and being saved."""

from collections.abc import Mapping, Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode

from vecprep._arrays import tree
from vecprep._arrays.backend import Batch, is_tensor
from vecprep._arrays.rows import copy_of
from vecprep._arrays.types import AnyArray
from vecprep._core.layers import (
    find_layers,
    named_wrappers,
    normalizers_in_workers,
    refuse_foreign_statistics,
)
from vecprep._core.settings import FixedSetting
from vecprep._persistence.pickling import Pickled
from vecprep._persistence.saved import to_state_dict
from vecprep._persistence.stateful import Stateful, get_states, kind_of
from vecprep.pickles import Lock
from vecprep.state import load_state_dict
from vecprep.wrappers._episodes import EpisodeTracker, Mode, Reset, find_mode
from vecprep.wrappers._finals import FINAL_KEYS
from vecprep.wrappers._order import Mistake, check_guards, check_order, check_outer_wrappers
from vecprep.wrappers._proxy import EnvProxy
from vecprep.wrappers._resets import prepare_reset
from vecprep.wrappers._simulators import AnyEnv as AnyEnv
from vecprep.wrappers._simulators import autoreset_mode_of, beneath, check_declared_spaces, identify
from vecprep.wrappers._spaces import leaf_spaces

StepResult = tuple[Any, Any, Any, Any, dict[str, Any]]

_SPACES = ("_observation_space", "_action_space")
# Gymnasium's attributes, which a subclass or a user may have set.
_KEPT = ("_saved_kwargs", "_metadata", *_SPACES, *(f"_single{name}" for name in _SPACES))
_EPISODES, _ORDER = "vecprep_waiting", "vecprep_order"  # keys in pickles


class Wrapper(EnvProxy, gym.utils.RecordConstructorArgs, Stateful, Pickled):
    """A vector wrapper that knows where its envs are in their episodes.

    A subclass reads the env's spaces from `self`, ends its constructor with `_check_stack`, and
    writes `_after_reset` and `_after_step`.
    """

    _follows_episodes = True  # so it needs the autoreset mode, and a reset after a failure
    _is_optional = False  # whether a saved stack may lack it
    _is_checked = False  # whether the order of its stack has been checked; a pickle's was
    autoreset_mode = FixedSetting[AutoresetMode]()

    def __init__(self, env: AnyEnv, autoreset_mode: Mode, /, **arguments: Any) -> None:
        gym.utils.RecordConstructorArgs.__init__(
            self, _disable_deepcopy=True, **arguments, autoreset_mode=autoreset_mode
        )
        EnvProxy.__init__(self, env)
        self._step_lock = Lock()  # held while the env steps, so that saves come between steps
        has_mode = self._follows_episodes or autoreset_mode is not None or autoreset_mode_of(env)
        self._mode = mode = find_mode(env, autoreset_mode) if has_mode else None
        # With an unknown mode, assume the one under which `info` may hold final observations.
        self._episodes = EpisodeTracker(mode or AutoresetMode.SAME_STEP, self._num_envs)
        self._env_kind = identify(env)
        self._guards: list[Mistake] = []
        # A copy, because Gymnasium 1.2.2 shares one dict between all envs of a class.
        metadata = getattr(env, "metadata", None) or {}
        self.metadata = {**metadata, "autoreset_mode": mode} if has_mode else {**metadata}
        inner = find_layers(env, Wrapper)
        # The ids of the wrappers that are set to evaluate. A whole stack shares one set.
        self._evaluating: set[int] = inner[0]._evaluating if inner else set()  # noqa: SLF001
        if not isinstance(env, Wrapper):
            # Asked now, since a save may come from another thread, or after `close`.
            self._normalizers_in_workers = normalizers_in_workers(env)

    def _note_switch(self, training: bool) -> None:
        """Tell the stack's other wrappers that this one trains, or evaluates."""
        (self._evaluating.discard if training else self._evaluating.add)(id(self))

    def _check_stack(self) -> None:
        """Refuse a mistaken place in the stack, and see whether observations must be copied."""
        if not self._is_checked:
            self._guards = check_order(self)
        self._copies = self._passes_reused_memory()

    def _passes_reused_memory(self) -> bool:
        """Return whether some entries may pass through from an env that overwrites them."""
        inner = find_layers(self.env, Wrapper)
        if "" in self._paths or any(x._paths or x._copies for x in inner):  # noqa: SLF001
            return False
        reuses = self._env_kind.reuses_memory(beneath(self.env)[-1])
        if not self._paths:  # copying every entry is slow, so do it only where it is surely needed
            return reuses is True
        paths = leaf_spaces(self.single_observation_space)
        return reuses is not False and any(path not in self._paths for path in paths)

    def reset(
        self,
        env_ids: Sequence[int] | AnyArray | slice | None = None,
        *,
        seed: int | list[int] | None = None,
        options: dict[str, Any] | None = None,
    ) -> tuple[Any, dict[str, Any]]:
        """Reset all envs, or those in `env_ids` or in the option "reset_mask" or "env_idx"."""
        if not self._is_checked:
            check_outer_wrappers(self)
            self._is_checked = True
        with self._step_lock:
            mask, reset_envs = prepare_reset(
                self.env, self._env_kind, self._num_envs, seed, env_ids, options
            )
            reset, episodes = Reset(mask, seed), self._episodes
            lost = reset.others(episodes.lost)
            # Until the reset is through, its envs are lost too.
            episodes.lost = mask if mask is not None and lost is None else episodes.all_envs
            observations, info = reset_envs()
            with self._lock:
                episodes.reset(reset)
                try:
                    observations, episodes.lost = self._after_reset(observations, reset), lost
                except (
                    Exception
                ):  # name the cause, if that is a space which the env declares wrongly
                    check_declared_spaces(self.env, observations)
                    raise
            return self._copied(observations, info) if self._copies else (observations, info)

    def step(self, actions: Any) -> StepResult:
        """Step the envs, and pass on the result as this wrapper changes it."""
        if self._guards:
            check_guards(self._guards)
        episodes = self._episodes
        with self._step_lock:
            if (lost := episodes.lost) is not None and self._needs_episodes():
                raise episodes.reset_needed(kind_of(self))
            episodes.lost = episodes.all_envs  # until the step is through
            try:
                result = self.env.step(actions)
            except Exception as error:
                episodes.failed(error, lost)
                raise
            result = self._after_step(result)
            episodes.lost = lost
        return self._copied(*result) if self._copies else result

    def _needs_episodes(self) -> bool:
        """Return whether its results now depend on where the envs are in their episodes."""
        return self._follows_episodes

    def _after_reset(self, observations: Batch, reset: Reset) -> Batch:
        """Update the state after a reset of the envs, and return the observations to pass on."""
        return observations

    def _after_step(self, result: StepResult) -> StepResult:
        """Update the state after a step of the envs, and return the result to pass on."""
        return result

    def _copied(self, *result: Any) -> Any:
        """Return a reset's or a step's result with copies of the entries that pass through."""
        observations, *rest, info = result

        def own(path: str, leaf: Any) -> Any:
            is_array = is_tensor(leaf) or isinstance(leaf, np.ndarray)
            return copy_of(leaf) if is_array and path not in self._paths else leaf

        finals = {key: tree.map_leaves(own, info[key]) for key in FINAL_KEYS if key in info}
        return tree.map_leaves(own, observations), *rest, {**info, **finals}

    def state_dict(self) -> dict[str, Any]:
        """Return a copy of the state of this wrapper and of all beneath it, as plain data."""
        refuse_foreign_statistics(self)
        return to_state_dict(lambda: {"pieces": get_states(named_wrappers(self), asked=self)})

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Load a state from `state_dict`. If it does not fit, raise and change nothing."""
        if not isinstance(state, Mapping) or "pieces" not in state:  # that of one wrapper
            super().load_state_dict(state)
        elif named_wrappers(self):
            load_state_dict(self, state)

    def _settings(self) -> dict[str, Any]:
        return {"env": self.env, "autoreset_mode": self._mode}

    def _construct(self, settings: dict[str, Any]) -> None:
        self._is_checked = True
        super()._construct(settings)

    def _locks(self) -> tuple[Lock, ...]:
        return self._lock, self._step_lock

    def _pickled(self, attributes: dict[str, Any]) -> dict[str, Any]:
        with self._lock:
            kept = {name: vars(self)[name] for name in _KEPT}
            kept[_EPISODES] = self._episodes.contents()
            kept[_ORDER] = self._is_checked, bool(self._guards)
            return {**super()._pickled(attributes), **kept}

    def _restore(self, state: Any) -> Any:
        state = super()._restore(state)
        if isinstance(state, dict) and _EPISODES in state:
            self._episodes.fill(*state.pop(_EPISODES))
            self._is_checked, is_guarded = state.pop(_ORDER, (True, False))
            self._guards = check_order(self) if is_guarded else []
        return state
