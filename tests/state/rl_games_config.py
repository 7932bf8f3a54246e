"""A tiny PPO of rl_games on single envs, without Ray."""

import torch
from rl_games.common import env_configurations, vecenv
from rl_games.torch_runner import Runner  # noqa: F401
from stable_baselines3.common.vec_env import DummyVecEnv

torch.set_printoptions(profile="default")  # importing Runner changes them for the whole process


def rl_games_config(make_env, folder):
    class Vectorised(vecenv.IVecEnv):
        def __init__(self, count):
            self.env = DummyVecEnv([make_env] * count)

        def reset(self):
            return self.env.reset()

        def step(self, actions):
            return *self.env.step(actions)[:3], {}

        def get_env_info(self):
            return {name: getattr(self.env, name) for name in ("observation_space", "action_space")}

    vecenv.register("tiny", lambda name, count, **_: Vectorised(count))
    env_configurations.register("tiny", {"vecenv_type": "tiny"})
    space = {"mu_activation": "None", "sigma_activation": "None", "fixed_sigma": True}
    space |= {"mu_init": {"name": "default"}, "sigma_init": {"name": "const_initializer", "val": 0}}
    mlp = {"units": [4], "activation": "elu", "initializer": {"name": "default"}}
    config = {
        **{"name": "tiny", "env_name": "tiny", "train_dir": str(folder), "device": "cpu"},
        **{"normalize_input": True, "normalize_value": True, "normalize_advantage": True},
        **{"num_actors": 4, "horizon_length": 16, "minibatch_size": 32, "mini_epochs": 1},
        **{"gamma": 0.9, "tau": 0.9, "learning_rate": 1e-3, "lr_schedule": None, "grad_norm": 1},
        **{"entropy_coef": 0, "e_clip": 0.2, "clip_value": True, "critic_coef": 1},
        **{"bounds_loss_coef": 0.0},
        **{"max_epochs": 2, "save_best_after": 1, "reward_shaper": {}, "torch_compile": False},
    }
    network = {"name": "actor_critic", "separate": False, "space": {"continuous": space}}
    params = {"algo": {"name": "a2c_continuous"}, "model": {"name": "continuous_a2c_logstd"}}
    params |= {"network": network | {"mlp": mlp}, "config": config, "seed": 1, "torch_threads": 0}
    return {"params": params}
