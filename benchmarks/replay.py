"""Sampling transitions and adding steps.

All buffers hold the same data, and are full. The 3-step rows stand beside Stable-Baselines3 and
TorchRL, which return tensors. TorchRL works out n-step returns as it stores, so its `sample` is a
plain gather and its `add` bears that cost. rlox and cpprb have no n-step returns over several envs,
so their rows are 1-step; they return arrays, and store each observation twice.
"""

import itertools
import tracemalloc
from collections.abc import Iterator
from functools import cache, partial
from typing import NamedTuple

import gymnasium as gym
import numpy as np
import torch

from testing.timing import Call, Contest, Row
from vecprep.replay import PrioritizedReplayBuffer, ReplayBuffer
from vecprep.wrappers import RecordTransitions

N_STEP, GAMMA = 3, 0.99
CYCLE = 32  # steps, which then repeat
END_RATE = 1 / 200
ALPHA, BETA = 0.6, 0.4
ATARI_ENVS, ATARI_STEPS, FRAME_BYTES = 8, 1000, 84 * 84


class Task(NamedTuple):
    obs_shape: tuple[int, ...]
    obs_dtype: type
    action_size: int
    num_envs: int
    capacity: int


SMALL = Task((17,), np.float32, 6, num_envs=8, capacity=12_500)
WIDE = Task((235,), np.float32, 12, num_envs=4096, capacity=64)
ATARI = Task((84, 84), np.uint8, 1, num_envs=8, capacity=2000)
FRAMES = Task((64, 64, 3), np.uint8, 1, num_envs=64, capacity=384)


class Step(NamedTuple):
    obs: np.ndarray
    action: np.ndarray
    reward: np.ndarray
    next_obs: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray


def _steps(task: Task, cycle: int = CYCLE) -> list[Step]:
    """Make steps in which each `obs` is the `next_obs` before it, all the way round."""
    random, count = np.random.default_rng(0), task.num_envs
    shape = (cycle, count, *task.obs_shape)
    observations = random.integers(256, size=shape, dtype=np.uint8).astype(task.obs_dtype)
    return [
        Step(
            observations[t],
            random.random((count, task.action_size), np.float32),
            random.random(count),
            observations[(t + 1) % cycle],
            random.random(count) < END_RATE,
            np.zeros(count, bool),
        )
        for t in range(cycle)
    ]


def _ours(
    task: Task, steps: list[Step], device: str | None, kind=ReplayBuffer, n_step=N_STEP
) -> tuple[ReplayBuffer, Call]:
    """Return a buffer, and a call that adds the next step to it. The peers below do the same."""
    buffer = kind(task.num_envs, task.capacity, n_step=n_step, gamma=GAMMA, device=device)
    if device not in (None, "cpu"):
        steps = [Step(*(torch.from_numpy(part).to(device) for part in step)) for step in steps]
    stream = itertools.cycle(steps)
    return buffer, lambda: buffer.add(*next(stream))


def _sb3(task: Task, steps: list[Step], device: str):
    from stable_baselines3.common.buffers import NStepReplayBuffer

    buffer = NStepReplayBuffer(
        task.num_envs * task.capacity,
        gym.spaces.Box(0, 255, task.obs_shape, task.obs_dtype),
        gym.spaces.Box(0, 1, (task.action_size,)),
        device=device,
        n_envs=task.num_envs,
        n_steps=N_STEP,
        gamma=GAMMA,
    )
    infos = [{} for _ in range(task.num_envs)]
    stream = itertools.cycle(
        [(s.obs, s.next_obs, s.action, s.reward, s.terminated, infos) for s in steps]
    )
    return buffer, lambda: buffer.add(*next(stream))


def _tensordicts(steps: list[Step], device: str) -> Iterator:
    """Return each step as TorchRL's envs would, [env, 1]."""
    from tensordict import TensorDict

    for step in steps:
        obs, action, reward, next_obs, done, _ = (torch.from_numpy(x)[:, None] for x in step)
        following = {"observation": next_obs, "reward": reward[..., None].float()}
        entries = {"observation": obs, "action": action, "next": following}
        following["done"] = done[..., None]
        yield TensorDict(entries, batch_size=obs.shape[:2]).to(device)


