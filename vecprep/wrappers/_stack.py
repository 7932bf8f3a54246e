"""Functions on a whole stack of wrappers."""

from typing import Any

from gymnasium.wrappers import vector

from vecprep._arrays.checks import check_bool
from vecprep._core.layers import layers_of
from vecprep.stats import Normalizer
from vecprep.wrappers._augment_observation import AugmentObservation
from vecprep.wrappers._base import Wrapper
from vecprep.wrappers._learning import LearningWrapper
from vecprep.wrappers._normalize_observation import NormalizeObservation


def normalizer_of(envs: object) -> Normalizer:
    """Return the normaliser of a stack's observations, wherever in the stack it is.

    Examples:
        >>> import gymnasium as gym
        >>> from vecprep.wrappers import NormalizeReward
        >>> envs = NormalizeReward(NormalizeObservation(gym.make_vec("CartPole-v1", num_envs=4)))
        >>> normalizer_of(envs).stats.shape
        (4,)
    """
    layers = _layers(envs, "normalizer_of")
    found = [layer.normalizer for layer in layers if isinstance(layer, NormalizeObservation)]
    if len(found) == 1:
        return found[0]
    names = ", ".join(type(layer).__name__ for layer in layers)
    if found:
        raise ValueError(
            f"the stack ({names}) has {len(found)} normalisers of observations: keep each "
            "NormalizeObservation as you make it, and take its normalizer"
        )
    raise ValueError(f"the stack ({names}) has no vecprep.wrappers.NormalizeObservation")


def set_training(envs: object, mode: bool) -> None:
    """Switch the learning and the augmentation of every wrapper in a stack on or off.

    Other stacks that share its statistics go on learning, and `RecordTransitions` goes on
    recording. Gymnasium's two normalising vector wrappers are switched too.

    Examples:
        >>> import gymnasium as gym
        >>> envs = NormalizeObservation(gym.make_vec("CartPole-v1", num_envs=4))
        >>> set_training(envs, False)
        >>> _ = envs.reset(seed=0)
        >>> normalizer_of(envs).stats.count
        0.0
    """
    mode = check_bool("mode", mode)
    layers = _layers(envs, "set_training")
    for layer in reversed(layers):  # first, since one in a CUDA graph refuses
        if isinstance(layer, AugmentObservation):
            layer.enabled = mode
    for layer in layers:
        if isinstance(
            layer, LearningWrapper | vector.NormalizeObservation | vector.NormalizeReward
        ):
            layer.update_running_mean = mode
        elif isinstance(layer, Wrapper):
            layer._note_switch(mode)  # noqa: SLF001


def _layers(envs: object, caller: str) -> list[Any]:
    if not (hasattr(envs, "step") and hasattr(envs, "reset")) or hasattr(envs, "env_runner_group"):
        advice = " For an RLlib algorithm, see vecprep.rllib." if hasattr(envs, "config") else ""
        raise TypeError(
            f"{caller} takes an env in its wrappers, got {type(envs).__name__}.{advice}"
        )
    return layers_of(envs)
