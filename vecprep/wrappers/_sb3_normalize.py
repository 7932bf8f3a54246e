"""A stack with normalisers as Stable-Baselines3's `VecNormalize`, which its algorithms look for.

The stack does the normalising. This shows its raw data and its statistics, so that replay holds
raw transitions, evaluation gets the statistics, and checkpoints save them.
"""

import pickle
import sys
from collections import deque
from copy import deepcopy
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common import callbacks, vec_env
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.running_mean_std import RunningMeanStd
from stable_baselines3.common.vec_env import VecEnvWrapper, VecNormalize, unwrap_vec_normalize
from stable_baselines3.common.vec_env import sync_envs_normalization as _stock_sync

from vecprep._arrays import tree
from vecprep._arrays.backend import Batch, to_numpy
from vecprep._core import core_of
from vecprep._core.callers import callers
from vecprep._core.layers import find_layers, layers_of
from vecprep._core.settings import fixed_settings
from vecprep._persistence.interrupts import all_of
from vecprep._persistence.loading import load_atomically
from vecprep._persistence.saved import from_state_dict
from vecprep._persistence.stateful import kind_of, prepare_load
from vecprep.pickles import blank
from vecprep.wrappers._learning import LearningWrapper
from vecprep.wrappers._normalize_observation import NormalizeObservation
from vecprep.wrappers._normalize_reward import NormalizeReward
from vecprep.wrappers._rewards import TransformReward
from vecprep.wrappers._sb3 import PICKLED_AS, StackVecEnv, copied, finals_by_env
from vecprep.wrappers._transform_observation import TransformObservation

_REWARDS = ("NormalizeReward",)  # its key in `_normalizers`
_CHANGED = (
    "a wrapper outside NormalizeObservation, such as FrameStack or AugmentObservation, changes its "
    "result, so raw observations cannot be stored and normalised later. Put that wrapper inside"
)


def _normalizers(env: Any) -> dict[tuple[str, ...], Any]:
    """Return a stack's normalisers, by their wrapper's kind and the entries that it takes."""
    wrappers = find_layers(env, LearningWrapper)
    return {(kind_of(x), *sorted(x._paths)): x.normalizer for x in wrappers}  # noqa: SLF001


class _Statistics(RunningMeanStd):
    """vecprep's statistics under the class that `VecNormalize` asserts. A copy is a plain one."""

    def __init__(self, stats: Any) -> None:
        vars(self)["stats"] = stats

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self)["stats"], name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.stats, name, value)

    def __reduce__(self) -> tuple[Any, ...]:
        state = {"mean": np.array(self.mean), "var": np.array(self.var), "count": self.count}
        return RunningMeanStd, (), state


