"""The replacements inside the real trainers, beside the trainers' own normalisers."""

import copy
import pickle
import re
from pathlib import Path

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from rl_games.algos_torch.running_mean_std import RunningMeanStd, RunningMeanStdObs
from rsl_rl.modules import EmpiricalNormalization
from rsl_rl.runners import OnPolicyRunner
from skrl.resources.preprocessors.torch import RunningStandardScaler
from torch.testing import assert_close

import vecprep
from tests.state.rl_games_config import rl_games_config
from tests.state.rsl_rl_env import Task
from vecprep.nn import SkrlScaler, replace_normalizers
from vecprep.state import import_normalizer

PAGE = Path(__file__).parents[1] / "docs" / "trainers.md"
DATA = 3 + 2 * torch.randn(4, 50, 3, generator=torch.Generator().manual_seed(0))
PROBE = torch.logspace(-2, 3, 50)[:, None] * (DATA[0] - 3)  # also beyond every clip
STOCK = {
    "rsl_rl": lambda: EmpiricalNormalization(3, eps=0.3),
    "rl_games": lambda: torch.jit.script(RunningMeanStd((3,), epsilon=0.3)),
    "rl_games, norm_only": lambda: RunningMeanStd((3,), norm_only=True),
    "skrl": lambda: RunningStandardScaler(3, epsilon=0.3, clip_threshold=2.0, device="cpu"),
}

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")
each_trainer = pytest.mark.parametrize("trainer", STOCK)


def replaced(stock):
    if isinstance(stock, RunningStandardScaler):
        ours = SkrlScaler(3, "cpu", epsilon=stock.epsilon, clip_threshold=stock.clip_threshold)
        ours.load_state_dict(stock.state_dict())
        return ours
    model = torch.nn.Sequential(stock)
    assert replace_normalizers(model) == 1
    assert type(model[0]).__module__.startswith("vecprep")
    return model[0]


def learn(module, *batches):
    for batch in batches:
        if hasattr(module, "update"):
            module.train().update(batch)
        elif hasattr(module, "clip_threshold"):
            module(batch, train=True)
        else:
            module.train()(batch)
    return module.eval()


def undo(module, x):
    if hasattr(module, "inverse"):
        return module.inverse(x)
    return module(x, inverse=True) if hasattr(module, "clip_threshold") else module(x, True)


def assert_holds(module, values):
    """rl_games and skrl start with a sample of mean 0 and variance 1."""
    prior, values = int(not hasattr(module, "until")), values.double().flatten(0, -2)
    count = len(values) + prior
    mean = values.sum(0) / count
    var = ((values - mean).square().sum(0) + prior * (1 + mean**2)) / count
    state = list(module.state_dict().values())
    found = state[0].double().ravel(), state[1].double().ravel(), state[-1].item()
    assert_close(found, (mean, var, state[-1].new_tensor(count).item()), rtol=2e-7, atol=1e-9)


def run_onnx(file, x):
    session = onnxruntime.InferenceSession(file, providers=["CPUExecutionProvider"])
    rows = [session.run(None, {session.get_inputs()[0].name: row[None].numpy()})[0] for row in x]
    return torch.from_numpy(np.concatenate(rows))


def run_recipe(heading, **names):
    section = PAGE.read_text().split(f"\n## {heading}\n")[1].split("\n## ")[0]
    exec(re.search(r"```py\n(.*?)```", section, re.DOTALL)[1], names)
    return names["runner"]


@each_trainer
def test_takes_over_formula_settings_and_statistics(trainer):
    stock = learn(STOCK[trainer](), *DATA)
    ours = replaced(stock)
    assert list(ours.state_dict()) == list(stock.state_dict())
    assert_close(ours.state_dict(), stock.state_dict(), rtol=0, atol=0)  # dtypes too
    assert_close((ours(PROBE), undo(ours, PROBE)), (stock(PROBE), undo(stock, PROBE)))
    assert_close(import_normalizer(ours).normalize(PROBE), stock(PROBE), rtol=1e-5, atol=1e-5)
    assert_close(ours.state_dict(), stock.state_dict(), rtol=0, atol=0)


@each_trainer
def test_learns_exactly_far_from_zero(trainer, any_path):
    batches = DATA[:, :9] + 1e4
    ours = replaced(STOCK[trainer]()).to(device := any_path.device or "cpu")
    with torch.inference_mode():
        learn(ours, batches[0].to(device))
    assert_holds(learn(ours, *batches[1:].to(device)).cpu(), batches)


