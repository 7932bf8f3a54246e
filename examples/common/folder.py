"""The folder that a run writes, and its progress bar."""

import csv
import itertools
import json
import shutil
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm

from common.files import finish_replacing, replacing
from common.options import OPTIONS_FILE, RunOptions

CHECKPOINT = "checkpoint.pt"
CHECKPOINT_FOLDERS = "checkpoint-*"  # RLlib's, named so that the newest sorts last
STATISTICS = "statistics.safetensors"
PROGRESS = "progress.csv"
CURVE = "learning_curve.png"
SCORES = "scores.json"
FILM = "agent.gif"
TENSORBOARD = "tensorboard"
OUTPUTS = (
    *(OPTIONS_FILE, CHECKPOINT, CHECKPOINT_FOLDERS, STATISTICS),
    *(PROGRESS, CURVE, SCORES, FILM, TENSORBOARD),
)
SECONDS_BETWEEN_SAVES = 120

Row = dict[str, float]


class Folder:
    """Writes a run's files. Of several processes, only the first has one."""

    def __init__(self, options: RunOptions, title: str, history: list[Row] | None = None) -> None:
        """A resumed run whose checkpoint holds no `history` gets that of progress.csv."""
        self.options, self.path = options, options.out
        self.history: list[Row] = []
        self.random_return: float | None = None
        """Drawn beside the curve, if it is set."""
        self.path.mkdir(parents=True, exist_ok=True)
        finish_replacing(self.path)
        if options.resume:
            self.history = self._read_progress() if history is None else history
        else:
            self._move_earlier_run_aside()
            with replacing(self.path) as new:
                (new / OPTIONS_FILE).write_text(options.to_json())
        # A killed run has logged steps beyond its checkpoint.
        self.writer = SummaryWriter(self.path / TENSORBOARD, purge_step=self.step + 1)
        self.bar = tqdm(
            desc=title,
            initial=min(self.step, options.total_steps),
            total=options.total_steps,
            unit=" steps",
            unit_scale=True,
            mininterval=0.1 if sys.stderr.isatty() else 10,
        )
        self._last_save = time.monotonic()

    @property
    def step(self) -> int:
        return int(self.history[-1]["step"]) if self.history else 0

    def log(self, step: int, row: Row) -> None:
        """Keep an iteration's figures. The bar and the curve show its `recent_return`."""
        self.history.append({"step": step, **row})
        for name, value in row.items():
            self.writer.add_scalar(name, value, step)
        if "recent_return" in row:
            self.bar.set_postfix_str(f"return {row['recent_return']:.2f}", refresh=False)
        self.bar.update(min(step, self.options.total_steps) - self.bar.n)

    @property
    def save_is_due(self) -> bool:
        return time.monotonic() - self._last_save > SECONDS_BETWEEN_SAVES

    @contextmanager
    def saving(self) -> Iterator[Path]:
        """Return where to write a checkpoint. It takes its place with the options and progress."""
        with replacing(self.path) as new:
            yield new
            (new / OPTIONS_FILE).write_text(self.options.to_json())
            self._write_progress(new / PROGRESS)
            self._draw_curve(new / CURVE)
            for outdated in (SCORES, FILM):
                (self.path / outdated).unlink(missing_ok=True)
        for earlier in sorted(self.path.glob(CHECKPOINT_FOLDERS))[:-1]:
            shutil.rmtree(earlier)
        self.writer.flush()
        self._last_save = time.monotonic()

    def write_scores(self, scores: dict[str, Any]) -> None:
        with replacing(self.path) as new:
            (new / SCORES).write_text(json.dumps(scores, indent=2) + "\n")

    def close(self) -> None:
        self.bar.close()
        self.writer.close()

    def _read_progress(self) -> list[Row]:
        with (self.path / PROGRESS).open(newline="") as file:
            return [
                {name: int(x) if x.isdigit() else float(x) for name, x in row.items() if x}
                for row in csv.DictReader(file)
            ]

    def _write_progress(self, path: Path) -> None:
        with path.open("w", newline="") as file:
            table = csv.DictWriter(file, list({name: 0 for row in self.history for name in row}))
            table.writeheader()
            table.writerows(self.history)

    def _draw_curve(self, path: Path) -> None:
        rows = [row for row in self.history if "recent_return" in row]
        figure = Figure(figsize=(6, 4), layout="constrained")
        axes = figure.subplots(subplot_kw={"title": self.options.game})
        axes.plot([row["step"] for row in rows], [row["recent_return"] for row in rows])
        if self.random_return is not None:
            axes.axhline(self.random_return, color="grey", linestyle="--", label="random policy")
            axes.legend()
        axes.set(xlabel="env steps", ylabel="raw return of recent episodes")
        axes.grid(alpha=0.3)
        figure.savefig(path)

    def _move_earlier_run_aside(self) -> None:
        # The options go first, so that half a run is never resumed. The next run moves the rest.
        earlier = [path for pattern in OUTPUTS for path in self.path.glob(pattern)]
        moving = self.path / ".earlier"
        if earlier or moving.exists():
            moving.mkdir(exist_ok=True)
            for path in earlier:
                path.rename(moving / path.name)
            candidates = (self.path / f"earlier-{number}" for number in itertools.count(1))
            aside = moving.rename(next(folder for folder in candidates if not folder.exists()))
            print(f"Moved the run that was in {self.path} to {aside}; --resume continues a run.")
