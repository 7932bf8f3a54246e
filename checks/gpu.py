"""Check and time the fused kernels. With no GPU, they run tiny under Triton's interpreter.

All cases are first compiled and checked, several at once. They are then timed one at a time.
Each prints as it ends, so a run that is cut short still tells something.
"""

import argparse
import gc
import os
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

import vecprep
from benchmarks import report
from testing.gpu import agreement
from testing.gpu.behaviour import CHECKS
from testing.gpu.case import Case, Race, all_cases
from testing.gpu.example import ROOT, run_example
from testing.gpu.races import RACES
from testing.gpu.speed import FLOOR, OURS, Seconds, time_race, warm_up
from testing.gpu.watching import count
from testing.gpu.workers import run_jobs

PAGE = ROOT / "docs" / "gpu.md"
EXAMPLE = "the PPO example"
COST_HEAD = ["call", "launches", "allocates, over its output"]
SPEED_HEAD = ["call", "eager", "fastest peer", "speed-up"]
SPEED_HEAD += ["in a graph", "fastest peer", "speed-up", "over a copy", "note"]

_JOB_SECONDS = 900
_MOST_WORKERS, _BYTES_PER_WORKER = 16, 6 << 30  # the largest check takes 5 GB


def races() -> dict[str, Race]:
    """Return all that is timed: what users call, and then each kernel's cases."""
    return {race.name: race for race in (*RACES, *all_cases())}


def cost_cells(launches: list[str], allocated: float | None) -> list[str]:
    return [str(len(launches)), report.times(allocated)]


def cost(case: Case) -> list[str]:
    """Return the launches and the memory of one call at full size, which any machine can count."""
    with vecprep.use_device_path():
        contest = case.build("cpu", False)
    return cost_cells(*count(contest.ours))


def check(name: str, device: str) -> list[str] | None:
    """Run a check, or compile a race. Compare a case with the host, and return its cost."""
    if name in CHECKS:
        return CHECKS[name](device)
    warm_up(race := races()[name], device)
    if not isinstance(race, Case):
        return None
    agreement.check(race, device, tiny=device == "cpu")
    return cost(race)


def timings(name: str, device: str) -> tuple[Seconds, Seconds]:
    return time_race(races()[name], device)


def _then_free_memory(job: Callable[[str, str], Any], name: str, device: str) -> Any:
    result = job(name, device)
    gc.collect()
    torch.cuda.empty_cache()
    return result


def _beside_fastest(seconds: Seconds) -> tuple[list[str], float | None]:
    """Return the cells for vecprep's time, the fastest peer and the speed-up, and that number."""
    peer = min(seconds.keys() - {OURS, FLOOR}, key=seconds.__getitem__, default=None)
    speed_up = seconds[peer] / seconds[OURS] if peer else None
    ours = report.duration(seconds[OURS]) if seconds else ""
    return [ours, peer or "", report.times(speed_up)], speed_up


def speed_cells(race: Race, eager: Seconds, in_graph: Seconds) -> list[str]:
    cells, speed_up = _beside_fastest(eager)
    over_copy = in_graph[OURS] / in_graph[FLOOR] if FLOOR in in_graph else None
    notes = []
    if race.at_least and speed_up and speed_up < race.at_least:
        notes.append(f"under {race.at_least:g}x")
    if race.within and over_copy and over_copy > race.within:
        notes.append(f"over {race.within:g}x a copy")
    return [*cells, *_beside_fastest(in_graph)[0], report.times(over_copy), ", ".join(notes)]


def _all_times(eager: Seconds, in_graph: Seconds) -> str:
    graphed = {name: f" ({report.duration(s)} in a graph)" for name, s in in_graph.items()}
    return "; ".join(f"{n} {report.duration(s)}{graphed.get(n, '')}" for n, s in eager.items())


def _default_workers(device: str) -> int:
    cores = min(len(os.sched_getaffinity(0)), _MOST_WORKERS)
    if device == "cpu":
        return cores
    return max(min(cores, torch.cuda.get_device_properties(0).total_memory // _BYTES_PER_WORKER), 1)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m checks.gpu", description=__doc__)
    parser.add_argument("--match", nargs="+", help="only cases whose name holds one of these")
    parser.add_argument("--jobs", type=int, help="how many cases compile at once")
    parser.add_argument("--write", action="store_true", help="update docs/gpu.md")
    args, start, timed = parser.parse_args(), time.perf_counter(), races()
    if args.write and args.match:
        parser.error("--write replaces whole tables, so it cannot go with --match")
    if args.jobs is not None and args.jobs < 1:
        parser.error("--jobs must be at least 1")
    names = [n for n in (*timed, *CHECKS, EXAMPLE) if any(word in n for word in args.match or [""])]
    if not names:
        parser.error(f"no case has {' or '.join(map(repr, args.match))} in its name")
    device, failed = "cuda" if torch.cuda.is_available() else "cpu", []
    os.environ["TRITON_INTERPRET"] = str(int(device == "cpu"))
    for threads in ("OMP_NUM_THREADS", "TORCHINDUCTOR_COMPILE_THREADS"):
        os.environ.setdefault(threads, "1")  # the workers fill the cores
    card = torch.cuda.get_device_name() if device == "cuda" else "No GPU"
    print(card := f"{card}, with torch {torch.__version__}.", flush=True)

    def run(jobs: dict[str, Any], workers: int, show: Any) -> Iterator[tuple[str, Any]]:
        for name, result, error in run_jobs(jobs, workers, _JOB_SECONDS):
            verdict = f"FAILED\n{error}" if error else show(result)
            print(f"{time.perf_counter() - start:4.0f} s  {name}: {verdict}", flush=True)
            if error:
                failed.append(name)
            else:
                yield name, result

    jobs = {n: partial(_then_free_memory, check, n, device) for n in names if n != EXAMPLE}
    checked = dict(run(jobs, args.jobs or _default_workers(device), lambda _: "passed"))
    jobs = {n: partial(_then_free_memory, timings, n, device) for n in timed if n in checked}
    seconds = dict(run(jobs, 1, lambda result: _all_times(*result)))
    dict(run({EXAMPLE: partial(run_example, device)} if EXAMPLE in names else {}, 1, str))

    costs = [[name, *checked[name]] for name in timed if checked.get(name)]
    speeds = [[name, *speed_cells(timed[name], *result)] for name, result in seconds.items()]
    tables = {
        "cost": report.table(COST_HEAD, costs),
        "speed": f"{card}\n\n{report.table(SPEED_HEAD, speeds)}",
    }
    if device == "cpu":
        del tables["speed"]
        print("\nThe interpreter ran tiny sizes, and its times say nothing.")
    print("", *tables.values(), sep="\n\n")
    if failed:
        sys.exit(f"These failed: {'; '.join(failed)}")
    if args.write:  # the page shows only the costs that it already names
        named = [row for row in costs if f"| {row[0]} |" in PAGE.read_text()]
        report.write(PAGE, tables | {"cost": report.table(COST_HEAD, named)})


if __name__ == "__main__":
    main()
