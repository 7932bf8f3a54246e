"""RLlib's PPO on a Procgen game, through vecprep's four callbacks.

    python examples/procgen_rllib.py --game starpilot --out runs/rllib

Ray starts on this machine, unless RAY_ADDRESS names a cluster. The network and the batches are
sized for a CPU, and far smaller than the published ones.
"""

import math
import sys
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.core.rl_module.default_model_config import DefaultModelConfig

from common.folder import CHECKPOINT_FOLDERS, Folder, Row
from common.options import RunOptions
from common.signals import StopRequest, exit_if_stopped
from vecprep.augment import Crop
from vecprep.envs import make_procgen
from vecprep.rllib import (
    AdaptiveDiscountCallback,
    AugmentCallback,
    NormalizeCallback,
    ScheduleCallback,
    procgen,
    ray_session,
)
from vecprep.schedules import Linear

RECENT_ITERATIONS = 10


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
    augment: bool = False
    """Learn to keep the outputs under random crops, by DrAC's consistency loss."""
    random_episodes: int = 512
    """Episodes that a random policy plays first, for comparison."""

    MAY_BE_ZERO = (*RunOptions.MAY_BE_ZERO, "num_env_runners", "random_episodes")


def make_config(options: Options, seed: int) -> PPOConfig:
    observations = {"channel_axis": -1} if options.normalize_observations else False
    callbacks = [
        NormalizeCallback.of(observations=observations, rewards=True),
        ScheduleCallback.of(lr=Linear(1e-3, 1e-4, options.total_steps)),
        AdaptiveDiscountCallback.of(),
    ]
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


def train(options: Options, algorithm: Algorithm, folder: Folder) -> int:
    """Train and save. Give the number of the signal that cut the run short, or 0."""
    with StopRequest() as stop:
        while folder.step < options.total_steps and not stop.received:
            result = algorithm.train()
            row = {
                "episodes": result["env_runners"]["num_episodes"],
                "raw_return": result["env_runners"].get("raw_episode_return_mean", math.nan),
                "lr": result["vecprep"]["lr"],
                "gamma": result["vecprep"]["gamma"],
            }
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
