"""A save that is killed, or that fails, leaves the old file or the new one, whole."""

import json
import subprocess
import sys

import pytest

pytestmark = pytest.mark.slow

# A process of its own forks the victims, since pytest's has threads. Each victim is stopped at a
# chosen point: by SIGKILL before the n-th function call of `save`, or by the system in the middle
# of the write, when the file reaches a size limit.
_SCRIPT = """
import itertools, json, os, resource, signal, sys
import numpy as np
from vecprep import RunningMeanStd, load, save

file, how = sys.argv[1:]
old, new = RunningMeanStd(2000), RunningMeanStd(2000)
old.mean, new.mean = np.full(2000, 1.0), np.full(2000, 2.0)

def kill_at_call(number):
    calls = itertools.count()
    def count(frame, event, arg):
        is_ours = frame.f_code.co_filename.endswith(("_file.py", "_container.py"))
        if is_ours and event in ("call", "c_call", "return") and next(calls) == number:
            os.kill(os.getpid(), signal.SIGKILL)
    sys.setprofile(count)

def limit_size(number):
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL if how == "mid-write" else signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_FSIZE, (7001 * number, 7001 * number))

outcomes = []
for number in itertools.count():
    save(old, file)
    if not (victim := os.fork()):
        (kill_at_call if how == "between calls" else limit_size)(number)
        try:
            save(new, file)
        except OSError:
            os._exit(7)
        sys.setprofile(None)
        os._exit(0)
    status = os.waitstatus_to_exitcode(os.waitpid(victim, 0)[1])
    load(found := RunningMeanStd(2000), file)
    outcomes.append([status, found.mean.mean()])
    if status == 0:
        break
print(json.dumps(outcomes))
"""


def outcomes(folder, how):
    command = [sys.executable, "-c", _SCRIPT, folder / "state.safetensors", how]
    *stopped, finished = json.loads(subprocess.check_output(command))
    assert finished == [0, 2]
    assert len(stopped) > 10
    return stopped


def test_killed_between_any_two_calls(tmp_path):
    stopped = outcomes(tmp_path, "between calls")
    assert {status for status, _ in stopped} == {-9}
    means = [mean for _, mean in stopped]
    assert means == sorted(means)
    assert set(means) == {1, 2}


@pytest.mark.parametrize(("how", "status"), [("mid-write", -25), ("disk full", 7)])
def test_stopped_in_the_middle_of_the_write(tmp_path, how, status):
    assert {tuple(outcome) for outcome in outcomes(tmp_path, how)} == {(status, 1)}
    leftovers = [entry.name for entry in tmp_path.iterdir() if entry.name != "state.safetensors"]
    assert all(name.startswith(".state.safetensors.") for name in leftovers)
    assert bool(leftovers) == (how == "mid-write")
