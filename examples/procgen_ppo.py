"""Proximal Policy Optimisation on Procgen, in plain torch.

    python examples/procgen_ppo.py --out runs/ppo
    python examples/procgen_ppo.py --out runs/ppo --resume --total-steps 2000000
    torchrun --nproc-per-node 2 examples/procgen_ppo.py --out runs/two

This file is the algorithm; common/training.py sets up vecprep's objects. README.md lists the
outputs, and docs/learning.md the results and the departures from the papers.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from common.options import Options
from common.run import start_run
from common.training import Training
from vecprep.nn import entropy, kl, log_prob


def train(options: Options) -> None:
    with start_run(options) as run:
        training = run.training
        while run.continues():
            log_probs = training.collect()
            run.end_iteration(improve_policy(training, log_probs, augment=training.augment))


def improve_policy(
    training: Training, log_probs: Tensor, *, augment: Callable | None = None
) -> dict[str, Tensor]:
    """Make a few passes over the rollout in shuffled minibatches, and give the mean metrics."""
    options, agent, rollout = training.options, training.agent, training.rollout
    training.learn_value_statistics(rollout.returns[rollout.mask])
    extras = {"log_prob": log_probs, "value_target": agent.to_values(rollout.returns)}

    history = []
    for _ in range(options.epochs):
        for batch in rollout.minibatches(options.minibatches, extras=extras):
            logits, values = agent(batch["obs"])
            loss, metrics = ppo_loss(logits, values, batch, options)
            if augment is not None:
                consistency = consistency_loss(logits, values, *agent(augment(batch["obs"])))
                loss = loss + options.consistency_weight * consistency
                metrics["consistency_loss"] = consistency
            training.descend(loss)
            history.append(torch.stack(list(metrics.values())).detach())
    return dict(zip(metrics, torch.stack(history).mean(0), strict=True))


def ppo_loss(
    logits: Tensor, values: Tensor, batch: dict[str, Tensor], options: Options
) -> tuple[Tensor, dict[str, Tensor]]:
    """The clipped surrogate, the critic's squared error and an entropy bonus."""
    spread, centre = torch.std_mean(batch["advantage"], correction=0)
    advantages = (batch["advantage"] - centre) / (spread + 1e-8)
    ratio = (log_prob(logits, batch["action"]) - batch["log_prob"]).exp()
    clipped = ratio.clamp(1 - options.clip, 1 + options.clip)
    policy_loss = -torch.minimum(ratio * advantages, clipped * advantages).mean()
    value_loss = half_squared_error(values, batch["value_target"]).mean()
    mean_entropy = entropy(logits).mean()
    loss = policy_loss + options.value_weight * value_loss - options.entropy_weight * mean_entropy
    return loss, {
        "policy_loss": policy_loss,
        "value_loss": value_loss,
        "entropy": mean_entropy,
        "clipped_share": (ratio != clipped).float().mean(),
    }


def consistency_loss(
    logits: Tensor, values: Tensor, augmented_logits: Tensor, augmented_values: Tensor
) -> Tensor:
    """DrAC: pull the outputs for augmented frames towards those for the clean ones.

    Augmented frames stay out of `ppo_loss`, because its ratio compares with probabilities that
    were computed on clean frames.
    """
    policy_gap = kl(logits.detach(), augmented_logits)
    return (policy_gap + half_squared_error(augmented_values, values.detach())).mean()


def half_squared_error(values: Tensor, targets: Tensor) -> Tensor:
    return 0.5 * (values - targets).square()


if __name__ == "__main__":
    train(Options.parse())
