"""Install vecprep as a user would, outside the checkout, and run a typical use of each extra."""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[1]

CORE = """
import importlib.util, subprocess, sys, pathlib
import gymnasium as gym, numpy as np, vecprep
assert not any(map(importlib.util.find_spec, ["torch", "ray"]))
assert (pathlib.Path(vecprep.__file__).parent / "py.typed").exists()
buffer = vecprep.replay.ReplayBuffer(4, 100, n_step=3)
envs = vecprep.wrappers.RecordTransitions(gym.make_vec("CartPole-v1", 4), buffer)
envs = vecprep.wrappers.NormalizeReward(vecprep.wrappers.NormalizeObservation(envs))
envs.reset(seed=0)
for _ in range(50):
    envs.step(envs.action_space.sample())
assert buffer.sample(8)["obs"].shape == (8, 4)
assert vecprep.augment.Crop(2)(np.ones((2, 8, 8, 3), np.uint8)).shape == (2, 8, 8, 3)
vecprep.save(envs, "state.safetensors")
assert vecprep.load_normalizer("state.safetensors").stats.count == 204
subprocess.run([pathlib.Path(sys.executable).with_name("vecprep"), "inspect", "state.safetensors"],
               check=True, capture_output=True)
"""
EXTRAS = {
    "demos": """
import h5py, numpy as np
from vecprep.replay import DemoBuffer
with h5py.File("demos.hdf5", "w") as file:
    file.update(observations=np.ones((5, 2)), actions=np.ones((5, 1)), rewards=np.ones(5),
                terminals=np.arange(5) == 4, timeouts=np.zeros(5, bool))
assert len(DemoBuffer("demos.hdf5")) == 5
""",
    "procgen": """
from vecprep.envs import make_procgen
assert make_procgen("starpilot", 2).reset()[0].shape == (2, 64, 64, 3)
""",
    "viz": """
import numpy as np
from vecprep.augment import Flip, contact_sheet
assert contact_sheet(np.zeros((2, 16, 16, 3), np.uint8), [Flip()]).ndim == 3
""",
    "torch": """
import torch
from vecprep.nn import Normalize
assert Normalize(1)(torch.tensor([[0.0], [2.0]], requires_grad=True)).tolist() == [[-1], [1]]
""",
    "sb3": """
import gymnasium as gym, vecprep
from stable_baselines3 import PPO
modes = {"autoreset_mode": gym.vector.AutoresetMode.SAME_STEP}
envs = gym.make_vec("CartPole-v1", 2, vectorization_mode="sync", vector_kwargs=modes)
envs = vecprep.wrappers.NormalizeObservation(envs)
PPO("MlpPolicy", vecprep.envs.to_sb3(envs), n_steps=32).learn(64)
assert vecprep.normalizer_of(envs).stats.count > 64
""",
    "examples": """
import pathlib, subprocess, sys
subprocess.run([sys.executable, f"{sys.argv[1]}/procgen_ppo.py", "--total-steps", "4096",
                "--out", "run"], check=True, capture_output=True)
assert list(pathlib.Path("run").glob("*.gif"))
""",
    "rllib": """
from ray.rllib.algorithms.ppo import PPOConfig
from vecprep.rllib import NormalizeCallback, normalizer_of, ray_session
config = PPOConfig().environment("CartPole-v1").env_runners(num_env_runners=0)
config.training(train_batch_size_per_learner=128, num_epochs=1).callbacks([NormalizeCallback.of()])
with ray_session():
    algorithm = config.build_algo()
    algorithm.train()
    assert normalizer_of(algorithm).stats.count >= 128
""",
}


def check(python: str, source: str, extras: list[str], folder: Path) -> None:
    folder.mkdir()
    subprocess.run([python, "-m", "venv", folder / "venv"], check=True)
    inside = folder / "venv" / "bin" / "python"
    # The tested torch, and otherwise whatever pip finds newest.
    pins = [pin for pin in (ROOT / "constraints.txt").read_text().split() if pin[:7] == "torch=="]
    (folder / "pins.txt").write_text("\n".join(pins))
    for extra in ["", *extras]:
        requirement = f"vecprep[{extra}] @ {source}" if extra else f"vecprep @ {source}"
        install = [inside, "-m", "pip", "install", "-q", "-c", "pins.txt", requirement]
        subprocess.run(install, cwd=folder, check=True)
        use = [inside, "-c", EXTRAS.get(extra, CORE), ROOT / "examples"]
        subprocess.run(use, cwd=folder, check=True)
        print(f"{folder.name}: {extra or 'core'} works", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m checks.install", description=__doc__)
    parser.add_argument("--python", default=sys.executable, help="the interpreter to try")
    parser.add_argument("--extras", nargs="*", default=list(EXTRAS), choices=list(EXTRAS))
    parser.add_argument("--sources", nargs="+", default=["wheel", "git"], choices=["wheel", "git"])
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        build = [sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "-w", folder, ROOT]
        subprocess.run(build, check=True)
        git = f"git+file://localhost{ROOT}"  # older pips refuse a URL with no host
        urls = {"wheel": next(folder.glob("*.whl")).as_uri(), "git": git}
        for source in args.sources:
            check(args.python, urls[source], args.extras, folder / source)


if __name__ == "__main__":
    main()
