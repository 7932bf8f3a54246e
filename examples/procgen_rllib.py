"""RLlib's PPO on a Procgen game, through vecprep's four callbacks.

    python examples/procgen_rllib.py --game starpilot --out runs/rllib

Ray starts on this machine, unless RAY_ADDRESS names a cluster. The network and the batches are
sized for a CPU, and far smaller than the published ones.
"""

import csv
import dataclasses
import json
import math
import shutil
import signal
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import tyro
from matplotlib.figure import Figure
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.core.rl_module.default_model_config import DefaultModelConfig
from tqdm import tqdm

from ray_session import ray_session
from vecprep.augment import Crop
from vecprep.envs import make_procgen
from vecprep.rllib import (
    AdaptiveDiscountCallback,
    AugmentCallback,
    NormalizeCallback,
    ScheduleCallback,
    procgen,
)
from vecprep.schedules import Linear

SECONDS_BETWEEN_SAVES = 120


@dataclass(frozen=True)
class Options:
    """Train RLlib's PPO on a Procgen game."""

    game: str = "starpilot"
    total_steps: int = 600_000
    """Env steps over all runners, rounded up to whole iterations."""
    seed: int = 0
    out: Path = Path("runs/rllib")
    """The folder for the checkpoint, progress.csv and learning_curve.png."""
    resume: bool = False
    """Carry on from the checkpoint in --out, with the options saved there as defaults."""
    num_env_runners: int = 2
    """Processes that play; 0 plays in this one. It may change on --resume."""
    num_envs: int = 16
    """Games in each runner."""
    batch_size: int = 2048
    num_levels: int = 200
    """How many levels to train on; 0 is all of them."""
    normalize_observations: bool = False
    """Give each colour channel mean 0 and variance 1, in place of dividing by 255."""
    augment: bool = False
    """Train on randomly cropped frames. This biases PPO's probability ratio."""
    random_episodes: int = 512
    """Episodes that a random policy plays first, for comparison."""


def make_config(options: Options, seed: int) -> PPOConfig:
    observations = {"channel_axis": -1} if options.normalize_observations else False
    callbacks = [
        NormalizeCallback.of(observations=observations, rewards=True),
        ScheduleCallback.of(lr=Linear(1e-3, 1e-4, options.total_steps)),
        AdaptiveDiscountCallback.of(),
    ]
    if options.augment:
        callbacks.append(AugmentCallback.of(Crop(4, fill="edge", seed=options.seed)))
    network = DefaultModelConfig(
        conv_filters=[[16, 4, 4, "valid"], [32, 2, 2, "valid"], [32, 3, 2, "same"]],
        conv_kernel_initializer="orthogonal_",
        conv_kernel_initializer_kwargs={"gain": math.sqrt(2)},
        conv_bias_initializer="zeros_",
        head_fcnet_hiddens=[256],
        vf_share_layers=True,
    )
    config = (
        PPOConfig()
        .env_runners(num_env_runners=options.num_env_runners, sample_timeout_s=600)
        .training(
            train_batch_size_per_learner=options.batch_size,
            minibatch_size=math.ceil(options.batch_size / 8),
            num_epochs=2,
            gamma=0.99,
            lambda_=0.9,
            clip_param=0.2,
            entropy_coeff=0.01,
            vf_loss_coeff=0.5,
            grad_clip=0.5,
            use_kl_loss=False,
        )
        .rl_module(model_config=network)
        .callbacks(callbacks)
    )
    return procgen(
        config, options.game, num_envs=options.num_envs, num_levels=options.num_levels, seed=seed
    )


def train(options: Options, config: PPOConfig, folder: "Folder") -> None:
    algorithm = config.build_algo()
    if options.resume:
        algorithm.restore_from_path(folder.checkpoints()[-1])
    stop: list[int] = []  # Ctrl-C lets the iteration finish, so that it can be saved
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda number, _: stop.append(number))
    saved_at = time.monotonic()
    with tqdm(total=options.total_steps, initial=folder.step, unit="step") as bar:
        while folder.step < options.total_steps and not stop:
            result = algorithm.train()
            row = {
                "step": int(result["num_env_steps_sampled_lifetime"]),
                "episodes": result["env_runners"]["num_episodes"],
                "raw_return": result["env_runners"].get("raw_episode_return_mean", math.nan),
                "lr": result["vecprep"]["lr"],
                "gamma": result["vecprep"]["gamma"],
            }
            folder.history.append(row)
            bar.set_postfix_str(f"return {row['raw_return']:.2f}", refresh=False)
            bar.update(min(folder.step, options.total_steps) - bar.n)
            if time.monotonic() - saved_at > SECONDS_BETWEEN_SAVES:
                folder.save(algorithm)
                saved_at = time.monotonic()
    folder.save(algorithm)
    algorithm.stop()
    print(f"Saved step {folder.step:,} in {options.out}")
    if stop:
        print("Interrupted; add --resume to carry on.", file=sys.stderr)
        sys.exit(128 + stop[0])


