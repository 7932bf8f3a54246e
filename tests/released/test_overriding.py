"""Stored transforms that extend vecprep in ways that 0.2.0 allowed and later releases do not."""

import ast
import pickle
import sys
from pathlib import Path
from types import ModuleType

import numpy as np
import pytest

from tests.released import FOLDERS

FOLDER, MODULE = FOLDERS["0.2.0"] / "overriding", "tests.released.overriding"
REFUSED = {
    "apply": "OwnApply overrides apply.*transform_torch",
    "apply_in_compose": "OwnApply overrides apply.*transform_torch",
    "call": "OwnCall overrides __call__.*plain function",
    "only_call": "OnlyCall overrides __call__.*transform_torch",
    "center": "OwnCenter overrides center.*plain function",
    "instance": "Crop overrides center.*plain function",
    "sample": "OwnSample overrides sample.*parameters",
}
either_way = pytest.mark.parametrize("folder", [FOLDER, FOLDER / "by_value"], ids=lambda f: f.name)


@pytest.fixture(autouse=True)
def classes_on_demand(monkeypatch):
    """Define only the class that a pickle asks for, since the first of them ends an import."""
    module = ModuleType(MODULE)
    nodes = ast.parse(Path(__file__).with_name("overriding.py").read_text()).body

    def define(name):
        wanted = [n for n in nodes if isinstance(n, ast.ImportFrom) or vars(n).get("name") == name]
        exec(compile(ast.Module(wanted, []), MODULE, "exec"), vars(module))
        if name not in vars(module):
            raise AttributeError(name)
        return vars(module)[name]

    module.__getattr__ = define
    monkeypatch.setitem(sys.modules, MODULE, module)


def load(folder, name):
    if folder.name == "by_value":
        pytest.importorskip("ray.cloudpickle")
        if sys.version_info[:2] != (3, 11):
            pytest.skip("a class pickled by value holds the bytecode of one version of Python")
    return pickle.loads((folder / f"{name}.pickle").read_bytes())


@either_way
@pytest.mark.parametrize("name", REFUSED)
def test_a_stored_override_is_refused_and_not_ignored(folder, name):
    with pytest.raises(TypeError, match=REFUSED[name]):
        load(folder, name)


@either_way
def test_a_stored_transform_that_skipped_the_constructor_loads(folder):
    images = np.arange(192, dtype=np.uint8).reshape(1, 8, 8, 3)
    np.testing.assert_array_equal(load(folder, "skips_init")(images), images.clip(max=100))
