from unittest import mock

import cloudpickle
import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from numpy.testing import assert_allclose, assert_equal
from stable_baselines3 import PPO, SAC
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, VecCheckNan, VecFrameStack

import vecprep
from testing.scripted_env import BOX, Scripted, scripted
from testing.simulators import ManiSkill, Mjlab
from vecprep.envs import to_sb3
from vecprep.wrappers import (
    ClipReward,
    FrameStack,
    NormalizeObservation,
    NormalizeReward,
    RecordEpisodeStatistics,
)

SAME_STEP = AutoresetMode.SAME_STEP


def same_step(env_id, count):
    return gym.make_vec(env_id, count, "sync", {"autoreset_mode": "SameStep"})


def normalized(envs, **options):
    return to_sb3(NormalizeReward(NormalizeObservation(envs), **options))


@pytest.mark.parametrize("space", [BOX, Dict(a=BOX, b=Discrete(3))], ids=["box", "dict"])
def test_it_steps_as_stable_baselines3s_own(space):
    ours = to_sb3(scripted([2, 3], SAME_STEP, space, copy=False))
    theirs = DummyVecEnv([lambda n=n: Monitor(Scripted(n, space)) for n in (2, 3)])
    assert (ours.observation_space, ours.action_space) == (space, theirs.action_space)
    results = [
        [envs.reset(), *(envs.step(np.zeros(2, int)) for _ in range(9))] for envs in (ours, theirs)
    ]
    for *_, infos in results[0][1:] + results[1][1:]:
        for info in infos:
            info.get("episode", {}).pop("t", None)
    assert_equal(*results)
    assert results[0][4][3][0]["TimeLimit.truncated"]
    assert results[0][4][1].dtype == np.float32


@pytest.mark.parametrize("own_statistics", [False, True])
def test_returns_are_raw_beneath_any_of_the_reward_wrappers(own_statistics):
    envs = NormalizeReward(ClipReward(ManiSkill(), 0, 1))
    envs = to_sb3(RecordEpisodeStatistics(envs) if own_statistics else envs)
    envs.reset()
    infos = [envs.step(np.zeros((3, 1)))[3] for _ in range(2)][-1]
    assert (infos[0]["episode"]["r"], infos[0]["episode"]["l"]) == (3, 2)
    assert [key for info in infos[1:] for key in info if "episode" in key] == []


@pytest.mark.parametrize("axis", [1, -1])
@pytest.mark.parametrize("space", [BOX, Box(0, 255, (2, 4, 3), np.uint8)], ids=["box", "image"])
def test_frame_stacks_and_their_final_ones_equal_vec_frame_stacks(space, axis):
    ours = to_sb3(FrameStack(scripted([2, 5], SAME_STEP, space), 3, padding="zero", axis=axis))
    order = "first" if axis == 1 else "last"
    theirs = VecFrameStack(to_sb3(scripted([2, 5], SAME_STEP, space)), 3, order)
    assert ours.observation_space == theirs.observation_space
    assert_equal(ours.reset(), theirs.reset())
    for _ in range(6):
        (stacks, _, dones, infos), expected = (e.step(np.zeros(2, int)) for e in (ours, theirs))
        assert_equal(stacks, expected[0])
        for env in np.flatnonzero(dones):
            final = infos[env]["terminal_observation"]
            assert_equal(final, expected[3][env]["terminal_observation"])


def test_a_pickle_names_no_private_module():
    envs = normalized(scripted([2, 3], SAME_STEP))
    envs.reset()
    data = cloudpickle.dumps(envs)
    assert b"vecprep.wrappers._" not in data
    assert_equal(*(own.step(np.zeros(2, int))[:3] for own in (cloudpickle.loads(data), envs)))


