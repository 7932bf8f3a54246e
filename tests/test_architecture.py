import ast
import importlib
import inspect
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
LAYERS = [
    {"pickles"},
    {"_batch"},
    {"_ops"},
    {"stats", "augment", "schedules", "replay"},
    {"wrappers", "nn", "state"},
    {"envs"},
    {"rllib", "cli"},
    {"__init__", "__main__"},
]
PACKAGES = ["stats", "wrappers", "augment", "schedules", "replay", "state", "nn", "envs", "rllib"]


def layer_of(part):
    return next(index for index, parts in enumerate(LAYERS) if part in parts)


def imported_parts(file):
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{file} has a relative import"
            names = [f"{node.module}.{alias.name}" for alias in node.names]
        else:
            continue
        yield from (
            f"{name}.__init__".split(".")[1] for name in names if name.startswith("vecprep")
        )


def test_imports_point_one_way():
    for file in (ROOT / "vecprep").rglob("*.py"):
        own = file.relative_to(ROOT / "vecprep").parts[0].removesuffix(".py")
        for part in imported_parts(file):
            assert part == own or layer_of(part) < layer_of(own), f"{file} imports {part}"


WITHOUT_EXTRAS = """
import sys
for name in ("torch", "ray", "h5py", "PIL", "envpool", "skimage", "matplotlib", "tqdm"):
    sys.modules[name] = None  # importing it now fails
sys.modules["stable_baselines3"] = None
import numpy as np, vecprep
assert vecprep.Normalizer()([0.0, 2.0]).tolist() == [-1, 1]
for code in sys.argv[1:]:
    try:
        exec(code)
    except ImportError as error:
        print(str(error).replace("\\n", " "))
"""
NEEDS = {
    "import vecprep.nn": "torch",
    "import vecprep.rllib": "rllib",
    "vecprep.envs.to_sb3(None)": "sb3",
    "vecprep.envs.make_procgen('maze', 1)": "procgen",
    "vecprep.replay.DemoBuffer('demos.hdf5')": "demos",
    "vecprep.augment.contact_sheet(np.zeros((1, 8, 8, 3), 'u1'), [vecprep.augment.Flip()])": "viz",
}


def test_the_core_needs_no_extra_and_a_missing_one_is_named():
    output = subprocess.check_output([sys.executable, "-c", WITHOUT_EXTRAS, *NEEDS], text=True)
    named = [re.search(r"vecprep\[(\w+)\]", line)[1] for line in output.splitlines()]
    assert named == list(NEEDS.values())


def test_importing_vecprep_imports_no_extra():
    check = "import sys, vecprep; print({'torch', 'ray', 'h5py', 'envpool'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", check], text=True) == "set()\n"


@pytest.mark.parametrize("package", PACKAGES)
def test_every_public_name_is_documented(package):
    module, reference = importlib.import_module(f"vecprep.{package}"), ROOT / "docs" / "api.md"
    assert f"::: vecprep.{package}\n" in reference.read_text()
    assert [name for name in module.__all__ if not inspect.getdoc(getattr(module, name))] == []
