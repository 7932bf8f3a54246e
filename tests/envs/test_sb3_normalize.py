"""`to_sb3` as a `VecNormalize`, under Stable-Baselines3's real algorithms and callbacks."""

import pickle
import warnings

import cloudpickle
import gymnasium as gym
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv
from numpy.testing import assert_allclose, assert_equal
from stable_baselines3 import DQN, PPO, SAC, HerReplayBuffer
from stable_baselines3.common.callbacks import CheckpointCallback, EvalCallback
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import (
    DummyVecEnv,
    VecCheckNan,
    VecFrameStack,
    VecNormalize,
    VecTransposeImage,
    sync_envs_normalization,
)

import vecprep
from testing.scripted_env import scripted
from testing.simulators import ManiSkill, Mjlab
from vecprep._arrays import tree
from vecprep.augment import Flip
from vecprep.envs import to_sb3
from vecprep.schedules import Linear
from vecprep.wrappers import (
    AugmentObservation,
    ClipReward,
    FrameStack,
    NormalizeObservation,
    NormalizeReward,
    TransformObservation,
)

pytestmark = pytest.mark.filterwarnings("ignore:Training and eval env are not of the same type")
IMAGE = Box(0, 255, (6, 8, 3), np.uint8)


class Clock(gym.Env):
    """Shows 1000 + 100 x episode + step, pays the step's number, and is cut off after three."""

    observation_space, action_space, episode = Box(-1e6, 1e6, (1,)), Box(-1, 1, (1,)), -1

    def show(self):
        return np.float32([1000 + 100 * self.episode + self.time])

    def reset(self, *, seed=None, options=None):
        self.episode, self.time = self.episode + 1, 0
        return self.show(), {}

    def step(self, action):
        self.time += 1
        return self.show(), float(self.time), False, self.time == 3, {}


class Walk(Clock):
    """A goal env that never reaches its own goal."""

    observation_space = Dict(
        dict.fromkeys(("observation", "achieved_goal", "desired_goal"), Clock.observation_space)
    )

    def show(self):
        here = super().show()
        return {"observation": here, "achieved_goal": here, "desired_goal": here - self.time + 8}

    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, -1.0, *rest

    def compute_reward(self, achieved_goal, desired_goal, info):
        return -(np.abs(achieved_goal - desired_goal)[..., 0] > 0.5).astype(np.float32)


def vector(make=Clock, count=2, kind=SyncVectorEnv):
    return kind([make] * count, autoreset_mode="SameStep")


def both(envs, **options):
    return NormalizeReward(NormalizeObservation(envs, **options))


def frozen(envs, **options):
    return NormalizeObservation(envs, update_running_mean=False, **options)


def make(algorithm, envs, **options):
    policy = "MultiInputPolicy" if isinstance(envs.observation_space, Dict) else "MlpPolicy"
    return algorithm(policy, envs, seed=0, device="cpu", policy_kwargs={"net_arch": []}, **options)


def ppo(envs, **options):
    return make(PPO, envs, n_steps=4, batch_size=8, n_epochs=1, **options)


def filled(envs, steps=7, **options):
    """Return an off-policy model that has stored some steps of each env."""
    algorithm = DQN if isinstance(envs.action_space, Discrete) else SAC
    options |= {"buffer_size": 99, "learning_starts": 999, "train_freq": 1}
    return make(algorithm, envs, **options).learn(steps * envs.num_envs)


def stored(model):
    buffer = model.replay_buffer
    return buffer.observations, buffer.next_observations, buffer.rewards, buffer.timeouts


def idle(envs):
    return np.zeros((envs.num_envs, 1), np.float32)


def evaluated(train, evaluation):
    """Train one rollout, evaluate at its end, and return the mean return."""
    callback = EvalCallback(evaluation, eval_freq=4, n_eval_episodes=2, verbose=0)
    ppo(train).learn(8, callback=callback)
    return callback.last_mean_reward


@pytest.mark.parametrize(
    ("space", "wrap"),
    [
        (Box(0, 50, (2,)), lambda envs: both(envs, clip=0.1)),
        (Box(0, 255, (2,), np.uint8), both),
        (Box(0, 50, (2,)), lambda envs: both(envs, update_first=False)),
        (Dict(a=Box(0, 50, (2,)), b=Discrete(3)), both),
        (
            Dict(a=Box(0, 50, (2,)), b=Box(0, 9, (1,))),
            lambda envs: NormalizeObservation(both(envs, keys="a"), keys="b"),
        ),
    ],
    ids=["clipped", "bytes", "late", "dict", "two"],
)
def test_replay_holds_what_it_would_without_normalisers(space, wrap):
    def raw():
        return scripted([2, 2, 3], "SameStep", space, copy=False)

    assert_equal(stored(filled(to_sb3(wrap(raw())))), stored(filled(to_sb3(raw()))))


