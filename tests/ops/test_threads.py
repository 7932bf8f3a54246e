import os
import subprocess
import sys
import threading

import pytest

import vecprep
from vecprep._ops.threads import MIN_BYTES_PER_THREAD, split


def test_large_work_runs_side_by_side_and_small_work_does_not(set_threads):
    set_threads(3)
    ranges, meeting = [], threading.Barrier(3, timeout=60)
    split(lambda *bounds: (meeting.wait(), ranges.append(bounds)), 10, 99 * MIN_BYTES_PER_THREAD)
    split(lambda *bounds: ranges.append(bounds), 11, MIN_BYTES_PER_THREAD)
    assert sorted(ranges) == [(0, 3), (0, 11), (3, 6), (6, 10)]


def test_an_error_in_another_thread_reaches_the_caller(set_threads):
    set_threads(3)
    with pytest.raises(ZeroDivisionError):
        split(lambda start, stop: 1 / (stop - 3), 3, 99 * MIN_BYTES_PER_THREAD)


def test_omp_num_threads_is_the_default():
    command = [sys.executable, "-c", "import vecprep; print(vecprep.get_num_threads())"]
    assert subprocess.check_output(command, env=os.environ | {"OMP_NUM_THREADS": "5,2"}) == b"5\n"
    with pytest.raises(ValueError, match="at least 1"):
        vecprep.set_num_threads(0)
