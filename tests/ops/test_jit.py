import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import vecprep

pytestmark = pytest.mark.slow

KERNELS = """
from vecprep._ops.numba.jit import kernel
from vecprep._ops.helper import STEP

@kernel
def bumped(x):
    return x + STEP
"""
HELPER = "STEP = {}"
USE = """
from vecprep._trial import bumped
print(bumped(1), bumped(0.5), sum(bumped.stats.cache_hits.values()))
"""


@pytest.fixture
def install(tmp_path):
    """A copy of the package with one small kernel, and a way to run it in a new process."""
    package = tmp_path / "vecprep"
    source = Path(vecprep.__file__).parent
    shutil.copytree(source, package, ignore=shutil.ignore_patterns("__pycache__"))
    (package / "_trial.py").write_text(KERNELS)
    (package / "_ops" / "helper.py").write_text(HELPER.format(1))
    env = {key: value for key, value in os.environ.items() if key != "NUMBA_CACHE_DIR"}
    env |= {"XDG_CACHE_HOME": str(tmp_path / "home"), "PYTHONDONTWRITEBYTECODE": "1"}

    def run():
        command = [sys.executable, "-c", USE]
        return subprocess.check_output(command, cwd=tmp_path, env=env, text=True).strip()

    return package, run


def test_the_cache_is_used_until_a_constant_in_another_module_changes(install):
    package, run = install
    assert [run(), run()] == ["2 1.5 0", "2 1.5 2"]
    (package / "_ops" / "helper.py").write_text(HELPER.format(2))
    assert run() == "3 2.5 0"


def test_an_edit_to_another_implementation_keeps_the_cache_and_one_to_numbas_does_not(install):
    package, run = install

    def edit(implementation):
        with (package / "_ops" / implementation / "__init__.py").open("a") as file:
            file.write("# an edit\n")

    run()
    edit("triton")
    edit("torch")
    assert run() == "2 1.5 2"
    edit("numba")
    assert run() == "2 1.5 0"


def test_mixed_up_and_damaged_entries_are_compiled_again(install):
    package, run = install
    run()
    first, second = sorted((package / "__pycache__").glob("*.nbc"))
    shutil.copy(second, first)
    assert run() == "2 1.5 1"
    second.write_bytes(b"cut off")
    assert run().startswith("2 1.5")


def test_an_entry_with_a_zeroed_page_is_compiled_again(install):
    package, run = install
    run()
    for file in (package / "__pycache__").glob("*.nbc"):
        content = bytearray(file.read_bytes())
        code = content.index(b"\x7fELF") + 64
        content[code : code + 512] = bytes(512)
        file.write_bytes(content)
    assert [run(), run()] == ["2 1.5 0", "2 1.5 2"]


def test_switching_the_compiler_off_is_refused_in_plain_words():
    env, command = os.environ | {"NUMBA_DISABLE_JIT": "1"}, [sys.executable, "-c", "import vecprep"]
    error = subprocess.run(command, env=env, capture_output=True, text=True).stderr
    assert error.endswith("unset NUMBA_DISABLE_JIT\n")


def test_an_install_that_cannot_be_written_to(install, tmp_path):
    package, run = install
    # A file in a folder's place stops root too, which permissions would not.
    for folder in [package, *(path for path in package.rglob("*") if path.is_dir())]:
        (folder / "__pycache__").touch()
    assert [run(), run()] == ["2 1.5 0", "2 1.5 2"]
    shutil.rmtree(tmp_path / "home")
    (tmp_path / "home").touch()
    assert run() == "2 1.5 0"
