"""`make gpu` itself, which without a GPU runs tiny sizes under the interpreter."""

import os
import subprocess
import sys
import time
from dataclasses import replace
from functools import partial

import pytest

import vecprep
from checks import gpu
from testing.gpu.behaviour import CHECKS
from testing.gpu.case import Race, all_cases
from testing.gpu.example import ROOT, run_example
from testing.gpu.host_cost import kernels_left_out
from testing.gpu.races import RACES
from testing.gpu.speed import FLOOR, OURS, time_race
from testing.gpu.workers import run_jobs
from testing.paths import FUSED, KERNELS, forget_failed_trials

pytestmark = pytest.mark.slow

# test_cases.py runs every case's kernels. Here each case and its peers need only work with no
# extra installed, and the command runs a few of them from end to end.
WITHOUT_EXTRAS = """
import os, sys
for name in "ray h5py PIL envpool skimage matplotlib tqdm kornia rsl_rl tensordict scipy".split():
    sys.modules[name] = None  # importing it now fails
sys.modules["pytest"] = None
os.environ.pop("TRITON_INTERPRET", None)
import vecprep
from checks import gpu

sys.argv[1:] = ["--jobs", "1", "--match", "gae, 24 x 4096", "gae, 128 x 8", "too large"]
gpu.main()
for race in gpu.races().values():
    with vecprep.use_device_path():
        contest = race.build("cpu", True)
    plain = [call for name, call in contest.peers.items() if "compiled" not in name]
    for call in filter(None, [contest.floor, *plain]):
        call()
print(gpu.run_example("cpu"))
"""


def test_it_needs_no_extra_and_ends_with_rows_of_the_manuals_table():
    command = [sys.executable, "-c", WITHOUT_EXTRAS]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.count(": passed") == 3
    assert done.stdout.count("in a graph); a torch loop") == 2
    assert "not run, for want of envpool" in done.stdout
    rows = [line for line in done.stdout.splitlines() if line.startswith("| gae")]
    assert len(rows) == 2
    assert set(rows) < set((ROOT / "docs" / "gpu.md").read_text().splitlines())


def test_it_runs_the_ppo_example():
    assert run_example("cpu") == "ran"


def test_no_two_jobs_share_a_name():
    names = [*map(str, RACES), *map(str, all_cases()), *CHECKS]
    assert len(set(names)) == len(names)


ONE_VARIANT_EACH = {name.split(",")[0]: name for name in reversed(CHECKS)}.values()


@pytest.mark.parametrize("name", ONE_VARIANT_EACH if FUSED else CHECKS)
def test_behaviour(name):
    forget_failed_trials()
    CHECKS[name](KERNELS.device)


def kind_of(race):
    """Races that differ only in their sizes or entries are of one kind."""
    return getattr(race.build, "func", race.build), race.name.split(",")[0]


@pytest.mark.skipif(not FUSED, reason="beside a GPU, `make gpu` runs them")
@pytest.mark.parametrize("race", {kind_of(r): r for r in gpu.races().values()}.values(), ids=str)
def test_every_contender_runs_eagerly_and_can_be_captured(race):
    from vecprep._ops.triton.launch import deciding

    def build(device, tiny):  # buffers must be filled, which the kernels that are left out do not
        with vecprep.use_device_path():
            return race.build(device, tiny)

    with deciding(fused=True), kernels_left_out():
        eager, in_graph = time_race(replace(race, build=build), "cpu")
    assert "rsl_rl" in eager or not race.name.startswith(("nn.", "both", "Value", "Replay"))
    assert eager.keys() - in_graph.keys() == (
        eager.keys() if OURS in race.eager_only else eager.keys() & set(race.eager_only)
    )


def test_a_row_names_the_fastest_peers_and_the_goals_that_were_missed():
    race = Race("call", None, at_least=3, within=1.5)
    eager = {OURS: 10e-6, "plain": 90e-6, "compiled": 25e-6, FLOOR: 1e-6}
    in_graph = {OURS: 4e-6, "plain": 16e-6, FLOOR: 2e-6}
    assert gpu.speed_cells(race, eager, in_graph) == [
        *("10.0 µs", "compiled", "2.5x", "4.00 µs", "plain", "4.0x", "2.0x"),
        "under 3x, over 1.5x a copy",
    ]
    assert gpu.speed_cells(race, {OURS: 10e-6}, {}) == ["10.0 µs", *[""] * 7]
    assert len(gpu.SPEED_HEAD) == 1 + 8


def test_a_job_that_raises_or_crashes_costs_only_itself_and_its_worker():
    jobs = {"first": os.getpid, "second": os.getpid, "raises": partial(int, "x")}
    jobs |= {"third": os.getpid, "crashes": partial(os._exit, 3), "last": os.getpid}
    first, second, raises, third, crashes, last = run_jobs(jobs, 1, 600)
    assert first.result == second.result
    assert len({os.getpid(), second.result, third.result, last.result} - {None}) == 4
    assert "ValueError: invalid literal" in raises.error
    assert "exit code 3" in crashes.error


def test_a_job_that_hangs_holds_up_no_other_and_is_ended():
    hangs = partial(time.sleep, 9999)
    outcomes = run_jobs({"hangs": hangs, "quick": partial(abs, -1)}, 2, 600)
    assert next(outcomes) == ("quick", 1, None)
    outcomes.close()
    assert [*run_jobs({"hangs": hangs}, 2, 0)] == [("hangs", None, "no end after 0 s")]
