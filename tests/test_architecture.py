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
    {"_arrays"},
    {"_persistence"},
    {"_ops"},
    {"_core"},
    {"stats", "augment", "schedules", "replay"},
    {"wrappers", "nn", "state"},
    {"envs", "_migrations"},
    {"rllib", "cli"},
    {"__init__", "__main__"},
]
PACKAGES = ["stats", "wrappers", "augment", "schedules", "replay", "state", "nn", "envs", "rllib"]


def layer_of(part):
    return next(index for index, parts in enumerate(LAYERS) if part in parts)


def imports(file):
    """Give the full name of all that a file imports, anywhere in it, split at the dots."""
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{file} has a relative import"
            yield from ([*node.module.split("."), alias.name] for alias in node.names)


IMPORTS = [
    (file.relative_to(ROOT / "vecprep").with_suffix("").parts, name)
    for file in sorted((ROOT / "vecprep").rglob("*.py"))
    for name in imports(file)
]
OWN_IMPORTS = [(file, name[1:] or ["__init__"]) for file, name in IMPORTS if name[0] == "vecprep"]


def test_imports_point_one_way():
    upward = [
        (file, name)
        for file, name in OWN_IMPORTS
        if name[0] != file[0] and layer_of(name[0]) >= layer_of(file[0])
    ]
    assert upward == []


@pytest.mark.parametrize(
    ("compiler", "home"), [("numba", "numba"), ("llvmlite", "numba"), ("triton", "triton")]
)
def test_only_its_implementation_imports_a_compiler(compiler, home):
    assert {file[:2] for file, name in IMPORTS if name[0] == compiler} == {("_ops", home)}


def test_only_one_function_picks_the_implementation():
    asking = {file for file, name in OWN_IMPORTS if name[-1] == "takes_device_path"}
    assert {file[0] for file in asking} == {"_arrays", "_ops"}
    fusing = {file[:2] for file, name in OWN_IMPORTS if name[:2] == ["_ops", "triton"]}
    assert fusing == {("_ops", "__init__"), ("_ops", "triton")}


def test_no_package_imports_what_is_private_to_another():
    prying = [
        (file, name)
        for file, name in OWN_IMPORTS
        if name[0] != file[0] and any(part.startswith("_") for part in name[1:])
    ]
    assert prying == []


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
