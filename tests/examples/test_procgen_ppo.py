import json
import os
import signal
import socket
import subprocess
import sys
import time
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import procgen_ppo
import vecprep
from common.options import Options
from common.training import Training
from tests.examples.procgen_runs import (
    EXAMPLES,
    ROLLOUT,
    arguments,
    checkpoint,
    logged,
    train,
    weights,
)
from vecprep.envs import make_procgen
from vecprep.nn import log_prob
from vecprep.replay import RolloutBuffer
from vecprep.wrappers import NormalizeReward

pytestmark = pytest.mark.slow

EVERYTHING = "--normalize-observations --adaptive-discount --augmentation crop"
PATHS = os.pathsep.join([str(EXAMPLES.parent), os.environ["PYTHONPATH"]])
ENVIRONMENT = {**os.environ, "OMP_NUM_THREADS": "1", "PYTHONPATH": PATHS}


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    out = tmp_path_factory.mktemp("plain")
    train(out, 5, "--eval-episodes 3")
    return out


@pytest.fixture
def rollouts(monkeypatch):
    """The rollouts that runs collect, as they come."""
    collected, collect = [], Training.collect
    add, rewards = RolloutBuffer.add, []

    def adding(self, obs, action, reward, *rest, **options):
        rewards.append(torch.tensor(reward))
        add(self, obs, action, reward, *rest, **options)

    def recording(self):
        rewards.clear()
        log_probs, rollout = collect(self), self.rollout
        seen = {"frames": rollout.obs.clone(), "is_transition": rollout.mask.clone()}
        collected.append(
            SimpleNamespace(**seen, rewards=torch.cat(rewards), episodes=self.episodes)
        )
        return log_probs

    monkeypatch.setattr(RolloutBuffer, "add", adding)
    monkeypatch.setattr(Training, "collect", recording)
    return collected


def reward_count(out):
    env = NormalizeReward(make_procgen("starpilot", 4))
    vecprep.load({"env": env}, out / "statistics.safetensors")
    return env.return_rms.count


def test_a_run_leaves_all_its_outputs(plain):
    steps = [ROLLOUT * count for count in range(1, 6)]
    assert logged(plain, "step") == steps
    assert logged(plain, "learning_rate") == pytest.approx([1e-3, 8.2e-4, 6.4e-4, 4.6e-4, 2.8e-4])
    assert checkpoint(plain)["step"] == steps[-1]
    episodes = sum(logged(plain, "episodes"))
    assert episodes > 0
    assert steps[-1] - episodes <= reward_count(plain) < steps[-1]  # reset steps are no rewards
    events = EventAccumulator(str(plain / "tensorboard")).Reload().Scalars("entropy")
    assert [event.step for event in events] == steps
    scores = json.loads((plain / "scores.json").read_text())
    assert scores["training"]["episodes"] == scores["unseen"]["episodes"] == 3
    with Image.open(plain / "agent.gif") as film, Image.open(plain / "learning_curve.png") as curve:
        assert film.n_frames > 100
        assert curve.format == "PNG"


def test_a_seed_repeats_a_run_and_an_earlier_run_is_kept(plain, tmp_path):
    other = train(tmp_path, 5, "--seed 1")
    assert torch.equal(weights(train(tmp_path, 5)), weights(checkpoint(plain)))
    assert not torch.equal(weights(other), weights(checkpoint(plain)))
    assert torch.equal(weights(checkpoint(tmp_path / "earlier-1")), weights(other))


@pytest.mark.parametrize(
    "switch",
    [
        "--no-scale-rewards",
        "--normalize-observations",
        "--normalize-values running",
        "--normalize-values popart",
        "--adaptive-discount",
        "--augmentation crop",
        "--augmentation cutout",
    ],
)
def test_each_switch_changes_the_learning_but_not_the_raw_returns(
    plain, tmp_path, rollouts, switch
):
    state = train(tmp_path, 5, switch)
    assert weights(state).isfinite().all()
    assert not torch.equal(weights(state), weights(checkpoint(plain)))
    assert all(total.is_integer() for total in state["recent_returns"])
    rewards = torch.cat([rollout.rewards for rollout in rollouts])
    assert torch.equal(rewards, rewards.round()) == (switch == "--no-scale-rewards")


def test_the_ratio_starts_at_one_on_real_transitions_only(tmp_path, monkeypatch, rollouts):
    ppo_loss, sizes = procgen_ppo.ppo_loss, []

    def checking(logits, values, batch, options):
        torch.testing.assert_close(log_prob(logits, batch["action"]), batch["log_prob"])
        sizes.append(len(values))
        return ppo_loss(logits, values, batch, options)

    monkeypatch.setattr(procgen_ppo, "ppo_loss", checking)
    train(tmp_path, 5, f"{EVERYTHING} --epochs 1 --minibatches 1")
    assert sizes == [rollout.is_transition.sum() for rollout in rollouts]
    assert min(sizes) < ROLLOUT


def test_the_saved_statistics_are_those_of_the_training_frames(tmp_path, rollouts):
    train(tmp_path, 2, "--normalize-observations --eval-episodes 1")
    frames = torch.cat([rollouts[0].frames[:1], *(rollout.frames for rollout in rollouts)])
    normalizer = vecprep.load_normalizer(tmp_path / "statistics.safetensors", "observations")
    expected = frames.double().mean((0, 1, 2, 3))
    np.testing.assert_allclose(normalizer.stats.mean.ravel(), expected, rtol=1e-9)


