from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box
from rsl_rl.env import VecEnv
from rsl_rl.runners import OnPolicyRunner
from tensordict import TensorDict
from torch.testing import assert_close

import vecprep
from testing.simulators import Direct, ManagerBased, ManiSkill, Mjlab, Physics, made, play
from tests.state.rsl_rl_env import Task
from vecprep.envs import from_rsl_rl, to_rsl_rl
from vecprep.wrappers import (
    FrameStack,
    NormalizeObservation,
    NormalizeReward,
    RecordEpisodeStatistics,
    TransformObservation,
)

ACTIONS = torch.zeros(3, 1)


class Clock(gym.Env):
    """One env of `Physics`, in float64. Env 1 terminates as its time runs out."""

    observation_space, action_space = Box(-np.inf, np.inf, (1,), np.float64), Box(-1, 1, (1,))

    def __init__(self, index):
        self.index = index

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return np.array([100.0 * self.index]), {}

    def step(self, action):
        assert isinstance(action, np.ndarray)
        self.time += 1
        ended = self.time == (2, 3, 99)[self.index]
        observation = np.array([100.0 * self.index + self.time])
        return observation, self.time, ended and self.index == 1, ended, {}


def clocks(mode):
    return gym.vector.SyncVectorEnv([partial(Clock, i) for i in range(3)], autoreset_mode=mode)


class Playground(Physics):
    """As MuJoCo Playground's wrapper: flags are floats, and `get_observations` resets."""

    num_actions, seed = 1, 0

    def reset(self):
        return TensorDict(self.restart(None)[0], [3])

    get_observations = reset

    def step(self, action):
        observations, rewards, _, ended, _ = super().step(action)
        time_outs = ended * torch.tensor([1.0, 0.0, 1.0])
        return TensorDict(observations, [3]), rewards, ended.float(), {"time_outs": time_outs}


# How to make it, whether it has final observations, and whether env 1 times out.
ENVS = {
    **{mode: (partial(clocks, mode), True, False) for mode in ("SameStep", "NextStep", "Disabled")},
    "mjlab": (Mjlab, False, True),
    "mjlab without autoreset": (partial(Mjlab, auto_reset=False), True, True),
    "Isaac Lab": (partial(made, Direct), False, True),
    "ManiSkill": (ManiSkill, True, True),
    "Playground": (lambda: from_rsl_rl(Playground()), False, False),
    "there and back": (lambda: from_rsl_rl(to_rsl_rl(clocks("NextStep"))), True, False),
}


@pytest.mark.parametrize("frames", [1, 2])
@pytest.mark.parametrize("name", ENVS)
def test_steps_are_the_stacks_and_stay_unchanged(name, frames):
    make, has_finals, times_out = ENVS[name]
    env = to_rsl_rl(FrameStack(make(), 2, axis=-1) if frames == 2 else make())
    assert isinstance(env, VecEnv)
    assert (env.num_envs, env.num_actions, env.device.type) == (3, 1, "cpu")
    first, steps = env.get_observations(), []
    for _ in range(7):
        steps.append(env.step(ACTIONS))
        assert env.get_observations() is steps[-1][0]

    def observed(time):
        stack = torch.stack([(time - 1).clamp(min=0), time], 1) + 100 * torch.arange(3.0)[:, None]
        return stack[:, -frames:]

    lengths = torch.tensor([2, 3, 99])
    assert_close(first["policy"], observed(torch.zeros(3)))
    for step, (observations, rewards, dones, extras) in enumerate(steps):
        time = step % lengths + 1.0
        ended = time == lengths
        assert_close((observations["policy"], rewards), (observed(time * ~ended), time))
        assert_close(dones, ended.long())
        assert_close(extras["time_outs"], ended & torch.tensor([True, times_out, True]))
        assert ("final_obs" in extras) == (has_finals and ended.any())
        if "final_obs" in extras:
            assert_close(extras["final_obs"]["policy"][ended], observed(time)[ended])
    assert env.episode_length_buf.tolist() == [1, 1, 7]


