"""Train SAC on Pendulum through `to_sb3` and through `VecNormalize`, and print the returns.

    python -m benchmarks.sb3_learning

It fails unless every run swings the pendulum up, and the two sides' means are close.
"""

import argparse
import sys

import gymnasium as gym
import numpy as np
import torch
from stable_baselines3 import SAC
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecNormalize

from vecprep.envs import to_sb3
from vecprep.wrappers import NormalizeObservation, NormalizeReward

TASK, NUM_ENVS, GAMMA = "Pendulum-v1", 4, 0.98
SOLVED, CLOSE = -250, 30  # a random policy gets about -1200


def through_vecprep() -> VecNormalize:
    envs = gym.make_vec(TASK, NUM_ENVS, "sync", {"autoreset_mode": "SameStep"})
    return to_sb3(NormalizeReward(NormalizeObservation(envs), gamma=GAMMA))


def through_vec_normalize() -> VecNormalize:
    return VecNormalize(make_vec_env(TASK, NUM_ENVS), gamma=GAMMA)


def final_return(envs: VecNormalize, seed: int, steps: int) -> float:
    """Train, and return the mean raw return from 20 starts that are the same for every run."""
    options = {"learning_rate": 3e-3, "batch_size": 128, "tau": 0.02, "ent_coef": "auto_0.1"}
    network = {"net_arch": [64, 64]}
    model = SAC("MlpPolicy", envs, gamma=GAMMA, seed=seed, policy_kwargs=network, **options)
    model.learn(steps)
    envs.training = False
    envs.seed(1000)
    return float(evaluate_policy(model, envs, 20)[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=12_000)
    steps = parser.parse_args().steps
    torch.set_num_threads(1)
    returns = {"to_sb3": [], "VecNormalize": []}
    for seed in range(3):
        for name, make in zip(returns, (through_vecprep, through_vec_normalize), strict=True):
            returns[name].append(final_return(make(), seed, steps))
            print(f"{name}, seed {seed}: {returns[name][-1]:.0f}", flush=True)
    ours, theirs = map(np.array, returns.values())
    if min(*ours, *theirs) < SOLVED or ours.mean() < theirs.mean() - CLOSE:
        sys.exit("a run did not learn as it should")


if __name__ == "__main__":
    main()
