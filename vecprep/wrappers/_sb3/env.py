"""A stack's steps and attributes as those of a `VecEnv`."""

import contextlib
import time
from collections.abc import Iterator, Mapping
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorWrapper
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import VecEnv

from vecprep._arrays import tree
from vecprep._arrays.backend import Batch, is_tensor, to_numpy, to_tensor
from vecprep._arrays.checks import check_flags
from vecprep._core.layers import find_layers, layers_of
from vecprep._ops.frame_ring import cast_like
from vecprep._persistence import pickling
from vecprep._persistence.stateful import is_ours
from vecprep.pickles import blank
from vecprep.wrappers._episode_statistics import RecordEpisodeStatistics
from vecprep.wrappers._episodes import find_mode, has_not_moved
from vecprep.wrappers._finals import FINAL_KEYS, find_finals
from vecprep.wrappers._normalize_observation import NormalizeObservation
from vecprep.wrappers._order import check_guards, check_order
from vecprep.wrappers._simulators import (
    AnyEnv,
    beneath,
    check_declared_spaces,
    check_env,
    count_envs,
    identify,
    single_spaces,
)

Infos = list[dict[str, Any]]
PICKLED_AS = "vecprep.wrappers.sb3"  # which `_migrations.py` keeps loadable
_STATS_KEY = "vecprep_episode"  # the env may have an "episode" of its own


class _WithOptions(gym.Wrapper):
    """Resets one env with its own options, which a vector env cannot pass."""

    def __init__(self, env: gym.Env, options: dict[str, Any]) -> None:
        super().__init__(env)
        self._options = options

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        return self.env.reset(seed=seed, options=self._options or None)


