"""Advantages against rlox's Rust, and a whole rollout against Stable-Baselines3's buffer."""

from functools import partial

import gymnasium as gym
import numpy as np
import torch

from testing.gae import GAMMA, LAMBDA, advantages, steps_of
from testing.timing import Contest, Row
from vecprep.replay import RolloutBuffer


def whole_rollout(steps: int, num_envs: int, features: int) -> Contest:
    """Fill a buffer, estimate advantages, and deal four epochs of four minibatches as tensors."""
    from stable_baselines3.common.buffers import RolloutBuffer as TheirBuffer

    rewards, values, terminated, truncated = steps_of(steps, num_envs)
    obs = np.random.default_rng(1).standard_normal((steps + 1, num_envs, features), np.float32)
    action, values = np.zeros((num_envs, 6), np.float32), torch.from_numpy(values)
    spaces = gym.spaces.Box(-9, 9, (features,)), gym.spaces.Box(-1, 1, (6,))
    own = RolloutBuffer(num_envs, steps, device="cpu", seed=0)
    other = TheirBuffer(steps, *spaces, "cpu", LAMBDA, GAMMA, num_envs)

    def ours() -> None:
        own.clear()
        for t in range(steps):
            own.add(obs[t], action, rewards[t], obs[t + 1], terminated[t], truncated[t])
        own.finish(lambda batch: batch[:, 0])
        for _ in range(4):
            list(own.minibatches(4, extras={"log_prob": values[1:]}))

    def theirs() -> None:
        other.reset()
        for t in range(steps):
            other.add(obs[t], action, rewards[t], terminated[t - 1], values[t], values[t + 1])
        other.compute_returns_and_advantage(values[-1], terminated[-1])
        for _ in range(4):
            list(other.get(steps * num_envs // 4))

    return Contest(ours, {"Stable-Baselines3": theirs})


def rows(device: str) -> list[Row]:
    kind = None if device == "cpu" else device
    found = [
        Row(f"gae, {steps} x {num_envs}", partial(advantages, steps, num_envs, kind))
        for steps, num_envs in ((128, 8), (256, 64), (24, 4096))
    ]
    if device == "cpu":
        found += [
            Row(f"a rollout and its minibatches, {t} x {n} x {f}", partial(whole_rollout, t, n, f))
            for t, n, f in ((128, 8, 17), (24, 4096, 48))
        ]
    return found
