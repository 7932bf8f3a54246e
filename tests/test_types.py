"""What a user's type checker sees. An ignore that is not needed there fails too."""

import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.slow
def test_the_public_signatures():
    command = [
        sys.executable,
        "-m",
        "mypy",
        "--allow-untyped-defs",
        "--check-untyped-defs",
        "tests/types",
    ]
    done = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
