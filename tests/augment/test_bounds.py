import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def run_checked(*arguments):
    environment = {**os.environ, "NUMBA_BOUNDSCHECK": "1"}
    command = [sys.executable, *arguments]
    return subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)


@pytest.mark.slow
def test_the_property_tests_stay_in_bounds():
    result = run_checked("-m", "pytest", "-q", "-x", "tests/augment/test_properties.py")
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.slow
def test_the_bounds_check_sees_block_moves():
    short_target = (
        "import numpy as np; from vecprep._ops.numba.images.geometry import _copy_samples; "
        "_copy_samples(np.zeros((2, 9), 'u1'), np.zeros((1, 9), 'u1'), np.zeros((2, 0), 'f4'), "
        "np.ones(2, bool))"
    )
    assert "IndexError: access out of bounds" in run_checked("-c", short_target).stderr