@each_trainer
def test_nan_and_inf_are_left_out(trainer):
    bad = torch.tensor([[np.nan] * 3, [np.inf] * 3])
    with pytest.warns(RuntimeWarning, match="NaN or inf"):
        ours = learn(replaced(STOCK[trainer]()), DATA[0], torch.cat([DATA[1], bad]), DATA[2])
    assert_close(ours(PROBE), learn(replaced(STOCK[trainer]()), *DATA[:3])(PROBE))


def copy_buffers(target, source):
    for own, given in zip(target.buffers(), source.buffers(), strict=True):
        own.data.copy_(given)


def copy_state(target, source):
    for name, own in target.state_dict().items():
        own.copy_(source.state_dict()[name])


def load_state(target, source):
    target.load_state_dict(copy.deepcopy(source.state_dict()))


def through_vecprep(target, source):
    vecprep.load_state_dict(target, vecprep.state_dict(source))


@each_trainer
@pytest.mark.parametrize("send", [copy_buffers, copy_state, load_state, through_vecprep])
def test_a_copy_applies_and_goes_on_learning(trainer, send):
    source = learn(replaced(STOCK[trainer]()), *DATA[:3])
    target = learn(replaced(STOCK[trainer]()), PROBE)
    send(target, source)
    for each in target, pickle.loads(pickle.dumps(source)), copy.deepcopy(source):
        assert torch.equal(each(PROBE), source(PROBE))
        assert_holds(learn(each, DATA[3]), DATA)
    assert_holds(source, DATA[:3])


@each_trainer
def test_a_damaged_checkpoint_changes_nothing(trainer):
    ours = learn(replaced(STOCK[trainer]()), DATA[0])
    damaged = {name: x + 1 for name, x in ours.state_dict().items()}
    next(iter(damaged.values()))[..., 0] = np.nan
    with pytest.raises(RuntimeError, match="mean must be finite"):
        ours.load_state_dict(damaged)
    with pytest.raises(RuntimeError, match="size mismatch"):
        ours.load_state_dict(damaged | {next(iter(damaged)): torch.zeros(7)})
    assert_holds(ours, DATA[0])


@each_trainer
def test_gradients_pass_as_through_the_stock_one(trainer):
    stock, x = learn(STOCK[trainer](), DATA[0]), PROBE.clone().requires_grad_()
    options = {"no_grad": False} if trainer == "skrl" else {}
    ours, theirs = (torch.autograd.grad(m(x, **options).sum(), x) for m in (replaced(stock), stock))
    assert_close(ours, theirs)


def test_rsl_rl_learns_only_in_train_and_until_its_limit():
    ours = replaced(EmpiricalNormalization(3, until=60))
    ours(DATA[3]), ours.eval().update(DATA[3])
    assert_holds(learn(ours, *DATA), DATA[:2])
    assert_close((ours.mean, ours.std), (DATA[:2].mean((0, 1)), DATA[:2].std((0, 1), correction=0)))


def test_rl_games_dicts_channels_and_masks():
    batch = {"a": DATA[0], "b": DATA[1, :, :2]}
    stock = learn(RunningMeanStdObs({"a": (3,), "b": (2,)}), batch)
    ours = copy.deepcopy(stock)
    assert replace_normalizers(ours) == 2
    assert_close(
        learn(ours, batch).state_dict(), learn(stock, batch).state_dict(), rtol=1e-6, atol=0
    )
    assert_close(ours(batch), stock(batch))

    images = DATA.view(10, 3, 4, 5)
    stock = learn(RunningMeanStd((3, 4, 5), per_channel=True), images)
    assert_close(learn(replaced(stock), images + 1)(images), learn(stock, images + 1)(images))

    ours = replaced(RunningMeanStd((3,)))
    ours(DATA[0], mask=(torch.arange(50) < 9).float()[:, None]), ours(DATA[1], denorm=True)
    assert_holds(ours, DATA[0, :9])