class StackVecEnv(VecEnv):
    """Returns a stack's steps as new arrays, with one info dict for each env."""

    _bootstraps_from_previous = False
    _reset_keys: frozenset[str] = frozenset()  # of the info that `reset` gave

    def __init__(self, env: AnyEnv, bootstrap_from_previous: bool = False) -> None:
        check_env(env, "to_sb3")
        if (mode := find_mode(env, None)) is not AutoresetMode.SAME_STEP:
            raise ValueError(
                f"Stable-Baselines3 needs the autoreset mode SAME_STEP, but the envs have "
                f'{mode.name}. Make them with gymnasium.make_vec(env_id, num_envs, "sync", '
                'vector_kwargs={"autoreset_mode": "SameStep"})'
            )
        if not is_ours(env):
            check_guards(check_order(env))
        self.env: Any = env
        self._base = beneath(env)[0]
        super().__init__(count_envs(env), *single_spaces(env))
        self.metadata = {**(getattr(env, "metadata", None) or {}), **self.metadata}
        self._actions: Any = None
        self._observations: Batch = None
        self._device: Any = None  # where the envs' tensors are, if they give any
        self._bootstraps_from_previous, self._start = bootstrap_from_previous, time.time()
        # The single envs' Monitors are preferred: they see all lives, and unclipped rewards.
        # Gymnasium's vector wrapper is not, since some versions lose a step of each episode.
        is_logged = self._singles_have("episode_returns", None)
        ours = filter(is_ours, layers_of(env))
        is_logged |= any(getattr(layer, "_stats_key", None) == "episode" for layer in ours)
        self._logged: Any = env if is_logged else RecordEpisodeStatistics(env, 1, _STATS_KEY)

    def __reduce__(self) -> tuple[Any, ...]:
        name = f"{PICKLED_AS}:StackVecEnv"
        return blank, (name if type(self) is StackVecEnv else type(self),), self.__getstate__()

    def __setstate__(self, state: dict[str, Any]) -> None:
        for upgrade in pickling.upgrades:
            state = upgrade(self, state)
        vars(self).update(state)

    @property
    def _has_single_envs(self) -> bool:
        return identify(self._base).has_single_envs

    def reset(self) -> Any:
        """Reset all envs, with what `seed` and `set_options` were given."""
        with self._with_options() as options:
            self._observations = None  # until the reset is through
            observations, info = self._logged.reset(seed=self._seeds[0], options=options or None)
        check_declared_spaces(self.env, observations)
        self._reset_seeds()
        self._reset_options()
        tensors = filter(is_tensor, tree.flatten(observations).values())
        self._device = next((tensor.device for tensor in tensors), None)
        self._observations, self.reset_infos = copied(observations), _split(info, self.num_envs)
        self._reset_keys = frozenset(info)
        return self._observations

    @contextlib.contextmanager
    def _with_options(self) -> Iterator[Any]:
        """Yield the options of a reset. If they differ, each single env gets its own meanwhile."""
        if len({repr(own) for own in self._options}) == 1:
            yield self._options[0]
            return
        if not isinstance(base := self._base, SyncVectorEnv):
            raise ValueError("the envs are reset together: give set_options one dict for all")
        singles = base.envs
        base.envs = [_WithOptions(*pair) for pair in zip(singles, self._options, strict=True)]
        try:
            yield None
        finally:
            base.envs = singles

    def step_async(self, actions: Any) -> None:
        self._actions = actions

    def step_wait(self) -> Any:
        if self._observations is None:
            raise gym.error.ResetNeeded("call reset() before step(), and after one that raised")
        actions = self._actions
        if self._device is not None:
            actions = tree.map_leaves(lambda _, leaf: to_tensor(leaf, self._device), actions)
        previous, self._observations = self._observations, None  # until the step is through
        try:
            observations, rewards, terminated, truncated, info = self._logged.step(actions)
        except Exception as error:
            self._observations = previous if has_not_moved(error) else None
            raise
        if rewards.shape != (self.num_envs,):
            raise ValueError(
                f"Stable-Baselines3 takes one reward an env, got shape {tuple(rewards.shape)}"
            )
        terminated = to_numpy(check_flags("terminated", terminated, rewards.shape))
        truncated = to_numpy(check_flags("truncated", truncated, rewards.shape))
        dones, infos = terminated | truncated, _split(info, self.num_envs)
        if dones.any():
            self._end_episodes(infos, self._finals(info, terminated, truncated, previous))
        for own, timed_out in zip(infos, (truncated & ~terminated).tolist(), strict=True):
            own["TimeLimit.truncated"] = timed_out
            if "episode" in own and not _has_summary(own):  # ManiSkill's would fail in the logger
                del own["episode"]
        self._observations = copied(observations)
        return self._observations, to_numpy(rewards).astype(np.float32), dones, infos

    def _finals(
        self, info: Any, terminated: np.ndarray, truncated: np.ndarray, previous: Batch
    ) -> dict[int, Batch]:
        """Return the final observation of each env that ended, or else its previous one."""
        known = finals_by_env(info, terminated, truncated)
        is_missing = set(np.flatnonzero(truncated & ~terminated)) - known.keys()
        if is_missing and not self._bootstraps_from_previous:
            raise ValueError(
                "the envs gave no final observation to bootstrap a time limit from. Let them put "
                'it in info["final_obs"], as Isaac Lab does with cfg.compute_final_obs = True, or '
                "take the observation before: to_sb3(envs, bootstrap_from_previous=True)"
            )
        ended = np.flatnonzero(terminated | truncated).tolist()
        return {env: known[env] if env in known else _row(previous, env) for env in ended}

    def _end_episodes(self, infos: Infos, finals: dict[int, Batch]) -> None:
        """Rewrite the info of each env that ended, as `DummyVecEnv` and `Monitor` give it."""
        for env, final in finals.items():
            own = infos[env]
            summary: Any = own.pop(_STATS_KEY, None) or own.get("episode")
            own.pop("episode", None)
            self.reset_infos[env] = {}
            if (
                last := own.pop("final_info", None)
            ) is not None:  # the other keys are then the reset's
                self.reset_infos[env] = {key: own.pop(key) for key in self._keys_of_reset(own)}
            own.update(last or {}, terminal_observation=final)
            if not _has_summary(own) and _has_summary({"episode": summary}):
                own["episode"] = {key: summary[key].item() for key in "rl"}
                own["episode"]["t"] = round(time.time() - self._start, 6)  # as a Monitor's

    def _keys_of_reset(self, info: dict[str, Any]) -> list[str]:
        """List the keys that came from an env's reset, and not from the stack's wrappers."""
        wrappers = find_layers(self.env, VectorWrapper)
        if not all(map(is_ours, wrappers)):  # these may add anything
            return [key for key in info if key in self._reset_keys]
        added = ["raw_reward", *(getattr(wrapper, "_stats_key", None) for wrapper in wrappers)]
        return [key for key in info if key not in added]

    def close(self) -> None:
        self.env.close()

    def get_images(self) -> Any:
        images = self.env.render() if self.render_mode == "rgb_array" else [None] * self.num_envs
        if getattr(images, "ndim", None) == 3:  # a simulator's one view of all its envs
            images = [images]
        return [to_numpy(image) if is_tensor(image) else image for image in images]

    def normalize_by(self, normalizer: Any) -> None:
        """Add a `NormalizeObservation` that does not learn, outermost."""
        outer = NormalizeObservation(self._logged, normalizer=normalizer, update_running_mean=False)
        self.env = self._logged = outer
        self.observation_space = outer.single_observation_space

    def has_attr(self, attr_name: str) -> bool:
        return self._singles_have(attr_name, None) or hasattr(self._owner(attr_name), attr_name)

    def get_attr(self, attr_name: str, indices: Any = None) -> list[Any]:
        """Read an attribute of each single env, or each env's share of the simulator's."""
        if self._singles_have(attr_name, indices):
            return self._call_singles(indices, "get_wrapper_attr", attr_name)
        if attr_name in ("observation_space", "action_space"):  # the simulator's are batched
            return [getattr(self, attr_name) for _ in self._envs(indices)]
        return self._shares(getattr(self._owner(attr_name), attr_name), indices)

    def set_attr(self, attr_name: str, value: Any, indices: Any = None) -> None:
        """Set an attribute of each single env, or of the simulator, where a batch gets rows."""
        if self._has_single_envs:
            self._call_singles(indices, "set_wrapper_attr", attr_name, value)
            return
        owner = self._owner(attr_name)
        rows: Any = getattr(owner, attr_name, None)
        if self._is_batch(rows) and np.ndim(value) < rows.ndim:
            rows[self._envs(indices)] = cast_like(
                value if is_tensor(value) else np.array(value), rows
            )
        else:
            self._check_all(indices)
            setattr(owner, attr_name, value)

    def env_method(self, method_name: str, *args: Any, indices: Any = None, **kwargs: Any) -> Any:
        """Call a method of each single env, or once of the simulator."""
        if self._singles_have(method_name, indices):
            return self._call_singles(indices, method_name, *args, **kwargs)
        method = getattr(self._owner(method_name), method_name)
        if method_name.startswith("compute_"):  # of a goal env: its rows are those of the arguments
            return [method(*args, **kwargs)] * len(self._envs(indices))
        if method_name != "action_masks" and not method_name.startswith("get_"):
            self._check_all(indices)  # it may change every env
        return self._shares(method(*args, **kwargs), indices)

    def env_is_wrapped(self, wrapper_class: Any, indices: Any = None) -> list[bool]:
        """Return whether a wrapper is in the stack. It always does the work of a `Monitor`."""
        envs = self._envs(indices)
        found = wrapper_class is Monitor or bool(find_layers(self.env, wrapper_class))
        if found or not self._has_single_envs:
            return [found] * len(envs)
        if isinstance(self._base, SyncVectorEnv):
            return [bool(find_layers(self._base.envs[env], wrapper_class)) for env in envs]
        return [f"<{wrapper_class.__name__}<" in x for x in self._call_singles(envs, "__str__")]

    def _envs(self, indices: Any) -> list[int]:
        return [range(self.num_envs)[env] for env in self._get_indices(indices)]

    def _singles_have(self, name: str, indices: Any) -> bool:
        """Return whether single envs have an attribute. Reading a missing one ends a worker."""
        return self._has_single_envs and all(self._call_singles(indices, "has_wrapper_attr", name))

    def _call_singles(self, indices: Any, name: str, /, *args: Any, **kwargs: Any) -> list[Any]:
        base, envs = self._base, self._envs(indices)
        if isinstance(base, SyncVectorEnv):
            return [base.envs[env].get_wrapper_attr(name)(*args, **kwargs) for env in envs]
        if envs == self._envs(None):
            return list(base.call(name, *args, **kwargs))
        results = []
        for env in envs:  # Gymnasium has no call for some of its workers
            base.parent_pipes[env].send(("_call", (name, args, kwargs)))
            result, succeeded = base.parent_pipes[env].recv()
            base._raise_if_errors([succeeded] + [True] * (self.num_envs - 1))  # noqa: SLF001
            results.append(result)
        return results

    def _owner(self, name: str) -> Any:
        """Return the outermost layer that has an attribute, vecprep's wrappers apart."""
        layers = [x for x in (*layers_of(self.env), beneath(self.env)[-1]) if not is_ours(x)]
        return next((layer for layer in layers if name in dir(layer)), layers[-1])

    def _is_batch(self, value: Any) -> bool:
        return tuple(getattr(value, "shape", ())[:1]) == (self.num_envs,)

    def _shares(self, value: Any, indices: Any) -> list[Any]:
        """Return each env's row of a batch, or else the whole value for each."""
        is_batch = self._is_batch(value)
        value = copied(value) if is_batch else [value] * self.num_envs
        return [value[env] for env in self._envs(indices)]

    def _check_all(self, indices: Any) -> None:
        if sorted(self._envs(indices)) != self._envs(None):
            raise ValueError(f"{self._base} takes a call for all its envs: leave out indices")


