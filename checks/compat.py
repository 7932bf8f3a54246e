"""Run tests beside packages that cannot share the main environment, each part in one of its own.

Environments are kept, and built again when their requirements change. Arguments after `--` go to
pytest, in place of a part's own tests.
"""

import argparse
import os
import shutil
import subprocess
import sys
import time
import tomllib
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
EXTRAS = PROJECT["optional-dependencies"]
PINS = (ROOT / "constraints.txt").read_text().split()
TESTED_TORCH = next(pin for pin in PINS if pin.startswith("torch=="))
TOOLS = ["hypothesis", "pytest", "pytest-xdist", "safetensors", "triton"]
CORE = ["arrays", "ops", "stats", "augment", "schedules", "replay", "wrappers", "envs", "state"]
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
    torch: str = TESTED_TORCH
    python: str | None = None
    """The version of Python, where the part needs a certain one."""


def oldest(requirements: list[str]) -> list[str]:
    """Pin each requirement to its lower bound, so that pyproject.toml alone says what is oldest."""
    return [each.replace(">=", "==") for each in requirements if not each.startswith("vecprep")]


BOTH_NEED = [*EXTRAS["demos"], *EXTRAS["procgen"], *EXTRAS["viz"]]
CORE_NEEDS = [*BOTH_NEED, *PEERS]
RAY_NEEDS = [*BOTH_NEED, "mpe2", "opencv-python-headless", "pettingzoo", "tensorboard", "tyro"]
TORCH_PEERS = [
    *("cloudpickle", "onnxruntime", "onnxscript", "rsl-rl-lib", "scipy", "stable-baselines3"),
    "tensordict",
]
# The interpreter of torch 2.7's Triton calls int() on arrays, which newer NumPy refuses.
TORCH_NEEDS = [*EXTRAS["demos"], *EXTRAS["viz"], *TORCH_PEERS, "numpy<2.4"]
TORCH_TESTS = [
    *("tests/arrays", "tests/nn", "tests/stats/test_device.py", "tests/augment/test_device.py"),
    *("tests/replay/test_guarantees.py", "tests/gpu/test_cases.py", "tests/gpu/test_harness.py"),
    # Where Ctrl-C can arrive depends on the version of Python.
    "tests/test_interrupts.py",
    "--deselect=tests/test_interrupts.py::test_more_random_moments",
]
PARTS = {
    "mjlab": Part([*PROJECT["dependencies"], "mjlab"], ["tests/compat/mjlab_cpu.py"]),
    "maniskill": Part([*PROJECT["dependencies"], "mani-skill"], ["tests/compat/maniskill_cpu.py"]),
    "oldest": Part(
        [*oldest(PROJECT["dependencies"]), *CORE_NEEDS],
        [*(f"tests/{folder}" for folder in CORE), f"--deselect={NEEDS_NUMPY_2}"],
    ),
    "ray": Part([*PROJECT["dependencies"], *oldest(EXTRAS["rllib"]), *RAY_NEEDS], ["tests/rllib"]),
    "torch": Part(
        [*PROJECT["dependencies"], *TORCH_NEEDS],
        TORCH_TESTS,
        torch=oldest(EXTRAS["torch"])[0],
        python="3.13",
    ),
}


def version_of(python: str | Path) -> str | None:
    """Return a Python's version, such as "3.13", or None if it does not run."""
    if not shutil.which(python):
        return None
    command = [python, "-c", "import sys; print(*sys.version_info[:2], sep='.', end='')"]
    return subprocess.run(command, capture_output=True, text=True).stdout or None


def base_python(name: str, given: str | None) -> str:
    """Return the Python from which to build a part's environment, or exit if there is none."""
    if (version := PARTS[name].python) is None:
        return sys.executable
    for python in [given] if given else [f"python{version}", sys.executable]:
        if version_of(python) == version:
            return python
    found = f"{given} is not one" if given else f"no python{version} on PATH runs"
    sys.exit(
        f"The part {name!r} needs Python {version}, and {found}. "
        "Install it, pass its path with --python, or name only other parts."
    )


def requirements_of(name: str) -> list[str]:
    return [*PARTS[name].requirements, *TOOLS, PARTS[name].torch]


def is_built(name: str, folder: Path) -> bool:
    record = folder / name / "requirements.txt"
    return record.exists() and record.read_text().splitlines() == requirements_of(name)


def build(name: str, folder: Path, base: str) -> None:
    subprocess.run([base, "-m", "venv", "--clear", folder / name], check=True)
    pip = [folder / name / "bin" / "python", "-m", "pip", "install", "-q", "--no-compile"]
    subprocess.run([*pip, *requirements_of(name)], check=True)
    (folder / name / "requirements.txt").write_text("\n".join(requirements_of(name)))


def passes(python: Path, arguments: list[str]) -> bool:
    """Run pytest on this checkout, with a kernel cache that the other environments never see."""
    own = {"PYTHONPATH": str(ROOT), "NUMBA_CACHE_DIR": str(python.parents[1] / "kernels")}
    command = [str(python), "-m", "pytest", "-q", *arguments]
    return subprocess.run(command, cwd=ROOT, env=os.environ | own).returncode == 0


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m checks.compat", description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(PARTS)}; by default all")
    parser.add_argument("--folder", type=Path, default=ROOT / ".venv" / "compat")
    parser.add_argument("--python", help="Python 3.13, for the part 'torch'; by default from PATH")
    parser.add_argument("--build-only", action="store_true", help="run no tests")
    split = [*sys.argv, "--"].index("--")
    args, tests = parser.parse_args(sys.argv[1:split]), sys.argv[split + 1 :]
    if unknown := [name for name in args.parts if name not in PARTS]:
        parser.error(f"the parts are {', '.join(PARTS)}, got {', '.join(unknown)}")
    names, folder, results = args.parts or list(PARTS), args.folder.resolve(), {}
    # A missing Python is reported before any part has taken its minutes.
    bases = {name: base_python(name, args.python) for name in names if not is_built(name, folder)}
    for name in names:
        if name in bases:
            build(name, folder, bases[name])
        if not args.build_only:
            python, start = folder / name / "bin" / "python", time.time()
            results[name] = passes(python, tests or PARTS[name].tests), time.time() - start
    for name, (passed, seconds) in results.items():
        print(f"{name}: {'passed' if passed else 'FAILED'} in {seconds:.0f} s")
    sys.exit(not all(passed for passed, _ in results.values()))


if __name__ == "__main__":
    main()
