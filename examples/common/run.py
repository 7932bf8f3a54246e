"""A run from start to end: resuming, progress, checkpoints, Ctrl-C and the final scores."""

import signal
import sys
import time
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from statistics import fmean

import torch
from torch import Tensor
from tqdm import tqdm

from common import evaluation
from common.folder import FILM, Folder, read_checkpoint
from common.options import Options
from common.ranks import Ranks
from common.rollout import Rollout
from common.training import Training

RECENT_EPISODES = 300
SECONDS_BETWEEN_SAVES = 120


class Run:
    """Everything around the algorithm. `start_run` makes one."""

    def __init__(self, options: Options, cleanup: ExitStack) -> None:
        self.options = options
        self._signal = 0  # the one that this process has received
        self.stopped_by = 0  # the one that all ranks know of, so that they stop together
        self.ranks = cleanup.enter_context(closing(Ranks(options.device)))
        self.training = Training(options, self.ranks)
        cleanup.callback(self.training.env.close)
        self.recent_returns: deque[float] = deque(maxlen=RECENT_EPISODES)
        history = []
        if options.resume:
            checkpoint = read_checkpoint(options.out, self.training.statistics())
            self.training.load_state_dict(checkpoint)
            self.recent_returns.extend(checkpoint["recent_returns"])
            history = checkpoint["history"]
        self.training.start()

        cleanup.enter_context(self._deferring_signals())
        self.folder = None
        if self.ranks.rank == 0:
            self.folder = cleanup.enter_context(closing(Folder(options, history)))
        self.bar = tqdm(
            desc=f"{options.game} on {self.ranks.device}",
            initial=min(self.training.step, options.total_steps),
            total=options.total_steps,
            unit=" steps",
            unit_scale=True,
            mininterval=0.1 if sys.stderr.isatty() else 10,
            disable=self.folder is None,
        )
        cleanup.callback(self.bar.close)
        self._last_save = self._last_report = time.monotonic()

    def continues(self) -> bool:
        return self.training.step < self.options.total_steps and not self.stopped_by

    def end_iteration(self, rollout: Rollout, metrics: Mapping[str, Tensor]) -> None:
        """Let the frame statistics and the discount follow a rollout, then log it."""
        reports = self.ranks.gather((rollout.episodes, self._signal))
        self.stopped_by = max(received for _, received in reports)
        episodes = [episode for own, _ in reports for episode in own]
        returns, lengths = (
            [episode[0] for episode in episodes],
            [episode[1] for episode in episodes],
        )
        self.training.learn_frame_statistics(rollout.frames.flatten(0, 1))
        self.training.adapt_discount(lengths)
        self.recent_returns.extend(returns)
        if self.folder is None:
            return

        now = time.monotonic()
        row = {"episodes": len(episodes)}
        if episodes:
            row |= {"return": fmean(returns), "length": fmean(lengths)}
            row["recent_return"] = fmean(self.recent_returns)
            self.bar.set_postfix_str(f"return {row['recent_return']:.2f}", refresh=False)
        row |= {
            "steps_per_second": rollout.actions.numel() * len(reports) / (now - self._last_report),
            "learning_rate": self.training.optimizer.param_groups[0]["lr"],
            "gamma": self.training.gamma,
            **{name: value.item() for name, value in metrics.items()},
        }
        self.folder.log(self.training.step, row)
        self.bar.update(min(self.training.step, self.options.total_steps) - self.bar.n)
        self._last_report = now
        if now - self._last_save > SECONDS_BETWEEN_SAVES:
            self.save()

    def save(self) -> None:
        if self.folder is not None:
            checkpoint = {**self.training.state_dict(), "recent_returns": list(self.recent_returns)}
            self.folder.save(checkpoint, self.training.statistics())
            self._last_save = time.monotonic()

    def evaluate(self) -> None:
        if self.folder is None or not self.options.eval_episodes:
            return
        agent, scores = self.training.agent, {"step": self.training.step}
        for levels in ("training", "unseen"):
            score = scores[levels] = evaluation.score(
                agent, self.options, unseen=levels == "unseen"
            )
            error = f" +- {score['standard_error']:.2f}" if score["episodes"] > 1 else ""
            print(f"Return on {levels} levels: {score['mean']:.2f}{error}", flush=True)
        self.folder.write_scores(scores)
        evaluation.film(agent, self.options, self.folder.path / FILM)

    @contextmanager
    def _deferring_signals(self) -> Iterator[None]:
        """Let the iteration finish after Ctrl-C or SIGTERM. A second Ctrl-C stops at once."""

        def note(number: int, frame: object) -> None:
            if self._signal == number == signal.SIGINT:
                raise KeyboardInterrupt
            self._signal = number

        before = {number: signal.signal(number, note) for number in (signal.SIGINT, signal.SIGTERM)}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)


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
        run.bar.close()
        run.save()
        run.ranks.gather(None)  # torchrun would end the saving rank if another left first
    if run.folder is not None:
        print(f"Saved step {run.training.step:,} in {options.out}", flush=True)
    if run.stopped_by:
        print("Interrupted; add --resume to carry on.", file=sys.stderr)
        sys.exit(128 + run.stopped_by)
    run.evaluate()
