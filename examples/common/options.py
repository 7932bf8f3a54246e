"""The examples' flags."""

import dataclasses
import json
import math
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Literal, Self

import tyro

from common.files import finish_replacing

OPTIONS_FILE = "options.json"
NOT_SAVED = ("out", "resume", "device")

Augmentation = Literal["none", "crop", "cutout", "crop-or-cutout"]


@dataclass(frozen=True)
class RunOptions:
    """The flags of every Procgen example, and how flags are read, checked and resumed."""

    game: str = "starpilot"
    """One of Procgen's 16 games."""
    total_steps: int = 1_000_000
    """Env steps over all processes, rounded up to whole iterations."""
    seed: int = 0
    """Repeats a run on the same CPU with the same number of threads."""
    out: Path = Path("runs/ppo")
    """The folder for everything that the run writes."""
    resume: bool = False
    """Carry on from the checkpoint in --out, with the options saved there as defaults."""
    num_envs: int = 32
    """Envs in each process."""
    num_levels: int = 200
    """How many levels to train on; 0 is all of them."""
    normalize_observations: bool = False
    """Give each colour channel mean 0 and variance 1, in place of dividing by 255."""

    # These give the saved weights and statistics their meaning.
    FIXED_ON_RESUME: ClassVar[tuple[str, ...]] = ("game", "normalize_observations")
    MAY_BE_ZERO: ClassVar[tuple[str, ...]] = ("seed", "num_levels")
    # Run folders from before these flags resume with their defaults.
    ADDED_LATER: ClassVar[tuple[str, ...]] = ()

    @classmethod
    def parse(cls, arguments: list[str] | None = None) -> Self:
        """Read the flags over the defaults or, to resume, over the saved options."""
        try:
            given = tyro.cli(cls, args=arguments)
            defaults = cls._read(given.out) if given.resume else given.defaults()
            options = tyro.cli(cls, args=arguments, default=defaults)
            for name in cls.FIXED_ON_RESUME if given.resume else ():
                if getattr(options, name) != getattr(defaults, name):
                    raise ValueError(
                        f"{_flag(name)} cannot change on --resume: the run in {given.out} has "
                        f"{getattr(defaults, name)}"
                    )
            options.check()
        except ValueError as error:
            sys.exit(f"error: {error}")
        return options

    def defaults(self) -> Self:
        """Give the defaults of a new run, which may depend on the flags that were given."""
        return type(self)()

    def check(self) -> None:
        for name, value in dataclasses.asdict(self).items():
            if type(value) in (int, float):
                may_be_zero = name in self.MAY_BE_ZERO
                if not (0 < value < math.inf or (may_be_zero and value == 0)):
                    limit = "0 or more" if may_be_zero else "above 0"
                    raise ValueError(f"{_flag(name)} must be finite and {limit}, got {value}")

    def to_json(self) -> str:
        """Give what a resumed run takes over: all but where and on what it runs."""
        return json.dumps(_saved(dataclasses.asdict(self)), indent=2) + "\n"

    @classmethod
    def _read(cls, folder: Path) -> Self:
        file = folder / OPTIONS_FILE
        try:
            finish_replacing(folder)
            values = _saved(json.loads(file.read_text()))
        except (OSError, ValueError, AttributeError) as error:
            raise ValueError(f"cannot resume from {file}: {error}") from None
        if {*values, *cls.ADDED_LATER} != json.loads(cls().to_json()).keys():
            raise ValueError(f"cannot resume from {file}: another example wrote it")
        return cls(**values)


@dataclass(frozen=True)
class Options(RunOptions):
    """Train an agent on a Procgen game, then score it on its training levels and on unseen ones."""

    preset: Literal["small", "published"] = "small"
    """The defaults of the other flags: for a laptop's CPU, or the paper's, which want a GPU."""
    device: str = "auto"
    """A torch device; auto takes a CUDA GPU if there is one."""

    scale_rewards: bool = True
    """Divide rewards by the running standard deviation of the discounted return."""
    normalize_values: Literal["none", "running", "popart"] = "none"
    """Fit the critic to normalised targets, by a ValueNormalizer or a PopArt head."""
    adaptive_discount: bool = False
    """Move gamma towards a horizon of three times the 80th percentile of episode lengths."""
    augmentation: Augmentation = "none"
    """crop shifts by up to 12 pixels; cutout covers a box; crop-or-cutout picks either or none."""
    consistency_weight: float = 0.1
    """The weight of DrAC's loss between clean and augmented frames, in PPO."""

    difficulty: str = "easy"
    """Procgen's level distribution, such as easy or hard."""
    network: Literal["small", "impala"] = "small"
    """Three strided convolutions, chosen for starpilot, or the papers' residual network."""
    rollout_steps: int = 64
    """Steps of each env in an iteration."""
    epochs: int = 2
    """Passes through each rollout."""
    minibatches: int = 8
    """Optimiser steps in each pass."""
    learning_rate: float = 1e-3
    """Adam's learning rate at the start."""
    final_learning_rate: float = 1e-4
    """Reached in a straight line at --total-steps."""
    gamma: float = 0.99
    """The discount; with --adaptive-discount, its first value."""
    gae_lambda: float = 0.95
    """The lambda of generalised advantage estimation."""
    clip: float = 0.2
    """How far PPO's probability ratio may move from 1."""
    entropy_weight: float = 0.01
    """The weight of the entropy bonus."""
    value_weight: float = 0.5
    """The weight of the value loss."""
    max_grad_norm: float = 0.5
    """Gradients are clipped to this norm."""
    eval_episodes: int = 512
    """Episodes for each final score; 0 leaves out the scores and the GIF."""

    PUBLISHED: ClassVar[dict[str, Any]] = {
        "total_steps": 25_000_000,
        "network": "impala",
        "num_envs": 64,
        "rollout_steps": 256,
        "epochs": 3,
        "learning_rate": 5e-4,
        "final_learning_rate": 5e-4,
        "gamma": 0.999,
    }
    FIXED_ON_RESUME = (
        *RunOptions.FIXED_ON_RESUME,
        *("preset", "network", "gamma", "adaptive_discount", "scale_rewards", "normalize_values"),
    )
    MAY_BE_ZERO = (
        *RunOptions.MAY_BE_ZERO,
        *("eval_episodes", "gamma", "gae_lambda", "final_learning_rate"),
        *("consistency_weight", "entropy_weight", "value_weight"),
    )

    def defaults(self) -> Self:
        return type(self)(**self.PUBLISHED if self.preset == "published" else {})

    def check(self) -> None:
        super().check()
        for name in ("gamma", "gae_lambda"):
            if (value := getattr(self, name)) > 1:
                raise ValueError(f"{_flag(name)} must be at most 1, got {value}")
        # At worst every other step of an env is a reset, which gives no sample.
        if self.num_envs * (self.rollout_steps // 2) < self.minibatches:
            raise ValueError(
                f"{self.num_envs} envs x {self.rollout_steps} steps may not fill "
                f"{self.minibatches} minibatches; lower --minibatches"
            )


def _saved(values: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if name not in NOT_SAVED}


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")
