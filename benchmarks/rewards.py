"""Reward scaling: a whole wrapper step."""

from functools import partial
from types import SimpleNamespace

import gymnasium as gym
import torch

from benchmarks.normalizers import copier, floats, sb3_stepper, stepper
from testing.free_env import FreeEnv
from testing.timing import Call, Contest, Row
from vecprep.wrappers import NormalizeReward


def rlox_stepper(env: FreeEnv) -> Call:
    from rlox.vec_normalize import VecNormalize

    _, rewards, terminated, truncated, _ = env.result
    step = {"rewards": rewards, "terminated": terminated, "truncated": truncated}
    inner = SimpleNamespace(num_envs=lambda: env.num_envs, step_all=lambda _: step.copy())
    return partial(VecNormalize(inner, norm_obs=False, obs_dim=1).step_all, None)


def rewards(num_envs: int, device: str | None = None) -> Contest:
    batch = floats(num_envs, 1)
    env = FreeEnv(batch if device is None else torch.from_numpy(batch).to(device))
    theirs = gym.wrappers.vector.NormalizeReward(FreeEnv(batch))
    if device is None:
        peers = {"Gymnasium": stepper(theirs), "SB3": sb3_stepper(env, norm_obs=False)}
        peers["rlox"] = rlox_stepper(env)
    else:
        peers = {"Gymnasium": stepper(gym.wrappers.vector.NumpyToTorch(theirs, device))}
    floor = env.result[1].float if device else copier(env.result[1])
    return Contest(stepper(NormalizeReward(env)), peers, floor)


def rows(device: str) -> list[Row]:
    on_tensors = Row("rewards as tensors, 4096 envs", partial(rewards, 4096, device))
    if device != "cpu":
        return [on_tensors]
    return [
        Row("rewards, 8 envs", partial(rewards, 8)),
        Row("rewards, 4096 envs", partial(rewards, 4096)),
        Row("rewards, 40960 envs", partial(rewards, 40960)),
        on_tensors,
    ]
