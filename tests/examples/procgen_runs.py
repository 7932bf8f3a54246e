"""Tiny runs of the Procgen examples, and reading what they leave."""

import csv
from pathlib import Path

import pytest
import torch

import procgen_ppo
from common.options import Options

EXAMPLES = Path(procgen_ppo.__file__).parent
ROLLOUT = 4 * 32
TINY = "--num-envs 4 --rollout-steps 32 --minibatches 2 --eval-episodes 0 --device cpu"


def arguments(out, rollouts, flags=""):
    return [*f"{TINY} --total-steps {rollouts * ROLLOUT} {flags}".split(), "--out", str(out)]


def train(out, rollouts, flags="", *, example=procgen_ppo, options=Options):
    """Run an example in this process, and return its checkpoint."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch, "set_flush_denormal", lambda on: None)  # would outlast the test
        example.train(options.parse(arguments(out, rollouts, flags)))
    return checkpoint(out)


def checkpoint(out):
    return torch.load(out / "checkpoint.pt", weights_only=True)


def logged(out, name):
    with (out / "progress.csv").open() as file:
        return [float(row[name]) if row[name] else None for row in csv.DictReader(file)]


def weights(state):
    return torch.cat([x.flatten() for x in state["agent"].values() if torch.is_tensor(x)])