def test_the_simulators_settings_hold():
    simulator = ManagerBased()
    simulator.cfg.is_finite_horizon, simulator.episode_length_buf = True, torch.zeros(3)
    env = to_rsl_rl(NormalizeObservation(simulator))
    env.episode_length_buf = torch.ones(3)
    assert (env.cfg, env.unwrapped, env.max_episode_length) == (simulator.cfg, simulator, 99)
    assert simulator.episode_length_buf.tolist() == env.episode_length_buf.tolist() == [1, 1, 1]
    assert "time_outs" not in play(env, 2)[3]
    assert vecprep.normalizer_of(env).stats["policy"].count == 9


def test_sac_trains_on_a_stack_and_logs_raw_returns(tmp_path, capsys):
    env = to_rsl_rl(RecordEpisodeStatistics(NormalizeReward(clocks("NextStep"))))
    squashed = {"class_name": "SquashedGaussianDistribution"}
    sac = {"num_warmup_transitions": 9, "batch_size": 4, "replay_buffer_capacity": 99}
    config = {
        "algorithm": {"class_name": "SAC", "num_updates": 1, **sac},
        "actor": {"class_name": "MLPModel", "hidden_dims": [4], "distribution_cfg": squashed},
        "critic": {"class_name": "QMLPModel", "hidden_dims": [4]},
        "obs_groups": {"actor": ["policy"], "critic": ["policy"]},
        **{"num_steps_per_env": 6, "save_interval": 9},
    }
    OnPolicyRunner(env, config, str(tmp_path)).learn(1, init_at_random_ep_len=True)
    assert "Episode/r: 4.2000" in capsys.readouterr().out  # three returns of 3, and two of 6


def test_to_rsl_rl_refuses_what_it_cannot_train_on():
    with pytest.raises(TypeError, match="continuous"):
        to_rsl_rl(gym.make_vec("CartPole-v1", 2, "sync"))
    with pytest.raises(ValueError, match="SAME_STEP or a partial reset"):
        to_rsl_rl(gym.make_vec("CartPole-v1", 2))
    with pytest.raises(TypeError, match="single env"):
        to_rsl_rl(gym.make("Pendulum-v1"))


def test_from_rsl_rl_takes_the_wrappers():
    envs = NormalizeObservation(from_rsl_rl(simulator := Playground()))
    assert (envs.unwrapped, envs.max_episode_length) == (simulator, 99)
    envs.reset(seed=0)
    _, _, terminated, truncated, _ = play(envs, 6)
    assert (terminated.tolist(), truncated.tolist()) == ([False, True, False], [True, False, False])
    with pytest.raises(ValueError, match="no partial reset"):
        envs.reset(env_ids=[1])
    assert simulator.time.tolist() == [0, 0, 6]
    assert vecprep.normalizer_of(envs).stats["policy"].count == 21


def test_from_rsl_rl_on_an_env_without_reset():
    envs = from_rsl_rl(Task())
    observations, _ = envs.reset()
    assert {key: x.numpy() for key, x in observations.items()} in envs.observation_space
    assert not envs.step(envs.action_space.sample())[3].any()
    with pytest.raises(ValueError, match="Task has no reset"):
        envs.reset()
    with pytest.raises(TypeError, match=r"lacks \['num_actions', 'get_observations'\]"):
        from_rsl_rl(Mjlab())


class Adapter:
    """What the adapters of mjlab and Isaac Lab do when they are made."""

    def __init__(self, env):
        self.env = env
        self.num_envs = self.unwrapped.num_envs

    @property
    def unwrapped(self):
        return self.env.unwrapped


@pytest.mark.parametrize(
    ("name", "method"),
    [("RslRlVecEnvWrapper", "get_observations"), ("IsaacLabTorchRLWrapper", "_reset")],
)
def test_adapters_that_read_the_simulator_are_refused(name, method):
    adapter = type(name, (Adapter,), {})
    transform = partial(TransformObservation, func=lambda x: x)
    for wrapper in NormalizeObservation, partial(FrameStack, size=2), transform:
        envs = NormalizeReward(wrapper(Mjlab()))
        with pytest.raises(ValueError, match=f"{name}.{method} reads observations"):
            adapter(envs)
        assert type("Mended", (adapter,), {method: None})(envs).num_envs == 3
    assert adapter(NormalizeReward(Mjlab())).num_envs == 3
