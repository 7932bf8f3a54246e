"""A run's files are replaced together or not at all, wherever the process is killed."""

import itertools
import os
from contextlib import closing, suppress

import pytest

from common.folder import Folder
from common.options import RunOptions


class KilledError(BaseException):
    pass


def save(out, step, *flags):
    options = RunOptions.parse(["--out", str(out), "--seed", str(step), *flags])
    with closing(Folder(options, "test")) as folder:
        folder.log(step, {"recent_return": 1.5})
        with folder.saving() as new:
            (new / f"checkpoint-{step}").mkdir()
            for name in ("checkpoint.pt", "statistics.safetensors", f"checkpoint-{step}/state"):
                (new / name).write_text(str(step))


def steps_on_resume(out):
    options = RunOptions.parse(["--out", str(out), "--resume"])
    files = "checkpoint.pt", "statistics.safetensors", max(out.glob("checkpoint-*")) / "state"
    with closing(Folder(options, "test")) as folder:
        return {options.seed, folder.step, *(int((out / name).read_text()) for name in files)}


def killed_at(number, action):
    """Run `action` until its so-manyth change to a folder, and tell whether it got that far."""
    calls = itertools.count()

    def mortal(function):
        def call(*args, **kwargs):
            if next(calls) == number:
                raise KilledError
            return function(*args, **kwargs)

        return call

    with pytest.MonkeyPatch.context() as patch, suppress(KilledError):
        for name in ("rename", "replace", "rmdir", "unlink", "fsync"):
            patch.setattr(os, name, mortal(getattr(os, name)))
        action()
        return False
    return True


@pytest.mark.slow
def test_a_kill_during_a_save_leaves_the_old_run_or_the_new(tmp_path):
    found = []
    for number in itertools.count():
        out = tmp_path / str(number)
        save(out, 1)
        killed = killed_at(number, lambda out=out: save(out, 2, "--resume"))
        found.append(steps_on_resume(out))
        save(out, 3, "--resume")
        assert steps_on_resume(out) == {3}
        if not killed:
            break
    assert {frozenset(steps) for steps in found} == {frozenset({1}), frozenset({2})}


@pytest.mark.slow
@pytest.mark.parametrize("number", [1, 4, 6])
def test_a_kill_while_an_earlier_run_is_moved_aside_keeps_it_whole(tmp_path, number):
    save(tmp_path, 1)
    assert killed_at(number, lambda: save(tmp_path, 2))
    with pytest.raises(SystemExit, match="cannot resume"):
        steps_on_resume(tmp_path)
    save(tmp_path, 3)
    assert steps_on_resume(tmp_path / "earlier-1") == {1}
    assert steps_on_resume(tmp_path) == {3}