@fixed_settings(["norm_obs", "norm_obs_keys", "clip_obs", "clip_reward", "epsilon"])
class StackVecNormalize(VecNormalize):
    """The `VecNormalize` that `to_sb3` gives for a stack with a normalising wrapper."""

    def __init__(self, venv: StackVecEnv) -> None:
        VecEnvWrapper.__init__(self, venv)
        self.metadata, self.old_reward = venv.metadata, np.array([])
        self._scaler: Any = next(iter(find_layers(venv, NormalizeReward)), None)
        self._scales = self._scaler is not None
        self._shown: Batch = None  # the last observations
        self._raw: dict[str, Any] = {}  # what went into the normalisers, by path
        self._normalized: dict[str, Any] = {}  # and what came out
        self._finals: deque[Any] = deque()  # the last step's final observations, shown and raw
        self._stores_raw: bool | None = None  # None until an off-policy algorithm asks

    def __reduce__(self) -> tuple[Any, ...]:
        state = {name: value for name, value in vars(self).items() if name != "class_attributes"}
        return blank, (f"{PICKLED_AS}:StackVecNormalize",), state

    def __setstate__(self, state: dict[str, Any]) -> None:
        VecEnvWrapper.__init__(self, state["venv"])
        vars(self).update(state)

    def _settings(self) -> dict[str, Any]:
        wrappers = find_layers(self, NormalizeObservation)
        first = (*wrappers, self._scaler)[0]
        return {
            "norm_obs": bool(wrappers),
            "norm_obs_keys": list(self.obs_rms) if isinstance(self.obs_rms, dict) else None,
            "clip_obs": first.clip or np.inf,
            "clip_reward": (self._scaler or first).clip or np.inf,
            "epsilon": first.epsilon,
        }

    @property
    def training(self) -> bool:
        return any(x.update_running_mean for x in find_layers(self, LearningWrapper))

    @training.setter
    def training(self, mode: bool) -> None:
        for wrapper in find_layers(self, LearningWrapper):
            wrapper.update_running_mean = mode

    @property
    def norm_reward(self) -> bool:
        return self._scales

    @norm_reward.setter
    def norm_reward(self, setting: bool) -> None:
        if setting and not self._scaler:
            raise ValueError("the stack has no NormalizeReward to switch on: add one")
        self._scales = setting

    @property
    def obs_rms(self) -> Any:
        found = (tree.flatten(x.obs_rms) for x in find_layers(self, NormalizeObservation))
        stats = {path: _Statistics(x) for own in found for path, x in own.items() if x is not None}
        return stats.get("", stats or None)

    @obs_rms.setter
    def obs_rms(self, stats: Any) -> None:
        if stats is not None and not self.norm_obs:
            raise ValueError("the stack has no NormalizeObservation to take obs_rms: add one")
        for wrapper in find_layers(self, NormalizeObservation):
            wrapper.obs_rms = tree.map_leaves(lambda _, x: getattr(x, "stats", x), stats)

    @property
    def ret_rms(self) -> Any:
        return _Statistics(self._scaler.return_rms) if self._scaler else RunningMeanStd()

    @ret_rms.setter
    def ret_rms(self, stats: Any) -> None:
        if self._scaler:
            self._scaler.return_rms = getattr(stats, "stats", stats)

    @property
    def gamma(self) -> float:
        return self._scaler.gamma if self._scaler else 0.99

    @gamma.setter
    def gamma(self, gamma: float) -> None:
        if self._scaler:
            self._scaler.gamma = gamma

    @property
    def returns(self) -> np.ndarray:  # type: ignore[override]
        return self._scaler.accumulated_reward if self._scaler else np.zeros(self.num_envs)

    def reset(self) -> Any:
        wrappers = self._tap()
        observations, self.reset_infos = self.venv.reset(), self.venv.reset_infos
        self._keep(wrappers, observations, np.zeros(self.num_envs, np.bool_), [])
        return observations

    def step_wait(self) -> Any:
        wrappers = self._tap()
        observations, rewards, dones, infos = self.venv.step_wait()
        self._keep(wrappers, observations, dones, infos)
        raw = [info["raw_reward"] for info in infos] if self._scaler else rewards
        self.old_reward = np.array(raw, np.float32)
        if not self.norm_reward:
            rewards = self.get_original_reward()
        elif self._stores_raw is not None:
            again = self.normalize_reward(self.old_reward)
            if self._scaler.per_env or not np.allclose(again, rewards, 1e-4, equal_nan=True):
                raise ValueError(
                    "replay holds raw rewards and scales each sample, which cannot repeat per_env "
                    "or another library's wrapper outside NormalizeReward. Leave out per_env, or "
                    "use vecprep's ClipReward or TransformReward"
                )
        return observations, rewards, dones, infos

    def _tap(self) -> list[Any]:
        """Return the observations' normalisers, and have each keep its next input and result."""
        for wrapper in (wrappers := find_layers(self, NormalizeObservation)):
            wrapper._tap = []  # noqa: SLF001
        return wrappers

    def _keep(
        self, wrappers: list[Any], observations: Batch, dones: np.ndarray, infos: Any
    ) -> None:
        raw_finals: dict[int, Any] = {env: {} for env in np.flatnonzero(dones).tolist()}
        for wrapper in wrappers:
            (raw, info, result), wrapper._tap = wrapper._tap[-1], None  # noqa: SLF001
            raw, result = tree.flatten(raw), tree.flatten(result)
            known = finals_by_env(info, dones, dones) if raw_finals else {}
            for path in wrapper._paths:  # noqa: SLF001
                for env, final in raw_finals.items():
                    is_known = env in known  # or else the observation before stands in
                    final[path] = (
                        tree.flatten(known[env])[path] if is_known else self._raw[path][env]
                    )
                self._normalized[path] = normalized = to_numpy(result[path])
                # Floats, since an algorithm writes normalised final observations among these.
                given = to_numpy(raw[path])
                self._raw[path] = given.astype(np.result_type(given, normalized))
        self._shown = observations
        self._finals = deque((infos[e]["terminal_observation"], x) for e, x in raw_finals.items())

    def _require_unchanged(self) -> None:
        if self._stores_raw is None and not _holds(self._shown, self._normalized):
            raise ValueError(_CHANGED)

    def get_original_obs(self) -> Any:
        # An algorithm stores the result beside what it sees through its own wrappers, such as
        # VecTransposeImage. Only its frame shows that, and whether it stores anything at all.
        local = next(iter(callers("_setup_learn", "_store_transition")), {})
        observations, caller = self._shown, local.get("self")
        if isinstance(caller, OffPolicyAlgorithm):
            observations = local.get("new_obs", caller._last_obs)  # noqa: SLF001
            self._check_replay(observations, caller.replay_buffer)
        elif not isinstance(caller, BaseAlgorithm):  # an on-policy one asks, but stores nothing
            self._require_unchanged()
        raw = {} if self._stores_raw is False else self._raw
        return copied(tree.replace_leaves(observations, raw))

    old_obs = property(get_original_obs)

    def _check_replay(self, observations: Batch, buffer: Any) -> None:
        """Let replay hold raw data, or else what the policy saw, while the statistics are fixed."""
        if any(leaf.dtype == np.float16 for leaf in self._normalized.values()):
            raise ValueError("replay holds raw observations, which float16 cannot: use float32")
        is_changed = not _holds(observations, self._normalized)
        if self._stores_raw is None:
            self._stores_raw = not is_changed
        if not self._stores_raw:
            wrappers = find_layers(self, NormalizeObservation)
            learns = any(x.update_running_mean and not x.normalizer.frozen for x in wrappers)
            is_changed = learns or isinstance(buffer, HerReplayBuffer)
        if is_changed:
            raise ValueError(_CHANGED)

    def _apply(self, method: str, observations: Batch) -> Any:
        self._require_unchanged()
        for wrapper in () if self._stores_raw is False else find_layers(self, NormalizeObservation):
            wrapper._require_statistics()  # noqa: SLF001
            observations = getattr(wrapper.normalizer, method)(observations)
        return observations

    def normalize_obs(self, obs: Any) -> Any:
        return self._apply("normalize", obs)

    def unnormalize_obs(self, obs: Any) -> Any:
        # Replay gets final observations this way. They are looked up, since clipping loses values.
        for _ in range(len(self._finals) if self._stores_raw else 0):
            shown, raw = self._finals[0]
            self._finals.rotate(-1)  # they are asked for in order, and two may look the same
            if _holds(obs, {path: tree.flatten(shown)[path] for path in raw}):
                return tree.replace_leaves(obs, copied(raw))
        return self._apply("denormalize", obs)

    def normalize_reward(self, reward: np.ndarray) -> np.ndarray:
        if self.norm_reward:
            reward = self._scaler.normalizer.normalize(reward)
            for wrapper in reversed(find_layers(self, TransformReward)):
                if self._scaler in layers_of(wrapper):
                    reward = wrapper.rewards(reward.ravel()).reshape(reward.shape)
        return reward.astype(np.float32)

    def unnormalize_reward(self, reward: np.ndarray) -> np.ndarray:
        return self._scaler.normalizer.denormalize(reward) if self.norm_reward else reward

    def save(self, save_path: str) -> None:
        """Write the statistics for `VecNormalize.load` and `vecprep.import_normalizer`."""
        settings, normalizers = self._settings(), _normalizers(self)
        saved = SavedVecNormalize(self.venv, self.training, norm_obs=False, gamma=self.gamma)
        saved.states = pickle.dumps({key: x.state_dict() for key, x in normalizers.items()})
        saved.action_space = self.action_space  # which a user may have bounded
        saved.is_stock = all(_is_stock(x, settings) for x in normalizers.values())
        saved.norm_reward = saved.is_stock and self.norm_reward
        if saved.is_stock:
            vars(saved).update(settings, ret_rms=deepcopy(self.ret_rms))
            if self.norm_obs:
                saved.obs_rms = deepcopy(self.obs_rms)
        saved.save(save_path)

    def sync_to(self, eval_env: Any) -> None:
        """Give an evaluation env the statistics, whichever normalisers it has."""
        target: Any = unwrap_vec_normalize(eval_env)
        if target is not None and not isinstance(target, StackVecNormalize):
            target.ret_rms = deepcopy(self.ret_rms)
            if target.norm_obs and self.norm_obs:
                target.obs_rms = deepcopy(self.obs_rms)
                return
        twins = _normalizers(eval_env)
        for key, own in _normalizers(self).items():
            twin = twins.get(key)
            if twin is not None and core_of(twin).statistics() == core_of(own).statistics():
                continue  # they are shared
            if key == _REWARDS:
                if twin is not None and twin.stats.shape == own.stats.shape:  # per_env may differ
                    target.ret_rms = deepcopy(self.ret_rms)
            elif twin is not None:
                twin.load_state_dict(own.state_dict())
            else:
                self._lend(own, eval_env)

    def _lend(self, normalizer: Any, eval_env: Any) -> None:
        """Normalise the observations of an evaluation env that would show the policy raw ones."""
        for kind in gym.wrappers.TransformObservation, TransformObservation:
            if eval_env.env_is_wrapped(kind)[0] and not self.env_is_wrapped(kind)[0]:  # type: ignore[arg-type]
                return  # its own function may well be the normaliser's
        is_outermost = _holds(self._shown, self._normalized)
        if not (is_outermost and isinstance(eval_env.unwrapped, StackVecEnv)):
            raise ValueError(
                "the policy learns on normalised observations, but the evaluation env gives raw "
                "ones. Make it with to_sb3, with a NormalizeObservation(update_running_mean=False) "
                "where the training stack has its own"
            )
        eval_env.unwrapped.normalize_by(deepcopy(normalizer))


