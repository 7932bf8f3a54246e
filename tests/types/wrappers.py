from typing import Any, assert_type

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from numpy.typing import NDArray

from vecprep.envs import make_procgen
from vecprep.wrappers import NormalizeObservation, NormalizeReward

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
