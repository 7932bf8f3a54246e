"""Replacing several files of a folder together or not at all, whenever the process is killed."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

PARTIAL, COMPLETE = ".partial", ".complete"


@contextmanager
def replacing(folder: Path) -> Iterator[Path]:
    """Return an empty folder, whose files replace those of `folder` when the block ends.

    One rename decides. Before it the old files stand; after it `finish_replacing` can complete
    the move. A subfolder needs a name that `folder` does not have yet.
    """
    partial = folder.resolve() / PARTIAL
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir()
    yield partial
    for path in filter(Path.is_file, partial.rglob("*")):
        with path.open("r+b") as file:
            os.fsync(file.fileno())
    partial.rename(folder / COMPLETE)
    finish_replacing(folder)


def finish_replacing(folder: Path) -> None:
    """Complete a replacement that was cut short. Several processes may do so at once."""
    with suppress(FileNotFoundError):
        for path in list((folder / COMPLETE).iterdir()):
            with suppress(FileNotFoundError):
                path.replace(folder / path.name)
        (folder / COMPLETE).rmdir()
