"""RLlib's PPO on a Procgen game, through vecprep's callbacks.

    python examples/procgen_rllib.py --game starpilot --out runs/rllib
    python examples/procgen_rllib.py --phasic --out runs/rllib-ppg

Ray starts on this machine, unless RAY_ADDRESS names a cluster. The network and the batches are
sized for a CPU, and far smaller than the published ones.
"""

import math
import sys
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Self

import numpy as np
from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.core.rl_module.default_model_config import DefaultModelConfig

from common.folder import CHECKPOINT_FOLDERS, Folder, Row
from common.options import RunOptions
from common.signals import StopRequest, exit_if_stopped
from vecprep.augment import Crop, Cutout, Identity, OneOf
from vecprep.envs import make_procgen
from vecprep.rllib import (
    AdaptiveDiscountCallback,
    AugmentCallback,
    NormalizeCallback,
    PhasicCallback,
    ScheduleCallback,
    procgen,
    ray_session,
)
from vecprep.schedules import Linear

RECENT_ITERATIONS = 10


@dataclass(frozen=True)
class Recipe:
    """What a preset sets. The defaults suit minutes on a CPU."""

    frame_stack: int = 1
    gamma: float = 0.99
    adaptive_discount: bool = True
    gae_lambda: float = 0.9
    epochs: int = 2
    value_weight: float = 0.5
    learning_rates: tuple[float, float] = (1e-3, 1e-4)
    restart_return: bool = True
    """Whether the return that scales rewards starts anew with each episode."""
    iterations_per_phase: int = 16
    auxiliary_epochs: int = 2
    auxiliary_minibatch_size: int = 256
    max_phases: int | None = None


RECIPES = {
    "small": Recipe(),
    "competition": Recipe(
        frame_stack=2,
        gamma=0.996,
        adaptive_discount=False,
        gae_lambda=0.95,
        epochs=1,
        value_weight=1.0,
        learning_rates=(5e-4, 5e-5),
        restart_return=False,
        iterations_per_phase=32,
        auxiliary_epochs=6,
        auxiliary_minibatch_size=1024,
        max_phases=8,
    ),
}


@dataclass(frozen=True)
class Options(RunOptions):
    """Train RLlib's PPO on a Procgen game."""

    total_steps: int = 600_000
    """Env steps over all runners, rounded up to whole iterations."""
    out: Path = Path("runs/rllib")
    """The folder for everything that the run writes."""
    num_envs: int = 16
    """Games in each runner."""
    num_env_runners: int = 2
    """Processes that play; 0 plays in this one. It may change on --resume."""
    batch_size: int = 2048
    """Env steps in an iteration, over all runners."""
    augment: bool = False
    """Learn to keep the outputs under random crops, by DrAC's consistency loss."""
    phasic: bool = False
    """Add Phasic Policy Gradient's auxiliary phases, on augmented frames. It trains 400k steps."""
    preset: Literal["small", "competition"] = "small"
    """competition is the recipe of an entry to the 2020 Procgen competition: --phasic, 8M steps."""
    random_episodes: int = 512
    """Episodes that a random policy plays first, for comparison."""

    MAY_BE_ZERO = (*RunOptions.MAY_BE_ZERO, "num_env_runners", "random_episodes")
    ADDED_LATER = ("phasic", "preset")
    FIXED_ON_RESUME = (*RunOptions.FIXED_ON_RESUME, "phasic", "preset")

    def defaults(self) -> Self:
        if self.preset == "competition":
            return type(self)(phasic=True, total_steps=8_000_000)
        return type(self)(total_steps=400_000) if self.phasic else type(self)()


