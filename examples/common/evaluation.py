"""Scoring an agent on raw rewards, with its statistics frozen, and filming it."""

import itertools
import math
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

import numpy as np
import torch
from gymnasium.vector import VectorEnv
from PIL import Image

from common.networks import Agent
from common.options import Options
from vecprep.envs import make_procgen
from vecprep.nn import sample_actions

SEED = 2020  # the same for every run, so that their scores are on the same levels
MAX_ENVS = 32
FILM_FRAMES = 300


def make_levels(options: Options, num_envs: int, *, unseen: bool) -> VectorEnv:
    levels = {"start_level" if unseen else "num_levels": options.num_levels}
    return make_procgen(options.game, num_envs, difficulty=options.difficulty, seed=SEED, **levels)


@torch.no_grad()
def play(agent: Agent, env: VectorEnv) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """Yield each step's frames, rewards and episode ends, sampling actions as in training."""
    device = next(agent.parameters()).device
    generator = torch.Generator(device).manual_seed(SEED)
    frames, _ = env.reset()
    while True:
        logits, _ = agent(torch.as_tensor(frames, device=device))
        actions = sample_actions(logits, generator).cpu().numpy()
        frames, rewards, terminated, truncated, _ = env.step(actions)
        yield frames, rewards, terminated | truncated


def episode_returns(agent: Agent, env: VectorEnv, episodes: int) -> np.ndarray:
    """Give each env a fixed share of the episodes: the first to end would be the short ones."""
    remaining = np.bincount(np.arange(episodes) % env.num_envs, minlength=env.num_envs)
    running, returns = np.zeros(env.num_envs), []
    for _, rewards, ended in play(agent, env):
        running += rewards
        returns.extend(running[ended & (remaining > 0)])
        remaining -= ended
        running[ended] = 0
        if len(returns) == episodes:
            break
    return np.array(returns)


def score(agent: Agent, options: Options, *, unseen: bool) -> dict[str, float | None]:
    episodes = options.eval_episodes
    with closing(make_levels(options, min(episodes, MAX_ENVS), unseen=unseen)) as env:
        returns = episode_returns(agent, env, episodes)
    error = returns.std(ddof=1) / math.sqrt(episodes) if episodes > 1 else None
    return {"mean": returns.mean(), "standard_error": error, "episodes": episodes}


def film(agent: Agent, options: Options, path: Path) -> None:
    """Write a GIF of the agent's first 20 seconds on unseen levels."""
    with closing(make_levels(options, 1, unseen=True)) as env:
        first, *rest = (
            Image.fromarray(frames[0]).quantize().resize((192, 192), Image.Resampling.NEAREST)
            for frames, _, _ in itertools.islice(play(agent, env), FILM_FRAMES)
        )
        duration = 1000 / env.metadata["render_fps"]
    first.save(path, save_all=True, append_images=rest, duration=duration, loop=0)