def test_replay_of_stacked_and_transposed_images():
    def model(wrap):
        space = Dict(camera=Box(0, 255, (36, 36, 1), np.uint8), state=Box(0, 9, (2,)))
        return filled(VecFrameStack(to_sb3(wrap(scripted([2, 3], "SameStep", space))), 2))

    assert_equal(stored(model(NormalizeReward)), stored(model(lambda envs: envs)))
    with pytest.raises(ValueError, match="Put that wrapper inside"):
        model(lambda envs: NormalizeObservation(envs, keys="state"))


def test_replay_of_images_that_are_augmented_beside_a_normalised_entry():
    def model(wrap):
        space = Dict(camera=Box(0, 255, (36, 36, 3), np.uint8), state=Box(0, 9, (2,)))
        envs = wrap(scripted([2, 3], "SameStep", space))
        return filled(to_sb3(AugmentObservation(envs, Flip(), seed=0)))

    assert_equal(stored(model(lambda x: both(x, keys="state"))), stored(model(lambda x: x)))


@pytest.mark.parametrize(("simulator", "final"), [(ManiSkill, 2), (Mjlab, 1)])
def test_replay_of_a_simulator(simulator, final):
    envs = to_sb3(both(simulator(), clip=0.1), bootstrap_from_previous=True)
    envs.action_space = Box(-1, 1, (1,))
    observations, next_observations, rewards, _ = stored(filled(envs, 3))
    assert observations["policy"][:3, 0, 0].tolist() == [0, 1, 0]
    assert next_observations["policy"][:3, 0, 0].tolist() == [1, final, 1]
    assert rewards[:3, 0].tolist() == [1, 2, 1]


def test_samples_are_on_the_present_scale():
    stack = ClipReward(both(vector()), 0, 1.5)
    model = filled(to_sb3(stack))
    batch = model.replay_buffer.sample(200, env=model.get_vec_normalize_env())
    rewards = np.minimum(np.arange(1, 4) / stack.env.return_rms.std, 1.5)
    assert_allclose(np.unique(batch.rewards), np.unique(rewards), 1e-5)
    stats, raw = vecprep.normalizer_of(stack).stats, [1000, 1001, 1002, 1100, 1101, 1102, 1200]
    assert_allclose(np.unique(batch.observations), (raw - stats.mean) / stats.std, 1e-5)
    model.train(1, 8)


@pytest.mark.parametrize("kind", [SyncVectorEnv, AsyncVectorEnv])
def test_hindsight_rewards_come_from_raw_goals(kind):
    envs = to_sb3(NormalizeObservation(vector(Walk, kind=kind)))
    model = filled(envs, 12, replay_buffer_class=HerReplayBuffer)
    rewards = model.replay_buffer.sample(2000, env=model.get_vec_normalize_env()).rewards
    envs.close()
    # Four in five get the goal of this step or of a later one, and only this step's is reached.
    expected = 0.8 * (1 / 3 + 1 / 2 + 1) / 3
    assert (rewards == 0).float().mean().item() == pytest.approx(expected, abs=0.04)


@pytest.mark.parametrize(
    "wrap",
    [lambda envs: FrameStack(envs, 2), lambda envs: TransformObservation(envs, np.tanh)],
    ids=["frames", "function"],
)
def test_a_wrapper_outside_the_normaliser_is_right_or_refused(wrap):
    envs = to_sb3(wrap(NormalizeObservation(vector())))
    ppo(envs).learn(8)
    for refused in envs.get_original_obs, lambda: envs.normalize_obs([1.0]), lambda: filled(envs):
        with pytest.raises(
            ValueError, match=r"outside NormalizeObservation.*Put that wrapper inside"
        ):
            refused()
    # With fixed statistics, what the policy saw stays right.
    fixed, twin = (
        to_sb3(wrap(frozen(vector(), normalizer=vecprep.normalizer_of(envs)))) for _ in "ab"
    )
    model = filled(fixed)
    assert_equal(stored(model), stored(filled(twin.venv)))
    assert_equal(fixed.normalize_obs(stored(model)[0]), stored(model)[0])
    fixed.training = True
    with pytest.raises(ValueError, match="Put that wrapper inside"):
        model.learn(2, reset_num_timesteps=False)