def test_rl_games_compiles_and_is_not_exported_while_it_learns():
    model = torch.nn.Sequential(replaced(STOCK["rl_games"]()), torch.nn.Linear(3, 2))
    compiled = torch.compile(model, backend="aot_eager")
    for batch in DATA:
        compiled(batch).sum().backward()
    with pytest.raises(RuntimeError, match=r"call eval\(\) first"):
        torch.jit.trace(model, PROBE)
    assert_close(compiled.eval()(PROBE), model(PROBE))
    assert_close(torch.jit.script(model)(PROBE), model(PROBE))
    assert_holds(model[0], DATA)


SPACES = [Box(0, 1, (2, 3)), Discrete(5), MultiDiscrete([3, 4]), MultiBinary(4)]


@pytest.mark.parametrize("size", [2, [2, 3], None, *SPACES, Dict(a=SPACES[0], b=Tuple(SPACES))])
def test_skrl_sizes(size):
    ours = SkrlScaler(size=size, device=None)
    assert_close(ours.state_dict(), RunningStandardScaler(size).state_dict())
    assert ours(None, train=True) is None


def test_skrl_takes_sequences_and_one_sample():
    ours = learn(SkrlScaler(3, "cpu"), DATA[:3], *DATA[3].split(1))
    assert_holds(ours, DATA)


def rsl_rl_runner(name, normalizes=True):
    model = {"hidden_dims": [4], "obs_normalization": normalizes}
    if name == "SAC":
        critic, distribution = "QMLPModel", "SquashedGaussianDistribution"
        options = {"num_warmup_transitions": 32, "batch_size": 8, "num_updates": 1}
        options["replay_buffer_capacity"] = 400
    else:
        critic, distribution = "MLPModel", "GaussianDistribution"
        rnd = {"num_outputs": 2, "predictor_hidden_dims": [4], "target_hidden_dims": [4]}
        rnd |= {"weight": 1.0, "state_normalization": True, "reward_normalization": True}
        options = {"num_learning_epochs": 2, "rnd_cfg": rnd if normalizes else None}
    config = {
        "algorithm": {"class_name": name, **options},
        "actor": {"class_name": "MLPModel", "distribution_cfg": {"class_name": distribution}}
        | model,
        "critic": {"class_name": critic} | model,
        "obs_groups": {"actor": ["policy"], "critic": ["critic"], "rnd_state": ["policy"]},
        "num_steps_per_env": 4,
        "save_interval": 100,
    }
    torch.manual_seed(0)
    task = Task()
    task.unwrapped, task.step_dt = task, 1.0
    return OnPolicyRunner(task, config)


def weights_of(runner):
    return {key: x for key, x in runner.alg.save().items() if not re.search("optimizer|log", key)}


@pytest.mark.parametrize(("name", "count"), [("PPO", 4), ("SAC", 6)])
def test_rsl_rl_trains_as_with_its_own(name, count, tmp_path):
    (stock := rsl_rl_runner(name)).learn(3)
    ours = rsl_rl_runner(name)
    assert (replace_normalizers(ours), replace_normalizers(ours)) == (count, 0)
    ours.learn(3)
    assert ours.alg.actor.obs_normalizer.count == 3 * 4 * Task.num_envs
    assert_close(weights_of(ours), weights_of(stock), rtol=1e-3, atol=1e-4)  # SAC's targets too
    for source, target in (ours, stock), (stock, ours):
        source.learn(1)
        source.save(tmp_path / "model.pt")
        target.load(tmp_path / "model.pt")
        assert_close(weights_of(target), weights_of(source), rtol=0, atol=0)


@pytest.mark.slow
def test_rsl_rl_exports(tmp_path):
    replace_normalizers(runner := rsl_rl_runner("PPO"))
    runner.learn(2)
    runner.export_policy_to_jit(tmp_path), runner.export_policy_to_onnx(tmp_path)
    raw = runner.env.get_observations()
    scripted = torch.jit.load(tmp_path / "policy.pt")(raw["policy"])
    for served in scripted, run_onnx(tmp_path / "policy.onnx", raw["policy"]):
        assert_close(served, runner.get_inference_policy()(raw), rtol=0, atol=1e-5)


class Policy(torch.nn.Module):
    def __init__(self, act, *parts):
        super().__init__()
        self.forward, self.parts = act, torch.nn.ModuleList(parts)


