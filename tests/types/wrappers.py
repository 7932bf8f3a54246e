from typing import Any, assert_type

import gymnasium as gym
import numpy as np
import torch
from gymnasium.vector import AutoresetMode, VectorEnv
from numpy.typing import NDArray
from stable_baselines3.common.vec_env import VecEnv

import vecprep
from vecprep.envs import make_procgen, to_sb3
from vecprep.wrappers import FrameStack, NormalizeObservation, NormalizeReward

games = make_procgen("starpilot", 4, difficulty="hard")
assert_type(games.reset()[0], NDArray[np.uint8])
assert_type(games.step([0, 1, 2, 3])[1], NDArray[Any])
make_procgen("starpilot", 4, difficulty="medium")  # type: ignore[arg-type]
make_procgen("starpilot", 4, levels=200)  # type: ignore[call-arg]

carts = gym.make_vec("CartPole-v1", 2)
envs: VectorEnv = NormalizeReward(NormalizeObservation(carts, autoreset_mode="SameStep"))
NormalizeReward(carts, autoreset_mode=AutoresetMode.DISABLED)
assert_type(NormalizeReward(carts).reset(seed=0)[1], dict[str, Any])
NormalizeReward(carts).reset(seed="0")  # type: ignore[arg-type]
NormalizeReward("CartPole-v1")  # type: ignore[arg-type]


class Simulator:
    num_envs = 2

    def step(self, action: torch.Tensor) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        raise NotImplementedError


stacked = FrameStack(Simulator(), 4, padding="zero", keys=["camera"])
stacked.reset(env_ids=torch.tensor([0]))
assert_type(stacked.size, int)
FrameStack(carts, 4, padding="zeros")  # type: ignore[arg-type]
FrameStack(carts, 4, autoreset_mode="same")  # type: ignore[arg-type]
assert_type(vecprep.normalizer_of(envs), vecprep.Normalizer)
vecprep.set_training(envs, "eval")  # type: ignore[arg-type]
assert_type(to_sb3(envs), VecEnv)
