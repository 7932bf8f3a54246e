"""What only a real GPU shows: graphs, streams, threads, compilers, NCCL and huge buffers.

Each check is a function of the device, and raises if it fails. On the CPU it runs small, with
graphs and streams imitated and Gloo for NCCL.
"""

import copy
import os
import pickle
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from threading import Event
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch import Tensor
from torch.testing import assert_close

import vecprep
from testing.free_env import ACTIONS, free_simulator
from testing.gpu.agreement import no_fallback
from testing.gpu.images import noise
from testing.gpu.streams import lagging_stream
from testing.gpu.watching import captured, name_of, torch_operations
from vecprep.augment import Compose, Crop, Cutout, ToFloat
from vecprep.nn import Normalize, PopArt
from vecprep.replay import PrioritizedReplayBuffer, ReplayBuffer, RolloutBuffer
from vecprep.wrappers import (
    AugmentObservation,
    FrameStack,
    NormalizeObservation,
    NormalizeReward,
    RecordTransitions,
)

CHECKS: dict[str, Callable[[str], None]] = {}


def check(*variants: Any, interpreted: bool = True) -> Callable[[Any], None]:
    """List a check, once for each variant. Triton's interpreter takes only one thread."""

    def add(function: Any) -> None:
        def run(variant: tuple[Any, ...], device: str) -> None:
            torch.manual_seed(0)
            with no_fallback(device) if interpreted or device != "cpu" else ExitStack():
                function(device, *variant)

        for variant in [(each,) for each in variants] or [()]:
            name = ", ".join([function.__name__.replace("_", " "), *map(str, variant)])
            CHECKS[name] = partial(run, variant)

    return add


def _graph(step: Callable[[], Any], device: str) -> Callable[[], Any]:
    step(), step()
    return captured(step, device)


def _is_refused(change: Callable[[], object]) -> bool:
    try:
        change()
    except RuntimeError as error:
        if "CUDA graph" not in str(error):
            raise
        return True
    return False


def _stack(device: str, mean: float = 3) -> Any:
    envs = NormalizeReward(
        NormalizeObservation(free_simulator(mean + torch.randn(16, 5, device=device)))
    )
    envs.reset()
    return envs


def _add_step(buffer: Any, time: int, like: Tensor, reward: float = 0) -> None:
    """Add a step whose observation and action are its time, so that a torn one shows."""
    obs, never = torch.full_like(like, time), like.new_zeros(len(like), dtype=torch.bool)
    buffer.add(obs, obs.flatten(1)[:, :1], never + float(reward), obs + 1, never, never)


def _is_whole(batch: dict[str, Any]) -> bool:
    obs, later = (batch[key].reshape(len(batch[key]), -1) for key in ("obs", "next_obs"))
    return bool(((obs == batch["action"]) & (later == batch["action"] + 1)).all())


def _policy(device: str) -> torch.nn.Module:
    return torch.nn.Sequential(Normalize(20), torch.nn.Linear(20, 2)).to(device)


@contextmanager
def _temporary_file() -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder, "file")


# Graphs


@check()
def a_captured_stack_learns(device: str) -> None:
    replay = _graph(partial((envs := _stack(device)).step, None), device)
    before = vecprep.normalizer_of(envs).stats.count
    replay(), replay()
    assert vecprep.normalizer_of(envs).stats.count == before + 32


@check("set_training", "freeze")
def a_graph_stops_learning_or_the_change_raises(device: str, how: str) -> None:
    replay = _graph(partial((envs := _stack(device)).step, None), device)
    normalizer = vecprep.normalizer_of(envs)
    before = normalizer.stats.count
    stop = normalizer.freeze if how == "freeze" else partial(vecprep.set_training, envs, False)
    is_refused = _is_refused(stop)
    replay()
    assert normalizer.stats.count == before + 16 * is_refused


@check()
def a_graph_stops_augmenting_or_the_change_raises(device: str) -> None:
    envs = AugmentObservation(free_simulator(frames := noise(device, 4, 3, 8, 8)), Crop(4), seed=0)
    envs.reset()
    replay = _graph(partial(envs.step, None), device)
    is_refused = _is_refused(partial(vecprep.set_training, envs, False))
    assert torch.equal(replay()[0], frames) != is_refused == envs.enabled


