"""Imports, against the output of the real libraries, on files that they write."""

import json
import pickle
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete
from gymnasium.wrappers import vector
from gymnasium.wrappers.utils import RunningMeanStd as GymnasiumMoments
from rl_games.algos_torch.running_mean_std import RunningMeanStd, RunningMeanStdObs
from rl_games.torch_runner import Runner
from rsl_rl.modules import EmpiricalDiscountedVariationNormalization, EmpiricalNormalization
from rsl_rl.runners import OnPolicyRunner
from skrl.resources.preprocessors.torch import RunningStandardScaler
from stable_baselines3 import PPO
from stable_baselines3.common.vec_env import DummyVecEnv, VecMonitor, VecNormalize

import vecprep
from tests.state.rl_games_config import rl_games_config
from tests.state.rsl_rl_env import Task
from vecprep.state import import_normalizer

FILES = Path(__file__).with_name("files")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def probe(*shape):
    """Values near the statistics, and far enough away to meet any clip."""
    scales = np.logspace(-2, 3, 40).reshape(-1, *[1] * len(shape))
    return (scales * np.random.default_rng(0).normal(size=(40, *shape))).astype(np.float32)


def assert_matches(normalizer, function, *shape):
    batch = torch.from_numpy(probe(*shape))
    assert_close(normalizer.normalize(batch), function(batch))


def assert_close(ours, theirs):
    assert ours.shape == theirs.shape
    np.testing.assert_allclose(ours, theirs, rtol=1e-5, atol=1e-5)


class Noise(gym.Env):
    action_space = Box(-1, 1, (2,))

    def __init__(self, space=None):
        self.observation_space = space or Box(-2, 7, (3,))
        self.observation_space.seed(0)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=0)
        return self.observation_space.sample(), {}

    def step(self, action):
        ended = self.np_random.random() < 0.2
        return self.observation_space.sample(), self.np_random.normal(2, 3), ended, False, {}


def stepped(env, count=2):
    env.reset()
    for _ in range(20):
        env.step(np.zeros((count, 2), np.float32))
    return env


def vec_normalize(space=None, **options):
    return stepped(VecNormalize(DummyVecEnv([partial(Noise, space)] * 2), **options))


def dumped(obj, folder, protocol=None):
    (folder / "file.pkl").write_bytes(pickle.dumps(obj, protocol))
    return folder / "file.pkl"


@pytest.mark.parametrize("form", ["live", "stack", "model", "state", "file", *range(6)])
def test_sb3(form, tmp_path):
    source = env = vec_normalize(clip_obs=3.0, clip_reward=1.5, epsilon=0.3)
    if form == "stack":
        source = VecMonitor(env)
    elif form == "model":
        source = PPO("MlpPolicy", env, device="cpu")
    elif form == "state":
        source = env.__getstate__()
    elif form == "file":
        env.save(source := tmp_path / "vecnormalize.pkl")
    elif form != "live":
        source = dumped(env, tmp_path, protocol=form)
    observations, rewards = import_normalizer(source), import_normalizer(source, name="ret_rms")
    assert_close(observations.normalize(probe(3)), env.normalize_obs(probe(3)))
    assert_close(rewards.normalize(probe()), env.normalize_reward(probe()))
    assert observations.stats.count == env.obs_rms.count


def test_sb3_dict_with_chosen_keys(tmp_path):
    image = Box(0, 255, (4, 5, 3), np.uint8)
    space = Dict({"a.b": Box(-1, 5, (2,)), "image": image, "raw": Box(0, 1), "id": Discrete(3)})
    env = vec_normalize(space, norm_obs_keys=["a.b", "image"], clip_obs=np.inf)
    env.save(tmp_path / "file.pkl")
    batch = {"a.b": probe(2), "image": probe(4, 5, 3), "raw": probe(1), "id": np.arange(40)}
    ours, theirs = (
        import_normalizer(tmp_path / "file.pkl").normalize(batch),
        env.normalize_obs(batch),
    )
    for key in batch:
        assert_close(ours[key], theirs[key])


