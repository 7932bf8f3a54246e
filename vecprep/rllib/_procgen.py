"""Procgen for RLlib's env runners."""

import secrets
from collections.abc import Mapping
from functools import cache
from typing import Any, TypeVar

import numpy as np
import torch
from gymnasium.vector import VectorWrapper

from vecprep._arrays.checks import check_int
from vecprep.envs import make_procgen
from vecprep.rllib import _ray
from vecprep.rllib._ray import AlgorithmConfig, RLModuleSpec, TorchCNN
from vecprep.wrappers import FrameStack

Config = TypeVar("Config")


def procgen(
    config: Config,
    game: str,
    *,
    num_envs: int | None = None,
    difficulty: str = "easy",
    num_levels: int = 0,
    start_level: int = 0,
    seed: int | None = None,
    num_threads: int | None = None,
    frame_stack: int = 1,
) -> Config:
    """Set a config up for a Procgen game, with one batch of EnvPool's games in each env runner.

    Frames stay uint8 all the way to the module. RLlib's default module is made to scale them to
    0..1 itself; a module class of your own must do the same. The game's options become
    `env_config`, so `evaluation_config={"env_config": {"num_levels": 0}}` evaluates on all levels.

    Args:
        config: An `AlgorithmConfig`, which is changed and returned.
        game: One of the 16 games, such as `"starpilot"`.
        num_envs: The games in each runner; None keeps `num_envs_per_env_runner`.
        difficulty: As in `make_procgen`.
        num_levels: As in `make_procgen`.
        start_level: As in `make_procgen`.
        seed: Sets the config's seed. With or without one, no two envs draw the same levels in
            the same order.
        num_threads: The threads that step each runner's games, as in `make_procgen`.
        frame_stack: The latest frames in an observation, oldest first, joined along the channels.

    Examples:
        >>> from ray.rllib.algorithms.ppo import PPOConfig
        >>> config = procgen(PPOConfig(), "starpilot", num_envs=32, num_levels=200)
        >>> config.env_config["game"], config.num_envs_per_env_runner
        ('starpilot', 32)
    """
    if not isinstance(config, AlgorithmConfig):
        raise TypeError(f"config must be an AlgorithmConfig such as PPOConfig(), got {config!r}")
    if config.is_multi_agent:
        raise ValueError("Procgen has one agent: remove the policies of config.multi_agent")
    options: dict[str, Any] = {
        "game": game,
        "difficulty": difficulty,
        "num_levels": num_levels,
        "start_level": start_level,
        "num_threads": num_threads,
    }
    # A wrong option fails here, not in a remote process.
    make_procgen(num_envs=1, seed=0 if seed is None else seed, **options).close()
    options["frame_stack"] = check_int("frame_stack", frame_stack, 1)
    if num_envs is not None:
        config.env_runners(num_envs_per_env_runner=check_int("num_envs", num_envs, 1))
    if seed is not None:
        config.debugging(seed=seed)
    spec = config.rl_module_spec
    if isinstance(spec, RLModuleSpec) and _is_from_rllib(spec.module_class):
        spec.module_class = _taking_bytes(spec.module_class)
        config.rl_module(rl_module_spec=spec)
    others = config.callbacks_on_algorithm_init or []
    others = [others] if callable(others) else others
    config.callbacks(on_algorithm_init=list(dict.fromkeys([check_module, *others])))
    config.env_runners(gym_env_vectorize_mode="vector_entry_point")
    return config.environment(ProcgenForRunner, env_config=options)


def check_module(*, algorithm: Any, **kwargs: Any) -> None:
    """Refuse a module of RLlib's that would get uint8."""
    config, (space, _) = algorithm.config, algorithm.spaces[_ray.DEFAULT_MODULE]
    module_class: Any = getattr(config.rl_module_spec, "module_class", None)
    gets_uint8 = space.dtype == np.uint8 and not _ray.has_own_connectors(config)
    if gets_uint8 and _is_from_rllib(module_class):
        algorithm.cleanup()
        raise ValueError(
            f"{module_class.__name__} cannot take Procgen's uint8 frames. procgen() adapts it, but "
            "rl_module_spec was set later: pass config.rl_module(rl_module_spec=...) to procgen"
        )


def _is_from_rllib(module_class: Any) -> bool:
    return getattr(module_class, "__module__", "").startswith("ray.rllib.")


class ProcgenForRunner(VectorWrapper):
    """A runner's games, as the class that `config.environment` takes."""

    def __init__(self, env_config: Mapping[str, Any]) -> None:
        if "num_envs" not in env_config:
            raise ValueError(
                "Procgen comes as a whole batch: keep the config's "
                "gym_env_vectorize_mode='vector_entry_point', which procgen() set"
            )
        options = dict(env_config)
        size = options.pop("frame_stack", 1)
        # If the config has a seed, the runner's first reset replaces this random one.
        env = make_procgen(**options, seed=secrets.randbits(31))
        super().__init__(env if size == 1 else FrameStack(env, size, axis=-1))


class FrameScaling:
    """A mixin for RLlib's modules, whose CNNs then scale uint8 frames to 0..1."""

    def setup(self: Any) -> None:
        super().setup()  # type: ignore[misc]
        for layer in self.modules():
            if isinstance(layer, TorchCNN):
                layer.register_forward_pre_hook(_scale_frames)


@cache
def _taking_bytes(module_class: type) -> type:
    return type("TakingBytes", (FrameScaling, module_class), {"__module__": "vecprep.rllib"})


def _scale_frames(_: Any, inputs: tuple[torch.Tensor]) -> torch.Tensor:
    (frames,) = inputs
    return frames / 255 if frames.dtype is torch.uint8 else frames
