"""The real ManiSkill, with no GPU. `python -m checks.compat maniskill` runs these.

Without one it simulates a single env and cannot render, so the task has no robot and no lights.
"""

import re
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import sapien
import torch
from mani_skill.envs.sapien_env import BaseEnv
from mani_skill.utils.registration import register_env
from mani_skill.vector.wrappers.gymnasium import ManiSkillVectorEnv
from numpy.testing import assert_allclose, assert_equal

import vecprep
from vecprep import wrappers
from vecprep.replay import ReplayBuffer

LENGTH, STEPS = 4, 11
PAGE = Path(__file__).parents[2] / "docs" / "simulators.md"
ON_THE_CPU = {"sim_backend": "physx_cpu", "render_backend": "none"}


@register_env("ThrowBox-v0", max_episode_steps=LENGTH)
class ThrowBox(BaseEnv):
    """An action sets a falling box's speed along x. The reward is its height."""

    SUPPORTED_REWARD_MODES = ("dense",)

    def __init__(self, **options):
        self.speeds, self.episodes = [], []
        super().__init__(robot_uids="none", reward_mode="dense", **options)
        self.single_action_space = gym.spaces.Box(-2, 2, (1,))
        self.action_space = gym.spaces.Box(-2, 2, (1, 1))

    def _load_lighting(self, options):
        pass

    def _load_scene(self, options):
        builder = self.scene.create_actor_builder()
        builder.add_box_collision(half_size=[0.1] * 3)
        builder.initial_pose = sapien.Pose([0, 0, 3])
        self.box = builder.build("box")

    def _initialize_episode(self, env_idx, options):
        self.box.set_pose(sapien.Pose([0, 0, 3 + len(self.episodes)]))
        self.box.set_linear_velocity(torch.zeros(3))
        self.episodes.append([])

    def _step_action(self, action):
        self.speeds.append(action.item())
        self.box.set_linear_velocity(torch.tensor([action.item(), 0, -1]))
        super()._step_action(None)
        self.episodes[-1].append(self.box.pose.p[0, 2].item())

    def get_state_dict(self):
        return self.scene.get_sim_state()

    def _get_obs_agent(self):
        return {}

    def _get_obs_extra(self, info):
        return {"position": self.box.pose.p, "velocity": self.box.linear_velocity}

    def compute_dense_reward(self, obs, action, info):
        return self.box.pose.p[:, 2]


@pytest.mark.filterwarnings("error::UserWarning:vecprep", "error::UserWarning:tests.compat")
@pytest.mark.parametrize("auto_reset", [True, False])
def test_the_wrappers(auto_reset):
    options = {"auto_reset": auto_reset, "record_metrics": True, "obs_mode": "state_dict"}
    envs = ManiSkillVectorEnv("ThrowBox-v0", 1, **options, **ON_THE_CPU)
    task, replay = envs.unwrapped, ReplayBuffer(1, 99, seed=0)
    envs = wrappers.RecordTransitions(wrappers.FlattenObservation(envs), replay)
    envs = wrappers.NormalizeObservation(wrappers.FrameStack(envs, 2, axis=1))
    envs = wrappers.NormalizeReward(wrappers.ClipReward(wrappers.RescaleAction(envs, -1, 1), 0, 1))
    envs = wrappers.RecordEpisodeStatistics(envs)
    normalizer, logged = vecprep.normalizer_of(envs), []

    envs.reset(seed=0)
    for step in range(STEPS):
        observations, _, _, truncated, info = envs.step(torch.tensor([[0.5]]))
        if truncated.any():
            final = info["final_observation"] if auto_reset else observations
            heights = normalizer.denormalize(final)[0, [2, 8]]
            assert_allclose(heights, task.episodes[-1 - auto_reset][-2:], rtol=1e-4)
            metrics = info.get("final_info", info)["episode"]
            assert_allclose(info["episode"]["r"], metrics["return"], rtol=1e-6)
            logged.append(info["episode"]["r"].item())
        if step == 1 or (truncated.any() and not auto_reset):
            envs.reset(options={"env_idx": torch.tensor([0])})

    returns = [sum(rewards) for rewards in task.episodes if len(rewards) == LENGTH]
    assert_allclose([logged, envs.return_queue], [returns] * 2)
    assert_equal((list(envs.length_queue), len(replay)), ([LENGTH] * 2, STEPS))
    assert_equal((set(task.speeds), np.unique(replay.sample(99)["action"])), ({1}, [0.5]))
    envs.close()


def test_the_manuals_recipe():
    section = PAGE.read_text().split("\n## ManiSkill\n")[1].split("\n## ")[0]
    code = re.search(r"```py\n(.*?)```", section, re.DOTALL)[1].replace("[0, 5]", "[0]")
    code = code.replace('"PickCube-v1", num_envs=1024', '"ThrowBox-v0", 1, **ON_THE_CPU')
    exec(code, namespace := {**vars(wrappers), "torch": torch, "ON_THE_CPU": ON_THE_CPU})
    assert_equal(vecprep.normalizer_of(namespace["envs"]).stats.count, 2)