@check("plain", "nested")
def a_captured_frame_stack_moves_on(device: str, kind: str) -> None:
    frame = torch.zeros(3, 4, device=device)
    envs = FrameStack(free_simulator({"a": frame} if kind == "nested" else frame), 3)
    envs.reset()
    replay = _graph(partial(envs.step, None), device)
    for time in range(1, 5):
        frame.fill_(time)
        stacks = replay()[0]
    assert (stacks["a"] if kind == "nested" else stacks)[-1, :, 0].tolist() == [2, 3, 4]


@check()
def a_captured_augmentation_keeps_a_draw_for_one_episode(device: str) -> None:
    env = free_simulator(noise(device, 4, 3, 8, 8))
    envs = AugmentObservation(env, Crop(4, seed=0), redraw="episode")
    envs.reset()
    replay, seen = _graph(partial(envs.step, None), device), []
    for ends in (True, False, True):
        env.result[2].fill_(ends)
        seen.append(replay()[0].clone())
    assert torch.equal(seen[0], seen[1])
    assert not torch.equal(seen[1], seen[2])


@check()
def a_graph_follows_n_step_or_the_change_raises(device: str) -> None:
    buffer = ReplayBuffer(4, 8, n_step=3, device=device, seed=0)
    for time in range(6):
        _add_step(buffer, time, torch.empty(4, 2, device=device))
    replay = _graph(partial(buffer.sample, 32), device)
    _is_refused(partial(setattr, buffer, "n_step", 1))
    assert replay()["steps"].max() == buffer.n_step


@check()
def a_graph_follows_a_load(device: str) -> None:
    replay = _graph(partial((envs := _stack(device)).step, None), device)
    vecprep.normalizer_of(other := _stack(device, 1000)).update(np.full((10**4, 5), 1000.0))
    with _temporary_file() as file:
        vecprep.save(other, file)
        vecprep.load(envs, file)
    assert replay()[0].max() < -5


@check()
def a_graph_follows_an_update_on_the_host(device: str) -> None:
    (normalizer := vecprep.Normalizer())(x := torch.randn(8, 3, device=device))
    replay = _graph(partial(normalizer.normalize, x), device)
    normalizer.update(np.full((10**4, 3), 50, np.float32))
    assert_close(replay(), normalizer.normalize(x))


@check("ValueNormalizer", "PopArt")
def a_graph_learns_the_scale_of_values(device: str, kind: str) -> None:
    scale = PopArt(4, 1).to(device) if kind == "PopArt" else vecprep.ValueNormalizer()
    twin, x = copy.deepcopy(scale), torch.randn(32, 1, device=device)
    replay = _graph(lambda: (scale.update(x), scale.normalize(x))[1], device)
    twin.update(x), twin.update(x)
    for _ in range(3):
        twin.update(x.mul_(3))
        assert_close(replay(), twin.normalize(x))


# Streams and threads


@check()
def a_read_sees_work_on_another_stream(device: str) -> None:
    with lagging_stream(device) as aside:
        (normalizer := vecprep.Normalizer())(x := torch.randn(8, 3, device=device))
        aside(partial(normalizer, x))
        assert normalizer.stats.count == 16


def _beside_an_actor(buffer: ReplayBuffer, like: Tensor, work: Callable[[], None]) -> None:
    """Do some work while another thread keeps adding to a buffer."""
    _add_step(buffer, 0, like)
    buffer.sample(1)

    def act() -> None:
        time = 0
        while not done.is_set():
            _add_step(buffer, time := time + 1, like)
            done.wait(1e-4)  # or the other thread would starve

    with ThreadPoolExecutor(1) as pool:
        done = Event()
        actor = pool.submit(act)
        try:
            work()
        finally:
            done.set()
        actor.result()


