"""Every case of `make gpu`, as far as a machine without a GPU can take it."""

import os
import subprocess
import sys

import pytest

import vecprep
from testing.gpu import agreement
from testing.gpu.case import all_cases
from testing.gpu.compiling import TARGETS
from testing.gpu.watching import count
from testing.paths import KERNELS

each_case = pytest.mark.parametrize("case", all_cases(), ids=str)


@pytest.mark.slow
@each_case
def test_the_kernels_give_the_hosts_results_and_a_graph_replays_them(case):
    with KERNELS.watched():
        agreement.check(case, KERNELS.device, tiny=True)


@each_case
def test_launches_and_memory(case):
    with vecprep.use_device_path():
        contest = case.build("cpu", False)
    launches, allocated = count(contest.ours)
    assert 0 < len(launches) <= case.launches, launches
    assert not case.lean or allocated <= 1.1


@pytest.mark.slow
@pytest.mark.parametrize("target", TARGETS)
def test_every_kernel_compiles_and_spills_no_register(target):
    command = [sys.executable, "-m", "testing.gpu.compiling", "--targets", target]
    env = os.environ | {"TRITON_INTERPRET": "0"}
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    compiled = {line.split(" | ")[0] for line in done.stdout.splitlines()}
    assert compiled == {case.name for case in all_cases()}
