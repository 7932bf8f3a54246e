"""The Procgen examples' formulas, against values worked out apart from them."""

import math
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
import torch
from torch.testing import assert_close

from common.evaluation import episode_returns
from common.networks import Agent
from common.options import Options
from procgen_ppo import consistency_loss, ppo_loss
from vecprep.wrappers import RecordEpisodeStatistics


class Counting(gym.Env):
    """Shows how many steps it has taken, pays 1 for each, and ends after `length`."""

    observation_space = gym.spaces.Box(0, 10, ())
    action_space = gym.spaces.Discrete(2)

    def __init__(self, length, terminates):
        self.length, self.terminates = length, terminates

    def reset(self, *, seed=None, options=None):
        self.count = 0
        return np.array(0, np.float32), {}

    def step(self, action):
        self.count += 1
        done = self.count == self.length
        terminated, truncated = done and self.terminates, done and not self.terminates
        return np.array(self.count, np.float32), 1.0, terminated, truncated, {}


class FourTimesTheCount(torch.nn.Linear):
    def forward(self, counts):
        return torch.zeros(len(counts), 2), 4 * counts


def counting_envs(*settings):
    envs = gym.vector.SyncVectorEnv([lambda each=each: Counting(*each) for each in settings])
    return RecordEpisodeStatistics(envs)


def test_scores_do_not_favour_short_episodes():
    returns = episode_returns(FourTimesTheCount(1, 1), counting_envs((1, True), (9, False)), 5)
    assert sorted(returns) == [1, 1, 1, 9, 9]


def test_the_ppo_loss():
    # Both actions now have probability 1/2, so the ratios are 2 and 5/8.
    old, advantages, targets = torch.tensor([[0.25, 0.8], [7.0, 3.0], [1.0, 3.0]])
    batch = {"action": torch.tensor([0, 1]), "log_prob": old.log()}
    batch |= {"advantage": advantages, "value_target": targets}
    options = SimpleNamespace(clip=0.2, value_weight=0.5, entropy_weight=0.01)
    loss, metrics = ppo_loss(torch.zeros(2, 2), torch.zeros(2), batch, options)
    assert loss.item() == pytest.approx(-(1.2 - 0.8) / 2 + 0.5 * (1 + 9) / 4 - 0.01 * math.log(2))
    assert metrics["clipped_share"] == 1


def test_the_consistency_loss_moves_only_the_augmented_side():
    outputs = [[0.0, 0.0]], [1.0], [[math.log(0.25), math.log(0.75)]], [3.0]
    outputs = [torch.tensor(output, requires_grad=True) for output in outputs]
    loss = consistency_loss(*outputs)
    assert loss.item() == pytest.approx(0.5 * math.log(2) + 0.5 * math.log(2 / 3) + 2)
    loss.backward()
    assert [output.grad is not None for output in outputs] == [False, False, True, True]


def test_the_small_network_ignores_a_flat_background():
    agent = Agent(Options())
    frames = torch.randint(100, (2, 64, 64, 3), dtype=torch.uint8)
    tinted = frames + torch.tensor([90, 0, 40], dtype=torch.uint8)
    assert_close(agent.features(tinted), agent.features(frames), atol=1e-4, rtol=0)


def test_the_impala_network_has_the_papers_size():
    convolutions = 9 * (3 * 16 + 4 * 16 * 16 + 16 * 32 + 9 * 32 * 32) + 5 * (16 + 32 + 32)
    encoder = Agent(Options(network="impala")).encoder
    assert sum(x.numel() for x in encoder.parameters()) == convolutions + 2049 * 256
