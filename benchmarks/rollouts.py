"""Advantages against rlox's Rust, and a whole rollout against Stable-Baselines3's buffer."""

from functools import partial

import gymnasium as gym
import numpy as np
import torch

import vecprep
from testing.timing import Contest, Row
from vecprep.replay import RolloutBuffer

GAMMA, LAMBDA = 0.99, 0.95


def steps_of(steps: int, num_envs: int) -> tuple[np.ndarray, ...]:
    """Return rewards, values with one more step, terminations and truncations."""
    random = np.random.default_rng(0)
    values = random.standard_normal((steps + 1, num_envs), np.float32)
    rewards = random.standard_normal((steps, num_envs), np.float32)
    terminated = random.random((steps, num_envs)) < 0.01
    return rewards, values, terminated, np.zeros_like(terminated)  # the peers know no truncation


def loop_over_time(rewards, values, terminated):
    """What most PPO code has."""
    advantages, later = torch.empty_like(rewards), 0
    for step in reversed(range(len(rewards))):
        goes_on = GAMMA * ~terminated[step]
        error = rewards[step] + goes_on * values[step + 1] - values[step]
        advantages[step] = later = error + LAMBDA * goes_on * later
    return advantages, advantages + values[:-1]


def advantages(steps: int, num_envs: int, device: str | None) -> Contest:
    arrays = steps_of(steps, num_envs)
    tensors = [torch.as_tensor(x, device=device) for x in arrays]
    rewards, values, terminated, truncated = tensors if device else arrays
    ours = partial(vecprep.gae, rewards, values[:-1], values[1:], terminated, truncated)
    peers = {"a torch loop": partial(loop_over_time, *tensors[:3])}
    if device is None:
        import rlox

        # rlox wants each env's steps together, and gets them so for free.
        flat = [x.T.astype(np.float32).ravel() for x in (rewards, values[:-1], terminated)]
        peers["rlox"] = partial(
            rlox.compute_gae_batched_f32, *flat, values[-1], steps, GAMMA, LAMBDA
        )
        theirs = peers["rlox"]()[0].reshape(num_envs, steps).T
        np.testing.assert_allclose(ours()[0], theirs, atol=1e-4)
    return Contest(ours, peers)


def whole_rollout(steps: int, num_envs: int, features: int) -> Contest:
    """Fill a buffer, estimate advantages, and draw four epochs of four minibatches as tensors."""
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
