"""Train the Procgen examples on starpilot over several seeds, and write docs/learning.md's results.

    python -m benchmarks.learning            # train what is missing, then report
    python -m benchmarks.learning --report   # only redraw, from the data in the repository

Finished runs are kept and interrupted ones start again, so the command can simply be repeated.
"""

import argparse
import csv
import json
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

ROOT = Path(__file__).resolve().parents[1]
DATA = ROOT / "benchmarks" / "learning.json"
PAGE = ROOT / "docs" / "learning.md"
PLOT = ROOT / "docs" / "images" / "learning.png"

BASELINE = "PPO as shipped"
VARIANTS = {
    BASELINE: ["procgen_ppo.py"],
    "PPG": ["procgen_ppg.py"],
    "PPO without reward scaling": ["procgen_ppo.py", "--no-scale-rewards"],
    "PPO with the adaptive discount": ["procgen_ppo.py", "--adaptive-discount"],
    "PPO with augmentation": ["procgen_ppo.py", "--augmentation", "crop"],
}
PUBLISHED = {0: 2.00, 250_000: 3.20, 500_000: 4.76}
"""OpenAI's PPO on easy starpilot (Cobbe et al. 2020), by env steps."""
ROLLOUTS_PER_POINT = 12


def run_folder(runs: Path, variant: str, seed: int) -> Path:
    return runs / f"{variant.lower().replace(' ', '-')}-{seed}"


def train(runs: Path, variant: str, seed: int, flags: list[str]) -> None:
    folder = run_folder(runs, variant, seed)
    if (folder / "scores.json").exists():
        return
    script, *switches = VARIANTS[variant]
    command = [sys.executable, ROOT / "examples" / script, *switches, *flags]
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "output.txt").open("w") as output:
        subprocess.run(
            [*command, "--seed", str(seed), "--out", folder],
            env={**os.environ, "OMP_NUM_THREADS": "1"},
            stdout=output,
            stderr=subprocess.STDOUT,
        ).check_returncode()
    print(f"finished {folder}", flush=True)


def summarise(folder: Path) -> dict:
    """Reduce a run to its scores and the mean raw return of the episodes in each stretch."""
    with (folder / "progress.csv").open() as file:
        rows = list(csv.DictReader(file))
    steps, episodes, returns = (
        np.array([float(row[name] or 0) for row in rows]) for name in ("step", "episodes", "return")
    )
    stretches = np.array_split(np.arange(len(rows)), max(len(rows) // ROLLOUTS_PER_POINT, 1))
    scores = json.loads((folder / "scores.json").read_text())
    return {
        "total_steps": scores["step"],
        "training": round(scores["training"]["mean"], 3),
        "unseen": round(scores["unseen"]["mean"], 3),
        "final_gamma": round(float(rows[-1]["gamma"]), 5),
        "steps": [round(steps[part].mean()) for part in stretches],
        "returns": [
            round(np.average(returns[part], weights=episodes[part]), 3) for part in stretches
        ],
    }


def table(results: dict[str, list[dict]]) -> str:
    lines = [
        "| run | seeds | end of training | training levels | unseen levels | unseen, by seed |",
        "|---|---|---|---|---|---|",
    ]
    for variant, runs in results.items():
        scores = [[run["returns"][-1], run["training"], run["unseen"]] for run in runs]
        cells = [
            f"{column.mean():.2f}" + (f" ± {column.std(ddof=1):.2f}" if len(runs) > 1 else "")
            for column in np.transpose(scores)
        ]
        each = ", ".join(f"{run['unseen']:.2f}" for run in runs)
        lines.append(f"| {variant} | {len(runs)} | {' | '.join(cells)} | {each} |")
    return "\n".join(lines)


def plot(results: dict[str, list[dict]], path: Path) -> None:
    """Draw each variant beside the baseline: the mean over seeds, and the lowest to the highest."""
    others = [variant for variant in VARIANTS if variant != BASELINE]
    figure = Figure(figsize=(9, 6), layout="constrained")
    panels = figure.subplots(2, (len(others) + 1) // 2, sharex=True, sharey=True)
    for axes, other in zip(panels.flat, others, strict=False):
        for variant, colour in ((BASELINE, "tab:blue"), (other, "tab:orange")):
            if variant in results:
                steps = np.array(results[variant][0]["steps"]) / 1000
                curves = np.array([run["returns"] for run in results[variant]])
                axes.plot(steps, curves.mean(0), color=colour, label=variant)
                axes.fill_between(
                    steps, curves.min(0), curves.max(0), color=colour, alpha=0.2, lw=0
                )
        points = np.array(list(PUBLISHED)) / 1000, list(PUBLISHED.values())
        axes.plot(*points, "kD", label="published PPO (IMPALA network)")
        axes.legend(loc="lower right", frameon=False)
        axes.grid(alpha=0.3)
    figure.supxlabel("thousands of env steps")
    figure.supylabel("raw return on starpilot's training levels")
    path.parent.mkdir(exist_ok=True)
    figure.savefig(path, dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--report", action="store_true", help="train nothing")
    parser.add_argument("--runs", type=Path, default=ROOT / "runs" / "learning")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--jobs", type=int, default=2, help="runs at once, on one thread each")
    parser.add_argument("--total-steps", default="500000")
    arguments = parser.parse_args()

    if not arguments.report:
        flags = ["--total-steps", arguments.total_steps]
        seeds = range(arguments.seeds)
        with ThreadPoolExecutor(arguments.jobs) as pool:
            jobs = [
                pool.submit(train, arguments.runs, v, s, flags) for v in VARIANTS for s in seeds
            ]
        for job in jobs:
            job.result()
        results = {
            v: [summarise(run_folder(arguments.runs, v, s)) for s in seeds] for v in VARIANTS
        }
        DATA.write_text(json.dumps(results) + "\n")

    results = json.loads(DATA.read_text())
    plot(results, PLOT)
    marked = r"(?<=<!-- results -->\n).*(?=\n<!-- end of results -->)"
    PAGE.write_text(re.sub(marked, table(results), PAGE.read_text("utf-8"), flags=re.S), "utf-8")
    print(table(results))


if __name__ == "__main__":
    main()
