"""Procgen as a well-behaved Gymnasium vector env, and a stack as Stable-Baselines3's."""

from typing import TYPE_CHECKING

from vecprep._arrays.checks import check_bool, require
from vecprep.envs._procgen import make_procgen
from vecprep.wrappers._simulators import AnyEnv

if TYPE_CHECKING:
    from stable_baselines3.common.vec_env import VecEnv

__all__ = ["make_procgen", "to_sb3"]


def to_sb3(envs: AnyEnv, *, bootstrap_from_previous: bool = False) -> "VecEnv":
    """Return a SAME_STEP stack as a `VecEnv`, for Stable-Baselines3's algorithms to train on.

    Time limits are bootstrapped from the final observation, as the stack gives it, and logged
    returns are raw. Tensors become arrays, and actions go to the envs' device. `save`,
    `normalizer_of` and `set_training` take the result as they take the stack.

    Args:
        envs: The stack.
        bootstrap_from_previous: Where a time limit has no final observation, approximate that by
            the observation before it. Without this, such a step raises.

    Examples:
        >>> import gymnasium as gym
        >>> from vecprep.wrappers import NormalizeObservation
        >>> envs = gym.make_vec("CartPole-v1", 4, "sync", {"autoreset_mode": "SameStep"})
        >>> to_sb3(NormalizeObservation(envs)).reset().shape
        (4, 4)
    """
    require("stable_baselines3", "sb3")
    from vecprep.wrappers._sb3 import StackVecEnv

    return StackVecEnv(envs, check_bool("bootstrap_from_previous", bootstrap_from_previous))