def test_episodes_are_logged_raw_and_the_stack_is_reached(tmp_path):
    envs = VecCheckNan(normalized(scripted([2], SAME_STEP)))
    envs.reset()
    envs.step(np.zeros(1, int))
    info = envs.step(np.zeros(1, int))[3][0]
    assert (info["episode"]["r"], info["episode"]["l"]) == (7, 2)
    final = envs.env.unwrapped.envs[0].observations[-2]
    normalizer = vecprep.normalizer_of(envs)
    assert_allclose(info["terminal_observation"], normalizer.normalize(final[None])[0], atol=1e-6)
    vecprep.set_training(envs, False)
    envs.step(np.zeros(1, int))
    vecprep.save(envs, tmp_path / "state")
    assert vecprep.load_normalizer(tmp_path / "state").stats.count == 4


def test_an_episode_is_logged_with_the_time_since_the_start_as_by_a_monitor():
    with mock.patch("time.time", return_value=10) as clock:
        both = to_sb3(scripted([1], SAME_STEP)), DummyVecEnv([lambda: Monitor(Scripted(1))])
        for clock.return_value in 12, 17:
            for envs in both:
                envs.reset()
                assert envs.step(np.zeros(1, int))[3][0]["episode"]["t"] == clock() - 10


def test_a_monitor_around_each_env_keeps_its_say():
    def make():
        return gym.wrappers.ClipReward(Monitor(Scripted(1)), 0, 1)

    envs = to_sb3(SyncVectorEnv([make], autoreset_mode=SAME_STEP))
    envs.reset()
    assert envs.step(np.zeros(1, int))[3][0]["episode"]["r"] == 2


def test_a_simulator_gets_tensors_and_gives_arrays():
    envs = to_sb3(NormalizeReward(simulator := ManiSkill()))
    first = envs.reset()
    assert "episode" not in envs.step(np.ones((3, 1), np.float32))[3][0]
    observations, _, dones, infos = envs.step(np.ones((3, 1), np.float32))
    assert isinstance(simulator.unwrapped.actions, torch.Tensor)
    assert first["policy"].tolist() == [[0], [100], [200]]
    assert observations["policy"].tolist() == [[0], [102], [202]]
    assert dones.tolist() == [info["TimeLimit.truncated"] for info in infos] == [True, False, False]
    assert (infos[0]["terminal_observation"], infos[0]["episode"]["r"]) == ({"policy": [2]}, 3)
    assert envs.get_attr("max_episode_length", [0, 2]) == [99, 99]


def test_without_final_observations_the_previous_one_stands_in_only_on_request():
    refusing, envs = to_sb3(Mjlab()), to_sb3(Mjlab(), bootstrap_from_previous=True)
    for each in refusing, envs:
        each.reset()
        each.step(np.zeros((3, 1)))
    assert envs.step(np.zeros((3, 1)))[3][0]["terminal_observation"] == {"policy": [1]}
    with pytest.raises(ValueError, match=r"no final observation.*bootstrap_from_previous"):
        refusing.step(np.zeros((3, 1)))
    with pytest.raises(gym.error.ResetNeeded):  # or the returns of two episodes would be joined
        refusing.step(np.zeros((3, 1)))


@pytest.mark.parametrize("kind", [SyncVectorEnv, AsyncVectorEnv])
def test_the_single_envs_are_reached(kind):
    envs = to_sb3(NormalizeReward(scripted([2, 3], SAME_STEP, kind=kind)))
    assert envs.get_attr("length", 1) == [3]
    assert not envs.has_attr("action_masks")
    envs.set_attr("length", 5)
    assert envs.get_attr("length") == [5, 5]
    assert len(envs.env_method("observe")) == 2
    envs.set_attr("length", 7, [1])
    assert envs.get_attr("length", [1, 0]) == [7, 5]
    assert len(envs.env_method("observe", indices=0)) == 1
    assert [len(seen) for seen in envs.get_attr("observations")] == [2, 1]
    with pytest.raises(AttributeError, match="absent"):
        envs.env_method("absent")
    with pytest.raises(IndexError):
        envs.set_attr("length", 9, [0, 2])
    assert envs.get_attr("length") == [5, 7]  # and no worker has ended
    assert envs.env_is_wrapped(NormalizeReward) == [True, True]
    assert envs.env_is_wrapped(FrameStack, 0) == [False]
    envs.close()


