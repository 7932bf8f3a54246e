"""The example, as a process that joins the tests' own cluster through RAY_ADDRESS."""

import csv
import dataclasses
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import ray
from PIL import Image

import procgen_rllib
from tests.rllib.support import PATIENCE
from vecprep.envs import make_procgen
from vecprep.rllib import normalizer_from_checkpoint

SCRIPT = Path(procgen_rllib.__file__)
RELEASED_OPTIONS = """{"game": "starpilot", "total_steps": 600000, "seed": 0, "out": "old",
"resume": false, "num_env_runners": 2, "num_envs": 16, "batch_size": 2048, "num_levels": 200,
"normalize_observations": false, "augment": false, "random_episodes": 512}"""


def start(out, *flags):
    address = ray.get_runtime_context().gcs_address
    assert address.startswith("127.0.0.1:")
    with (out.parent / "output").open("w") as output:
        return subprocess.Popen(
            [sys.executable, SCRIPT, "--out", out, *flags],
            env=os.environ | {"RAY_ADDRESS": address, "HOME": str(out.parent)},
            stdout=output,
            stderr=output,
        )


def progress(out):
    with (out / "progress.csv").open() as file:
        return [{name: float(row[name]) for name in row} for row in csv.DictReader(file)]


def test_it_joins_a_cluster_saves_on_ctrl_c_and_resumes_with_other_runners(tmp_path):
    out, output = tmp_path / "run", tmp_path / "output"
    flags = "--num-env-runners 1 --num-envs 2 --batch-size 64 --random-episodes 16"
    process = start(out, *flags.split(), "--augment", "--normalize-observations")
    try:
        deadline = time.monotonic() + PATIENCE
        while ", return " not in output.read_text():
            assert process.poll() is None, output.read_text()
            assert time.monotonic() < deadline
            time.sleep(0.2)
        assert ray.available_resources().get("CPU", 0) < ray.cluster_resources()["CPU"]
        process.send_signal(signal.SIGINT)
        assert process.wait(PATIENCE) == 130, output.read_text()
        assert "Started a local Ray" not in output.read_text()
        first = progress(out)
        count = normalizer_from_checkpoint(next(out.glob("checkpoint-*"))).stats.count

        total = int(first[-1]["step"]) + 128
        process = start(out, "--resume", "--num-env-runners", "0", "--total-steps", str(total))
        assert process.wait(PATIENCE) == 0, output.read_text()
    finally:
        process.kill()
    rows = progress(out)
    assert [row["step"] for row in rows[: len(first)]] == [row["step"] for row in first]
    assert len(rows) == len(first) + 2
    assert rows[-1]["step"] >= total
    assert rows[-1]["lr"] == 1e-4 < rows[-2]["lr"] < 1e-3
    (checkpoint,) = out.glob("checkpoint-*")
    grown = normalizer_from_checkpoint(checkpoint).stats.count / count
    assert grown == pytest.approx(rows[-1]["step"] / first[-1]["step"], rel=0.1)
    assert np.asarray(Image.open(out / "learning_curve.png")).std() > 0


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--game pong --out new", "game must be one of"),
        ("--num-envs 0", "--num-envs must be finite and above 0"),
        ("--resume --out new", "cannot resume from"),
        ("--resume --out old", "holds no checkpoint"),
        ("--out old --resume --game maze", "game cannot change"),
        ("--out old --resume --phasic", "phasic cannot change"),
    ],
)
def test_bad_flags_get_one_line(tmp_path, monkeypatch, flags, message):
    (tmp_path / "old").mkdir()
    (tmp_path / "old/options.json").write_text(RELEASED_OPTIONS)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", [str(SCRIPT), *flags.split()])
    with pytest.raises(SystemExit, match=f"^error: .*{message}"):
        procgen_rllib.main()


@pytest.mark.parametrize("more", [[], ["--normalize-observations", "--augment"]])
def test_the_competition_preset_runs_a_phase(build, monkeypatch, more):
    recipe = dataclasses.replace(procgen_rllib.RECIPES["competition"], iterations_per_phase=1)
    monkeypatch.setitem(procgen_rllib.RECIPES, "competition", recipe)
    flags = "--preset competition --num-env-runners 0 --num-envs 2 --batch-size 16"
    options = procgen_rllib.Options.parse([*flags.split(), *more])
    algorithm = build(procgen_rllib.make_config(options, 0))
    result = algorithm.train()
    assert algorithm.get_module().observation_space.shape == (64, 64, 6)
    assert result["vecprep"] == pytest.approx({"lr": 5e-4 - 4.5e-4 * 16 / 8e6, "phases": 1}, 1e-9)
    assert result["learners"]["default_policy"]["clone_loss"] > 0


def test_the_random_policy_is_scored_on_each_envs_first_episodes():
    env = make_procgen("starpilot", 16, num_levels=200, seed=0)
    env.action_space.seed(0)
    env.reset()
    episodes = [[0.0] for _ in range(16)]
    while min(map(len, episodes)) < 3:
        _, rewards, terminated, truncated, _ = env.step(env.action_space.sample())
        for own, reward, done in zip(episodes, rewards, terminated | truncated, strict=True):
            own[-1] += reward
            own.extend([0.0] * int(done))
    returns = procgen_rllib.random_returns(procgen_rllib.Options(random_episodes=32))
    assert returns.tolist() == [own[number] for number in (0, 1) for own in episodes]
