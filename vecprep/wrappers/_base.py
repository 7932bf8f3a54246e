"""What all wrappers share: the env's spaces and attributes, `reset`, and pickling."""

import contextlib
import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv, VectorWrapper
from gymnasium.vector.utils import batch_space

from vecprep._arrays import tree
from vecprep._arrays.backend import Batch, is_tensor, to_numpy
from vecprep._arrays.checks import listing
from vecprep._arrays.rows import copy_of
from vecprep._arrays.types import AnyArray
from vecprep._core.layers import (
    is_optional,
    layers_of,
    named_wrappers,
    normalizers_in_workers,
    refuse_foreign_statistics,
)
from vecprep._core.settings import FixedSetting, refused
from vecprep._persistence.interrupts import Commit, all_of
from vecprep._persistence.loading import load_atomically
from vecprep._persistence.pickling import Pickled, own_class
from vecprep._persistence.saved import from_state_dict, reporting_damage, to_state_dict
from vecprep._persistence.stateful import Stateful, get_states, kind_of, prepare_load
from vecprep.pickles import Lock
from vecprep.wrappers._episodes import EpisodeTracker, Mode, Reset, find_mode
from vecprep.wrappers._finals import FINAL_KEYS
from vecprep.wrappers._order import Guard, check_callers, check_order
from vecprep.wrappers._resets import prepare_reset
from vecprep.wrappers._simulators import AnyEnv as AnyEnv
from vecprep.wrappers._simulators import (
    attribute,
    autoreset_mode_of,
    beneath,
    check_adapter,
    check_declared_spaces,
    check_env,
    count_envs,
    identify,
    single_spaces,
)

StepResult = tuple[Any, Any, Any, Any, dict[str, Any]]

_SPACES = ("_observation_space", "_action_space")
# Gymnasium's attributes, which a subclass or a user may have set.
_KEPT = ("_saved_kwargs", "_metadata", *_SPACES, *(f"_single{name}" for name in _SPACES))
_SWITCH = "call vecprep.set_training(envs, mode)"
_NO_ENV: Any = VectorEnv()
_NEEDS_RESET, _KNOWN = "vecprep_waiting", "vecprep_known"  # the tracker's keys in pickles
# Not forwarded: these step or reset the envs, or return observations, bypassing the wrappers.
_WITHHELD = {"env", "obs_buf", "get_obs", "get_observations", "reset_to", "send", "recv", "xla"}
_WITHHELD |= {"async_reset", "reset_async", "reset_wait", "step_async", "step_wait", "observations"}