def random_returns(options: Options) -> np.ndarray:
    """Play at random. Each env gives as many episodes, so short ones are not favoured."""
    env = make_procgen(options.game, 16, num_levels=options.num_levels, seed=options.seed)
    env.action_space.seed(options.seed)
    env.reset()
    returns = np.zeros((math.ceil(options.random_episodes / 16) + 1, 16))
    episode = np.zeros(16, int)
    while episode.min() < len(returns) - 1:
        _, rewards, terminated, truncated, _ = env.step(env.action_space.sample())
        returns[episode, range(16)] += rewards
        episode = np.minimum(episode + (terminated | truncated), len(returns) - 1)
    env.close()
    return returns[:-1].ravel()


class Folder:
    """What a run leaves in --out."""

    def __init__(self, options: Options) -> None:
        self.options, self.path = options, options.out
        self.history: list[dict[str, float]] = []
        self.random_return: float | None = None
        if options.resume:
            with (self.checkpoints()[-1] / "progress.csv").open() as file:
                rows = csv.DictReader(file)
                self.history = [{name: float(row[name]) for name in row} for row in rows]
        elif (self.path / "options.json").exists():
            raise ValueError(f"{self.path} holds a run: add --resume, or choose another --out")
        self.path.mkdir(parents=True, exist_ok=True)

    @property
    def step(self) -> int:
        return int(self.history[-1]["step"]) if self.history else 0

    def checkpoints(self) -> list[Path]:
        return sorted(self.path.resolve().glob("checkpoint-*"))

    def save(self, algorithm) -> None:
        """Write a new checkpoint before the old one goes, so that a crash leaves one whole."""
        latest, earlier = self.path.resolve() / f"checkpoint-{self.step:012}", self.checkpoints()
        if not self.history or latest in earlier:
            return
        partial = latest.with_name("partial")
        algorithm.save_to_path(partial)
        with (partial / "progress.csv").open("w", newline="") as file:
            table = csv.DictWriter(file, list(self.history[0]))
            table.writeheader()
            table.writerows(self.history)
        saved = json.dumps(dataclasses.asdict(self.options), default=str, indent=2)
        (self.path / "options.json").write_text(saved + "\n")
        partial.rename(latest)
        for checkpoint in earlier:
            shutil.rmtree(checkpoint)
        shutil.copy(latest / "progress.csv", self.path)
        self.draw()

    def draw(self) -> None:
        steps, episodes, returns = (
            np.array([row[name] for row in self.history])
            for name in ("step", "episodes", "raw_return")
        )
        totals, counts = (
            np.convolve(values, np.ones(10))[: len(steps)]
            for values in (np.nan_to_num(returns) * episodes, episodes)
        )
        figure = Figure(figsize=(6, 3.5), layout="constrained")
        axes = figure.subplots(subplot_kw={"xlabel": "env steps", "ylabel": "raw return"})
        axes.plot(steps, returns, color="C0", alpha=0.25, label="each iteration")
        axes.plot(steps, totals / np.where(counts, counts, np.nan), label="last ten iterations")
        if self.random_return is not None:
            axes.axhline(self.random_return, color="grey", linestyle="--", label="random policy")
        axes.legend(title=self.options.game)
        figure.savefig(self.path / "learning_curve.png")


def parse() -> Options:
    options = tyro.cli(Options)
    if options.resume:
        if not any(options.out.glob("checkpoint-*")):
            raise ValueError(f"{options.out} holds no checkpoint to resume from")
        values = json.loads((options.out / "options.json").read_text())
        saved = Options(**values | {"out": options.out, "resume": True})
        options = tyro.cli(Options, default=saved)
        for name in ("game", "normalize_observations"):
            if getattr(options, name) != getattr(saved, name):
                raise ValueError(f"{name} cannot change on --resume: it was {values[name]}")
    for name, value in dataclasses.asdict(options).items():
        least = 1 if name in ("total_steps", "num_envs", "batch_size") else 0
        if type(value) is int and value < least:
            raise ValueError(f"--{name.replace('_', '-')} must be at least {least}, got {value}")
    return options


def main() -> None:
    try:
        options = parse()
        folder = Folder(options)
        config = make_config(options, options.seed + folder.step)  # a resume plays new games
    except (ValueError, OSError, ImportError) as error:
        sys.exit(f"error: {error}")
    if options.random_episodes:
        returns = random_returns(options)
        folder.random_return, error = returns.mean(), returns.std() / math.sqrt(len(returns))
        print(f"Return of a random policy: {folder.random_return:.2f} +- {error:.2f}", flush=True)
    # Each runner claims a CPU, and would wait for ever on a machine that has fewer.
    with ray_session(num_cpus=max(options.num_env_runners, 1)):
        train(options, config, folder)


if __name__ == "__main__":
    main()
