"""What a benchmark row is, and how it is timed."""

import gc
import statistics
import time
import tracemalloc
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import torch

Call = Callable[[], object]


@dataclass
class Contest:
    """The same work done by vecprep, by its peers, and by the floor."""

    ours: Call
    peers: Mapping[str, Call] = field(default_factory=dict)
    floor: Call | None = None
    """One read of the input and one write of the output, or another baseline that a row names."""


@dataclass(frozen=True)
class Row:
    """One line of the table. `build` runs only when the row is timed."""

    name: str
    build: Callable[[], Contest]
    threads: int = 1
    rounds: int = 15
    steps: int | None = None
    """The env steps in one call, for a row that is shown in steps a second."""


def _seconds_per_call(call: Call, repeats: int, device: str) -> float:
    if device == "cpu":
        start = time.perf_counter()
        for _ in range(repeats):
            call()
        return (time.perf_counter() - start) / repeats
    begin, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    torch.cuda.synchronize()
    begin.record()
    for _ in range(repeats):
        call()
    end.record()
    end.synchronize()
    return begin.elapsed_time(end) / 1000 / repeats


def measure(
    calls: Mapping[str, Call], device: str = "cpu", rounds: int = 9, slice_seconds: float = 0.02
) -> dict[str, float]:
    """Return each call's median seconds. They take turns, so a noisy moment hits them all."""
    repeats, turns = {}, {}
    for name, call in calls.items():
        call()  # compiles, and fills caches
        once = _seconds_per_call(call, 1, device)
        if once < slice_seconds / 10:
            once = _seconds_per_call(call, 5, device)
        repeats[name] = max(1, round(slice_seconds / once))
        turns[name] = rounds if once < 0.2 else max(3, rounds // 5)
    times: dict[str, list[float]] = {name: [] for name in calls}
    gc.collect()
    gc.disable()
    try:
        for turn in range(rounds):
            for name, call in calls.items():
                if turn < turns[name]:
                    times[name].append(_seconds_per_call(call, repeats[name], device))
    finally:
        gc.enable()
    return {name: statistics.median(seconds) for name, seconds in times.items()}


def peak_bytes(call: Call) -> int:
    """Return the most memory that a warmed-up call holds at once, NumPy's and Numba's included."""
    call()
    tracemalloc.start()
    try:
        call()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
