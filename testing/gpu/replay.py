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
STACKS_LAST = (64, (84, 84, 4), torch.uint8, 256), (3, (5, 5, 4), torch.uint8, 5)
CAPACITY = 64, 4


def _step(sizes: tuple, device: str) -> tuple[torch.Tensor, ...]:
    """Make a step that follows itself, since a graph replays it. Some envs terminate."""
    num_envs, shape, dtype, _ = sizes
    rand = partial(torch.rand, generator=torch.Generator().manual_seed(0))
    frame = 255 * rand(num_envs, *(1 if size == 4 else size for size in shape))  # 4 are a stack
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
    stacks = {} if task is STATES else {"frame_stack": 4, "stack_axis": sizes[1].index(4) + 1}
    buffer = kind(sizes[0], capacity, n_step=3, device=device, seed=0, **stacks)
    step = _step(sizes, device)
    for time in range(capacity - 1 if tiny or device != "cpu" else 2):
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


def _full_sequences(kind: type, device: str, tiny: bool) -> Contest:
    """Windows of two steps, since a case at full size holds no more where there is no GPU."""

    def draw(buffer: ReplayBuffer, count: int) -> object:
        return buffer.sample_sequences(max(count // 2, 3), 2, ends="full")

    (contest := _sampling(STATES, kind, draw, device, tiny)).ours()  # the first draw waits
    return contest


def _whole_step(device: str, tiny: bool) -> Contest:
    buffer, step, count = _filled(STACKS, device, tiny)
    normalizer, crop = Normalizer(), Crop(1 if tiny else 4, channel_axis=1, seed=0)

    def whole_step() -> object:
        buffer.add(*step)
        batch = buffer.sample(count)
        return normalizer(step[1]), crop(batch["obs"]), batch

    return Contest(whole_step)


_PLAIN, _BY_PRIORITY, _SAMPLE = ReplayBuffer, PrioritizedReplayBuffer, ReplayBuffer.sample
_SAMPLED = {
    "4096 x 235": STATES,
    "256 Atari stacks": STACKS,
    "256 stacks, frames last": STACKS_LAST,
}
_ADDED = {"4096 x 235": STATES, "64 Atari stacks": STACKS, "64 stacks, frames last": STACKS_LAST}
CASES = [
    *(
        Case(f"replay: add {name}", partial(_adding, task, _PLAIN), 1, shows=_added)
        for name, task in _ADDED.items()
    ),
    *(
        Case(f"replay: sample {name}", partial(_sampling, task, _PLAIN, _SAMPLE), 2, lean=True)
        for name, task in _SAMPLED.items()
    ),
    Case("replay: sequences, 256 x 16 x 235", partial(_sampling, STATES, _PLAIN, _sequences), 3),
    Case("replay: full sequences, 2048 x 2 x 235", partial(_full_sequences, _PLAIN), 4),
    Case("replay: full sequences by priority", partial(_full_sequences, _BY_PRIORITY), 10),
    Case(
        "replay: prioritised add 4096 x 235",
        partial(_adding, STATES, _BY_PRIORITY),
        3,
        shows=_added,
    ),
    Case(
        "replay: prioritised sample and update 4096 x 235",
        partial(_sampling, STATES, _BY_PRIORITY, _sample_and_update),
        7,
    ),
    Case("a whole step: normalise, add, sample and crop", _whole_step, 1 + 2 + 2 + 2),
]