def assert_exports(policy, stock, tmp_path):
    torch.onnx.export(policy.eval(), (PROBE[:1],), tmp_path / "policy.onnx", dynamo=False)
    traced = torch.jit.trace(policy, PROBE[:1])
    for served in traced(PROBE), run_onnx(tmp_path / "policy.onnx", PROBE), stock.eval()(PROBE):
        assert_close(served, policy(PROBE), rtol=0, atol=1e-5)


@pytest.mark.slow
def test_the_recipe_for_rl_games(tmp_path):
    runner = run_recipe(
        "rl_games", config=rl_games_config(lambda: gym.make("Pendulum-v1"), tmp_path)
    )
    ours = runner.algo_observer.algo
    assert ours.value_mean_std is ours.model.value_mean_std
    assert type(ours.value_mean_std).__module__.startswith("vecprep")
    counts = ours.model.running_mean_std.count, ours.value_mean_std.count
    assert counts == (1 + 2 * 64, 1 + 2 * 128)  # it learns from values and from returns

    runner.params["config"]["features"]["observer"].after_init = lambda algo: None
    stock = runner.algo_factory.create(runner.algo_name, base_name="stock", params=runner.params)
    assert isinstance(stock.model.running_mean_std, torch.jit.ScriptModule)
    for source, target in (ours, stock), (stock, ours):
        learn(source.model.running_mean_std, DATA[0])
        source.save(str(tmp_path / "model"))
        target.restore(str(tmp_path / "model.pth"))
        assert_close(target.model.state_dict(), source.model.state_dict(), rtol=0, atol=0)

    def policy(model):
        return Policy(lambda x: model.a2c_network({"obs": model.norm_obs(x)})[0], model)

    assert_exports(policy(ours.model), policy(stock.model), tmp_path)


@pytest.mark.slow
def test_the_recipe_for_skrl(tmp_path):
    from skrl.envs.wrappers.torch import wrap_env
    from skrl.utils.runner.torch import Runner

    network = [{"name": "net", "input": "OBSERVATIONS", "layers": [4], "activations": "elu"}]
    experiment = {"directory": str(tmp_path), "write_interval": 0, "checkpoint_interval": 0}
    config = {
        "models": {
            "separate": True,
            "policy": {"class": "GaussianMixin", "network": network, "output": "ACTIONS"},
            "value": {"class": "DeterministicMixin", "network": network, "output": "ONE"},
        },
        "memory": {"class": "RandomMemory", "memory_size": -1},
        "agent": {"class": "PPO", "rollouts": 8, "learning_epochs": 2, "experiment": experiment}
        | dict.fromkeys(["observation_preprocessor", "value_preprocessor"], RunningStandardScaler),
        "trainer": {
            "class": "SequentialTrainer",
            "timesteps": 16,
            "close_environment_at_exit": False,
        },
    }
    env = wrap_env(gym.make_vec("Pendulum-v1", 4))
    stock, ours = Runner(env, config).agent, run_recipe("skrl", env=env, config=config).agent
    scalers = [agent.checkpoint_modules["observation_preprocessor"] for agent in (ours, stock)]
    assert [type(scaler) for scaler in scalers] == [SkrlScaler, RunningStandardScaler]
    assert scalers[0].current_count == 1 + 16 * 4
    for source, target in (ours, stock), (stock, ours):
        learn(source.checkpoint_modules["observation_preprocessor"], DATA[0])
        source.save(tmp_path / "agent.pt")
        target.load(tmp_path / "agent.pt")
        assert_close(scalers[0].state_dict(), scalers[1].state_dict(), rtol=0, atol=0)

    def policy(model, scaler):
        return Policy(lambda x: model.net_container(scaler(x)), model, scaler)

    assert_exports(policy(ours.policy, scalers[0]), policy(stock.policy, scalers[1]), tmp_path)


def test_what_holds_no_normalizer_is_refused_with_the_setting():
    for holder in rsl_rl_runner("PPO", False), torch.nn.Linear(1, 1), STOCK["rsl_rl"](), None:
        with pytest.raises(ValueError, match=r"obs_normalization=True.*normalize_input"):
            replace_normalizers(holder)


def test_damaged_statistics_leave_all_in_place():
    model = torch.nn.Sequential(STOCK["rsl_rl"](), learn(STOCK["rsl_rl"](), DATA[0] * np.nan))
    with pytest.raises(ValueError, match="mean must be finite"):
        replace_normalizers(model)
    assert {type(module) for module in model} == {EmpiricalNormalization}
