"""A task of random observations, in the form that rsl_rl's runners step."""

import torch
from tensordict import TensorDict


class Task:
    num_envs, num_actions, max_episode_length, device = 8, 2, 100, "cpu"

    def __init__(self):
        self.cfg = {}
        self.episode_length_buf = torch.zeros(self.num_envs, dtype=torch.long)

    def get_observations(self):
        actor, critic = 3 + 2 * torch.randn(self.num_envs, 3), 9 * torch.rand(self.num_envs, 5)
        return TensorDict({"policy": actor, "critic": critic}, [self.num_envs])

    def step(self, actions):
        dones = torch.zeros(self.num_envs, dtype=torch.long)
        return self.get_observations(), 4 * torch.rand(self.num_envs), dones, {}