def test_sb3_statistics_that_it_does_not_use_are_refused():
    with pytest.raises(ValueError, match="norm_reward=False"):
        import_normalizer(vec_normalize(norm_reward=False), name="ret_rms")
    with pytest.raises(ValueError, match="norm_obs=False"):
        import_normalizer(vec_normalize(norm_obs=False))


def test_learning_goes_on_as_it_would_have_unless_it_was_off():
    env = vec_normalize()
    learning = import_normalizer(env)
    env.training = False
    frozen, before = import_normalizer(env), env.obs_rms.mean.copy()
    batch = probe(3).astype(np.float64)
    for learner in (learning, frozen, env.obs_rms):
        learner.update(batch)
    np.testing.assert_allclose(learning.stats.var, env.obs_rms.var, rtol=1e-12)
    np.testing.assert_array_equal(frozen.stats.mean, before)


@pytest.mark.parametrize("form", ["live", "file"])
def test_gymnasium_stack(form, tmp_path):
    inner = vector.NormalizeObservation(gym.vector.SyncVectorEnv([partial(Noise)] * 2), 0.2)
    env = stepped(vector.RecordEpisodeStatistics(vector.NormalizeReward(inner, epsilon=0.7)))
    inner.update_running_mean = env.env.update_running_mean = False
    source = env if form == "live" else dumped(env, tmp_path)
    assert_close(import_normalizer(source).normalize(probe(3)), inner.observations(probe(3)))
    rewards = import_normalizer(source, library="gymnasium", name="return_rms")
    assert_close(rewards.normalize(probe()), env.env.normalize(probe()))


def test_gymnasium_wrappers_inside_each_env_are_told_apart():
    makers = [partial(Noise, Box(0, high, (3,))) for high in (1, 50)]
    env = gym.vector.SyncVectorEnv(
        [lambda make=make: gym.wrappers.NormalizeObservation(make()) for make in makers]
    )
    second = stepped(env).envs[1]
    second.update_running_mean = False
    with pytest.raises(ValueError, match="'envs/0/obs_rms', 'envs/1/obs_rms'"):
        import_normalizer(env)
    expected = np.stack([second.observation(row) for row in probe(3)])
    assert_close(import_normalizer(env, name="envs/1").normalize(probe(3)), expected)


@pytest.mark.parametrize("form", ["live", "pickle", "torch", "dict"])
def test_gymnasium_moments_alone(form, tmp_path):
    env = stepped(vector.NormalizeObservation(gym.vector.SyncVectorEnv([Noise] * 2)))
    env.update_running_mean = False
    source = vars(env.obs_rms) if form == "dict" else env.obs_rms
    if form == "pickle":
        source = dumped(source, tmp_path)
    elif form == "torch":
        torch.save({"weights": torch.ones(2), "obs_rms": source}, source := tmp_path / "agent.pt")
    normalizer = import_normalizer(source, library="gymnasium" if form == "dict" else None)
    assert_close(normalizer.normalize(probe(3)), env.observations(probe(3)))


def test_plain_moments_need_their_library_and_scalars_are_rewards():
    env = vec_normalize()
    with pytest.raises(ValueError, match="say which"):
        import_normalizer(vars(env.obs_rms))
    observations = import_normalizer(vars(env.obs_rms), library="sb3")
    assert_close(observations.normalize(probe(3)), env.normalize_obs(probe(3)))
    assert_close(import_normalizer(env.ret_rms).normalize(probe()), env.normalize_reward(probe()))


@pytest.mark.parametrize("protocol", [2, 4, 5])
@pytest.mark.parametrize("axes", [(0, 1, 2), (2, 1, 0), (2, 0, 1)])
def test_arrays_keep_their_memory_order(axes, protocol, tmp_path):
    moments = GymnasiumMoments()
    moments.mean = np.arange(24.0).reshape(2, 3, 4).transpose(axes)
    moments.var = (moments.mean + 1).astype(">f4")
    stats = import_normalizer(dumped(moments, tmp_path, protocol)).stats
    np.testing.assert_array_equal(stats.mean, moments.mean)
    np.testing.assert_array_equal(stats.var, moments.var)


