"""Phasic Policy Gradient on Procgen, with the PPO example's flags and outputs.

    python examples/procgen_ppg.py --out runs/ppg

The policy phase is PPO. Every few rollouts, an auxiliary phase trains the encoder to predict
the returns of all of them from augmented frames, while it holds the policy where it was.
docs/learning.md has the results and the departures from the paper.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor

from common.options import Augmentation, Options
from common.run import start_run
from common.training import Training
from procgen_ppo import half_squared_error, improve_policy
from vecprep.nn import kl
from vecprep.replay import PhasicBuffer


@dataclass(frozen=True)
class PPGOptions(Options):
    """Train a PPG agent on a Procgen game, then score it on training levels and unseen ones."""

    out: Path = Path("runs/ppg")
    """The folder for everything that the run writes."""
    adaptive_discount: bool = True
    """Move gamma towards a horizon of three times the 80th percentile of episode lengths."""
    augmentation: Augmentation = "crop-or-cutout"
    """The random transform of the auxiliary phase."""
    rollouts_per_phase: int = 16
    """Rollouts between two auxiliary phases."""
    auxiliary_epochs: int = 2
    """Passes through those rollouts in an auxiliary phase."""
    segments: int = 4
    """The size of an auxiliary minibatch, as a multiple of --rollout-steps."""
    clone_weight: float = 1.0
    """How firmly the auxiliary phase holds the policy in place."""

    PUBLISHED: ClassVar[dict[str, Any]] = Options.PUBLISHED | {
        "epochs": 1,
        "rollouts_per_phase": 32,
        "auxiliary_epochs": 6,
        "adaptive_discount": False,
        "augmentation": "none",
    }
    MAY_BE_ZERO = (*Options.MAY_BE_ZERO, "clone_weight")


def train(options: PPGOptions) -> None:
    with start_run(options) as run:
        training = run.training
        buffer = PhasicBuffer(
            options.rollouts_per_phase, device=run.ranks.device, seed=options.seed
        )
        is_transition = []
        while run.continues():
            metrics = improve_policy(training, training.collect())

            rollout = training.rollout
            is_transition.append(rollout.mask.clone())
            if buffer.add(rollout.obs, rollout.returns):
                metrics |= auxiliary_phase(training, buffer, torch.stack(is_transition), options)
                buffer.end_phase()
                is_transition.clear()
            run.end_iteration(metrics)


def auxiliary_phase(
    training: Training, buffer: PhasicBuffer, is_transition: Tensor, options: PPGOptions
) -> dict[str, Tensor]:
    """Fit values to a whole phase's returns, and clone the policy from before this call."""
    agent, augment = training.agent, training.augment
    with torch.no_grad():
        logits = [agent(frames)[0] for frames in buffer.obs.flatten(0, 1)]
        extras = {
            "logits": torch.stack(logits).unflatten(0, is_transition.shape[:2]),
            "is_transition": is_transition,
        }

    history = []
    for _ in range(options.auxiliary_epochs):
        for batch in buffer.minibatches(options.segments, extras=extras, flat=True):
            logits, values = agent(batch["obs"] if augment is None else augment(batch["obs"]))
            errors = half_squared_error(values, agent.to_values(batch["value_targets"]))
            value_loss = (errors * batch["is_transition"]).mean()
            clone_loss = kl(batch["logits"], logits).mean()
            training.descend(value_loss + options.clone_weight * clone_loss)
            history.append(torch.stack([value_loss, clone_loss]).detach())
    value_loss, clone_loss = torch.stack(history).mean(0)
    return {"auxiliary_value_loss": value_loss, "clone_loss": clone_loss}


if __name__ == "__main__":
    train(PPGOptions.parse())
