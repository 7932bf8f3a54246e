"""Procgen as a well-behaved Gymnasium vector env, and adapters for rsl_rl and Stable-Baselines3."""

from typing import TYPE_CHECKING, Any

from gymnasium.vector import VectorEnv

from vecprep._arrays.checks import check_bool, require
from vecprep._core.layers import find_layers
from vecprep.envs._from_rsl_rl import FromRslRl
from vecprep.envs._procgen import make_procgen
from vecprep.wrappers._learning import LearningWrapper
from vecprep.wrappers._simulators import AnyEnv

if TYPE_CHECKING:
    from stable_baselines3.common.vec_env import VecEnv

__all__ = ["from_rsl_rl", "make_procgen", "to_rsl_rl", "to_sb3"]


def to_rsl_rl(envs: AnyEnv) -> Any:
    """Reset a stack, and return it as a `VecEnv` for rsl_rl's runners to train on.

    The keys of a dict are the observation groups, and a plain array is the group `"policy"`. Time
    limits and final observations are in the extras. Under NEXT_STEP or DISABLED it resets the envs
    that end. `save`, `normalizer_of` and `set_training` take the result as they take the stack.

    Examples:
        >>> import gymnasium as gym
        >>> to_rsl_rl(gym.make_vec("Pendulum-v1", 4)).get_observations()["policy"].shape
        torch.Size([4, 3])
    """
    from vecprep.envs._to_rsl_rl import RslRlEnv

    return RslRlEnv(envs)


def from_rsl_rl(env: Any) -> VectorEnv:
    """Return an env with rsl_rl's interface as a SAME_STEP vector env, which takes the wrappers.

    Observations are dicts of tensors, and `extras["time_outs"]` tells truncation from termination.
    It has no partial reset, and a seed has an effect only if the env has a method `seed`.
    """
    return FromRslRl(env)


def to_sb3(envs: AnyEnv, *, bootstrap_from_previous: bool = False) -> "VecEnv":
    """Return a SAME_STEP stack as a `VecEnv`, for Stable-Baselines3's algorithms to train on.

    Time limits are bootstrapped from the final observation, as the stack gives it, and logged
    returns are raw. Tensors become arrays, and actions go to the envs' device. `save`,
    `normalizer_of` and `set_training` take the result as they take the stack.

    Over normalising wrappers it is a `VecNormalize`: replay holds raw data, `EvalCallback` copies
    the statistics, and `CheckpointCallback` saves them. If they have only settings that the stock
    class knows, that file also loads onto a plain `VecEnv`, or through `import_normalizer`.

    On a batched simulator, `env_method` takes `indices` only for `action_masks`, `get_*` and
    `compute_*`, since any other method may change every env.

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
    from vecprep.wrappers._sb3 import StackVecEnv, StackVecNormalize

    venv = StackVecEnv(envs, check_bool("bootstrap_from_previous", bootstrap_from_previous))
    return StackVecNormalize(venv) if find_layers(envs, LearningWrapper) else venv