@check(interpreted=False)
def a_learner_on_its_own_stream_gets_whole_transitions(device: str) -> None:
    envs, width, batches = (8, 50, 20) if device == "cpu" else (256, 20000, 1000)
    buffer = ReplayBuffer(envs, 8, device=device)

    def learn() -> None:
        streams = torch.get_device_module(device)
        with streams.stream(streams.Stream()):
            torn = sum(not _is_whole(buffer.sample(8 * envs)) for _ in range(batches))
        assert not torn, f"{torn} of {batches} batches hold a torn transition"

    _beside_an_actor(buffer, torch.empty(envs, width, device=device), learn)


@check(interpreted=False)
def saves_from_another_thread_are_whole(device: str) -> None:
    buffer = ReplayBuffer(64, 50, device=device)

    def save() -> None:
        for _ in range(10):
            with _temporary_file() as file:
                vecprep.save(buffer, file)
                vecprep.load(twin := ReplayBuffer(64, 50), file)
            assert _is_whole(twin.sample(999))

    _beside_an_actor(buffer, torch.empty(64, 500, device=device), save)


@check(interpreted=False)
def a_host_env_that_reuses_its_array_fills_a_buffer(device: str) -> None:
    buffer, never = ReplayBuffer(4, 50, device=device), np.zeros(4, bool)
    obs, later = np.zeros((2, 4, 50000 if device == "cuda" else 5), np.float32)
    for time in range(40):
        if device == "cuda":
            torch.cuda._sleep(10**7)  # the host overwrites its arrays before the copy starts
        obs[:], later[:] = time, time + 1
        buffer.add(obs, obs[:, :1], obs[:, 0], later, never, never)
    assert _is_whole(buffer.sample(200))


@contextmanager
def _no_waiting(device: str) -> Iterator[None]:
    def refuse_reads(operation: Any, args: Any, kwargs: Any) -> Any:
        assert name_of(operation) not in ("_local_scalar_dense", "nonzero"), operation
        return operation(*args, **kwargs)

    with ExitStack() as stack:
        if device == "cpu":
            stack.enter_context(torch_operations(refuse_reads))
        else:
            torch.cuda.set_sync_debug_mode("error")
            stack.callback(torch.cuda.set_sync_debug_mode, "default")
        yield


@check()
def steps_never_wait(device: str) -> None:
    obs = {"camera": noise(device, 2, 3, 8, 8), "joints": torch.randn(2, 5, device=device)}
    replay, rollout = ReplayBuffer(2, 8, device=device), RolloutBuffer(2, 8, device=device)
    envs = FrameStack(RecordTransitions(free_simulator(obs, finals=True), replay), 2)
    envs = AugmentObservation(envs, Cutout(2, 4), keys=["camera"])
    envs = RecordTransitions(NormalizeReward(NormalizeObservation(envs)), rollout)
    step = partial(envs.step, torch.randn(2, ACTIONS, device=device))
    envs.reset(), step(), step(), replay.sample(4)
    with _no_waiting(device):
        step(), replay.sample(4)


@check()
def a_nan_reward_raises_from_a_later_step(device: str) -> None:
    buffer, like = ReplayBuffer(4, 50, device=device), torch.empty(4, 2, device=device)
    _add_step(buffer, 0, like)
    try:
        for time in range(1, 40 if device == "cpu" else 2000):
            _add_step(buffer, time, like, reward=torch.nan)
            buffer.sample(4)
            torch.get_device_module(device).synchronize()
    except ValueError as error:
        if "reward" in str(error):
            return
        raise
    raise AssertionError("steps were left out, and a loop of add and sample was never told")


# Compilers


def _compiled(call: Any, mode: str, device: str, **options: Any) -> Any:
    torch.compiler.reset()
    torch._dynamo.utils.counters.clear()
    how = {"backend": "aot_eager"} if device == "cpu" else {"mode": mode}
    return torch.compile(call, **how, **options)


@check("default", "reduce-overhead")
def a_compiled_policy_learns(device: str, mode: str) -> None:
    policy, data = _policy(device), 5 + torch.randn(8, 128, 20, device=device)
    fast = _compiled(policy, mode, device, fullgraph=True)
    for x in data:
        torch.compiler.cudagraph_mark_step_begin()
        fast(x).sum().backward()
        policy.zero_grad()
    stats = policy[0].normalizer.stats
    assert stats.count == 1024
    np.testing.assert_allclose(stats.mean, data.double().mean((0, 1)).cpu(), 1e-7)
    assert not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]


