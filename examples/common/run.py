"""A run from start to end: resuming, progress, checkpoints, Ctrl-C and the final scores."""

import sys
import time
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from statistics import fmean

import torch
from torch import Tensor

import vecprep
from common import evaluation
from common.folder import CHECKPOINT, FILM, STATISTICS, Folder, Row
from common.options import Options
from common.ranks import Ranks
from common.signals import StopRequest, exit_if_stopped
from common.training import Training

RECENT_EPISODES = 300


class Run:
    """Everything around the algorithm. `start_run` makes one."""

    def __init__(self, options: Options, cleanup: ExitStack) -> None:
        self.options = options
        self.stopped_by = 0  # the signal that all ranks know of, so that they stop together
        self.ranks = cleanup.enter_context(closing(Ranks(options.device)))
        self.training = Training(options, self.ranks)
        cleanup.callback(self.training.env.close)
        self.recent_returns: deque[float] = deque(maxlen=RECENT_EPISODES)
        history = self._load() if options.resume else []
        self.training.start()

        self._stop = cleanup.enter_context(StopRequest())
        self.folder = None
        if self.ranks.rank == 0:
            title = f"{options.game} on {self.ranks.device}"
            self.folder = cleanup.enter_context(closing(Folder(options, title, history)))
        self._last_report = time.monotonic()

    def continues(self) -> bool:
        return self.training.step < self.options.total_steps and not self.stopped_by

    def end_iteration(self, metrics: Mapping[str, Tensor]) -> None:
        """Let the frame statistics and the discount follow a rollout, then log it."""
        rollout = self.training.rollout
        reports = self.ranks.gather((self.training.episodes, self._stop.received))
        self.stopped_by = max(received for _, received in reports)
        episodes = [episode for own, _ in reports for episode in own]
        returns = [earned for earned, _ in episodes]
        lengths = [length for _, length in episodes]
        self.training.learn_frame_statistics(rollout.obs.flatten(0, 1))
        self.training.adapt_discount(lengths)
        self.recent_returns.extend(returns)
        if self.folder is None:
            return

        now = time.monotonic()
        row = {"episodes": len(episodes)}
        if episodes:
            row |= {"return": fmean(returns), "length": fmean(lengths)}
            row["recent_return"] = fmean(self.recent_returns)
        row |= {
            "steps_per_second": rollout.mask.numel() * len(reports) / (now - self._last_report),
            "learning_rate": self.training.optimizer.param_groups[0]["lr"],
            "gamma": self.training.gamma,
            **{name: value.item() for name, value in metrics.items()},
        }
        self.folder.log(self.training.step, row)
        self._last_report = now
        if self.folder.save_is_due:
            self.save()

    def save(self) -> None:
        if self.folder is None:
            return
        checkpoint = {**self.training.state_dict(), "recent_returns": list(self.recent_returns)}
        with self.folder.saving() as new:
            torch.save({**checkpoint, "history": self.folder.history}, new / CHECKPOINT)
            if statistics := self.training.statistics():
                vecprep.save(statistics, new / STATISTICS)

    def _load(self) -> list[Row]:
        """Take over the saved run, and give its history."""
        out = self.options.out
        try:
            checkpoint = torch.load(out / CHECKPOINT, map_location="cpu", weights_only=True)
            if statistics := self.training.statistics():
                vecprep.load(statistics, out / STATISTICS)
        except Exception as error:  # a damaged file can make torch raise almost anything
            raise ValueError(f"cannot resume from {out}: {error}".partition("\n")[0]) from None
        self.training.load_state_dict(checkpoint)
        self.recent_returns.extend(checkpoint["recent_returns"])
        return checkpoint["history"]

    def evaluate(self) -> None:
        if self.folder is None or not self.options.eval_episodes:
            return
        agent, scores = self.training.agent, {"step": self.training.step}
        for levels in ("training", "unseen"):
            score = evaluation.score(agent, self.options, unseen=levels == "unseen")
            scores[levels] = score
            error = f" +- {score['standard_error']:.2f}" if score["episodes"] > 1 else ""
            print(f"Return on {levels} levels: {score['mean']:.2f}{error}", flush=True)
        self.folder.write_scores(scores)
        evaluation.film(agent, self.options, self.folder.path / FILM)


@contextmanager
def start_run(options: Options) -> Iterator[Run]:
    """Set a run up. When the block ends, save it and, unless it was interrupted, score it."""
    torch.set_flush_denormal(True)  # Adam's moments of dead units decay into slow numbers
    with ExitStack() as cleanup:
        try:
            run = Run(options, cleanup)
        except (ValueError, OSError, ImportError) as error:
            sys.exit(f"error: {error}")
        yield run
        run.save()
        run.ranks.gather(None)  # torchrun would end the saving rank if another left first
    if run.folder is not None:
        print(f"Saved step {run.training.step:,} in {options.out}", flush=True)
    exit_if_stopped(run.stopped_by)
    run.evaluate()
