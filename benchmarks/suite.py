"""The wrappers that have Gymnasium's names, beside those: a whole step of an env that is free."""

from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box
from gymnasium.vector.utils import batch_space

from testing.free_env import FreeEnv
from testing.timing import Contest, Row
from vecprep import wrappers

ACTIONS = Box(-2, 2, (6,))


def contest(name: str, observations: Any, *args: Any, ending: int = 0) -> Contest:
    def stepper(module: Any) -> Any:
        env = FreeEnv(observations(), ending)
        if name == "RescaleObservation":
            space = env.single_observation_space
            env.single_observation_space = Box(0, 255, space.shape, space.dtype)
            env.observation_space = batch_space(env.single_observation_space, env.num_envs)
        env.single_action_space, env.action_space = ACTIONS, batch_space(ACTIONS, env.num_envs)
        step = env.result
        # A new info, since Gymnasium's statistics write to it, and then refuse it.
        env.step = lambda actions: (*step[:4], {})  # type: ignore[method-assign]
        envs = getattr(module, name)(env, *args)
        envs.reset()
        return partial(envs.step, env.action_space.sample() / 2)

    return Contest(
        stepper(wrappers), {f"Gymnasium {gym.__version__}": stepper(gym.wrappers.vector)}
    )


def levels(*shape: int, dtype: Any = np.uint8) -> np.ndarray:
    return np.random.default_rng(0).integers(256, size=shape).astype(dtype)


def states(*shape: int) -> Any:
    return partial(levels, *shape, dtype=np.float32)


def entries() -> dict[str, np.ndarray]:
    return {"goal": states(1024, 3)(), "joints": states(1024, 7, 2)(), "touch": states(1024, 4)()}


def rows(device: str) -> list[Row]:
    atari, small = (210, 160), (84, 84)
    contests = {
        "flatten, 1024 x 3 entries": ("FlattenObservation", entries),
        "flatten, 1024 x 4 x 17": ("FlattenObservation", states(1024, 4, 17)),
        "clip actions, 1024 x 6": ("ClipAction", states(1024, 17)),
        "rescale actions, 1024 x 6": ("RescaleAction", states(1024, 17), -1, 1),
        "rescale, 1024 x 17": ("RescaleObservation", states(1024, 17), -1, 1),
        "rescale, 64 x 84 x 84": ("RescaleObservation", states(64, *small), 0, 1),
        "grey, 64 x 84 x 84 x 3": ("GrayscaleObservation", partial(levels, 64, *small, 3)),
        "grey, 64 x 210 x 160 x 3": ("GrayscaleObservation", partial(levels, 64, *atari, 3)),
        "resize, 64 x 210 x 160": ("ResizeObservation", partial(levels, 64, *atari), small),
        "resize, 64 x 210 x 160 x 3": ("ResizeObservation", partial(levels, 64, *atari, 3), small),
    }
    listed = [Row(name, partial(contest, *args)) for name, args in contests.items()]
    for count, ending in (8, 0), (8, 1), (1024, 0), (1024, 10):
        build = partial(contest, "RecordEpisodeStatistics", states(count, 17), ending=ending)
        listed.append(Row(f"episode statistics, {count} envs, {ending} ending", build))
    return listed
