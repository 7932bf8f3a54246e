import ast
import graphlib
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
    {"nn", "state"},
    {"wrappers"},
    {"envs", "_migrations"},
    {"rllib", "cli"},
    {"__init__", "__main__"},
]
PACKAGES = ["stats", "wrappers", "augment", "schedules", "replay", "state", "nn", "envs", "rllib"]
# The command is a front end to these two, and `to_sb3` to its adapter among the wrappers.
MAY_IMPORT_PRIVATE = {("cli", "state"), ("cli", "replay"), ("envs", "wrappers")}

SOURCES = {
    file.relative_to(ROOT / "vecprep").with_suffix("").parts: file.read_text()
    for file in sorted((ROOT / "vecprep").rglob("*.py"))
}


def layer_of(part):
    return next(index for index, parts in enumerate(LAYERS) if part in parts)


def imports(source):
    """Return the full name of all that a source imports, anywhere in it, split at the dots."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, "a relative import"
            yield from ([*node.module.split("."), alias.name] for alias in node.names)


IMPORTS = [(file, name) for file, source in SOURCES.items() for name in imports(source)]
OWN_IMPORTS = [(file, name[1:] or ["__init__"]) for file, name in IMPORTS if name[0] == "vecprep"]


def test_imports_point_one_way():
    upward = [
        (file, name)
        for file, name in OWN_IMPORTS
        if name[0] != file[0] and layer_of(name[0]) >= layer_of(file[0])
    ]
    assert upward == []


def require_no_cycle(sources):
    def file_of(name):
        candidates = (*name, "__init__"), tuple(name)
        return next((each for each in candidates if each in sources), None) or file_of(name[:-1])

    graph = {
        file: {file_of(name[1:]) for name in imports(source) if name[0] == "vecprep"} - {file}
        for file, source in sources.items()
    }
    graphlib.TopologicalSorter(graph).prepare()


def test_no_imports_form_a_cycle():
    require_no_cycle(SOURCES)
    late_import = "def f():\n    from vecprep._ops.torch import moments"
    with pytest.raises(graphlib.CycleError):
        require_no_cycle({**SOURCES, ("_ops", "table"): late_import})


@pytest.mark.parametrize(
    ("compiler", "home"), [("numba", "numba"), ("llvmlite", "numba"), ("triton", "triton")]
)
def test_only_its_implementation_imports_a_compiler(compiler, home):
    assert {file[:2] for file, name in IMPORTS if name[0] == compiler} == {("_ops", home)}


def tells_implementations_apart(source):
    """Return whether a source can learn more of an implementation than its contract's areas."""
    for name in imports(source):
        is_of_ops = name[:2] == ["vecprep", "_ops"]
        if is_of_ops and {*name[2:3]} & {"numba", "torch", "triton", "dispatch"}:
            return True
        if name[-1] in ("takes_device_path", "suits_fused_kernels") or name == ["vecprep", "_ops"]:
            return True
    nodes = list(ast.walk(ast.parse(source)))
    uses = [
        node for node in nodes if isinstance(node, ast.Name) and node.id == "implementation_for"
    ]
    # The one use allowed is `implementation_for(...).area.operation(...)`.
    allowed = [
        node.func.value.value.func
        for node in nodes
        if isinstance(node, ast.Call)
        and isinstance(node.func, ast.Attribute)
        and isinstance(node.func.value, ast.Attribute)
        and isinstance(node.func.value.value, ast.Call)
    ]
    return any(use not in allowed for use in uses)


def test_no_module_outside_ops_tells_implementations_apart():
    callers = {file: text for file, text in SOURCES.items() if file[0] not in ("_ops", "_arrays")}
    assert [file for file, source in callers.items() if tells_implementations_apart(source)] == []
    assert not hasattr(importlib.import_module("vecprep._ops"), "host")


@pytest.mark.parametrize(
    "source",
    [
        "from vecprep._ops import numba",
        "from vecprep._ops.torch.moments import apply",
        "from vecprep._ops.dispatch import implementation_name",
        "from vecprep._arrays.backend import takes_device_path",
        "implementation_for(x) is implementation_for(None)",
        "ops = implementation_for(x).moments",
    ],
)
def test_telling_implementations_apart_is_noticed(source):
    assert tells_implementations_apart(source)
    assert not tells_implementations_apart("implementation_for(x).moments.bind(state, x)")


def test_what_tests_checks_and_benchmarks_share_imports_none_of_them():
    sources = [file.read_text() for file in (ROOT / "testing").rglob("*.py")]
    imported = {name[0] for source in sources for name in imports(source)}
    assert "vecprep" in imported
    assert not imported & {"tests", "checks", "benchmarks"}


def test_only_one_package_handles_interrupts():
    handles = re.compile(r"(except|suppress\().*(BaseException|KeyboardInterrupt)")
    assert {file[0] for file, source in SOURCES.items() if handles.search(source)} == {
        "_persistence",
        "cli",  # which only turns Ctrl-C into its exit status
    }


def test_only_one_module_knows_earlier_releases():
    names_one = re.compile(r"\b0\.[12]\.0\b")
    assert [file for file, source in SOURCES.items() if names_one.search(source)] == [
        ("_migrations",)
    ]


def test_no_package_imports_what_is_private_to_a_public_one():
    prying = [
        (file, name)
        for file, name in OWN_IMPORTS
        if name[0] != file[0]
        and any(part.startswith("_") for part in name[1:])
        and (file[0], name[0]) not in MAY_IMPORT_PRIVATE
    ]
    assert prying == []


def test_every_module_of_a_public_package_is_named_as_private():
    inside = [file for file in SOURCES if file[0] in PACKAGES]
    assert [file for file in inside if not any(part[0] == "_" for part in file[1:])] == []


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
    module = importlib.import_module(f"vecprep.{package}")
    assert f"## vecprep.{package}\n" in (ROOT / "docs" / "api.md").read_text()
    assert f"::: vecprep.{package}\n" in (ROOT / "docs" / "docstrings.md").read_text()
    assert [name for name in module.__all__ if not inspect.getdoc(getattr(module, name))] == []
