"""Reward scaling: a whole wrapper step."""

from functools import partial

import gymnasium as gym
import torch

from benchmarks.free_env import FreeEnv
from benchmarks.harness import Contest, Row
from benchmarks.normalizers import copier, floats, sb3_stepper, stepper
from vecprep.wrappers import NormalizeReward


def rewards(num_envs: int, device: str | None = None) -> Contest:
    batch = floats(num_envs, 1)
    env = FreeEnv(batch if device is None else torch.from_numpy(batch).to(device))
    theirs = gym.wrappers.vector.NormalizeReward(FreeEnv(batch))
    if device is None:
        peers = {"Gymnasium": stepper(theirs), "SB3": sb3_stepper(env, norm_obs=False)}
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


def memory() -> dict[str, float]:
    return {}
