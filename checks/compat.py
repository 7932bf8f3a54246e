"""Run tests beside packages that cannot share the main environment, each part in one of its own.

Environments are kept, and built again when their requirements change. Arguments after `--` go to
pytest, in place of a part's own tests.
"""

import argparse
import os
import subprocess
import sys
import time
import tomllib
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
EXTRAS = PROJECT["optional-dependencies"]
TOOLS = ["hypothesis", "pytest", "pytest-xdist", "safetensors", "torch", "triton"]
CORE = ["_batch", "ops", "stats", "augment", "schedules", "replay", "wrappers", "envs", "state"]
# What the core's tests compare with.
PEERS = [
    *("accelerate", "ale-py", "array-api-compat", "cpprb", "minari", "onnxruntime", "onnxscript"),
    *("opencv-python-headless", "rl-games", "rsl-rl-lib", "scipy", "skrl", "stable-baselines3"),
    "tensordict",
]
# The Minari that writes these files needs NumPy 2. Reading them does not.
NEEDS_NUMPY_2 = "tests/replay/test_demos.py::test_a_dataset_that_minari_wrote"


class Part(NamedTuple):
    requirements: list[str]
    tests: list[str]


def oldest(requirements: list[str]) -> list[str]:
    """Pin each requirement to its lower bound, so that pyproject.toml alone says what is oldest."""
    return [each.replace(">=", "==") for each in requirements if not each.startswith("vecprep")]


BOTH_NEED = [*EXTRAS["procgen"], *EXTRAS["viz"]]
CORE_NEEDS = [*EXTRAS["demos"], *BOTH_NEED, *PEERS]
RAY_NEEDS = [*BOTH_NEED, "mpe2", "pettingzoo", "tensorboard", "tqdm", "tyro"]
PARTS = {
    "mjlab": Part([*PROJECT["dependencies"], "mjlab"], ["checks/mjlab_cpu.py"]),
    "oldest": Part(
        [*oldest(PROJECT["dependencies"]), *CORE_NEEDS],
        [*(f"tests/{folder}" for folder in CORE), f"--deselect={NEEDS_NUMPY_2}"],
    ),
    "ray": Part([*PROJECT["dependencies"], *oldest(EXTRAS["rllib"]), *RAY_NEEDS], ["tests/rllib"]),
}


def build(folder: Path, requirements: list[str]) -> Path:
    """Give the Python of an environment that has the requirements, beside the tested torch."""
    pins = [pin for pin in (ROOT / "constraints.txt").read_text().split() if pin[:7] == "torch=="]
    wanted = [*requirements, *TOOLS, *pins]
    python, record = folder / "bin" / "python", folder / "requirements.txt"
    if not (record.exists() and record.read_text().splitlines() == wanted):
        subprocess.run([sys.executable, "-m", "venv", "--clear", folder], check=True)
        subprocess.run([python, "-m", "pip", "install", "-q", "--no-compile", *wanted], check=True)
        record.write_text("\n".join(wanted))
    return python


def passes(python: Path, arguments: list[str]) -> bool:
    """Run pytest on this checkout, with a kernel cache that the other environments never see."""
    own = {"PYTHONPATH": str(ROOT), "NUMBA_CACHE_DIR": str(python.parents[1] / "kernels")}
    command = [str(python), "-m", "pytest", "-q", *arguments]
    return subprocess.run(command, cwd=ROOT, env=os.environ | own).returncode == 0


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m checks.compat", description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(PARTS)}; by default all")
    parser.add_argument("--folder", type=Path, default=ROOT / ".venv" / "compat")
    parser.add_argument("--build-only", action="store_true", help="run no tests")
    split = [*sys.argv, "--"].index("--")
    args, tests = parser.parse_args(sys.argv[1:split]), sys.argv[split + 1 :]
    if unknown := [name for name in args.parts if name not in PARTS]:
        parser.error(f"the parts are {', '.join(PARTS)}, got {', '.join(unknown)}")
    results = {}
    for name in args.parts or PARTS:
        python, start = build(args.folder.resolve() / name, PARTS[name].requirements), time.time()
        if not args.build_only:
            results[name] = passes(python, tests or PARTS[name].tests), time.time() - start
    for name, (passed, seconds) in results.items():
        print(f"{name}: {'passed' if passed else 'FAILED'} in {seconds:.0f} s")
    sys.exit(not all(passed for passed, _ in results.values()))


if __name__ == "__main__":
    main()
