"""Giving an evaluation env the statistics of training, as `EvalCallback` asks."""

import sys
from copy import deepcopy
from typing import Any

import gymnasium as gym
from stable_baselines3.common import callbacks, vec_env
from stable_baselines3.common.vec_env import sync_envs_normalization as _stock_sync
from stable_baselines3.common.vec_env import unwrap_vec_normalize

from vecprep._core import core_of
from vecprep.wrappers._sb3.checkpoints import REWARDS, normalizers_in
from vecprep.wrappers._sb3.env import StackVecEnv
from vecprep.wrappers._sb3.normalize import StackVecNormalize
from vecprep.wrappers._transform_observation import TransformObservation


def replace_sync_function() -> None:
    """Put `_sync` in the place of Stable-Baselines3's `sync_envs_normalization`.

    `EvalCallback` has no hook for this, and the stock function fails unless both envs have the same
    wrappers. For training envs that are not vecprep's, nothing changes.
    """
    for module in callbacks, vec_env, sys.modules.get("sb3_contrib.common.maskable.callbacks"):
        if module is not None:
            vars(module)["sync_envs_normalization"] = _sync


def _sync(env: Any, eval_env: Any) -> None:
    source, target = unwrap_vec_normalize(env), unwrap_vec_normalize(eval_env)
    if not isinstance(source, StackVecNormalize):
        _stock_sync(env, eval_env)
        return
    if target is not None and not isinstance(target, StackVecNormalize):
        target.ret_rms = deepcopy(source.ret_rms)
        if target.norm_obs and source.norm_obs:
            target.obs_rms = deepcopy(source.obs_rms)
            return
    theirs = normalizers_in(eval_env)
    for key, own in normalizers_in(source).items():
        other = theirs.get(key)
        if other is None:
            if key != REWARDS:
                _add_normalizer(source, own, eval_env)
        elif core_of(other).statistics() == core_of(own).statistics():
            continue  # they are shared
        elif key != REWARDS:
            other.load_state_dict(own.state_dict())
        elif target is not None and other.stats.shape == own.stats.shape:  # per_env may differ
            target.ret_rms = deepcopy(source.ret_rms)


def _add_normalizer(source: Any, normalizer: Any, eval_env: Any) -> None:
    """Normalise the observations of an evaluation env that would show the policy raw ones."""
    for kind in gym.wrappers.TransformObservation, TransformObservation:
        if eval_env.env_is_wrapped(kind)[0] and not source.env_is_wrapped(kind)[0]:
            return  # its own function may well be the normaliser's
    if not (source.normalizes_last() and isinstance(eval_env.unwrapped, StackVecEnv)):
        raise ValueError(
            "the policy learns on normalised observations, but the evaluation env gives raw "
            "ones. Make it with to_sb3, with a NormalizeObservation(update_running_mean=False) "
            "where the training stack has its own"
        )
    eval_env.unwrapped.normalize_by(deepcopy(normalizer))
