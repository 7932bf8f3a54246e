"""The `vecprep` command."""

import json
import pickle
import subprocess
import sys
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch
from gymnasium.wrappers.utils import RunningMeanStd
from PIL import Image

import vecprep
from vecprep.cli import main
from vecprep.schedules import AdaptiveDiscount

RSL_RL = Path(__file__).parent / "state/files/rsl_rl_3.pt"


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    normalizer = vecprep.Normalizer(clip=4.0, on_nonfinite="ignore")
    normalizer.update({"arm": np.array([[0, 7], [10, 7], [np.nan, 7]]), "lidar": np.eye(3, 200)})
    objects = {"obs": normalizer, "gamma": AdaptiveDiscount(0.9), "raw": vecprep.RunningMeanStd()}
    vecprep.save(objects, "run.safetensors")
    moments = RunningMeanStd(shape=2)
    moments.mean += 3
    Path("gym.pkl").write_bytes(pickle.dumps(moments))
    with h5py.File("demos.h5", "w") as file:
        for demo in ("data/demo_10", "data/demo_2"):
            file[f"{demo}/obs/arm"], file[f"{demo}/actions"] = np.zeros((len(demo), 7)), [1]
        file["data/demo_2/task"], file["mask/train"] = "lift", [b"demo_2"]


def run(capsys, *argv):
    assert main(argv) == 0
    output = capsys.readouterr()
    assert not output.err
    return output.out


def test_table(capsys):
    rows = [
        " ".join(line.split()) for line in run(capsys, "inspect", "run.safetensors").splitlines()
    ]
    assert "gamma AdaptiveDiscount 0 B gamma=0.9" in rows
    assert "obs/arm 2 3 5 to 7 0 to 5 1 1" in rows
    assert "raw scalar 0 0 1 0 0" in rows
    assert "clip=4.0" in rows[1]


def test_json(capsys):
    shown = json.loads(run(capsys, "inspect", "run.safetensors", "--json"))
    assert list(shown) == ["obs", "gamma", "raw"]
    arm = {"shape": [2], "count": 3, "skipped": 1, "mean": [5, 7], "var": [25, 0]}
    assert shown["obs"]["statistics"]["arm"] == arm | {"constant": [1]}


def test_plot(capsys):
    run(capsys, "inspect", "run.safetensors", "--plot")
    json.loads(run(capsys, "inspect", "gym.pkl", "--json", "--plot", "one.png"))
    three, one = Image.open("run.safetensors.png"), Image.open("one.png")
    assert three.height > 2 * one.height
    assert (31, 119, 180, 255) in {color for _, color in one.getcolors(1 << 20)}  # the points


def test_inspect_gives_the_names_that_convert_takes(capsys):
    shown = json.loads(run(capsys, "inspect", str(RSL_RL), "--json"))
    assert [item["kind"] for item in shown.values()] == ["rsl_rl"] * 2
    weights = torch.load(RSL_RL)["model_state_dict"]
    for name in shown:
        run(capsys, "convert", str(RSL_RL), "out.safetensors", "--name", name, "--clip", "2")
        normalizer = vecprep.load_normalizer("out.safetensors")
        mean = weights[f"{name.partition('/')[2]}._mean"]
        assert normalizer.normalize(torch.cat([mean, mean + 1e4])).unique().tolist() == [0, 2]


def test_convert_takes_one_normaliser_out_of_our_own_file(capsys):
    run(capsys, "convert", "run.safetensors", "out.safetensors")
    assert vecprep.load_normalizer("out.safetensors").stats["arm"].mean.tolist() == [5, 7]


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        ([], "required"),
        (["inspect"], "FILE"),
        (["inspect", "absent"], "No such file"),
        (["inspect", "."], "is a folder"),
        (["inspect", "cut"], "damaged or cut off"),
        (["inspect", "line\nbreak"], "it is empty"),
        (["inspect", "gym.pkl", "--plot", "a.unknown"], "not supported"),
        (["inspect", "gym.pkl", "--plot", "gym.pkl"], "would replace"),
        (["convert", str(RSL_RL), "out", "--name", "obs"], "name one of"),
        (["convert", "demos.h5", "out"], "DemoBuffer"),
        (["inspect", "demos.h5", "--plot"], "no statistics to plot"),
        (["convert", "gym.pkl", "out", "--library", "skrl"], "it has 'normalizer (gymnasium)'"),
        (["convert", "gym.pkl", "out", "--clip", "-1"], "clip must be"),
        (["convert", "run.safetensors", "out", "--clip", "1"], "other libraries"),
        (["convert", "run.safetensors", "gym.pkl"], "not replaced"),
        (["convert", "run.safetensors", "run.safetensors"], "not replaced"),
    ],
)
def test_a_failure_is_one_line_and_changes_no_file(capsys, argv, message):
    Path("cut").write_bytes(Path("run.safetensors").read_bytes()[:-1])
    Path("line\nbreak").touch()
    before = {file: file.read_bytes() for file in Path().iterdir()}
    with pytest.raises(SystemExit) as stop:
        sys.exit(main(argv))
    output = capsys.readouterr()
    assert stop.value.code in (1, 2)
    assert (output.out, output.err.count("\n")) == ("", 1)
    assert message in output.err
    assert {file: file.read_bytes() for file in Path().iterdir()} == before


def test_demonstrations_are_listed(capsys):
    rows = [" ".join(line.split()) for line in run(capsys, "inspect", "demos.h5").splitlines()]
    assert rows[1].startswith("robomimic")
    assert rows[1].endswith(" 2 train")
    assert {"obs/arm 11 x 7 float64", "actions 1 int64", "task scalar object"} < {*rows}
    shown = json.loads(run(capsys, "inspect", "demos.h5", "--json"))
    assert (shown["episodes"], shown["keys"]["obs/arm"]["shape"]) == (2, [11, 7])


@pytest.mark.filterwarnings("default")
def test_a_warning_is_one_line(capsys):
    state = {"running_mean": [0.0], "running_variance": [np.inf], "current_count": 9}
    Path("agent.pkl").write_bytes(pickle.dumps({"observation_preprocessor": state}))
    assert main(["convert", "agent.pkl", "out"]) == 0
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("vecprep: warning: the variance of 'observation_preprocessor'")


def test_in_a_clone_that_is_not_installed(capsys, monkeypatch):
    monkeypatch.setattr(sys, "path", [])  # where the metadata of installed packages are sought
    assert "AdaptiveDiscount" in run(capsys, "inspect", "run.safetensors")
    with pytest.raises(SystemExit):
        main(["--version"])
    assert capsys.readouterr().out == "vecprep (not installed)\n"


@pytest.mark.slow
def test_without_torch():
    script = (
        "import runpy, sys; sys.modules['torch'] = None; from vecprep.cli import main;"
        "main(['convert', 'gym.pkl', 'out']); main(['inspect', 'out']);"
        "runpy.run_module('vecprep', run_name='__main__')"
    )
    command = [sys.executable, "-c", script, "inspect", RSL_RL]
    done = subprocess.run(command, capture_output=True, text=True)
    assert "Normalizer" in done.stdout
    assert (done.returncode, done.stderr.count("\n")) == (1, 1)
    assert "vecprep[torch]" in done.stderr
