"""`push` on every implementation, against plain lists."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from vecprep._arrays.backend import to_numpy
from vecprep._ops import implementation_for


@pytest.mark.parametrize(
    ("count", "size", "shape", "dtype", "repeats"),
    [
        (1, 1, (), np.int64, True),
        (5, 3, (7,), np.float16, False),
        (3, 2, (3, 700), np.uint8, True),
        (9, 4, (65,), np.float64, True),
        (2, 3, (2,), np.bool_, False),
        (2, 2, (0,), np.float32, True),
    ],
)
def test_push(any_path, count, size, shape, dtype, repeats):
    random, put, get = np.random.default_rng(0), any_path.put, any_path.get
    memory = random.integers(3, size=(count * (size + 1) + 1, *shape)).astype(dtype)
    first = np.arange(count)[:, None] + count * np.arange(size)
    expected, ring, rows = [list(memory[own]) for own in first], put(memory), put(first)
    for step in range(size + 3):
        frames = random.integers(3, size=(count, *shape)).astype(dtype)
        started = random.random(count) < 0.3 * step % 1
        before, ops = get(ring)[get(rows)], implementation_for(ring)
        given = ring, rows, put(frames), put(started) if step else None
        if any_path.name == "tensor":  # the host takes arrays
            given = [None if x is None else x.numpy() for x in given]
        stacks, moved = map(to_numpy, ops.frames.push(*given, repeats))
        for env, frame in enumerate(frames):
            padding = [frame if repeats else memory[-1]] * (size - 1)
            expected[env] = [*(padding if started[env] else expected[env][1:]), frame]
        assert_array_equal(stacks, np.array(expected), strict=True)
        assert_array_equal(get(ring)[moved], stacks)
        assert_array_equal(get(ring)[get(rows)], before)
        rows = put(moved)
