"""`make gpu` itself, which without a GPU runs tiny sizes under the interpreter."""

import subprocess
import sys

import pytest

from testing.gpu.example import ROOT, run_example

pytestmark = pytest.mark.slow

# test_cases.py runs every case's kernels. Here each case and its peers need only work with no
# extra installed, and the command runs two cases from end to end.
WITHOUT_EXTRAS = """
import os, sys
for name in "ray h5py PIL envpool skimage matplotlib tqdm kornia rsl_rl tensordict scipy".split():
    sys.modules[name] = None  # importing it now fails
os.environ.pop("TRITON_INTERPRET", None)
import vecprep
from checks import gpu
from testing.gpu.watching import count

sys.argv[1:] = ["--match", "gae"]
gpu.main()
for case in gpu.all_cases():
    with vecprep.use_device_path():
        contest = case.build("cpu", True)
    count(contest.ours)
    for call in filter(None, [contest.floor, *contest.peers.values()]):
        call()
print(gpu.run_example("cpu"))
"""


def test_it_needs_no_extra_and_ends_with_rows_of_the_manuals_table():
    command = [sys.executable, "-c", WITHOUT_EXTRAS]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "not run, for want of envpool" in done.stdout
    rows = [line for line in done.stdout.splitlines() if line.startswith("| gae")]
    assert len(rows) == 2
    assert set(rows) < set((ROOT / "docs" / "gpu.md").read_text().splitlines())


def test_it_runs_the_ppo_example():
    assert run_example("cpu") == "ran"