@pytest.fixture(scope="module")
def rl_games_agent(tmp_path_factory):
    folder, runner = tmp_path_factory.mktemp("rl_games"), Runner()
    runner.load(rl_games_config(Noise, folder))
    agent = runner.algo_factory.create(runner.algo_name, base_name="run", params=runner.params)
    agent.train()
    agent.model.eval()
    agent.save(str(folder / "last"))
    return agent, folder / "last.pth"


@pytest.mark.parametrize("form", ["agent", "model", "state", "file", "compiled"])
def test_rl_games(rl_games_agent, form):
    agent, file = rl_games_agent
    model = agent.model
    source = {"agent": agent, "model": model, "state": model.state_dict(), "file": file}.get(form)
    if form == "compiled":
        source = {"model": torch.compile(model, backend="eager").state_dict()}
    assert_matches(import_normalizer(source, name="running_mean_std"), model.norm_obs, 3)
    values = import_normalizer(source, library="rl_games", name="value")
    assert_matches(values, model.value_mean_std, 1)
    assert values.stats.count > 100


def test_rl_games_files_are_beyond_a_plain_weights_only_load(rl_games_agent):
    agent, file = rl_games_agent
    assert_matches(import_normalizer(file), agent.model.norm_obs, 3)
    with pytest.raises(pickle.UnpicklingError, match="numpy"):  # and we left torch as it was
        torch.load(file, weights_only=True)


@pytest.mark.parametrize(
    "options", [{"epsilon": 0.5}, {"norm_only": True}, {"per_channel": True}], ids=str
)
def test_rl_games_settings(options):
    module = RunningMeanStd((3, 4, 5), **options)
    module(2 + 3 * torch.randn(9, 3, 4, 5))
    assert_matches(import_normalizer(module), module.eval(), 3, 4, 5)


def test_rl_games_dict_observations(tmp_path):
    model = torch.nn.ModuleDict({"running_mean_std": RunningMeanStdObs({"a": (2,), "b": (3,)})})
    module = model.running_mean_std
    module({"a": 5 + torch.randn(9, 2), "b": 7 * torch.randn(9, 3)})
    torch.save({"model": model.state_dict()}, tmp_path / "file.pth")
    batch = {"a": torch.from_numpy(probe(2)), "b": torch.from_numpy(probe(3))}
    for source in (model, module, module.state_dict(), tmp_path / "file.pth"):
        ours = import_normalizer(source).normalize(batch)
        for key, theirs in module.eval()(batch).items():
            assert_close(ours[key], theirs)


def rsl_rl_runner(algorithm, critic, distribution):
    model = {"hidden_dims": [4], "obs_normalization": True}
    config = {
        "algorithm": algorithm,
        "actor": {"class_name": "MLPModel", "distribution_cfg": distribution, **model},
        "critic": {"class_name": critic, **model},
        "obs_groups": {"actor": ["policy"], "critic": ["critic"]},
        "num_steps_per_env": 4,
        "save_interval": 100,
    }
    runner = OnPolicyRunner(Task(), config)
    runner.learn(3)
    return runner


def test_rsl_rl(tmp_path):
    algorithm = {"class_name": "PPO", "rnd_cfg": None}
    runner = rsl_rl_runner(algorithm, "MLPModel", {"class_name": "GaussianDistribution"})
    runner.save(tmp_path / "model.pt")
    for source in (runner, runner.alg.save(), tmp_path / "model.pt"):
        actor, critic = (import_normalizer(source, name=name) for name in ("actor", "critic"))
        assert_matches(actor, runner.alg.actor.obs_normalizer, 3)
        assert_matches(import_normalizer(source), runner.alg.actor.obs_normalizer, 3)
        assert_matches(critic, runner.alg.critic.obs_normalizer, 5)
        assert actor.stats.count == runner.alg.actor.obs_normalizer.count > 0


