"""What all wrappers share: the env's spaces, `reset`, and pickling."""

import warnings
from collections.abc import Callable, Collection
from typing import Any, NoReturn, TypeAlias

import gymnasium as gym
from gymnasium.vector import VectorEnv, VectorWrapper
from gymnasium.vector.utils import batch_space

from vecprep._batch import tree
from vecprep._batch.backend import Batch, to_numpy
from vecprep._batch.layers import layers_of
from vecprep._batch.stateful import Stateful, kind_of
from vecprep.pickles import Lock, Pickled
from vecprep.wrappers._episodes import Episodes, Mode, Restart, find_mode

AnyEnv: TypeAlias = VectorEnv
StepResult = tuple[Any, Any, Any, Any, dict[str, Any]]

_SPACES = ("_observation_space", "_action_space")
# Gymnasium's attributes, which a subclass or a user may have set.
_KEPT = ("_saved_kwargs", "_metadata", *_SPACES, *(f"_single{name}" for name in _SPACES))
_WAITING = "vecprep_waiting"


def _misplaced(name: str, advice: str) -> Any:
    """Refuse a name that a wrapper lacks, and that Python would let a user assign to no effect."""

    def refuse(wrapper: Any, value: Any = None) -> NoReturn:
        raise AttributeError(f"{type(wrapper).__name__} has no {name}: {advice}")

    return property(refuse, refuse)


class Wrapper(VectorWrapper, gym.utils.RecordConstructorArgs, Stateful, Pickled):
    """A vector wrapper that knows when its envs reset, and whose batched spaces are batched.

    A subclass writes `step` and `_after_reset`, reads the env's spaces from `self`, and ends its
    constructor with `_check_stack`.
    """

    _restoring = False
    _paths: Collection[str] = ()  # the entries of an observation that it changes
    training: Any = _misplaced("training", "set update_running_mean on each normalising wrapper")
    update_running_mean: Any = _misplaced(
        "update_running_mean", "set it on each normalising wrapper"
    )
    obs_rms: Any = _misplaced(
        "obs_rms", "it belongs to NormalizeObservation, which envs.env may be"
    )
    return_rms: Any = _misplaced(
        "return_rms", "it belongs to NormalizeReward, which envs.env may be"
    )

    def __init__(self, env: AnyEnv, autoreset_mode: Mode, /, **arguments: Any) -> None:
        gym.utils.RecordConstructorArgs.__init__(
            self, _disable_deepcopy=True, **arguments, autoreset_mode=autoreset_mode
        )
        _check_env(env, type(self).__name__)
        VectorWrapper.__init__(self, env)
        self._step_lock = Lock()  # held from before the env moves, so that saves come between steps
        self._num_envs = int(env.num_envs)
        self._episodes = Episodes(find_mode(env, autoreset_mode), self._num_envs)
        # A copy, because Gymnasium 1.2.2 shares one dict between all envs of a class.
        self.metadata = {**(env.metadata or {}), "autoreset_mode": self._episodes.mode}
        # EnvPool gives one env's spaces as the batched ones.
        if env.observation_space == env.single_observation_space:
            self._set_observation_space(env.single_observation_space)
        if env.action_space == env.single_action_space:
            self.action_space = batch_space(env.single_action_space, self._num_envs)

    def _set_observation_space(self, single: gym.Space) -> None:
        self.single_observation_space = single
        self.observation_space = batch_space(single, self._num_envs)

    def __del__(self) -> None:
        """Leave the env open: Gymnasium 1.2 would close it with any copy or refused wrapper."""

    def reset(
        self, *, seed: int | list[int] | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        """Reset all envs, or those where `options["reset_mask"]` is True."""
        restart = self._episodes.read_reset(seed, options)
        with self._step_lock:
            observations, info = self.env.reset(seed=seed, options=options)
            with self._lock:
                self._episodes.restart(restart)
                return self._after_reset(observations, restart), info

    def _after_reset(self, observations: Batch, restart: Restart) -> Batch:
        """Follow a reset of the envs, and give the observations to pass on."""
        raise NotImplementedError

    def _check_stack(self) -> None:
        """Warn if this wrapper's place in the stack can only be a mistake."""
        records = kind_of(self) == "RecordTransitions" and not self._restoring
        for env in layers_of(self.env) if records else ():
            if (name := type(env).__name__) in ("NormalizeObservation", "NormalizeReward"):
                warnings.warn(
                    f"RecordTransitions is outside {name}, so the buffer will hold data scaled by "
                    "statistics that go stale. Put it inside, and normalise each sample",
                    stacklevel=3,
                )

    def _settings(self) -> dict[str, Any]:
        return {"env": self.env, "autoreset_mode": self._episodes.mode}

    def _construct(self, settings: dict[str, Any]) -> None:
        self._restoring = True
        super()._construct(settings)

    def _upgrade(self, attributes: dict[str, Any]) -> tuple[dict[str, Any], Any]:
        return {"env": attributes.pop("env"), "autoreset_mode": attributes.pop("_mode")}, None

    def __getstate__(self) -> dict[str, Any]:
        with self._lock:
            kept = {name: vars(self)[name] for name in _KEPT}
            waiting = self._episodes.waiting.read().copy(), self._episodes.stepped
            return {**super().__getstate__(), **kept, _WAITING: waiting}

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = dict(state)
        waiting, stepped = state.pop(_WAITING, None) or _released_waiting(state)
        super().__setstate__(state)
        if waiting is not None:
            self._episodes.resume(waiting)
            self._episodes.stepped = stepped


def _released_waiting(attributes: dict[str, Any]) -> tuple[Any, bool]:
    """Take the flags that each wrapper of 0.1.0 kept in a way of its own."""
    attributes.pop("_idles", None), attributes.pop("_has_finals", None)
    if "_idle" in attributes:
        return attributes.pop("_idle").read(), True
    if "_running" in attributes:
        return ~to_numpy(attributes.pop("_running")), True
    ended = attributes.pop("_ended", None)
    return None if ended is None else to_numpy(ended), True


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


def _check_env(env: Any, name: str) -> None:
    if isinstance(env, gym.Env) and not isinstance(env, VectorEnv):
        raise TypeError(
            f"{name} wraps a vector env, but got the single env {env}. Vectorise it first: "
            "gymnasium.make_vec(env_id, num_envs=1) or "
            "gymnasium.vector.SyncVectorEnv([lambda: env])"
        )
    if not isinstance(env, VectorEnv):
        raise TypeError(f"{name} wraps a gymnasium.vector.VectorEnv, got {type(env).__name__}")
    if any(type(layer).__name__ == "DictInfoToList" for layer in layers_of(env)):
        raise TypeError(f"{name} needs infos as a dict: put DictInfoToList outside it")