def make_config(options: Options, seed: int) -> PPOConfig:
    recipe = RECIPES[options.preset]
    observations = {"channel_axis": -1} if options.normalize_observations else False
    rewards = {"reset_on_done": recipe.restart_return}
    callbacks = [
        NormalizeCallback.of(observations=observations, rewards=rewards),
        ScheduleCallback.of(lr=Linear(*recipe.learning_rates, options.total_steps)),
    ]
    if recipe.adaptive_discount:
        callbacks.append(AdaptiveDiscountCallback.of())
    if options.phasic:
        color = 0 if options.normalize_observations else "random"  # normalised frames have no range
        crop_or_cutout = OneOf(Crop(10), Cutout(10, 29, color=color), Identity())
        phasic = PhasicCallback.of(
            iterations_per_phase=recipe.iterations_per_phase,
            epochs=recipe.auxiliary_epochs,
            minibatch_size=recipe.auxiliary_minibatch_size,
            transform=crop_or_cutout,
            max_phases=recipe.max_phases,
        )
        callbacks.append(phasic)
    if options.augment:
        crop = Crop(4, fill="edge", seed=options.seed)
        callbacks.append(AugmentCallback.of(crop, consistency=0.1))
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
            num_epochs=recipe.epochs,
            gamma=recipe.gamma,
            lambda_=recipe.gae_lambda,
            clip_param=0.2,
            entropy_coeff=0.01,
            vf_loss_coeff=recipe.value_weight,
            grad_clip=0.5,
            use_kl_loss=False,
        )
        .rl_module(model_config=network)
        .callbacks(callbacks)
    )
    return procgen(
        config,
        options.game,
        num_envs=options.num_envs,
        num_levels=options.num_levels,
        seed=seed,
        frame_stack=recipe.frame_stack,
    )


def train(options: Options, algorithm: Algorithm, folder: Folder) -> int:
    """Train and save. Give the number of the signal that cut the run short, or 0."""
    with StopRequest() as stop:
        while folder.step < options.total_steps and not stop.received:
            result = algorithm.train()
            row = {
                "episodes": result["env_runners"]["num_episodes"],
                "raw_return": result["env_runners"].get("raw_episode_return_mean", math.nan),
                "lr": result["vecprep"]["lr"],
                "gamma": result["vecprep"].get("gamma", algorithm.config.gamma),
            }
            losses = result["learners"]["default_policy"]
            if not math.isnan(losses.get("clone_loss", math.nan)):  # a phase ran
                row |= {name: losses[name] for name in ("auxiliary_value_loss", "clone_loss")}
            row["recent_return"] = recent_return([*folder.history[-RECENT_ITERATIONS:], row])
            folder.log(int(result["num_env_steps_sampled_lifetime"]), row)
            if folder.save_is_due:
                save(algorithm, folder)
        save(algorithm, folder)
    return stop.received


def recent_return(history: list[Row]) -> float:
    rows = [row for row in history[-RECENT_ITERATIONS:] if row["episodes"]]
    returns, episodes = ([row[name] for row in rows] for name in ("raw_return", "episodes"))
    return float(np.average(returns, weights=episodes)) if rows else math.nan


def save(algorithm: Algorithm, folder: Folder) -> None:
    name = CHECKPOINT_FOLDERS.replace("*", f"{folder.step:012}")
    if folder.history and not (folder.path / name).exists():
        with folder.saving() as new:
            algorithm.save_to_path(new / name)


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


def main() -> None:
    options = Options.parse()
    try:
        make_config(options, options.seed)  # a wrong game fails before the folder is touched
        checkpoint = max(options.out.resolve().glob(CHECKPOINT_FOLDERS), default=None)
        if options.resume and checkpoint is None:
            raise ValueError(f"{options.out} holds no checkpoint to resume from")
        folder = Folder(options, options.game)
    except (ValueError, OSError, ImportError) as error:
        sys.exit(f"error: {error}")
    for index, row in enumerate(folder.history):  # 0.1.0 did not keep this column
        row.setdefault("recent_return", recent_return(folder.history[: index + 1]))
    if options.random_episodes:
        returns = random_returns(options)
        folder.random_return, error = returns.mean(), returns.std() / math.sqrt(len(returns))
        folder.bar.write(f"Return of a random policy: {folder.random_return:.2f} +- {error:.2f}")
    # Each runner claims a CPU, and would wait for ever on a machine that has fewer.
    with closing(folder), ray_session(num_cpus=max(options.num_env_runners, 1)):
        seed = options.seed + folder.step  # a resumed run plays new games
        algorithm = make_config(options, seed).build_algo()
        if options.resume:
            algorithm.restore_from_path(checkpoint)
        stopped_by = train(options, algorithm, folder)
        algorithm.stop()
    print(f"Saved step {folder.step:,} in {options.out}", flush=True)
    exit_if_stopped(stopped_by)


if __name__ == "__main__":
    main()