def _torchrl_for_sampling(task: Task, steps: list[Step], device: str):
    from torchrl.data import LazyTensorStorage, MultiStep, ReplayBuffer

    size = task.num_envs * task.capacity
    rollout = MultiStep(GAMMA, N_STEP)(torch.cat(list(_tensordicts(steps, device)), 1))
    following = [("next", key) for key in ("observation", "reward", "done")]
    needed = rollout.select("observation", "action", "gamma", *following).reshape(-1)
    buffer = ReplayBuffer(storage=LazyTensorStorage(size, device=device))
    while len(buffer) < size:
        buffer.extend(needed)
    return buffer


def _torchrl_add(task: Task, steps: list[Step], device: str) -> Call:
    from torchrl.data import LazyTensorStorage, ReplayBuffer
    from torchrl.envs import MultiStepTransform

    storage = LazyTensorStorage(task.num_envs * task.capacity, ndim=2, device=device)
    buffer = ReplayBuffer(storage=storage, transform=MultiStepTransform(N_STEP, GAMMA))
    stream = itertools.cycle(list(_tensordicts(steps, device)))
    return lambda: buffer.extend(next(stream))


def _rlox(task: Task, steps: list[Step], prioritized: bool):
    import rlox

    sizes = task.num_envs * task.capacity, *task.obs_shape, task.action_size
    if prioritized:  # which takes one transition at a time
        buffer = rlox.PrioritizedReplayBuffer(*sizes, alpha=ALPHA, beta=BETA)
        rows = itertools.cycle([list(zip(*step, strict=True)) for step in steps])

        def add() -> None:
            for obs, action, reward, next_obs, ends, cuts in next(rows):
                buffer.push(obs, action, float(reward), bool(ends), bool(cuts), next_obs)

        return buffer, add
    buffer = rlox.ReplayBuffer(*sizes)
    stream = itertools.cycle(
        [
            (obs.ravel(), next_obs.ravel(), action.ravel(), reward.astype("f4"), *np.uint8(flags))
            for obs, action, reward, next_obs, *flags in steps
        ]
    )
    return buffer, lambda: buffer.push_batch(*next(stream))


def _cpprb(task: Task, steps: list[Step], prioritized: bool):
    import cpprb

    obs, flag = {"shape": task.obs_shape, "dtype": task.obs_dtype}, {"dtype": bool}
    fields = Step(obs, {"shape": task.action_size}, {}, obs, flag, flag)._asdict()
    kind = (
        partial(cpprb.PrioritizedReplayBuffer, alpha=ALPHA) if prioritized else cpprb.ReplayBuffer
    )
    buffer = kind(task.num_envs * task.capacity, fields)
    stream = itertools.cycle([step._asdict() for step in steps])
    return buffer, lambda: buffer.add(**next(stream))


def _repeat(add: Call, times: int) -> None:
    for _ in range(times):
        add()


def _sampling(task: Task, batch_size: int, device: str | None) -> Contest:
    steps, on = _steps(task), device or "cpu"
    (ours, add), (sb3, sb3_add) = _ours(task, steps, device), _sb3(task, steps, on)
    _repeat(add, task.capacity)
    _repeat(sb3_add, task.capacity)
    torchrl = _torchrl_for_sampling(task, steps, on)
    size = sum(part.nbytes for part in ours.sample(batch_size).values())
    return Contest(
        partial(ours.sample, batch_size),
        {
            "Stable-Baselines3": partial(sb3.sample, batch_size),
            "TorchRL": partial(torchrl.sample, batch_size),
        },
        floor=torch.ones(size, dtype=torch.uint8, device=on).clone,
    )


def _adding(task: Task, device: str) -> Contest:
    steps = _steps(task, cycle=4)  # an env's output is still in the cache
    ours = _ours(task, steps, None if device == "cpu" else device)[1]
    sb3, torchrl = _sb3(task, steps, device)[1], _torchrl_add(task, steps, device)
    for add in (ours, sb3):  # so that no page is touched for the first time
        _repeat(add, task.capacity)
    _repeat(torchrl, min(task.capacity, 2 * FRAMES.capacity))
    return Contest(ours, {"Stable-Baselines3": sb3, "TorchRL": torchrl})


def _one_step(task: Task, cycle: int = CYCLE, prioritized: bool = False):
    """Return our buffer, rlox's and cpprb's, all full, and the calls that add to them."""
    steps, kind = _steps(task, cycle), PrioritizedReplayBuffer if prioritized else ReplayBuffer
    made = (
        _ours(task, steps, None, kind, 1),
        *(f(task, steps, prioritized) for f in (_rlox, _cpprb)),
    )
    for _, add in made:
        _repeat(add, task.capacity)
    return zip(*made, strict=True)