def test_rsl_rl_sac_reward_scale(tmp_path):
    algorithm = {"class_name": "SAC", "num_warmup_transitions": 32, "batch_size": 8}
    algorithm |= {"num_updates": 1, "replay_buffer_capacity": 400}
    runner = rsl_rl_runner(algorithm, "QMLPModel", {"class_name": "SquashedGaussianDistribution"})
    sac = runner.alg
    for largest in (1.0, 1000.0):  # below the std, and far above it
        sac._max_abs_return.fill_(largest)
        runner.save(tmp_path / "model.pt")
        scale = torch.maximum(sac._return_normalizer.std + 1e-8, sac._max_abs_return / 5)
        for source in (runner, tmp_path / "model.pt"):
            assert_matches(
                import_normalizer(source, name="return"), partial(torch.div, other=scale)
            )


@pytest.mark.parametrize("major", [2, 3])
def test_older_rsl_rl(major):
    expected = json.loads((FILES / f"rsl_rl_{major}.json").read_text())
    assert len(expected) == 2
    for name, case in expected.items():
        normalizer = import_normalizer(FILES / f"rsl_rl_{major}.pt", name=name)
        assert_close(normalizer.normalize(np.array(case["input"])), np.array(case["output"]))


def test_rsl_rl_settings_and_an_untrained_module():
    module = EmpiricalNormalization([2, 3], eps=0.4)
    assert_matches(import_normalizer(module), module, 2, 3)
    module.update(2 + torch.randn(9, 2, 3))
    assert_matches(import_normalizer(module), module, 2, 3)
    assert_matches(import_normalizer(module.state_dict(), epsilon=0.4), module, 2, 3)


def test_statistics_without_a_count_come_frozen():
    module = EmpiricalNormalization(3)
    module.update(2 + torch.randn(9, 3))
    state = {key: value for key, value in module.state_dict().items() if key != "count"}
    normalizer = import_normalizer(state)
    normalizer.update(probe(3))
    assert_matches(normalizer, module, 3)


@pytest.mark.parametrize("rewards", [torch.ones(4), torch.tensor([0.0, 1e-3, 0.0, 3e-3])])
def test_rsl_rl_intrinsic_reward_scale(rewards):
    module = EmpiricalDiscountedVariationNormalization([])
    module(rewards)
    assert_matches(import_normalizer(module.state_dict(), name="emp_norm"), module.eval())


def test_skrl(tmp_path):
    from skrl.agents.torch.ppo import PPO

    config = {
        "observation_preprocessor": RunningStandardScaler,
        "observation_preprocessor_kwargs": {"size": 3, "device": "cpu"},
        "value_preprocessor": RunningStandardScaler,
        "value_preprocessor_kwargs": {"size": 1, "device": "cpu"},
    }
    agent = PPO(models={}, device="cpu", cfg=config)
    modules = {"observation": (agent._observation_preprocessor, 3)}
    modules["value"] = agent._value_preprocessor, 1
    for module, size in modules.values():
        module(size + 2 * torch.randn(9, size), train=True)
    agent.save(tmp_path / "agent.pt")
    assert_matches(import_normalizer(tmp_path / "agent.pt"), *modules["observation"])
    for name, (module, size) in modules.items():
        for source in (agent, tmp_path / "agent.pt"):
            assert_matches(import_normalizer(source, name=name), module, size)


def test_skrl_settings_in_torchs_old_format_and_on_to_a_vecprep_file(tmp_path):
    module = RunningStandardScaler(3, epsilon=0.3, clip_threshold=2.0, device="cpu")
    module(2 + torch.randn(9, 3), train=True)
    torch.save(module.state_dict(), tmp_path / "old.pt", _use_new_zipfile_serialization=False)
    assert_matches(import_normalizer(tmp_path / "old.pt", epsilon=0.3, clip=2.0), module, 3)
    vecprep.save(import_normalizer(module), tmp_path / "ours")
    assert_matches(vecprep.load_normalizer(tmp_path / "ours"), module, 3)


def test_a_critic_is_told_from_a_model_that_is_also_the_policy():
    statistics = {"running_mean": [10.0], "running_var": [4.0], "count": 100}
    assert vecprep.import_normalizer({"actor_critic": {"norm": statistics}}).stats.mean == 10
    for critic in "critic", "critics", "value_net", "qf1", "teacher_policy":
        with pytest.raises(ValueError, match="pass name="):
            vecprep.import_normalizer({critic: {"norm": statistics}})
