"""A step of `FrameStack` on a simulator's cameras, and on its vectors."""

from functools import partial

import torch

from testing.free_env import FreeEnv
from testing.gpu.case import Case
from testing.timing import Contest
from vecprep.wrappers import FrameStack


def step(shape: tuple[int, ...], dtype: torch.dtype, device: str, tiny: bool) -> Contest:
    generator = torch.Generator().manual_seed(0)
    first, later = torch.randint(256, (2, *((3, 5) if tiny else shape)), generator=generator)
    env = FreeEnv(first.to(device, dtype), ending=1)
    envs = FrameStack(env, 4)
    stacks = envs.reset()[0]
    env.result = later.to(device, dtype), *env.result[1:4], {}
    return Contest(lambda: envs.step(None)[0], floor=stacks.clone)


def nested(device: str, tiny: bool) -> Contest:
    generator, envs = torch.Generator().manual_seed(0), 3 if tiny else 256
    camera = torch.randint(256, (envs, 5 if tiny else 63 * 65), generator=generator)
    env = FreeEnv(
        {"camera": camera.to(device, torch.uint8), "joints": camera[:, :3].to(device) / 2}
    )
    stack = FrameStack(env, 3, padding="zero")
    stack.reset()
    env.result[2][0] = True
    return Contest(lambda: stack.step(None)[0])


CASES = [
    Case("FrameStack, two entries, NEXT_STEP", nested, 1, lean=True),
    Case("FrameStack, 256 x 4 x 84 x 84", partial(step, (256, 84, 84), torch.uint8), 1, lean=True),
    Case("FrameStack, 4096 x 4 x 48", partial(step, (4096, 48), torch.float32), 1, lean=True),
]
