"""Importing EnvPool's Procgen, which before 1.2.6 links against a Qt 5 that it does not bring."""

import ctypes
import importlib
import importlib.util
from pathlib import Path
from types import ModuleType

from vecprep._arrays.checks import require

_QT_LIBRARIES = ("icudata", "icuuc", "icui18n", "Qt5Core", "Qt5Gui")  # each needs those before it


def import_envpool() -> ModuleType:
    """Import EnvPool with Procgen working, on the system's Qt or else the PyQt5-Qt5 wheel's."""
    envpool = require("envpool", "procgen")
    procgen = importlib.import_module("envpool.procgen")
    try:
        _ = procgen.ProcgenEnvSpec
    except ImportError:  # EnvPool reports a missing Qt only when a game is used
        load_qt(_wheel_folders())
        importlib.reload(procgen)
    return envpool


def load_qt(folders: list[Path]) -> None:
    """Load Qt from the first folder that has it, so that the linker finds it by name."""
    folder = next((folder for folder in folders if any(folder.glob("libQt5Gui.so*"))), None)
    if folder is None:
        raise ImportError(
            "This EnvPool's Procgen needs Qt 5. On Python 3.11, run `pip install PyQt5-Qt5` or "
            "`apt install libqt5gui5`; on a later one, `pip install -U envpool`, which brings Qt"
        )
    for name in _QT_LIBRARIES:
        for library in sorted(folder.glob(f"lib{name}.so*"))[:1]:
            try:
                ctypes.CDLL(str(library), ctypes.RTLD_GLOBAL)
            except OSError as error:
                raise ImportError(
                    f"Procgen needs Qt 5, and {library.name} did not load: {error}. Qt needs the "
                    "system's OpenGL and glib; run `apt install libgl1 libglib2.0-0`, or "
                    "`dnf install mesa-libGL glib2`"
                ) from error


def _wheel_folders() -> list[Path]:
    spec = importlib.util.find_spec("PyQt5")
    roots = spec.submodule_search_locations if spec else None
    return [Path(root, "Qt5", "lib") for root in roots or ()]
