import json

import numpy as np
import onnxruntime
import pytest
import torch
from torch.distributions import Normal

import mujoco_ppo
import vecprep
from benchmarks import gymnasium_ppo
from mujoco_ppo import Agent, Options, make_envs
from vecprep.wrappers import NormalizeObservation, NormalizeReward


@pytest.fixture(autouse=True)
def _threads_as_they_were():
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


def scores(out):
    return json.loads((out / "scores.json").read_text())


@pytest.mark.slow
@pytest.mark.parametrize("normalizes", [True, False])
def test_it_learns_and_the_exported_policy_earns_its_score(tmp_path, normalizes):
    options = Options("Hopper-v4", 0, 16_000, tmp_path, normalizes, normalizes)
    mujoco_ppo.main(options)
    curve = list(scores(tmp_path)["curve"].values())
    assert curve[-1] > 3 * curve[0]
    assert (tmp_path / "learning_curve.png").read_bytes().startswith(b"\x89PNG")

    session = onnxruntime.InferenceSession(tmp_path / "policy.onnx")

    def served(obs):
        return torch.from_numpy(session.run(["action"], {"obs": obs.numpy()})[0])

    assert mujoco_ppo.evaluate(served, options) == pytest.approx(scores(tmp_path)["return"], 0.02)

    checkpoint, agent = torch.load(tmp_path / "checkpoint.pt", weights_only=True), Agent(11, 3)
    agent.load_state_dict(checkpoint["agent"])
    obs = seen = torch.rand(5, 11)
    if normalizes:
        envs = NormalizeReward(NormalizeObservation(make_envs("Hopper-v4", 32, 0)))
        vecprep.load_state_dict(envs, checkpoint["envs"])
        assert envs.env.obs_rms.count == 32 + 8 * 2048
        seen = envs.env.normalizer.normalize(obs)
    torch.testing.assert_close(served(obs), agent.actor(seen))


@pytest.mark.slow
def test_a_seed_repeats_a_run_also_under_gymnasiums_wrappers(tmp_path):
    for name, seed in (("a", 0), ("b", 0), ("c", 1)):
        gymnasium_ppo.main(Options(seed=seed, total_steps=1, out=tmp_path / name))
    assert scores(tmp_path / "a") == scores(tmp_path / "b") != scores(tmp_path / "c")


def test_the_ratio_is_that_of_a_gaussian():
    agent, obs, actions = Agent(4, 2), torch.randn(3, 4), torch.randn(3, 2)
    agent.log_std.data += torch.tensor([0.5, -1.0])
    expected = Normal(agent.actor(obs), agent.log_std.exp()).log_prob(actions).sum(-1)
    torch.testing.assert_close(agent.log_prob(obs, actions), expected + np.log(2 * np.pi))


@pytest.mark.parametrize(
    "flag",
    [
        {"env": "Hoper-v4"},
        {"env": "CartPole-v1"},
        {"env": "CheetahRun-v1"},
        {"total_steps": 0},
        {"seed": -1},
    ],
)
def test_a_bad_flag_writes_nothing(tmp_path, flag):
    with pytest.raises(SystemExit, match="error: --env needs"):
        mujoco_ppo.main(Options(out=tmp_path / "run", **flag))
    assert not any(tmp_path.iterdir())


def test_an_earlier_run_is_not_overwritten(tmp_path):
    (tmp_path / "checkpoint.pt").write_text("earlier")
    with pytest.raises(SystemExit, match="holds an earlier run"):
        mujoco_ppo.main(Options(out=tmp_path, total_steps=1))
    assert [file.read_text() for file in tmp_path.iterdir()] == ["earlier"]