@pytest.mark.parametrize("values", ["running", "popart"])
def test_resume_carries_everything_on(tmp_path, rollouts, values):
    first = train(tmp_path, 4, f"{EVERYTHING} --normalize-values {values}")
    gamma = logged(tmp_path, "gamma")[-1]
    assert gamma != 0.99
    # With a learning rate of almost 0, the policy must stay the one that was loaded.
    second = train(tmp_path, 5, "--resume --learning-rate 1e-30 --final-learning-rate 0")
    assert logged(tmp_path, "step") == [ROLLOUT * count for count in range(1, 6)]
    assert second["episode_lengths"][: len(first["episode_lengths"])] == first["episode_lengths"]
    if rollouts[-1].episodes:
        gamma = 0.98 * gamma + 0.02 * (1 - 1 / (3 * np.quantile(second["episode_lengths"], 0.8)))
    assert logged(tmp_path, "gamma")[-1] == pytest.approx(gamma, abs=1e-12)
    assert torch.equal(second["agent"]["policy.weight"], first["agent"]["policy.weight"])
    assert second["optimizer"]["state"][0]["step"] == 5 * 2 * 2
    assert not torch.equal(rollouts[-1].frames[0], rollouts[0].frames[0])
    normalizer = vecprep.load_normalizer(tmp_path / "statistics.safetensors", "observations")
    assert normalizer.stats.count == 4 + 5 * ROLLOUT


def test_the_published_preset_gives_way_to_flags():
    options = Options.parse(["--epochs", "1", "--preset", "published"])
    assert (options.network, options.num_envs, options.gamma) == ("impala", 64, 0.999)
    assert options.epochs == 1


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--game pong", "game must be one of"),
        ("--gamma 1.5", "--gamma must be at most 1"),
        ("--learning-rate nan", "--learning-rate must be finite"),
        ("--epochs 0", "--epochs must be finite and above 0"),
        ("--minibatches 100", "lower --minibatches"),
        ("--device abacus", "cannot use --device abacus"),
        ("--resume", "cannot resume from"),
    ],
)
def test_bad_flags_are_named_and_nothing_is_written(tmp_path, flags, message):
    with pytest.raises(SystemExit, match=message):
        train(tmp_path, 1, flags)
    assert not any(tmp_path.iterdir())


def test_resume_refuses_another_game_and_a_damaged_checkpoint(tmp_path):
    train(tmp_path, 1)
    with pytest.raises(SystemExit, match=r"--game cannot change on --resume.*starpilot"):
        train(tmp_path, 2, "--resume --game maze")
    os.truncate(tmp_path / "checkpoint.pt", 1000)
    with pytest.raises(SystemExit, match="cannot resume from"):
        train(tmp_path, 2, "--resume")


def test_ctrl_c_saves_first(tmp_path):
    command = [sys.executable, EXAMPLES / "procgen_ppo.py", *arguments(tmp_path, 10**6)]
    with subprocess.Popen(command, env=ENVIRONMENT, stderr=subprocess.PIPE, text=True) as process:
        try:
            while not (tmp_path / "tensorboard").exists() and process.poll() is None:
                time.sleep(0.05)
            process.send_signal(signal.SIGINT)
            _, errors = process.communicate(timeout=300)
        finally:
            process.kill()
    assert process.returncode == 130, errors
    assert "--resume" in errors
    assert "Traceback" not in errors
    step = checkpoint(tmp_path)["step"]
    assert train(tmp_path, step // ROLLOUT + 1, "--resume")["step"] == step + ROLLOUT


# Runs the example as it is, and has every rank write down what it ends with.
EACH_RANK = """
import os, sys, torch, procgen_ppo
from common.run import Run

save = Run.save

def save_each(run):
    training = run.training
    torch.save(
        {
            "agent": training.agent.state_dict(),
            "frames": training.frames,
            "gamma": training.gamma,
            "rewards": [float(training.env.return_rms.count), float(training.env.return_rms.var)],
            "values": float(training.agent.critic.stats.mean[0]),
        },
        run.options.out.parent / f"rank{run.ranks.rank}.pt",
    )
    save(run)

Run.save = save_each
procgen_ppo.train(procgen_ppo.Options.parse())
"""


def test_two_ranks_play_apart_and_end_with_one_agent(tmp_path):
    (tmp_path / "each_rank.py").write_text(EACH_RANK)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    torchrun = (
        f"-m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port}"
    )
    flags = arguments(tmp_path / "run", 8, f"{EVERYTHING} --normalize-values popart")
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    subprocess.run(
        [sys.executable, *torchrun.split(), tmp_path / "each_rank.py", *flags],
        env={
            **ENVIRONMENT,
            "PYTHONPATH": os.pathsep.join([PATHS, str(EXAMPLES)]),
            "GLOO_SOCKET_IFNAME": loopback,
        },
        check=True,
        timeout=600,
    )
    first, second = (torch.load(tmp_path / f"rank{rank}.pt") for rank in range(2))
    assert not torch.equal(first["frames"], second["frames"])
    assert torch.equal(weights(first), weights(second))
    for name in ("gamma", "rewards", "values"):
        assert first[name] == second[name]
    assert logged(tmp_path / "run", "step") == [2 * ROLLOUT * count for count in range(1, 5)]
    assert 7 * ROLLOUT < first["rewards"][0] <= 8 * ROLLOUT
    normalizer = vecprep.load_normalizer(tmp_path / "run/statistics.safetensors", "observations")
    assert normalizer.stats.count == 2 * 4 + 8 * ROLLOUT
