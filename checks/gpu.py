"""Check and time the fused kernels. With no GPU, they run tiny under Triton's interpreter."""

import argparse
import os
import subprocess
import sys
import time
import traceback

import torch

import vecprep
from benchmarks import report
from testing.gpu import agreement
from testing.gpu.case import Case, all_cases
from testing.gpu.example import ROOT, run_example
from testing.gpu.watching import count
from testing.timing import measure

PAGE = ROOT / "docs" / "gpu.md"


def cost_cells(launches: list[str], allocated: float | None) -> list[str]:
    return [str(len(launches)), report.times(allocated)]


def cost(case: Case) -> list[str]:
    """Return the launches and the memory of one call at full size, which any machine can count."""
    with vecprep.use_device_path():
        contest = case.build("cpu", False)
    return cost_cells(*count(contest.ours))


def speed(case: Case, device: str) -> list[str]:
    with agreement.no_fallback(device):
        contest = case.build(device, device == "cpu")
        calls = {"ours": contest.ours, "copy": contest.floor, **contest.peers}
        calls = {name: call for name, call in calls.items() if call}
        seconds = measure(calls, device, rounds=1 if device == "cpu" else 9)
    ours, copy = seconds.pop("ours"), seconds.pop("copy", None)
    peer = min(seconds, key=seconds.get, default=None)
    speed_up, over_copy = peer and seconds[peer] / ours, copy and ours / copy
    notes = [
        f"under {case.at_least:g}x" if case.at_least and speed_up < case.at_least else "",
        f"over {case.within:g}x a copy" if case.within and over_copy > case.within else "",
    ]
    cells = [report.duration(ours), peer or "", report.times(speed_up), report.times(over_copy)]
    return [*cells, " ".join(notes).strip()]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m checks.gpu", description=__doc__)
    parser.add_argument("--match", default="", help="only cases whose name holds this")
    parser.add_argument("--write", action="store_true", help="update docs/gpu.md")
    args, start = parser.parse_args(), time.perf_counter()
    if args.write and args.match:
        parser.error("--write replaces whole tables, so it cannot go with --match")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cpu":
        os.environ["TRITON_INTERPRET"] = "1"

    costs, speeds, failed = [], [], []
    for case in (case for case in all_cases() if args.match in case.name):
        print(f"{time.perf_counter() - start:4.0f} s  {case}", flush=True)
        try:
            agreement.check(case, device, tiny=device == "cpu")
            costs.append([case.name, *cost(case)])
            speeds.append([case.name, *speed(case, device)])
        except Exception:  # the other cases still say something
            traceback.print_exc()
            failed.append(case.name)
    try:
        print(f"The PPO example: {'left out' if args.match else run_example(device)}.\n")
    except subprocess.SubprocessError:
        failed.append("the PPO example")

    tables = {"cost": report.table(["call", "launches", "allocates, over its output"], costs)}
    if device == "cuda":
        head = ["call", "vecprep", "fastest peer", "speed-up", "over a copy", "note"]
        card = f"{torch.cuda.get_device_name()}, with torch {torch.__version__}."
        tables["speed"] = f"{card}\n\n{report.table(head, speeds)}"
    else:
        print("No GPU: the interpreter ran tiny sizes, and its times say nothing.\n")
    print(*tables.values(), sep="\n\n")
    if failed:
        sys.exit(f"These failed: {'; '.join(failed)}")
    if args.write:
        report.write(PAGE, tables)


if __name__ == "__main__":
    main()
