"""A stack with normalisers as Stable-Baselines3's `VecNormalize`, which its algorithms look for.

The stack does the normalising. This shows its raw data and its statistics, so that replay holds
raw transitions, evaluation gets the statistics, and checkpoints save them.
"""

from collections import deque
from typing import Any

import numpy as np
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.running_mean_std import RunningMeanStd
from stable_baselines3.common.vec_env import VecEnvWrapper, VecNormalize

from vecprep._arrays import tree
from vecprep._arrays.backend import Batch, to_numpy
from vecprep._core.callers import callers
from vecprep._core.layers import find_layers, layers_of
from vecprep._core.settings import fixed_settings
from vecprep.pickles import blank
from vecprep.wrappers._learning import LearningWrapper
from vecprep.wrappers._normalize_observation import NormalizeObservation
from vecprep.wrappers._normalize_reward import NormalizeReward
from vecprep.wrappers._rewards import TransformReward
from vecprep.wrappers._sb3.checkpoints import SavedVecNormalize
from vecprep.wrappers._sb3.env import PICKLED_AS, StackVecEnv, copied, finals_by_env

_CHANGED = (
    "a wrapper outside NormalizeObservation, such as FrameStack or AugmentObservation, changes its "
    "result, so raw observations cannot be stored and normalised later. Put that wrapper inside"
)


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
        self._stores_raw: bool | None = None  # whether replay does; None until it asks for any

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
        """Take from the tapped wrappers the raw form of a step's observations and final ones."""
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

    def normalizes_last(self) -> bool:
        """Return whether no wrapper outside the normalisers changes their results."""
        return _holds(self._shown, self._normalized)

    def _require_unchanged(self) -> None:
        if self._stores_raw is None and not self.normalizes_last():
            raise ValueError(_CHANGED)

    def get_original_obs(self) -> Any:
        # An off-policy algorithm stores the result, so its other entries must be as they come out
        # of the algorithm's own wrappers, such as VecTransposeImage. Only its frame holds those.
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
        SavedVecNormalize(self, self._settings()).save(save_path)


StackVecEnv.register(StackVecNormalize)  # or `EvalCallback` would warn that its envs differ in type


def _holds(observations: Batch, leaves: dict[str, Any]) -> bool:
    """Return whether observations have exactly these values at these paths."""
    found = tree.flatten(observations)
    return all(p in found and np.array_equal(found[p], x, True) for p, x in leaves.items())