@pytest.mark.parametrize("kind", [SyncVectorEnv, AsyncVectorEnv])
def test_each_single_envs_wrappers_are_seen(kind):
    makers = [lambda: Scripted(2), lambda: gym.wrappers.TimeLimit(Scripted(2), 9)]
    envs = to_sb3(kind(makers, autoreset_mode=SAME_STEP))
    assert envs.env_is_wrapped(gym.wrappers.TimeLimit) == [False, True]
    envs.close()


def test_a_simulator_gives_each_env_its_share():
    class Masked(Mjlab):
        render_mode, metadata = "rgb_array", {"render_fps": 50}

        def action_masks(self):
            return self.lengths[:, None] > torch.tensor([2, 3])

        def compute_reward(self, achieved, desired, info):
            return achieved - desired

        def render(self):
            return np.ones((4, 6, 3), np.uint8)

    envs = to_sb3(NormalizeObservation(simulator := Masked()))
    assert envs.has_attr("action_masks")
    assert np.stack(envs.env_method("action_masks")).tolist() == [[0, 0], [1, 0], [1, 1]]
    assert_equal(envs.env_method("action_masks", indices=1), [[True, False]])
    assert_equal(envs.env_method("compute_reward", np.ones(3), 0, {}, indices=[0]), [np.ones(3)])
    envs.set_attr("lengths", 7, [2, 0])
    assert (envs.get_attr("lengths", [0, 1]), simulator.lengths.tolist()) == ([7, 3], [7, 3, 7])
    envs.set_attr("max_episode_length", 5)
    for part in lambda: envs.env_method("close", indices=0), lambda: envs.set_attr("cfg", 1, 0):
        with pytest.raises(ValueError, match="leave out indices"):
            part()
    assert (simulator.max_episode_length, hasattr(simulator, "was_closed")) == (5, False)
    assert envs.get_attr("action_space", 0) == [envs.action_space]
    assert (envs.render().shape, envs.metadata["render_fps"]) == ((4, 6, 3), 50)


class Talking(Scripted):
    render_mode, metadata = "rgb_array", {"render_modes": ["rgb_array"], "render_fps": 5}

    def reset(self, *, seed=None, options=None):
        return super().reset()[0], {"level": self.episodes, "time": 0, **(options or {})}

    def step(self, action):
        return *super().step(action)[:4], {"time": self.time, "nested": {"length": self.length}}

    def render(self):
        return np.full((2, 2, 3), self.time, np.uint8)


class Counting(gym.vector.VectorWrapper):
    def step(self, actions):
        *result, info = self.env.step(actions)
        return *result, {**info, "raw_reward": result[1], "_raw_reward": np.ones(2, bool)}


@pytest.mark.parametrize("wrap", [NormalizeReward, Counting])
def test_infos_options_and_pictures_are_those_of_its_own_envs(wrap):
    makers = [lambda: Talking(2), lambda: Talking(3)]
    ours, theirs = (
        to_sb3(wrap(SyncVectorEnv(makers, autoreset_mode=SAME_STEP))),
        DummyVecEnv(makers),
    )
    for envs in ours, theirs:
        envs.set_options([{"hard": True}, {}])
        envs.reset()
    for _ in range(7):
        assert_equal(ours.reset_infos, theirs.reset_infos)
        assert_equal(ours.render(), theirs.render())
        infos, (_, rewards, _, expected) = (e.step(np.zeros(2, int)) for e in (ours, theirs))
        assert [info.pop("raw_reward") for info in infos[3]] == rewards.tolist()
        assert_equal([{k: x for k, x in i.items() if k != "episode"} for i in infos[3]], expected)
    assert ours.metadata["render_fps"] == 5


