"""`make gpu` itself, which without a GPU runs tiny sizes under the interpreter."""

import subprocess
import sys
from pathlib import Path

import pytest

from testing.gpu.case import all_cases

ROOT = Path(__file__).parents[2]
pytestmark = pytest.mark.slow

BARE = """
import runpy, sys
for name in "ray h5py PIL envpool skimage matplotlib tqdm kornia rsl_rl tensordict scipy".split():
    sys.modules[name] = None  # importing it now fails
runpy.run_module("checks.gpu", run_name="__main__")
"""


def test_it_checks_every_case_with_no_extra_and_ends_with_the_manuals_table():
    done = subprocess.run([sys.executable, "-c", BARE], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "The PPO example: not run, for want of envpool" in done.stdout
    page = (ROOT / "docs" / "gpu.md").read_text()
    for case in all_cases():
        (row,) = [line for line in done.stdout.splitlines() if line.startswith(f"| {case} |")]
        assert row in page, "run make gpu ARGS=--write"


def test_it_runs_the_ppo_example():
    from testing.gpu.example import run_example

    assert run_example("cpu") == "ran"