def _sampling_one_step(task: Task, batch_size: int) -> Contest:
    (ours, rlox, cpprb), _ = _one_step(task)
    seeds = itertools.count()
    peers = {
        "rlox": lambda: rlox.sample(batch_size, next(seeds)),
        "cpprb": partial(cpprb.sample, batch_size),
    }
    return Contest(partial(ours.sample, batch_size), peers)


def _adding_one_step(task: Task) -> Contest:
    _, (ours, rlox, cpprb) = _one_step(task, cycle=4)
    return Contest(ours, {"rlox": rlox, "cpprb": cpprb})


def _errors(batch_size: int) -> np.ndarray:
    return np.random.default_rng(0).exponential(size=batch_size) + 1e-3


def _sample_and_update(buffer: PrioritizedReplayBuffer, errors: np.ndarray) -> None:
    buffer.update_priorities(buffer.sample(len(errors), BETA)["index"], errors)


def _prioritized(task: Task, batch_size: int) -> Contest:
    task = task._replace(num_envs=100, capacity=1000)
    (ours, rlox, cpprb), _ = _one_step(task, prioritized=True)
    errors, seeds = _errors(batch_size), itertools.count()
    peers = {
        "rlox": lambda: rlox.update_priorities(
            rlox.sample(batch_size, next(seeds))["indices"], errors
        ),
        "cpprb": lambda: cpprb.update_priorities(cpprb.sample(batch_size, BETA)["indexes"], errors),
    }
    return Contest(partial(_sample_and_update, ours, errors), peers)


@cache
def _atari_steps() -> list[Step]:
    """Play Breakout at random in ale-py, and keep the steps that the wrapper would add."""
    from ale_py.vector_env import AtariVectorEnv

    steps, random = [], np.random.default_rng(0)

    class Kept(ReplayBuffer):
        def add(self, *step, mask=None, first=None):
            steps.append(Step(*(np.array(part) for part in step)))

    envs = AtariVectorEnv("breakout", ATARI_ENVS, autoreset_mode="SameStep", num_threads=1)
    envs = RecordTransitions(envs, Kept(ATARI_ENVS, 1), autoreset_mode="SameStep")
    envs.reset(seed=0)
    _repeat(lambda: envs.step(random.integers(4, size=ATARI_ENVS)), ATARI_STEPS)
    envs.close()
    return steps


def _atari(transitions: int, frame_stack: int | None) -> ReplayBuffer:
    capacity = transitions // ATARI_ENVS
    buffer = ReplayBuffer(ATARI_ENVS, capacity, n_step=N_STEP, frame_stack=frame_stack)
    for step in itertools.islice(itertools.cycle(_atari_steps()), capacity):
        buffer.add(*step)
    return buffer


def _sampling_stacks(batch_size: int) -> Contest:
    stacked, whole = (partial(_atari(40_000, n).sample, batch_size) for n in (4, None))
    return Contest(stacked, floor=whole)