def finals_by_env(info: Any, terminated: np.ndarray, truncated: np.ndarray) -> dict[int, Batch]:
    """Return a copy of each final observation that a step's `info` holds."""
    if not (finals := find_finals(info, terminated, truncated)):
        return {}
    batch = tree.map_leaves(lambda _, leaf: to_numpy(leaf), finals.batch)
    if finals.envs is None:
        return {env: _row(batch, env) for env in np.flatnonzero(to_numpy(finals.mask)).tolist()}
    return {env: _row(batch, row) for row, env in enumerate(finals.envs.tolist())}


def _has_summary(info: dict[str, Any]) -> bool:
    return isinstance(info.get("episode"), dict) and "r" in info["episode"]


def copied(batch: Batch) -> Batch:
    """Copy a batch to arrays, since the algorithms keep it while the env reuses its own."""
    return tree.map_leaves(lambda _, leaf: np.array(to_numpy(leaf)), batch)


def _row(batch: Batch, row: int) -> Batch:
    return tree.map_leaves(lambda _, leaf: leaf[row].copy(), batch)


def _split(info: Mapping[str, Any], count: int) -> Infos:
    """Turn one dict of batches into a dict for each env. Any other value goes to all envs."""
    infos: Infos = [{} for _ in range(count)]
    for key, value in info.items():
        if key in FINAL_KEYS or (str(key).startswith("_") and key[1:] in info):
            continue
        if isinstance(value, Mapping):
            value = _split(value, count)
        elif tuple(getattr(value, "shape", ())[:1]) == (count,):
            value = np.array(to_numpy(value))
        elif not (isinstance(value, list) and len(value) == count):
            value = [value] * count
        mask = info.get(f"_{key}")
        for env in range(count) if mask is None else np.flatnonzero(to_numpy(mask)).tolist():
            infos[env][key] = value[env]
    return infos
