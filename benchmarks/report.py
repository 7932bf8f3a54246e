"""Turning timings into the tables and the chart of docs/performance.md."""

import os
import platform
import re
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

import torch

from testing.timing import Row

PAGE = Path(__file__).parents[1] / "docs" / "performance.md"
CHART = PAGE.parent / "images" / "speed.png"
PACKAGES = (
    *("numpy", "numba", "torch", "gymnasium", "stable-baselines3", "torchrl", "rsl-rl-lib"),
    *("kornia", "albumentations", "rlox", "cpprb", "ray", "envpool"),
)
CHARTED = (
    "observations, 8 x 17",
    "observations, 64 x 376",
    "observations, 4096 x 235",
    "observations, 64 frames",
    "rewards, 8 envs",
    "rewards, 4096 envs",
    "nn.Normalize, 64 x 376",
    "Crop, 64 frames, wrapper step",
    "Crop, 64 frames",
    "Cutout, 64 frames",
    "ColorJitter, 64 frames",
    "RandomConv, 64 frames",
    "gae, 256 x 64",
    "replay: sample 256 x 17 float32, 3-step, tensors",
    "replay: sample 256 x 64 x 64 x 3 uint8, 3-step, tensors",
)


@dataclass
class Result:
    """The seconds of one row's calls."""

    row: Row
    ours: float
    floor: float | None
    peers: dict[str, float]


def duration(seconds: float, steps: int | None = None) -> str:
    if steps:
        return f"{round(steps / seconds, -2):,.0f} steps/s"
    value, unit = next((seconds / u, n) for u, n in _UNITS if seconds >= u or n == "µs")
    return f"{value:.{0 if value >= 100 else 1 if value >= 10 else 2}f} {unit}"


_UNITS = ((1, "s"), (1e-3, "ms"), (1e-6, "µs"))


def times(ratio: float | None) -> str:
    return "" if ratio is None else f"{ratio:.{0 if ratio >= 20 else 1 if ratio >= 2 else 2}f}x"


def line(result: Result) -> str:
    """Return a row of the table."""
    row, peer = result.row, min(result.peers, key=result.peers.get, default=None)
    speed_up = result.peers[peer] / result.ours if peer else None
    over_floor = result.ours / result.floor if result.floor else None
    cells = [
        row.name,
        duration(result.ours, row.steps),
        f"{peer}, {duration(result.peers[peer], row.steps)}" if peer else "",
        times(speed_up),
        times(over_floor),
    ]
    return f"| {' | '.join(cells)} |"


def table(head: list[str], rows: list[list[str]]) -> str:
    lines = [head, ["---", *["--:"] * (len(head) - 1)], *rows]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def timings(results: list[Result], page: str) -> str:
    """Return the rows that the page already names, and every one in which a peer is ahead."""
    kept = [
        result
        for result in results
        if f"| {result.row.name} |" in page or any(s < result.ours for s in result.peers.values())
    ]
    head = "| work | vecprep | fastest peer | speed-up | over floor |"
    return "\n".join([head, "|---|--:|---|--:|--:|", *map(line, kept)])


def figures(subject: str, unit: str, values: dict[str, float]) -> str:
    rows = [f"| {name} | {value:.2f} |" for name, value in values.items()]
    return "\n".join([f"| {subject} | {unit} |", "|---|--:|", *rows])


def machine(device: str) -> str:
    cpuinfo = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
    hardware = f"{model[1] if model else platform.processor()}, {os.cpu_count()} cores"
    hardware += f", {torch.backends.cpu.get_cpu_capability()}"
    if device != "cpu":
        hardware = f"{torch.cuda.get_device_name(device)}, beside {hardware}"
    versions = ", ".join(f"{name} {version(name)}" for name in PACKAGES)
    return f"{hardware}; Python {platform.python_version()}, {versions}."


def write(page: Path, tables: dict[str, str]) -> None:
    """Replace each table between its two markers, or add it at the end."""
    text = page.read_text()
    for name, body in tables.items():
        start, end = f"<!-- {name} -->\n", f"\n<!-- end of {name} -->"
        if start not in text:
            text += f"\n{start}{end}\n"
        text = text[: text.index(start)] + start + body + text[text.index(end) :]
    page.write_text(text)


def draw(page: str) -> None:
    """Chart the common kinds of work, and every row in which a peer is ahead."""
    from matplotlib.figure import Figure

    cells = [[cell.strip() for cell in row.split("|")[1:-1]] for row in page.splitlines()]
    timed = [row for row in cells if len(row) == 5 and row[3].endswith("x")]
    ratios = [(float(row[3].rstrip("x")), row) for row in timed]
    charted = sorted(
        (pair for pair in ratios if pair[0] < 1 or pair[1][0] in CHARTED), reverse=True
    )
    speed_ups, rows = zip(*charted, strict=True)
    figure = Figure(figsize=(9, 0.9 + 0.3 * len(rows)), layout="constrained")
    axes = figure.subplots()
    colors = ["#2b6cb0" if ratio >= 1 else "#c05621" for ratio in speed_ups]
    names, lengths = [row[0] for row in rows], [ratio - 1 for ratio in speed_ups]
    axes.barh(names, lengths, left=1, color=colors)
    for place, (ratio, row) in enumerate(charted):
        label = f" {row[3]} {row[2].rpartition(', ')[0]}"
        axes.text(max(ratio, 1), place, label, va="center", fontsize=9)
    axes.axvline(1, color="black", linewidth=1)
    axes.set(xscale="log", xlim=(0.7 * min(*speed_ups, 0.7), 5 * speed_ups[0]))
    ticks = [tick for tick in (0.2, 0.5, 1, 2, 5, 10, 20, 50, 100) if tick > axes.get_xlim()[0]]
    axes.set_xticks(ticks, [f"{tick}x" for tick in ticks])
    axes.minorticks_off()
    axes.set(xlabel="times as fast as the row's fastest peer, on one thread")
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(CHART, dpi=110)
