"""Frame stacks: a whole wrapper step, with a copy of its output as the floor."""

from functools import partial

import numpy as np
import torch
from stable_baselines3.common.vec_env.stacked_observations import StackedObservations

from testing.free_env import FreeEnv
from testing.timing import Contest, Row
from vecprep.wrappers import FrameStack

SIZE = 4


def frame_stack(shape: tuple[int, ...], dtype: type, device: str = "cpu") -> Contest:
    frames = np.random.default_rng(0).integers(256, size=shape).astype(dtype)
    envs = FrameStack(
        FreeEnv(frames if device == "cpu" else torch.tensor(frames, device=device)), SIZE
    )
    stacks = envs.reset()[0]
    ours = partial(envs.step, None)
    if device != "cpu":
        return Contest(ours, floor=stacks.clone)
    # What `VecFrameStack` does in a step, with the stack on the first axis as here.
    single = FreeEnv(frames[:, None]).single_observation_space
    theirs = StackedObservations(len(frames), SIZE, single, "first")
    step = partial(theirs.update, frames[:, None], np.zeros(len(frames), bool), [{}] * len(frames))
    return Contest(ours, {"SB3": step}, stacks.copy)


def rows(device: str) -> list[Row]:
    return [
        Row("frame stack, 64 x 4 x 84 x 84", partial(frame_stack, (64, 84, 84), np.uint8, device)),
        Row("frame stack, 4096 x 4 x 48", partial(frame_stack, (4096, 48), np.float32, device)),
        Row("frame stack, 8 x 4 x 17", partial(frame_stack, (8, 17), np.float32, device)),
    ]