@check("Crop", "sample", interpreted=False)
def compiled_graphs_draw_anew(device: str, kind: str) -> None:
    crop, x = Crop(2, seed=0), torch.randn(16, 3, 16, 16, device=device)
    buffer = ReplayBuffer(16, 8, device=device, seed=0)
    for time in range(8):
        _add_step(buffer, time, x)
    calls = {"Crop": lambda: crop(x) * 2, "sample": lambda: buffer.sample(16)["obs"] * 2}
    fast = _compiled(calls[kind], "reduce-overhead", device)
    assert len({fast().cpu().numpy().tobytes() for _ in range(8)}) == 8


@check()
def new_batch_sizes_compile_nothing(device: str) -> None:
    from triton.compiler import CompiledKernel

    from vecprep._ops.triton import launch

    normalizer, scaler = vecprep.Normalizer(), vecprep.RewardNormalizer(4)
    prepare, randn = Compose(Crop(2), ToFloat()), partial(torch.randn, device=device)

    def step(count: int) -> None:
        normalizer(randn(count, 33)), prepare(randn(count, 3, 4, 4)), scaler.normalize(randn(count))

    step(5 if device == "cpu" else 500)
    with (
        mock.patch.object(CompiledKernel, "__init__", side_effect=AssertionError("it compiles")),
        mock.patch.object(launch, "_passes", side_effect=AssertionError("a trial runs again")),
    ):
        for count in (1, 16) if device == "cpu" else range(1, 400, 3):
            step(count)


# Devices and memory


@check("NCCL", "the default backends")
def sync_and_ddp(device: str, backend: str) -> None:
    name = "gloo" if device == "cpu" else "nccl" if backend == "NCCL" else None
    interfaces = {"NCCL_SOCKET_IFNAME": "lo", "GLOO_SOCKET_IFNAME": "lo"}
    with _temporary_file() as file, mock.patch.dict(os.environ, interfaces):
        torch.distributed.init_process_group(name, f"file://{file}", rank=0, world_size=1)
        try:
            policy, x = _policy(device), torch.randn(8, 20, device=device)
            torch.nn.parallel.DistributedDataParallel(policy)(x).sum().backward()
            vecprep.sync({"policy": policy, "envs": _stack(device)})
            assert policy[0].normalizer.stats.count == 8
        finally:
            torch.distributed.destroy_process_group()


@check(interpreted=False)
def a_module_moves_between_devices(device: str) -> None:
    module, x = Normalize(20).to(device), 5 + torch.randn(64, 20, device=device)
    with torch.autocast(device, torch.bfloat16):
        module(x)
    expected, on_cpu = module.eval()(x), Normalize(20).eval()
    with _temporary_file() as file:
        torch.save(module.state_dict(), file)
        on_cpu.load_state_dict(torch.load(file, map_location="cpu"))
    assert_close(on_cpu(x.cpu()), expected.cpu())
    assert_close(pickle.loads(pickle.dumps(module))(x), expected)
    assert_close(copy.deepcopy(module).cpu().to(device)(x), expected)
    assert_close(torch.jit.script(module)(x), expected)
    assert_close(torch.export.export(module, (x,)).module()(x), expected)


@check()
def a_buffer_past_four_gigabytes(device: str) -> None:
    envs, capacity, side, count = (2, 4, 2, 8) if device == "cpu" else (64, 1200, 84, 2048)
    buffer = PrioritizedReplayBuffer(envs, capacity, device=device, seed=0)
    like = torch.empty(envs, 9, side, side, dtype=torch.uint8, device=device)
    for time in range(capacity + 1 + capacity // 12):
        _add_step(buffer, time % 256, like)
    assert _is_whole(buffer.sample(count))


@check()
def a_buffer_too_large_for_the_device_is_refused(device: str) -> None:
    like = torch.empty(4, 9, 840, 840, dtype=torch.uint8, device=device)
    with suppress(MemoryError):
        _add_step(ReplayBuffer(4, 10**6, device=device), 0, like)
        raise AssertionError("25 TB were allocated")
