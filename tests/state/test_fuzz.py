"""A short, seeded run of the fuzzer, in a process of its own because it caps the memory."""

import re
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.slow
def test_damaged_files_give_only_clear_errors():
    command = [sys.executable, "-m", "checks.fuzz", "--trials", "250"]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    counts = re.findall(r"(\w+): (\d+) refused, (\d+) accepted, 0 faults", done.stdout)
    assert len(counts) == 5
    for target, refused, accepted in counts:
        assert int(refused) > 100
        assert int(accepted) > 0 or target == "state_bytes"  # the damage is not always fatal
