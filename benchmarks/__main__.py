"""Time every row beside its peers and its floor. Run it on an idle machine."""

import argparse
import importlib
import os

os.environ["OMP_NUM_THREADS"] = "1"  # before NumPy and torch read it
os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"

import torch

import vecprep
from benchmarks import report, startup
from testing.timing import Row, measure

ON_ANY_DEVICE = ("normalizers", "rewards", "augment", "replay", "rollouts", "wrappers")
SECTIONS = (*ON_ANY_DEVICE, "end_to_end", "rllib")
ONLY_PRINTED = ("suite", "newest")  # they are meant for the newest Gymnasium


def run(row: Row, device: str) -> report.Result:
    vecprep.set_num_threads(row.threads)
    torch.set_num_threads(row.threads)
    contest = row.build()
    calls = {"": contest.ours, **contest.peers}
    if contest.floor:
        calls[" "] = contest.floor
    seconds = measure(calls, device, rounds=row.rounds)
    return report.Result(row, seconds.pop(""), seconds.pop(" ", None), seconds)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "sections", nargs="*", help=f"of {', '.join(SECTIONS)}, suite, newest, memory, startup"
    )
    parser.add_argument("--device", default="cpu", help="cpu, or cuda to time with CUDA events")
    parser.add_argument("--match", default="", help="only rows whose name holds this")
    parser.add_argument("--write", action="store_true", help="update docs/performance.md")
    args = parser.parse_args()
    known = (*SECTIONS, "memory", "startup") if args.device == "cpu" else ON_ANY_DEVICE
    if unknown := set(args.sections) - {*known, *ONLY_PRINTED}:
        parser.error(f"no section {', '.join(unknown)} for {args.device}; there are {known}")
    if args.device != "cpu" and not torch.cuda.is_available():
        parser.error(f"--device {args.device} needs a GPU, and torch finds none")
    if args.write and args.match:
        parser.error("--write replaces whole tables, so it cannot go with --match")

    suffix = "" if args.device == "cpu" else "-cuda"
    machine = report.machine(args.device)
    tables = {} if args.sections in (["newest"], ["suite"]) else {f"machine{suffix}": machine}
    print(machine)
    for section in args.sections or known:
        print(f"\n{section}")
        if section == "memory":
            vecprep.set_num_threads(1)
            names = ("normalizers", "augment", "replay")
            modules = [importlib.import_module(f"benchmarks.{name}") for name in names]
            ratios = {name: ratio for m in modules for name, ratio in m.memory().items()}
            tables[section] = report.figures("peak memory of", "ratio", ratios)
        elif section == "startup":
            tables[section] = report.figures("import and first step", "seconds", startup.seconds())
        else:
            results = []
            for row in importlib.import_module(f"benchmarks.{section}").rows(args.device):
                if args.match in row.name:
                    results.append(run(row, args.device))
                    print(report.line(results[-1]), flush=True)
            if section not in ONLY_PRINTED:
                tables[section + suffix] = report.timings(results, report.PAGE.read_text())
            continue
        print(tables[section])
    if args.write:
        report.write(report.PAGE, tables)
        report.draw(report.PAGE.read_text())


main()
