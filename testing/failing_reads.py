"""Loads from a disk that fails, ends early or gives a wrong bit, at a random place."""

import contextlib
import errno
import io
import itertools
import random
import tempfile
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

import numpy as np

import vecprep
from vecprep._persistence import blocks
from vecprep.replay import PhasicBuffer, PrioritizedReplayBuffer, ReplayBuffer, RolloutBuffer
from vecprep.state import _file

BUFFERS = {
    "replay": lambda **options: ReplayBuffer(2, 12, **options),
    "prioritised": lambda **options: PrioritizedReplayBuffer(2, 12, **options),
    "stacked": lambda **options: ReplayBuffer(2, 12, frame_stack=2, **options),
    "rollout": lambda **options: RolloutBuffer(2, 20, **options),
    "phasic": lambda **options: PhasicBuffer(20, **options),
}
_NO = np.zeros(2, bool)


class FailingFile(io.BufferedReader):
    """Fails once, when so many bytes of arrays have been read, however often it is gone through."""

    def __init__(self, path, how, left):
        super().__init__(io.FileIO(path))
        self.how, self.left = how, left

    def readinto(self, target):
        count, place = super().readinto(target), self.left
        self.left -= count
        if not 0 <= place < count:
            return count
        if self.how == "error":
            raise OSError(errno.EIO, "Input/output error")
        target[place] ^= 1
        return place if self.how == "end" else count


def load_failing(obj, path, how, place):
    """Load with a fault after `place` bytes, and return whether the load went through."""
    opened = mock.patch.object(_file, "open", return_value=FailingFile(path, how, place))
    with opened, contextlib.suppress(OSError, ValueError):
        vecprep.load(obj, path)
        return True
    return False


def _add(buffer, start, steps, mask=None):
    for t in range(start, start + steps):
        obs = np.float32([[t] * 4 + [t + 1] * 4] * 2)
        if isinstance(buffer, PhasicBuffer):
            buffer.add(obs[None], obs[None, :, 0])
        else:
            buffer.add(obs, obs[:, 0], obs[:, 0], obs + 1, _NO, _NO, mask=mask)


def _make_run(name, device, start, steps):
    """Return a buffer between two normalisers. With 0 steps it is new, and with None emptied."""
    buffer = BUFFERS[name](device=device, seed=0)
    _add(buffer, start, 1 if steps is None else steps, _NO if steps is None else None)
    if steps is None and not isinstance(buffer, ReplayBuffer):
        buffer.clear() if name == "rollout" else buffer.end_phase()
    if steps and name == "prioritised":
        buffer.update_priorities(buffer.sample(4)["index"], np.arange(4.0) + start)
    first, last = vecprep.Normalizer(), vecprep.Normalizer()
    for normalizer in (first, last):
        normalizer.update(np.full((2, 1), start))
    return {"first": first, "buffer": buffer, "last": last}


def _future(run):
    """Return the state now, and the state and samples after steps that only one env takes."""
    now, buffer = vecprep.state_dict(run), run["buffer"]
    _add(buffer, 500, 3, np.array([True, False]))
    sample = buffer.sample(16) if isinstance(buffer, ReplayBuffer) else {}
    return now, vecprep.state_dict(run), [values.tolist() for values in sample.values()]


def faults(name: str, device: str | None, trials: int, seed: int = 0) -> Iterator[str]:
    """Load into new, emptied and filled buffers, and hold them against undisturbed ones."""
    draws = random.Random(seed)
    cases = itertools.cycle(itertools.product(("bit", "error", "end"), (0, None, 2, 15)))
    with tempfile.TemporaryDirectory() as folder, mock.patch.object(blocks, "BLOCK_ELEMENTS", 32):
        file, saved = Path(folder, "state"), _make_run(name, device, 100, 9)
        vecprep.save(saved, file)
        size = file.stat().st_size - 8 - int.from_bytes(file.read_bytes()[:8], "little")
        new = _future(saved)
        for how, steps in itertools.islice(cases, trials):
            run, place = _make_run(name, device, 0, steps), draws.randrange(size * 5 // 4)
            is_loaded = load_failing(run, file, how, place)
            expected = new if is_loaded else _future(_make_run(name, device, 0, steps))
            if is_loaded != (place >= size) or _future(run) != expected:
                yield f"{name} on {device or 'the host'} after {steps} steps: {how} at {place}"
