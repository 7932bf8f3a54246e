"""Every case of `make gpu`, as far as a machine without a GPU can take it."""

import os
import subprocess
import sys
from collections import defaultdict
from importlib.metadata import version

import pytest

import vecprep
from checks.gpu import PAGE, cost_cells
from testing.gpu import agreement
from testing.gpu.case import all_cases
from testing.gpu.watching import count
from testing.paths import KERNELS, forget_failed_trials

each_case = pytest.mark.parametrize("case", all_cases(), ids=str)


@pytest.mark.slow
@each_case
def test_the_kernels_give_the_hosts_results_and_a_graph_replays_them(case):
    forget_failed_trials()
    with KERNELS.watched():
        agreement.check(case, KERNELS.device, tiny=True)


@each_case
def test_launches_and_memory_are_in_bounds_and_as_the_manual_says(case):
    with vecprep.use_device_path():
        contest = case.build("cpu", False)
    launches, allocated = count(contest.ours)
    assert len(launches) == case.launches, launches
    assert not case.lean or allocated <= 1.1
    row = f"| {' | '.join([case.name, *cost_cells(launches, allocated)])} |"
    page = PAGE.read_text()
    assert row in page or f"| {case.name} |" not in page, "run make gpu ARGS=--write"


def test_the_manual_names_only_cases_that_exist():
    table = PAGE.read_text().split("<!-- cost -->")[1].split("<!--")[0]
    named = {row.split(" | ")[0][2:] for row in table.strip().splitlines()[2:]}
    assert len(named) > 10
    assert named <= {case.name for case in all_cases()}


@pytest.mark.slow
def test_every_kernel_compiles_for_every_target_and_spills_no_register():
    # Triton 3.3, which torch 2.7 brings, needs ROCm's own linker, and a few kernels spill with it.
    is_old = version("triton").startswith("3.3.")
    wanted = {"sm_75", "sm_80", "sm_90", "sm_120", *([] if is_old else ["gfx942"])}
    command = [sys.executable, "-m", "checks.kernels", "--quick", "--targets", *sorted(wanted)]
    env = os.environ | {"TRITON_INTERPRET": "0"}
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert done.returncode == 0 or (is_old and "These spill" in done.stderr), done.stderr
    cases, targets = set(), defaultdict(set)
    for case, kernel, target, *_ in (line.split(" | ") for line in done.stdout.splitlines()):
        cases.add(case)
        targets[kernel].add(target)
    assert cases == {case.name for case in all_cases()}
    for kernel, found in targets.items():
        assert found == wanted, kernel
