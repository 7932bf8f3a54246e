"""The folder that a run writes."""

import csv
import itertools
import json
import os
from pathlib import Path
from typing import Any

import torch
from matplotlib.figure import Figure
from torch.utils.tensorboard import SummaryWriter

import vecprep
from common.options import OPTIONS_FILE, Options

CHECKPOINT = "checkpoint.pt"
STATISTICS = "statistics.safetensors"
PROGRESS = "progress.csv"
CURVE = "learning_curve.png"
SCORES = "scores.json"
FILM = "agent.gif"
TENSORBOARD = "tensorboard"
OUTPUTS = (OPTIONS_FILE, CHECKPOINT, STATISTICS, PROGRESS, CURVE, SCORES, FILM, TENSORBOARD)

Row = dict[str, float]


def read_checkpoint(folder: Path, statistics: dict[str, Any]) -> dict[str, Any]:
    """Load the statistics in place, and give the rest."""
    try:
        checkpoint = torch.load(folder / CHECKPOINT, map_location="cpu", weights_only=True)
        if statistics:
            vecprep.load(statistics, folder / STATISTICS)
    except Exception as error:  # a damaged file can make torch raise almost anything
        raise ValueError(f"cannot resume from {folder}: {error}".partition("\n")[0]) from None
    return checkpoint


class Folder:
    """Writes a run's files. Of several processes, only the first has one."""

    def __init__(self, options: Options, history: list[Row]) -> None:
        self.path, self.game, self.history = options.out, options.game, history
        self.path.mkdir(parents=True, exist_ok=True)
        if options.resume:
            for outdated in (SCORES, FILM):
                (self.path / outdated).unlink(missing_ok=True)
        else:
            self._move_earlier_run_aside()
        (self.path / OPTIONS_FILE).write_text(options.to_json())
        # A killed run has logged steps beyond its checkpoint.
        redone_from = int(history[-1]["step"]) + 1 if history else 0
        self.writer = SummaryWriter(self.path / TENSORBOARD, purge_step=redone_from)

    def log(self, step: int, row: Row) -> None:
        self.history.append({"step": step, **row})
        for name, value in row.items():
            self.writer.add_scalar(name, value, step)

    def save(self, checkpoint: dict[str, Any], statistics: dict[str, Any]) -> None:
        if statistics:
            vecprep.save(statistics, self.path / STATISTICS)
        partial = self.path / f"{CHECKPOINT}.partial"
        with partial.open("wb") as file:
            torch.save({**checkpoint, "history": self.history}, file)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(self.path / CHECKPOINT)  # so that a crash leaves the old one whole
        self.writer.flush()
        self._write_progress()
        self._draw_curve()

    def write_scores(self, scores: dict[str, Any]) -> None:
        (self.path / SCORES).write_text(json.dumps(scores, indent=2) + "\n")

    def close(self) -> None:
        self.writer.close()

    def _write_progress(self) -> None:
        with (self.path / PROGRESS).open("w", newline="") as file:
            table = csv.DictWriter(file, list({name: 0 for row in self.history for name in row}))
            table.writeheader()
            table.writerows(self.history)

    def _draw_curve(self) -> None:
        rows = [row for row in self.history if "recent_return" in row]
        figure = Figure(figsize=(6, 4), layout="constrained")
        axes = figure.subplots()
        axes.plot([row["step"] for row in rows], [row["recent_return"] for row in rows])
        axes.set(title=self.game, xlabel="env steps", ylabel="raw return of recent episodes")
        axes.grid(alpha=0.3)
        figure.savefig(self.path / CURVE)

    def _move_earlier_run_aside(self) -> None:
        earlier = [self.path / name for name in OUTPUTS if (self.path / name).exists()]
        if earlier:
            candidates = (self.path / f"earlier-{number}" for number in itertools.count(1))
            aside = next(folder for folder in candidates if not folder.exists())
            aside.mkdir()
            for file in earlier:
                file.rename(aside / file.name)
            print(f"Moved the run that was in {self.path} to {aside}; --resume continues a run.")