class Wrapper(VectorWrapper, gym.utils.RecordConstructorArgs, Stateful, Pickled):
    """A vector wrapper that knows when its envs reset, and whose batched spaces are batched.

    A subclass writes `step` and `_after_reset`, reads the env's spaces from `self`, and ends its
    constructor with `_check_stack`. If its state follows episodes, its `step` keeps
    `_episodes.lost` up to date, and refuses to run while that is set.
    """

    _restoring = False
    _needs_mode = True  # or else it looks for final observations if no mode is named
    _is_stateless = False  # then it needs no autoreset mode, and is not saved
    _is_optional = False  # whether a saved stack may lack it
    _paths: Collection[str] = ()  # the entries of an observation that it changes
    autoreset_mode = FixedSetting[AutoresetMode]()
    training: Any = refused("training", f"{_SWITCH}, or set update_running_mean")
    update_running_mean: Any = refused(
        "update_running_mean", f"{_SWITCH}, or set it on each normalising wrapper"
    )
    obs_rms: Any = refused(
        "obs_rms", "it belongs to NormalizeObservation; see vecprep.normalizer_of(envs).stats"
    )
    return_rms: Any = refused("return_rms", "it belongs to NormalizeReward, such as envs.env")

    def __init__(self, env: AnyEnv, autoreset_mode: Mode, /, **arguments: Any) -> None:
        gym.utils.RecordConstructorArgs.__init__(
            self, _disable_deepcopy=True, **arguments, autoreset_mode=autoreset_mode
        )
        check_env(env, type(self).__name__)
        VectorWrapper.__init__(self, _NO_ENV)  # it refuses all but a VectorEnv
        self.env: Any = env
        self._step_lock = Lock()  # held while the env steps, so that saves come between steps
        self._num_envs = count_envs(env)
        needs_mode = self._needs_mode and not self._is_stateless
        has_mode = needs_mode or autoreset_mode is not None or autoreset_mode_of(env)
        self._mode = mode = find_mode(env, autoreset_mode) if has_mode else None
        self._episodes = EpisodeTracker(mode or AutoresetMode.SAME_STEP, self._num_envs)
        self._guards: list[Guard] = []  # `step` checks them, if the wrapper can have any
        self._checks_callers = self._copies = False
        self._env_kind = identify(env)
        # A copy, because Gymnasium 1.2.2 shares one dict between all envs of a class.
        metadata = getattr(env, "metadata", None) or {}
        self.metadata = {**metadata, "autoreset_mode": mode} if has_mode else {**metadata}
        if not isinstance(env, Wrapper):
            self._adopt_spaces(env)
            # Asked now, since a save may come from another thread, or after `close`.
            self._normalizers_in_workers = normalizers_in_workers(env)

    def _adopt_spaces(self, env: Any) -> None:
        """Take the spaces of an env that is not vecprep's."""
        observations, actions = single_spaces(env)
        # EnvPool gives one env's spaces as the batched ones, and Isaac Lab batches only a part.
        is_simulator = not isinstance(env, VectorEnv)
        if is_simulator or env.observation_space == observations:
            self._set_observation_space(observations)
        if is_simulator or env.action_space == actions:
            self.single_action_space = actions
            self.action_space = batch_space(actions, self._num_envs)

    if not TYPE_CHECKING:  # a type checker would accept any attribute

        def __getattr__(self, name: str) -> Any:
            """Read a public attribute of the env beneath all wrappers."""
            is_withheld = name.startswith("_") or name in _WITHHELD or hasattr(Wrapper, name)
            if not is_withheld and "env" in vars(self):
                with contextlib.suppress(AttributeError):
                    return attribute(self.env, name)
            return object.__getattribute__(self, name)  # raises again, with a property's own advice

        def __setattr__(self, name: str, value: Any) -> None:
            """Refuse a setting of an inner wrapper, on which it would have no effect."""
            if name[0] != "_" and name not in vars(self) and not hasattr(type(self), name):
                for inner in layers_of(vars(self).get("env")):
                    if isinstance(inner, Wrapper) and hasattr(own_class(type(inner)), name):
                        raise AttributeError(f"{name} belongs to {kind_of(inner)}: set it there")
            object.__setattr__(self, name, value)

    def _set_observation_space(self, single: gym.Space) -> None:
        self.single_observation_space, self._observation_space = single, None

    @property
    def observation_space(self) -> gym.Space:
        """The space of a batch. It is built on demand: that of 4096 cameras takes gigabytes."""
        if self._observation_space is None and self._single_observation_space is not None:
            self._observation_space = batch_space(self._single_observation_space, self._num_envs)
        own = self._observation_space
        return self.env.observation_space if own is None else own

    @observation_space.setter
    def observation_space(self, space: gym.Space) -> None:
        self._observation_space = space

    @property
    def num_envs(self) -> int:  # type: ignore[override]
        """The size of the batch."""
        return self._num_envs

    @property
    def unwrapped(self) -> Any:
        """The env or simulator beneath all wrappers."""
        if self._paths or kind_of(self).endswith("Observation"):
            check_adapter(sys._getframe(1))  # noqa: SLF001
        return getattr(self.env, "unwrapped", self.env)

    @property
    def spec(self) -> Any:  # type: ignore[override]
        """The env's spec, if it has one."""
        return getattr(self.env, "spec", None)

    def __del__(self) -> None:
        """Leave the env open: Gymnasium 1.2 would close it with any copy or refused wrapper."""

    def reset(
        self,
        env_ids: Sequence[int] | AnyArray | slice | None = None,
        *,
        seed: int | list[int] | None = None,
        options: dict[str, Any] | None = None,
    ) -> tuple[Any, dict[str, Any]]:
        """Reset all envs, or those in `env_ids` or in the option "reset_mask" or "env_idx"."""
        if self._checks_callers:
            check_callers(self)
            self._checks_callers = False
        with self._step_lock:
            mask, reset_envs = prepare_reset(
                self.env, self._env_kind, self._num_envs, seed, env_ids, options
            )
            reset, episodes = Reset(mask, seed), self._episodes
            lost = reset.others(episodes.lost)
            episodes.lost = mask if mask is not None and lost is None else episodes.all_envs
            observations, info = reset_envs()
            with self._lock:
                episodes.reset(reset)
                try:
                    observations, episodes.lost = self._after_reset(observations, reset), lost
                except Exception:  # wrong spaces do no harm to a wrapper that ignores them
                    spaces = nest_of(single_spaces(self.env)[0])
                    check_declared_spaces(self.env, observations, spaces)
                    raise
            return self._copied(observations, info) if self._copies else (observations, info)

    def _copied(self, observations: Batch, info: dict[str, Any]) -> tuple[Batch, dict[str, Any]]:
        """Copy the entries that pass through, final ones too, since the env may reuse them."""

        def own(path: str, leaf: Any) -> Any:
            is_array = is_tensor(leaf) or isinstance(leaf, np.ndarray)
            return copy_of(leaf) if is_array and path not in self._paths else leaf

        finals = {key: tree.map_leaves(own, info[key]) for key in FINAL_KEYS if key in info}
        return tree.map_leaves(own, observations), {**info, **finals}

    def _step_env(self, actions: Any) -> StepResult:
        """Step the env, unless some are lost. All are, until the caller has seen the result."""
        episodes = self._episodes
        if episodes.lost is not None:
            raise episodes.reset_needed(kind_of(self))
        episodes.lost = episodes.all_envs
        try:
            return self.env.step(actions)
        except Exception as error:
            episodes.failed(error, None)
            raise

    def _after_reset(self, observations: Batch, reset: Reset) -> Batch:
        """Update the state after a reset of the envs, and return the observations to pass on."""
        raise NotImplementedError

    def _check_stack(self) -> None:
        """Refuse a mistaken place in the stack, unless it was stored, and see what to copy."""
        if not self._restoring:
            self._guards, self._checks_callers = check_order(self), True
        self._copies = self._passes_reused_memory()

    def _passes_reused_memory(self) -> bool:
        """Return whether some entries may pass through from an env that overwrites them."""
        ours = (layer for layer in layers_of(self.env) if isinstance(layer, Wrapper))
        if any(layer._paths or layer._copies for layer in ours):  # noqa: SLF001
            return False
        reuses = self._env_kind.reuses_memory(beneath(self.env)[-1])
        if not self._paths:  # all would be copied, which is too dear on a mere suspicion
            return reuses is True
        paths = tree.flatten(nest_of(self.single_observation_space))
        return reuses is not False and any(path not in self._paths for path in paths)

    def state_dict(self) -> dict[str, Any]:
        """Return a copy of the state of this wrapper and of all beneath it, as plain data."""
        refuse_foreign_statistics(self)
        return to_state_dict(lambda: {"pieces": get_states(named_wrappers(self), asked=self)})

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Load a state from `state_dict`. If it does not fit, raise and change nothing."""
        if not isinstance(state, Mapping) or "pieces" not in state:  # that of one wrapper
            return super().load_state_dict(state)
        saved, wrappers = from_state_dict(state)["pieces"], named_wrappers(self)

        def prepare() -> Commit:
            for name in wrappers.keys() - saved:
                if not is_optional(wrappers[name]):
                    raise ValueError(f"the state dict holds no {name!r}; it has {listing(saved)}")
            return all_of(*(prepare_load(x, saved[n]) for n, x in wrappers.items() if n in saved))

        with reporting_damage("the state dict"):
            return load_atomically(prepare)

    def _settings(self) -> dict[str, Any]:
        return {"env": self.env, "autoreset_mode": self._mode}

    def _construct(self, settings: dict[str, Any]) -> None:
        self._restoring = True
        super()._construct(settings)

    def _locks(self) -> tuple[Lock, ...]:
        return self._lock, self._step_lock

    def _pickled(self, attributes: dict[str, Any]) -> dict[str, Any]:
        with self._lock:
            kept, episodes = {name: vars(self)[name] for name in _KEPT}, self._episodes
            kept[_NEEDS_RESET] = episodes.needs_reset.read().copy(), episodes.stepped
            lost = episodes.lost
            kept[_KNOWN] = episodes.was_reset, lost if lost is None else to_numpy(lost)
            kept["_guards"], kept["_checks_callers"] = self._guards, self._checks_callers
            return {**super()._pickled(attributes), **kept, **episodes.saved_agents()}

    def _restore(self, state: Any) -> Any:
        state = super()._restore(state)
        if isinstance(state, dict) and _NEEDS_RESET in state:
            needs_reset, stepped = state.pop(_NEEDS_RESET)
            self._episodes.prepare_agents(state)()
            state.pop("ended_agents", None)
            self._episodes.resume(needs_reset)
            self._episodes.stepped = stepped and needs_reset is not None
            self._episodes.was_reset, self._episodes.lost = state.pop(_KNOWN, (False, None))
        return state


def map_space(function: Callable[[str, gym.Space], Any], space: gym.Space, path: str = "") -> Any:
    """Build the same Dict and Tuple nesting with `function(path, leaf)` for each other space."""
    if isinstance(space, gym.spaces.Dict):
        pairs = [(k, map_space(function, s, tree.join(path, k))) for k, s in space.spaces.items()]
        return gym.spaces.Dict(pairs)  # pairs keep their order, where a dict would be sorted
    if isinstance(space, gym.spaces.Tuple):
        children = [map_space(function, s, tree.join(path, i)) for i, s in enumerate(space.spaces)]
        return gym.spaces.Tuple(children)
    return function(path, space)


def nest_of(space: gym.Space) -> Any:
    """Turn Dict and Tuple spaces into the dicts and tuples that their batches are made of."""
    if isinstance(space, gym.spaces.Dict):
        return {key: nest_of(child) for key, child in space.spaces.items()}
    if isinstance(space, gym.spaces.Tuple):
        return tuple(nest_of(child) for child in space.spaces)
    return space
