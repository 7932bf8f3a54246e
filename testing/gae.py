"""`gae` on random steps, beside a loop in torch and rlox's Rust."""

from functools import partial

import numpy as np
import torch

import vecprep
from testing.timing import Contest

GAMMA, LAMBDA = 0.99, 0.95


def steps_of(steps: int, num_envs: int) -> tuple[np.ndarray, ...]:
    """Return rewards, values with one more step, terminations and truncations."""
    random = np.random.default_rng(0)
    values = random.standard_normal((steps + 1, num_envs), np.float32)
    rewards = random.standard_normal((steps, num_envs), np.float32)
    terminated = random.random((steps, num_envs)) < 0.01
    return rewards, values, terminated, np.zeros_like(terminated)  # the peers know no truncation


def loop_over_time(rewards, values, terminated):
    """Estimate advantages as most PPO code does."""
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