def test_what_replay_cannot_repeat_is_refused():
    class Halved(gym.vector.VectorWrapper):
        def step(self, actions):
            observations, rewards, *rest = self.env.step(actions)
            return observations, rewards / 2, *rest

    for stack in NormalizeReward(vector(), per_env=True), Halved(NormalizeReward(vector())):
        with pytest.raises(ValueError, match="Leave out per_env, or use vecprep's"):
            filled(to_sb3(stack))
    with pytest.raises(ValueError, match="use float32"):
        filled(to_sb3(both(vector(), dtype="float16")))
    fixed = frozen(vector(Walk))
    fixed.normalizer.update(fixed.env.reset()[0])
    with pytest.raises(ValueError, match="Put that wrapper inside"):
        filled(to_sb3(FrameStack(fixed, 2)), replay_buffer_class=HerReplayBuffer)
    with pytest.raises(ValueError, match="normalised twice"):
        VecNormalize(to_sb3(both(vector()))).reset()


def test_it_has_the_members_of_a_vec_normalize():
    stack = NormalizeReward(NormalizeObservation(vector(), clip=5), gamma=0.5, clip=None)
    envs = to_sb3(stack)
    assert (envs.norm_obs, envs.norm_reward, envs.training, envs.gamma) == (True, True, True, 0.5)
    assert (envs.clip_obs, envs.clip_reward, envs.epsilon) == (5, np.inf, 1e-8)
    envs.reset()
    observations, rewards = [envs.step(idle(envs)) for _ in range(2)][-1][:2]
    assert envs.get_original_obs().tolist() == envs.old_obs.tolist() == [[1002], [1002]]
    assert (envs.get_original_reward().tolist(), envs.returns.tolist()) == ([2, 2], [2.5, 2.5])
    assert_equal(envs.normalize_obs(envs.get_original_obs()), observations)
    assert_allclose(envs.unnormalize_obs(observations), 1002)
    assert_allclose(envs.unnormalize_reward(rewards), 2, 1e-6)
    assert (envs.obs_rms.mean, envs.ret_rms.count) == (1001, 4)
    other = to_sb3(both(vector()))
    other.obs_rms, other.ret_rms = envs.obs_rms, envs.ret_rms  # which shares them
    other.obs_rms.var, other.ret_rms.var = [7], 7
    assert stack.env.obs_rms.var == stack.return_rms.var == 7
    twin = pickle.loads(cloudpickle.dumps(envs))
    assert_equal(twin.get_original_obs(), envs.get_original_obs())
    envs.training = envs.norm_reward = False
    assert envs.step(idle(envs))[1].tolist() == [3, 3]
    assert (envs.obs_rms.count, envs.ret_rms.count) == (6, 4)
    with pytest.raises(AttributeError, match="clip_obs is fixed"):
        envs.clip_obs = 3
    assert ppo(to_sb3(vector())).get_vec_normalize_env() is None


def test_nothing_is_normalised_without_statistics_unless_it_learns():
    envs = to_sb3(both(vector()))
    envs.training = False
    raw = envs.reset()
    for refused in envs.normalize_obs, envs.unnormalize_obs, envs.step:
        with pytest.raises(RuntimeError, match="no statistics"):
            refused(raw)
    envs.obs_rms.mean, envs.obs_rms.var = [990], [25]
    assert_allclose(envs.normalize_obs(envs.get_original_obs()), 2)
    envs.step(idle(envs))  # the refused step did not reach the envs, so no reset is needed


EVALUATIONS = {
    "both": lambda: to_sb3(NormalizeReward(frozen(vector(count=1)), update_running_mean=False)),
    "observations": lambda: to_sb3(frozen(vector())),
    "rewards": lambda: to_sb3(NormalizeReward(vector(), per_env=True)),
    "none": lambda: to_sb3(vector()),
    "stock": lambda: VecNormalize(DummyVecEnv([lambda: Monitor(Clock())]), training=False),
}


@pytest.mark.parametrize("name", EVALUATIONS)
def test_evaluation_shows_the_policy_what_training_would(name):
    train, evaluation = to_sb3(both(vector())), EVALUATIONS[name]()
    for _ in range(2):  # the statistics move between two evaluations
        assert evaluated(train, evaluation) == 6
        stats, seen = train.obs_rms, evaluation.reset()
        raw = evaluation.env_method("show")
        assert_allclose(seen, np.clip((raw - stats.mean) / stats.std, -10, 10), 1e-5)
    assert stats.count == 2 * 12  # none of them from evaluation
    if name in ("both", "stock"):
        assert evaluation.ret_rms.var == train.ret_rms.var


def test_evaluation_leaves_shared_statistics_shared():
    stack = both(vector())
    evaluation = frozen(vector())
    evaluation.obs_rms = stack.env.obs_rms
    evaluated(to_sb3(stack), to_sb3(evaluation))
    stack.reset()
    assert evaluation.obs_rms.count == stack.env.obs_rms.count == 14


