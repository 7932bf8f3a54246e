"""Train briefly with an old rsl_rl, and keep its checkpoint beside its normalisers' own output.

pip install --no-deps --target /tmp/old rsl-rl-lib==2.3.3    # and again with 3.1.3
PYTHONPATH=/tmp/old python -m tests.state.files.write_old_rsl_rl
"""

import json
import tempfile
from importlib.metadata import version
from pathlib import Path

import torch
from rsl_rl.runners import OnPolicyRunner

from tests.state.rsl_rl_env import Task


class TaskForVersion2(Task):
    def get_observations(self):
        obs = super().get_observations()
        return obs["policy"], {"observations": {"critic": obs["critic"]}}

    def step(self, actions):
        (obs, extras), rewards, dones, _ = super().step(actions)
        return obs, rewards, dones, extras


def main():
    major = version("rsl-rl-lib")[0]
    torch.manual_seed(0)
    policy = {"class_name": "ActorCritic", "actor_hidden_dims": [2], "critic_hidden_dims": [2]}
    config = {"algorithm": {"class_name": "PPO"}, "policy": policy}
    config |= {"num_steps_per_env": 4, "save_interval": 100}
    if major == "2":
        config["empirical_normalization"] = True
    else:
        config["obs_groups"] = {"policy": ["policy"], "critic": ["critic"]}
        policy |= {"actor_obs_normalization": True, "critic_obs_normalization": True}
    stem = Path(__file__).with_name(f"rsl_rl_{major}")
    with tempfile.TemporaryDirectory() as logs:
        runner = OnPolicyRunner(TaskForVersion2() if major == "2" else Task(), config, logs)
        runner.git_status_repos = []
        runner.learn(2)
        runner.save(f"{stem}.pt")
    runner.eval_mode()
    if major == "2":
        modules = {
            "obs_norm_state_dict": runner.obs_normalizer,
            "privileged": runner.privileged_obs_normalizer,
        }
    else:
        model = runner.alg.policy
        modules = {"actor": model.actor_obs_normalizer, "critic": model.critic_obs_normalizer}
    expected = {}
    for name, module in modules.items():
        batch = 10 * torch.randn(2, len(module.mean))
        expected[name] = {"input": batch.tolist(), "output": module(batch).tolist()}
    stem.with_suffix(".json").write_text(json.dumps(expected) + "\n")


if __name__ == "__main__":
    main()