class SavedVecNormalize(VecNormalize):
    """What `save` writes: a `VecNormalize` for any env, and the states for a stack's wrappers."""

    __module__ = PICKLED_AS
    states: bytes  # pickled apart, or `import_normalizer` would find each statistic twice
    is_stock: bool  # whether `VecNormalize` has the wrappers' formulas

    def set_venv(self, venv: Any) -> None:
        states, normalizers = pickle.loads(self.states), _normalizers(venv)
        if not normalizers and self.is_stock:
            super().set_venv(venv)
            self.__class__ = VecNormalize  # type: ignore[assignment]
            return
        if not normalizers or (states.keys() ^ normalizers.keys()) - {_REWARDS}:
            names = ", ".join(" of ".join(filter(None, key)) for key in states)
            raise ValueError(f"the file holds {names}: load it onto to_sb3 of a stack with those")
        pairs = [
            (x, from_state_dict(states[key])) for key, x in normalizers.items() if key in states
        ]
        load_atomically(lambda: all_of(*(prepare_load(*pair) for pair in pairs)))
        # `VecNormalize.load` returns this object, which must not normalise a second time.
        self.__class__, self.__dict__ = type(venv), vars(venv)


def _holds(observations: Batch, leaves: dict[str, Any]) -> bool:
    found = tree.flatten(observations)
    return all(p in found and np.array_equal(found[p], x, True) for p, x in leaves.items())


