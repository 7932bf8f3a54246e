"""A stack behind Stable-Baselines3's `VecEnv`; `vecprep.envs.to_sb3` makes one."""

from collections.abc import Mapping
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import VecEnv

from vecprep._arrays import tree
from vecprep._arrays.backend import Batch, is_tensor, to_numpy, to_tensor
from vecprep._core.layers import layers_of
from vecprep._persistence import pickling
from vecprep._persistence.stateful import is_stateful
from vecprep.pickles import blank
from vecprep.wrappers._episode_statistics import RecordEpisodeStatistics
from vecprep.wrappers._episodes import find_mode
from vecprep.wrappers._finals import FINAL_KEYS, find_finals
from vecprep.wrappers._order import check_guards, check_order
from vecprep.wrappers._simulators import (
    AnyEnv,
    attribute,
    beneath,
    check_env,
    count_envs,
    identify,
    single_spaces,
)

Infos = list[dict[str, Any]]
_STATS_KEY = "vecprep_episode"  # the env may have an "episode" of its own


class StackVecEnv(VecEnv):
    """Returns a stack's steps as new arrays, with one info dict for each env."""

    _bootstraps_from_previous = False

    def __init__(self, env: AnyEnv, bootstrap_from_previous: bool = False) -> None:
        check_env(env, "to_sb3")
        if (mode := find_mode(env, None)) is not AutoresetMode.SAME_STEP:
            raise ValueError(
                f"Stable-Baselines3 needs the autoreset mode SAME_STEP, but the envs have "
                f'{mode.name}. Make them with gymnasium.make_vec(env_id, num_envs, "sync", '
                'vector_kwargs={"autoreset_mode": "SameStep"})'
            )
        if not is_stateful(env):
            check_guards(check_order(env))
        self.env: Any = env
        self._base = beneath(env)[0]
        super().__init__(count_envs(env), *single_spaces(env))
        self._actions: Any = None
        self._observations: Batch = None
        self._device: Any = None  # where the envs' tensors are, if they give any
        self._bootstraps_from_previous = bootstrap_from_previous
        # The single envs' Monitors are preferred: they see all lives, and unclipped rewards.
        is_logged = self._has_single_envs and self.has_attr("episode_returns")
        is_logged |= any(getattr(x, "_stats_key", None) == "episode" for x in layers_of(env))
        self._logged = env if is_logged else RecordEpisodeStatistics(env, 1, _STATS_KEY)

    def __reduce__(self) -> tuple[Any, ...]:
        name = "vecprep.wrappers.sb3:StackVecEnv"  # which `_migrations.py` keeps loadable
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
        options = self._options[0]
        if any(repr(own) != repr(options) for own in self._options):
            raise ValueError("the envs are reset together: give set_options one dict for all")
        self._observations = None  # until the reset is through
        observations, info = self._logged.reset(seed=self._seeds[0], options=options or None)
        self._reset_seeds()
        self._reset_options()
        tensors = filter(is_tensor, tree.flatten(observations).values())
        self._device = next((tensor.device for tensor in tensors), None)
        self._observations, self.reset_infos = _arrays(observations), _split(info, self.num_envs)
        return self._observations

    def step_async(self, actions: Any) -> None:
        self._actions = actions

    def step_wait(self) -> Any:
        if self._observations is None:
            raise gym.error.ResetNeeded("call reset() before step(), and after one that raised")
        actions = self._actions
        if self._device is not None:
            actions = tree.map_leaves(lambda _, leaf: to_tensor(leaf, self._device), actions)
        previous, self._observations = self._observations, None  # until the step is through
        observations, rewards, terminated, truncated, info = self._logged.step(actions)
        if rewards.shape != (self.num_envs,):
            raise ValueError(
                f"Stable-Baselines3 takes one reward an env, got shape {tuple(rewards.shape)}"
            )
        terminated, truncated = to_numpy(terminated) != 0, to_numpy(truncated) != 0
        dones, infos = terminated | truncated, _split(info, self.num_envs)
        if dones.any():
            self._end_episodes(infos, self._finals(info, terminated, truncated, previous))
        for own, timed_out in zip(infos, (truncated & ~terminated).tolist(), strict=True):
            own["TimeLimit.truncated"] = timed_out
            if "episode" in own and not _has_summary(own):  # ManiSkill's would fail in the logger
                del own["episode"]
        self._observations = _arrays(observations)
        return self._observations, to_numpy(rewards).astype(np.float32), dones, infos

    def _finals(
        self, info: Any, terminated: np.ndarray, truncated: np.ndarray, previous: Batch
    ) -> dict[int, Batch]:
        """Return the final observation of each env that ended, or else its previous one."""
        known = {}
        if finals := find_finals(info, terminated, truncated):
            batch = _arrays(finals.batch)
            if finals.envs is None:
                envs = np.flatnonzero(to_numpy(finals.mask)).tolist()
                known = {env: _row(batch, env) for env in envs}
            else:
                known = {env: _row(batch, row) for row, env in enumerate(finals.envs.tolist())}
        is_missing = set(np.flatnonzero(truncated & ~terminated)) - known.keys()
        if is_missing and not self._bootstraps_from_previous:
            raise ValueError(
                "the envs gave no final observation to bootstrap a time limit from. Let them put "
                'it in info["final_obs"], or approximate it by the observation before, as rsl_rl '
                "does: to_sb3(envs, bootstrap_from_previous=True)"
            )
        ended = np.flatnonzero(terminated | truncated).tolist()
        return {env: known[env] if env in known else _row(previous, env) for env in ended}

    def _end_episodes(self, infos: Infos, finals: dict[int, Batch]) -> None:
        for env, final in finals.items():
            last = infos[env].pop("final_info", None) or {}
            summary = infos[env].pop(_STATS_KEY, None) or infos[env].get("episode")
            self.reset_infos[env] = infos[env]
            own = infos[env] = {**infos[env], **last, "terminal_observation": final}
            if not _has_summary(own) and _has_summary({"episode": summary}):
                own["episode"] = {key: summary[key].item() for key in "rlt"}

    def close(self) -> None:
        self.env.close()

    def get_images(self) -> Any:
        return self.env.render()

    def get_attr(self, attr_name: str, indices: Any = None) -> list[Any]:
        """Read an attribute of each single env, or of the simulator once for each."""
        if not self._has_single_envs:
            values = [attribute(self.env, attr_name)] * self.num_envs
        elif all(self._base.call("has_wrapper_attr", attr_name)):  # a failure would end a worker
            values = self._base.call("get_wrapper_attr", attr_name)
        else:
            raise AttributeError(f"the envs have no attribute {attr_name!r}")
        return [values[env] for env in self._get_indices(indices)]

    def set_attr(self, attr_name: str, value: Any, indices: Any = None) -> None:
        """Set an attribute of each single env, or of the simulator."""
        if self._has_single_envs:
            self.env_method("set_wrapper_attr", attr_name, value, indices=indices)
        else:
            self._check_all(indices)
            setattr(beneath(self.env)[-1], attr_name, value)

    def env_method(self, method_name: str, *args: Any, indices: Any = None, **kwargs: Any) -> Any:
        """Call a method of each single env, or once of the simulator."""
        if isinstance(self._base, SyncVectorEnv):
            envs = [self._base.envs[env] for env in self._get_indices(indices)]
            return [env.get_wrapper_attr(method_name)(*args, **kwargs) for env in envs]
        self._check_all(indices)
        if self._has_single_envs:
            return list(self._base.call(method_name, *args, **kwargs))
        return [attribute(self.env, method_name)(*args, **kwargs)] * self.num_envs

    def env_is_wrapped(self, wrapper_class: Any, indices: Any = None) -> list[bool]:
        """Return whether a wrapper is in the stack. It always does the work of a `Monitor`."""
        singles = self._base.envs[:1] if isinstance(self._base, SyncVectorEnv) else []
        layers = [layer for env in (self.env, *singles) for layer in layers_of(env)]
        found = wrapper_class is Monitor or any(isinstance(x, wrapper_class) for x in layers)
        return [found for _ in self._get_indices(indices)]

    def _check_all(self, indices: Any) -> None:
        if list(self._get_indices(indices)) != list(range(self.num_envs)):
            raise ValueError(f"{self._base} takes a call for all its envs: leave out indices")


def _has_summary(info: dict[str, Any]) -> bool:
    return isinstance(info.get("episode"), dict) and "r" in info["episode"]


def _arrays(batch: Batch) -> Batch:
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