def test_logged_returns_are_whole_over_gymnasiums_episode_statistics():
    envs = gym.wrappers.vector.RecordEpisodeStatistics(scripted([3], SAME_STEP))
    envs = to_sb3(NormalizeReward(envs))
    envs.reset()
    infos = [envs.step(np.zeros(1, int))[3][0] for _ in range(9)]
    assert [(info["episode"]["r"], info["episode"]["l"]) for info in infos[2::3]] == [(15, 3)] * 3


def test_stacked_colour_frames_are_an_image():
    envs = FrameStack(scripted([2], SAME_STEP, Box(0, 255, (36, 36, 3), np.uint8)), 4, axis=-1)
    model = PPO("CnnPolicy", to_sb3(envs), n_steps=2, batch_size=2)
    assert model.observation_space.shape == (12, 36, 36)


def test_seeds_are_those_of_its_own_envs():
    ours, theirs = to_sb3(same_step("CartPole-v1", 3)), make_vec_env("CartPole-v1", 3)
    for envs in ours, theirs:
        envs.seed(5)
        envs.set_options({"low": 0.1, "high": 0.2})
    assert_equal(ours.reset(), theirs.reset())
    assert_equal(ours.reset(), theirs.reset())


def test_bad_input():
    with pytest.raises(ValueError, match=r"SAME_STEP, but the envs have NEXT_STEP.*SameStep"):
        to_sb3(NormalizeObservation(gym.make_vec("CartPole-v1", 2)))
    with pytest.raises(TypeError, match="single env"):
        to_sb3(gym.make("CartPole-v1"))
    with pytest.raises(TypeError, match=r"not Stable-Baselines3's DummyVecEnv.*to_sb3"):
        NormalizeObservation(make_vec_env("CartPole-v1", 2))
    with pytest.raises(ValueError, match="scaled returns"):
        to_sb3(
            gym.wrappers.vector.RecordEpisodeStatistics(NormalizeReward(scripted([2], SAME_STEP)))
        )


class Reach(gym.Env):
    """Pays for an action near a goal that is seen on a scale of thousands; never terminates."""

    observation_space, action_space = Box(0, 10_000, (1,)), Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.goal = self.np_random.uniform(-0.8, 0.8)
        return np.float32([5000 + 1000 * self.goal]), {}

    def step(self, action):
        reward = 1 - abs(float(action[0]) - self.goal)
        return self.reset()[0], reward, False, False, {}


@pytest.mark.slow
def test_sac_learns_and_bootstraps_time_limits():
    def make():
        return gym.wrappers.TimeLimit(Reach(), 2)

    envs = to_sb3(NormalizeObservation(SyncVectorEnv([make] * 8, autoreset_mode=SAME_STEP)))
    options = {
        "learning_rate": 3e-3,
        "gamma": 0.75,
        "tau": 0.1,
        "ent_coef": 0.005,
        "batch_size": 64,
    }
    model = SAC("MlpPolicy", envs, policy_kwargs={"net_arch": [32, 32]}, seed=0, **options)
    model.learn(4000)
    vecprep.set_training(envs, False)
    assert evaluate_policy(model, envs, 40)[0] > 1.8  # a constant action gets 1.2
    seen = torch.as_tensor(envs.reset())
    value = model.critic(seen, model.actor(seen, deterministic=True))[0].mean().item()
    assert 3.3 < value < 4.3  # 1 / (1 - gamma); taking the limit as an end gives 1.6


@pytest.mark.slow
def test_ppo_learns_cartpole():
    envs = normalized(same_step("CartPole-v1", 8))
    options = {"n_steps": 32, "batch_size": 128, "learning_rate": 1e-3, "gae_lambda": 0.8}
    model = PPO("MlpPolicy", envs, seed=0, **options).learn(10_000)
    assert all(episode["r"] == episode["l"] for episode in model.ep_info_buffer)
    vecprep.set_training(envs, False)
    assert evaluate_policy(model, envs, 8)[0] > 150  # a random policy gets 22
