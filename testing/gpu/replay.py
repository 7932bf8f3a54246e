"""Adding to replay buffers and sampling from them, and a whole step."""

from collections.abc import Callable
from functools import partial

import torch

from testing.gpu.case import Case
from testing.timing import Contest
from vecprep import Normalizer
from vecprep.augment import Crop
from vecprep.replay import PrioritizedReplayBuffer, ReplayBuffer

# Envs, the shape and dtype of an observation, and the samples in a batch: full size, and tiny.
STATES = (4096, (235,), torch.float32, 4096), (5, (7,), torch.float32, 9)
STACKS = (64, (4, 84, 84), torch.uint8, 256), (3, (4, 5, 5), torch.uint8, 5)
CAPACITY = 64, 4


def _step(sizes: tuple, device: str) -> tuple[torch.Tensor, ...]:
    """Make a step that follows itself, since a graph replays it. Some envs terminate."""
    num_envs, shape, dtype, _ = sizes
    rand = partial(torch.rand, generator=torch.Generator().manual_seed(0))
    frame = 255 * rand(num_envs, *((1, *shape[1:]) if len(shape) > 1 else shape))
    obs, terminated = frame.expand(num_envs, *shape).to(dtype), torch.arange(num_envs) % 200 == 1
    step = (
        obs.contiguous(),
        rand(num_envs, 12),
        rand(num_envs),
        obs.clone(),
        terminated,
        terminated & False,
    )
    return tuple(part.to(device) for part in step)


def _filled(task: tuple, device: str, tiny: bool, kind: type = ReplayBuffer) -> tuple:
    sizes, capacity = task[tiny], CAPACITY[tiny]
    frames = 4 if task is STACKS else None
    buffer = kind(sizes[0], capacity, n_step=3, frame_stack=frames, device=device, seed=0)
    step = _step(sizes, device)
    for time in range(capacity - 1 if tiny or device != "cpu" else 1):
        buffer.add(step[0], step[1] + time, step[2] * time, *step[3:])
    return buffer, step, sizes[3]


def _adding(task: tuple, kind: type, device: str, tiny: bool) -> Contest:
    buffer, step, _ = _filled(task, device, tiny, kind)
    return Contest(partial(buffer.add, *step), floor=step[0].clone)


def _added(contest: Contest) -> object:
    return contest.ours.func.__self__.sample(40)


def _sampling(task: tuple, kind: type, use: Callable, device: str, tiny: bool) -> Contest:
    buffer, step, count = _filled(task, device, tiny, kind)
    floor = step[0].new_zeros(2 * count, *step[0].shape[1:]).clone
    return Contest(partial(use, buffer, count), floor=floor)


def _sample_and_update(buffer: PrioritizedReplayBuffer, count: int) -> object:
    batch = buffer.sample(count)
    buffer.update_priorities(batch["index"], batch["reward"])
    return batch


def _sequences(buffer: ReplayBuffer, count: int) -> object:
    return buffer.sample_sequences(max(count // 16, 3), 16)


def _whole_step(device: str, tiny: bool) -> Contest:
    buffer, step, count = _filled(STACKS, device, tiny)
    normalizer, crop = Normalizer(), Crop(1 if tiny else 4, channel_axis=1, seed=0)

    def whole_step() -> object:
        buffer.add(*step)
        batch = buffer.sample(count)
        return normalizer(step[1]), crop(batch["obs"]), batch

    return Contest(whole_step)


_PLAIN, _BY_PRIORITY, _SAMPLE = ReplayBuffer, PrioritizedReplayBuffer, ReplayBuffer.sample
CASES = [
    Case("replay: add 4096 x 235", partial(_adding, STATES, _PLAIN), 4, shows=_added),
    Case("replay: add 64 Atari stacks", partial(_adding, STACKS, _PLAIN), 4, shows=_added),
    Case("replay: sample 4096 x 235", partial(_sampling, STATES, _PLAIN, _SAMPLE), 4, lean=True),
    Case(
        "replay: sample 256 Atari stacks", partial(_sampling, STACKS, _PLAIN, _SAMPLE), 4, lean=True
    ),
    Case("replay: sequences, 256 x 16 x 235", partial(_sampling, STATES, _PLAIN, _sequences), 4),
    Case(
        "replay: prioritised add 4096 x 235",
        partial(_adding, STATES, _BY_PRIORITY),
        6,
        shows=_added,
    ),
    Case(
        "replay: prioritised sample and update 4096 x 235",
        partial(_sampling, STATES, _BY_PRIORITY, _sample_and_update),
        10,
    ),
    Case("a whole step: normalise, add, sample and crop", _whole_step, 3 + 4 + 4 + 2),
]