def _is_stock(normalizer: Any, settings: dict[str, Any]) -> bool:
    """Return whether a `VecNormalize` with these settings has a normaliser's formula."""
    own = core_of(normalizer).settings()
    stock = {"epsilon_mode": "var", "center": True, "channel_axis": None, "per_env": False}
    clip = settings["clip_reward" if "gamma" in own else "clip_obs"]
    is_alike = (own["clip"] or np.inf, own["epsilon"]) == (clip, settings["epsilon"])
    return is_alike and all(own.get(name, value) == value for name, value in stock.items())


def _sync_envs_normalization(env: Any, eval_env: Any) -> None:
    source = unwrap_vec_normalize(env)
    if isinstance(source, StackVecNormalize):
        source.sync_to(eval_env)
    else:
        _stock_sync(env, eval_env)


# `EvalCallback` has no hook for this, and the stock function fails unless both envs have the same
# wrappers. For training envs that are not vecprep's, nothing changes.
for _module in callbacks, vec_env, sys.modules.get("sb3_contrib.common.maskable.callbacks"):
    if _module is not None:
        vars(_module)["sync_envs_normalization"] = _sync_envs_normalization
StackVecEnv.register(StackVecNormalize)  # or it would warn that the two envs differ in type


def adapt(env: Any, bootstrap_from_previous: bool) -> vec_env.VecEnv:
    """Return a stack as a `VecEnv`, which is a `VecNormalize` only if it normalises."""
    venv = StackVecEnv(env, bootstrap_from_previous)
    return StackVecNormalize(venv) if _normalizers(env) else venv