def _scaling(device: str | None, kind=ReplayBuffer) -> Contest:
    calls = []
    for transitions in (1_000_000, 100_000):
        task = SMALL._replace(num_envs=100, capacity=transitions // 100)
        buffer, add = _ours(task, _steps(task), device, kind)
        _repeat(add, task.capacity)
        calls.append(partial(buffer.sample, 256))
    return Contest(calls[0], floor=calls[1])


def _slicing(ends: str) -> Contest:
    """Episodes have 200 steps on average. TorchRL may keep their ends, as nothing is added."""
    from torchrl.data import LazyTensorStorage, ReplayBuffer, SliceSampler

    steps = _steps(ATARI, cycle=ATARI.capacity)
    ours, add = _ours(ATARI, steps, None)
    _repeat(add, ATARI.capacity)
    sampler = SliceSampler(slice_len=64, end_key=("next", "done"), cache_values=True)
    data = torch.cat(list(_tensordicts(steps, "cpu")), 1)
    data["next", "done"][:, -1] = True
    torchrl = ReplayBuffer(storage=LazyTensorStorage(data.numel()), sampler=sampler)
    torchrl.extend(data.reshape(-1))
    sample = partial(ours.sample_sequences, 16, 64, ends=ends)
    batch = np.ones(sum(part.nbytes for part in sample().values()), np.uint8)
    return Contest(sample, {"TorchRL": partial(torchrl.sample, 16 * 64)}, floor=batch.copy)


def _rare_windows(transitions: int, kind: type) -> Call:
    """Add a step and draw. Each of 100 envs holds two windows at most, and else episodes of 8."""
    buffer, obs = kind(100, transitions // 100), np.zeros((100, 17), np.float32)
    period, times = buffer.capacity // 2, itertools.count()
    no, yes, reward = np.zeros(100, bool), np.ones(100, bool), np.zeros(100)

    def add() -> None:
        time = next(times) % period
        buffer.add(obs, obs, reward, obs, yes if time % 8 == 7 and time > 8 else no, no)

    _repeat(add, buffer.capacity)
    return lambda: (add(), buffer.sample_sequences(16, 16, ends="full"))


def _sequence_scaling(transitions: int, kind: type) -> Contest:
    return Contest(_rare_windows(transitions, kind), floor=_rare_windows(16_000, kind))


def _sequence_rows() -> Iterator[Row]:
    for ends in ("full", "cross"):
        yield Row(f"replay: sequences, 16 x 64 x 84 x 84, {ends}", partial(_slicing, ends))
    for name, kind in (("", ReplayBuffer), (" by priority", PrioritizedReplayBuffer)):
        for size in (160_000, 1_600_000):
            yield Row(
                f"replay: add, and 16 rare full sequences{name} from {size:,} (floor: from 16,000)",
                partial(_sequence_scaling, size, kind),
            )


def rows(device: str) -> list[Row]:
    """List the rows for `device`."""
    sizes = [
        ("17 float32", SMALL, 256),
        ("235 float32", WIDE, 4096),
        ("64 x 64 x 3 uint8", FRAMES, 256),
    ]
    kinds = {"tensors": device, **({"arrays": None} if device == "cpu" else {})}
    sampling = [
        Row(
            f"replay: sample {batch_size} x {name}, 3-step, {kind}",
            partial(_sampling, task, batch_size, on),
        )
        for name, task, batch_size in sizes
        for kind, on in kinds.items()
    ]
    adding = [
        Row(f"replay: add {task.num_envs} x {name}", partial(_adding, task, device))
        for name, task, _ in sizes
    ]
    scaling = Row(
        "replay: sample 256 x 17 from 1,000,000 transitions (floor: from 100,000)",
        partial(_scaling, device),
    )
    return [*sampling, *adding, scaling, *(_host_rows(sizes[:2]) if device == "cpu" else [])]


def _host_rows(sizes: list[tuple[str, Task, int]]) -> Iterator[Row]:
    for name, task, count in sizes:
        yield Row(
            f"replay: sample {count} x {name}, 1-step", partial(_sampling_one_step, task, count)
        )
        yield Row(f"replay: add {task.num_envs} x {name}, 1-step", partial(_adding_one_step, task))
        yield Row(
            f"replay: prioritised sample and update, {count} x {name} from 100,000",
            partial(_prioritized, task, count),
        )
    yield Row(
        "replay: prioritised sample 256 x 17 from 1,000,000 transitions (floor: from 100,000)",
        partial(_scaling, None, PrioritizedReplayBuffer),
    )
    for count in (32, 256):
        yield Row(
            f"replay: sample {count} Atari stacks from single frames (floor: from whole stacks)",
            partial(_sampling_stacks, count),
        )
    yield from _sequence_rows()


def _atari_memory() -> dict[str, float]:
    _atari(ATARI_ENVS, 4)  # plays the game, and loads the kernels
    tracemalloc.start()
    try:
        held = len(_atari(1_000_000, 4))
        frames = tracemalloc.get_traced_memory()[1] / FRAME_BYTES
    finally:
        tracemalloc.stop()
    return {
        "replay: memory of 1,000,000 Atari steps over their frames' 6.6 GiB": frames / 1_000_000,
        "replay: the same over one frame for each transition held": frames / held,
    }


def memory() -> dict[str, float]:
    """Fill buffers with Procgen-sized frames and Atari stacks; give their peak memory."""
    task = FRAMES._replace(num_envs=50, capacity=2000)
    steps = _steps(task)
    _ours(task._replace(capacity=1), steps, None)[1]()  # loads the kernel
    tracemalloc.start()
    try:
        buffer, add = _ours(task, steps, None)
        _repeat(add, task.capacity + CYCLE)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    frame = steps[0].obs[0].nbytes
    return {
        "replay: memory over one copy of 100,000 frames": peak / (100_000 * frame),
        "replay: memory over one frame for each transition held": peak / (len(buffer) * frame),
        **_atari_memory(),
    }
