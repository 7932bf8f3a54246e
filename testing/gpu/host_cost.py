"""The host's share of a GPU call, which is all that a small batch costs.

CPU tensors go down the fused path with the kernels left out. `python -m benchmarks.host` times
the same calls.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch

import vecprep
from testing.free_env import FreeEnv, free_simulator
from testing.gpu.agreement import no_fallback
from testing.gpu.interpreter import checked_accesses
from testing.gpu.watching import interpreter_replaced, is_launch, name_of, torch_operations
from testing.timing import Call
from vecprep.augment import Crop
from vecprep.nn import Normalize, PopArt
from vecprep.replay import ReplayBuffer, RolloutBuffer
from vecprep.wrappers import FrameStack, NormalizeObservation, NormalizeReward, RecordTransitions

ENVS, FEATURES = 8, 12
_PACKAGE = str(Path(vecprep.__file__).parent)


class Budget(NamedTuple):
    """A call that a training loop repeats, and the most that it may cost."""

    build: Callable[[], Call]
    python_calls: int
    launches: int


def warmed(build: Callable[[], Call]) -> Call:
    """Make a call and run it under Triton's interpreter, until it has bound its steps."""
    with no_fallback("cpu"), checked_accesses():
        call = build()
        for _ in range(3):
            call()
    return call


@contextmanager
def kernels_left_out(run: Callable[..., None] = lambda *args, **options: None) -> Iterator[None]:
    with no_fallback("cpu"), interpreter_replaced(run):
        yield


def python_calls(call: Call) -> list[str]:
    """Name each of vecprep's own functions that a warm call enters."""
    entered = []

    def note(frame: Any, event: str, _: Any) -> None:
        if event == "call" and frame.f_code.co_filename.startswith(_PACKAGE):
            entered.append(frame.f_code.co_qualname)

    with kernels_left_out():
        sys.setprofile(note)
        try:
            call()
        finally:
            sys.setprofile(None)
    return entered


def launches(call: Call) -> list[str]:
    """Name each kernel and torch operation of a warm call."""
    launched = []

    def note(operation: Any, args: Any, kwargs: Any) -> Any:
        launched.extend([name_of(operation)] * is_launch(operation))
        return operation(*args, **kwargs)

    with (
        kernels_left_out(lambda kernel, *args, **options: launched.append(kernel.fn.__name__)),
        torch_operations(note),
    ):
        call()
    return launched


def observations(nested: bool = False) -> Any:
    x = torch.randn(ENVS, FEATURES, generator=torch.Generator().manual_seed(0))
    return {"actor": x[:, :5].clone(), "critic": x} if nested else x


def simulator(nested: bool = False, finals: bool = False) -> FreeEnv:
    return free_simulator(observations(nested), finals)


def _stepping(envs: Any) -> Call:
    envs.reset()
    return partial(envs.step, observations())


def module(learns: bool) -> Call:
    (layer := Normalize(FEATURES))(x := observations())
    return partial(layer.train(learns), x)


def normalizing(**options: bool) -> Call:
    return _stepping(NormalizeReward(NormalizeObservation(simulator(**options))))


def values(make: Callable[[], Any]) -> Call:
    scale, targets = make(), observations()[0]
    return lambda: (scale.update(targets), scale.normalize(targets))


def stacking(**options: bool) -> Call:
    return _stepping(FrameStack(simulator(**options), 3))


def cropping() -> Call:
    return partial(Crop(2), torch.zeros(ENVS, 3, 8, 8, dtype=torch.uint8))


def rollout(steps: int = 99, **options: bool) -> Call:
    buffer = RolloutBuffer(ENVS, steps, device="cpu")
    return _stepping(RecordTransitions(simulator(**options), buffer))


def replay(**options: bool) -> Call:
    return _stepping(RecordTransitions(simulator(**options), ReplayBuffer(ENVS, 99, device="cpu")))


def sampling(**options: bool) -> Call:
    buffer = ReplayBuffer(ENVS, 99, n_step=3, device="cpu")
    step = _stepping(RecordTransitions(simulator(**options), buffer))
    step(), step()
    return partial(buffer.sample, 16)


BUDGETS = {
    "nn.Normalize, learning": Budget(partial(module, learns=True), 20, 2),
    "nn.Normalize, frozen": Budget(partial(module, learns=False), 15, 1),
    "both normalising wrappers": Budget(normalizing, 30, 3),
    "the same, with final observations": Budget(partial(normalizing, finals=True), 50, 3),
    "the same, with two entries": Budget(partial(normalizing, nested=True), 45, 3),
    "ValueNormalizer, update and use": Budget(partial(values, vecprep.ValueNormalizer), 30, 3),
    "PopArt, update and use": Budget(partial(values, partial(PopArt, 4)), 30, 3),
    "FrameStack": Budget(stacking, 30, 1),
    "FrameStack, two entries": Budget(partial(stacking, nested=True), 30, 1),
    "Crop": Budget(cropping, 20, 2),
    "RecordTransitions, a rollout": Budget(rollout, 45, 2),
    "RecordTransitions, a rollout, two entries": Budget(partial(rollout, nested=True), 45, 2),
    "RecordTransitions, replay": Budget(replay, 45, 4),
    "RecordTransitions, replay, two entries": Budget(partial(replay, nested=True), 45, 4),
    "ReplayBuffer.sample": Budget(sampling, 25, 2),
    "ReplayBuffer.sample, two entries": Budget(partial(sampling, nested=True), 25, 2),
}
