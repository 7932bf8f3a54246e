"""Jobs in other processes, so that a crash, a hang or a broken CUDA context costs one job."""

import multiprocessing
import time
import traceback
from collections.abc import Callable, Iterator, Mapping
from multiprocessing.connection import Connection, wait
from typing import Any, NamedTuple


class Outcome(NamedTuple):
    name: str
    result: Any
    error: str | None


def _serve(connection: Connection) -> None:
    while True:
        job = connection.recv()
        try:
            connection.send((job(), None))
        except Exception:
            connection.send((None, traceback.format_exc()))


def run_jobs(
    jobs: Mapping[str, Callable[[], Any]], workers: int, seconds: float
) -> Iterator[Outcome]:
    """Start jobs in order, and yield each as it ends. A worker whose job fails is replaced."""
    context, waiting = multiprocessing.get_context("spawn"), list(jobs)
    processes: dict[Connection, Any] = {}
    running: dict[Connection, tuple[str, float]] = {}

    def free_worker() -> Connection:
        if idle := processes.keys() - running.keys():
            return idle.pop()
        ours, theirs = context.Pipe()
        (process := context.Process(target=_serve, args=(theirs,))).start()
        theirs.close()  # or a worker's death would not end the pipe
        processes[ours] = process
        return ours

    def stop(worker: Connection) -> int:
        (process := processes.pop(worker)).kill()
        process.join()
        worker.close()
        return process.exitcode

    try:
        while waiting or running:
            while waiting and len(running) < workers:
                (worker := free_worker()).send(jobs[name := waiting.pop(0)])
                running[worker] = name, time.monotonic() + seconds
            oldest = next(iter(running))
            ready = wait(list(running), running[oldest][1] - time.monotonic())
            name, _ = running.pop(worker := ready[0] if ready else oldest)
            try:
                result, error = worker.recv() if ready else (None, f"no end after {seconds:g} s")
            except (EOFError, OSError):
                result, error = None, f"its process died, with exit code {stop(worker)}"
            if error and worker in processes:
                stop(worker)
            yield Outcome(name, result, error)
    finally:
        for worker in list(processes):
            stop(worker)
