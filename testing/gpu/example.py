"""The PPO example on a device, with no kernel allowed to fall back."""

import importlib.util
import os
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[2]
_EXAMPLE_NEEDS = ("envpool", "tyro", "matplotlib", "tensorboard")
_EXAMPLE_SECONDS = 120
_TINY = "--num-envs 2 --rollout-steps 8 --total-steps 16"


def run_example(device: str) -> str:
    if missing := [name for name in _EXAMPLE_NEEDS if not importlib.util.find_spec(name)]:
        return f"not run, for want of {', '.join(missing)}"
    flags = f"--device {device} --normalize-observations --augmentation crop-or-cutout"
    size = _TINY if device == "cpu" else "--total-steps 50000"
    with tempfile.TemporaryDirectory() as out:
        command = [sys.executable, "examples/procgen_ppo.py", "--out", out, "--eval-episodes", "0"]
        subprocess.run(
            [*command, *flags.split(), *size.split()],
            cwd=ROOT,
            env=os.environ | {"PYTHONPATH": str(ROOT), "PYTHONWARNINGS": "error:vecprep's fused"},
            check=True,
            timeout=_EXAMPLE_SECONDS * (5 if device == "cpu" else 1),
        )
    return "ran"
