"""Train the examples over several seeds, and write the results and plots of docs/learning.md.

    python -m benchmarks.learning            # train what is missing, then report
    python -m benchmarks.learning --collect  # train nothing; report the runs that have finished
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
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

ROOT = Path(__file__).resolve().parents[1]
DATA = ROOT / "benchmarks" / "learning.json"
PAGE = ROOT / "docs" / "learning.md"
IMAGES = ROOT / "docs" / "images"
POINTS = 40  # of a curve

CLEANRL = {"Hopper": (2383, 272), "HalfCheetah": (1443, 46), "Walker2d": (2288, 572)}
"""The published mean and standard deviation of `ppo_continuous_action` on the v4 tasks."""
MUJOCO = "examples/mujoco_ppo.py"
FEW_LEVELS = "--num-levels 10 --total-steps 400000"
PROCGEN = f"examples/procgen_ppo.py {FEW_LEVELS}"
PPG = f"examples/procgen_ppg.py {FEW_LEVELS} --no-adaptive-discount --augmentation none"


class Variant(NamedTuple):
    label: str
    colour: str
    command: str


VARIANTS = {
    "both": Variant("both normalisers", "tab:blue", MUJOCO),
    "observations": Variant("observations alone", "tab:green", f"{MUJOCO} --no-normalize-rewards"),
    "rewards": Variant("rewards alone", "tab:purple", f"{MUJOCO} --no-normalize-observations"),
    "neither": Variant(
        "neither", "tab:orange", f"{MUJOCO} --no-normalize-observations --no-normalize-rewards"
    ),
    "gymnasium": Variant("Gymnasium's wrappers", "tab:gray", "benchmarks/gymnasium_ppo.py"),
    "none": Variant("PPO", "tab:orange", PROCGEN),
    "crop": Variant("with random crops", "tab:blue", f"{PROCGEN} --augmentation crop"),
    "unscaled": Variant("without reward scaling", "tab:green", f"{PROCGEN} --no-scale-rewards"),
    "discount": Variant(
        "with the adaptive discount", "tab:purple", f"{PROCGEN} --adaptive-discount"
    ),
    "ppg": Variant("PPG", "tab:gray", PPG),
}
STUDIES = {
    "Hopper": ("both", "observations", "rewards", "neither", "gymnasium"),
    "HalfCheetah": ("both", "neither"),
    "Walker2d": ("both", "neither"),
    "starpilot": ("none", "crop", "unscaled", "discount", "ppg"),
}

Results = dict[str, dict[str, list[dict]]]
"""By task and variant, a summary for each seed."""


def train(folder: Path, task: str, variant: str, seed: int) -> None:
    if (folder / "scores.json").exists():
        return
    name = ["--env", f"{task}-v4"] if task in CLEANRL else ["--game", task]
    command = [*VARIANTS[variant].command.split(), *name, "--seed", str(seed), "--out", folder]
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "output.txt").open("w") as output:
        subprocess.run(
            [sys.executable, *command],
            cwd=ROOT,
            env={**os.environ, "OMP_NUM_THREADS": "1", "PYTHONPATH": f".{os.pathsep}examples"},
            stdout=output,
            stderr=subprocess.STDOUT,
            check=True,
        )
    print(f"finished {folder}", flush=True)


def summarise(folder: Path) -> dict:
    """Reduce a run to its scores, and some points of the curve that its progress bar showed."""
    scores = json.loads((folder / "scores.json").read_text())
    if "curve" in scores:
        curve, kept = scores["curve"], {"frozen": scores["return"]}
    else:
        with (folder / "progress.csv").open() as file:
            rows = [row for row in csv.DictReader(file) if row["recent_return"]]
        curve = {row["step"]: row["recent_return"] for row in rows}
        kept = {levels: scores[levels]["mean"] for levels in ("training", "unseen")}
    steps, returns = np.array(list(curve.items()), float).T
    points = np.linspace(0, steps[-1], POINTS + 1)[1:]
    return {
        **{name: round(score, 2) for name, score in kept.items()},
        "total_steps": int(steps[-1]),
        "returns": np.interp(points, steps, returns).round(2).tolist(),
    }


def _spread(values: list[float], digits: int) -> str:
    deviation = f" ± {np.std(values, ddof=1):.{digits}f}" if len(values) > 1 else ""
    return f"{np.mean(values):.{digits}f}{deviation}"


def _markdown(header: str, rows: list[list[str]]) -> str:
    lines = [header.split(", "), ["---"] * len(header.split(", ")), *rows]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def tables(results: Results) -> dict[str, str]:
    mujoco, procgen = [], []
    for task, (mean, deviation) in CLEANRL.items():
        for variant, runs in results[task].items():
            ends = [run["returns"][-1] for run in runs]
            cells = _spread(ends, 0), ", ".join(f"{end:.0f}" for end in ends)
            frozen = _spread([run["frozen"] for run in runs], 0)
            mujoco.append([task, VARIANTS[variant].label, *cells, frozen])
        mujoco.append([task, "*CleanRL, published*", f"*{mean} ± {deviation}*", "", ""])
    for variant, runs in results["starpilot"].items():
        seen, unseen = (np.array([run[name] for run in runs]) for name in ("training", "unseen"))
        cells = [_spread(scores, 2) for scores in (seen, unseen, seen - unseen)]
        procgen.append([VARIANTS[variant].label, *cells])
    return {
        "mujoco": _markdown("task, run, end of training, by seed, frozen policy", mujoco),
        "procgen": _markdown("run, training levels, unseen levels, gap", procgen),
    }


def _draw(axes: Axes, title: str, variants: dict[str, list[dict]]) -> None:
    """Draw the mean over seeds, in a band from the lowest to the highest."""
    for variant, runs in variants.items():
        (label, colour, _), curves = VARIANTS[variant], np.array([run["returns"] for run in runs])
        steps = np.linspace(0, runs[0]["total_steps"] / 1e6, POINTS + 1)[1:]
        axes.plot(steps, curves.mean(0), color=colour, label=label)
        axes.fill_between(steps, curves.min(0), curves.max(0), color=colour, alpha=0.15, lw=0)
    axes.set(title=title, xlabel="million env steps", xlim=(0, None))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.3)


def plot(results: Results, folder: Path) -> None:
    figure = Figure(figsize=(10, 3.3), layout="constrained")
    for axes, task in zip(figure.subplots(1, 3), CLEANRL, strict=True):
        _draw(axes, task, {v: x for v, x in results[task].items() if v in ("both", "neither")})
        axes.axhline(CLEANRL[task][0], color="black", ls=":", label="CleanRL's published return")
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=3)
    figure.supylabel("raw return")
    figure.savefig(folder / "learning.png", dpi=90)

    figure = Figure(figsize=(10, 3.6), layout="constrained")
    titles = {"Hopper": "Hopper", "starpilot": "starpilot, on its 10 training levels"}
    for axes, (task, title) in zip(figure.subplots(1, 2), titles.items(), strict=True):
        _draw(axes, title, results[task])
        if results[task]:
            axes.legend(loc="upper left", frameon=False, fontsize="small")
    figure.supylabel("raw return")
    figure.savefig(folder / "learning_parts.png", dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--report", action="store_true", help="read no runs either")
    parser.add_argument("--collect", action="store_true", help="train nothing")
    parser.add_argument("--runs", type=Path, default=ROOT / "runs" / "learning")
    parser.add_argument("--seeds", type=int, default=3, help="of each MuJoCo run")
    parser.add_argument("--jobs", type=int, default=2, help="runs at once, on one thread each")
    arguments = parser.parse_args()

    runs = {
        arguments.runs.resolve() / f"{task}-{variant}-{seed}": (task, variant, seed)
        for task, variants in STUDIES.items()
        for variant in variants
        for seed in range(arguments.seeds if task in CLEANRL else 1)
    }
    if not (arguments.report or arguments.collect):
        with ThreadPoolExecutor(arguments.jobs) as pool:
            for job in [pool.submit(train, folder, *run) for folder, run in runs.items()]:
                job.result()
    if not arguments.report:
        results: Results = {task: {} for task in STUDIES}
        for folder, (task, variant, _) in runs.items():
            if (folder / "scores.json").exists():
                results[task].setdefault(variant, []).append(summarise(folder))
        if not any(results.values()):
            parser.error(f"{arguments.runs} holds no finished run")
        DATA.write_text(json.dumps(results) + "\n")

    results, page = json.loads(DATA.read_text()), PAGE.read_text("utf-8")
    plot(results, IMAGES)
    for name, table in tables(results).items():
        marked = rf"(?<=<!-- {name} -->\n).*(?=\n<!-- end of {name} -->)"
        page = re.sub(marked, table, page, flags=re.DOTALL)
        print(table, end="\n\n")
    PAGE.write_text(page, "utf-8")


if __name__ == "__main__":
    main()