def test_the_stock_function_copies_statistics_both_ways():
    ours, stock = to_sb3(both(vector())), VecNormalize(DummyVecEnv([Clock]))
    ours.reset()
    for source, target in (ours, stock), (stock, ours):
        source.reset()
        sync_envs_normalization(source, target)
        assert_equal(*((own.obs_rms.mean, own.obs_rms.count) for own in (source, target)))


def test_scaled_rewards_ask_nothing_of_the_evaluation_env():
    assert evaluated(to_sb3(NormalizeReward(vector())), Monitor(Clock())) == 6
    assert evaluated(to_sb3(vector()), Monitor(Clock())) == 6

    def images():
        return scripted([1, 1], "SameStep", IMAGE)

    for wrap in VecTransposeImage, lambda envs: envs:
        assert evaluated(to_sb3(NormalizeReward(images())), wrap(to_sb3(images()))) == 2


def test_an_evaluation_stack_with_no_normaliser_raises_no_warning():
    with warnings.catch_warnings(action="error"):
        assert evaluated(to_sb3(NormalizeReward(vector())), to_sb3(vector())) == 6


def test_an_evaluation_env_that_cannot_be_normalised_is_refused():
    stack = NormalizeObservation(vector())
    with pytest.raises(ValueError, match=r"gives raw ones.*update_running_mean=False"):
        evaluated(to_sb3(stack), Monitor(Clock()))
    with pytest.raises(ValueError, match="gives raw ones"):
        evaluated(to_sb3(FrameStack(stack, 2)), to_sb3(FrameStack(vector(), 2)))
    own = gym.wrappers.TransformObservation(Monitor(Clock()), stack.normalizer.normalize, None)
    assert evaluated(to_sb3(stack), own) == 6


@pytest.mark.parametrize(
    ("env", "options"), [(Clock, {"clip": 1.0}), (Walk, {"keys": "observation"})]
)
def test_a_checkpoint_opens_on_a_stack_on_a_plain_env_and_alone(tmp_path, env, options):
    train = to_sb3(both(vector(env), **options))
    ppo(train).learn(8, callback=CheckpointCallback(4, tmp_path, save_vecnormalize=True))
    path, raw = tmp_path / "rl_model_vecnormalize_8_steps.pkl", train.get_original_obs()
    assert b"vecprep.wrappers._" not in path.read_bytes()
    train.training, stack = False, both(vector(env), **options)
    ours = VecNormalize.load(path, to_sb3(stack))
    stock = VecNormalize.load(path, DummyVecEnv([env] * 2))
    fewer = VecNormalize.load(path, VecCheckNan(to_sb3(frozen(vector(env), **options))))
    assert (stack.return_rms.var, stock.ret_rms.var) == (train.ret_rms.var,) * 2
    assert type(stock) is VecNormalize

    def assert_normalized(actual, given):
        for key, leaf in tree.flatten(train.normalize_obs(given)).items():
            assert_allclose(actual[key] if key else actual, leaf, 1e-5)

    assert_normalized(vecprep.import_normalizer(path).normalize(raw), raw)
    for loaded in ours, stock, fewer:
        loaded.training = False
        assert_normalized(loaded.reset(), loaded.get_original_obs())
    PPO.load(tmp_path / "rl_model_8_steps", ours).learn(8)


def test_a_checkpoint_that_does_not_fit_changes_nothing(tmp_path):
    train = to_sb3(both(vector(), center=False))
    train.reset()
    train.save(path := tmp_path / "statistics.pkl")
    for other in DummyVecEnv([Clock]), to_sb3(NormalizeReward(vector())):
        with pytest.raises(ValueError, match="holds NormalizeReward, NormalizeObservation: load"):
            VecNormalize.load(path, other)
    other = NormalizeObservation(NormalizeReward(vector(), clip=1), center=False)
    with pytest.raises(ValueError, match="clip"):
        VecNormalize.load(path, to_sb3(other))
    assert other.obs_rms.count == 0
    assert VecNormalize.load(path, to_sb3(both(vector(), center=False))).obs_rms.count == 2


def test_a_learning_rate_falls_and_is_saved(tmp_path):
    schedule = Linear(1e-3, 0, 2000)
    with pytest.raises(ValueError, match="for_sb3"):
        ppo(to_sb3(vector()), learning_rate=schedule).learn(16)
    model = ppo(to_sb3(vector()), learning_rate=schedule.for_sb3(1000)).learn(16)
    assert model.policy.optimizer.param_groups[0]["lr"] == 5e-4
    model.save(tmp_path / "model")
    assert PPO.load(tmp_path / "model", device="cpu").lr_schedule(0.5) == 7.5e-4
