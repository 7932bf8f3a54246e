"""The steps of frame stacks on every implementation, against plain lists."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from vecprep._ops import implementation_for
from vecprep._ops.frame_ring import FrameRing, FrameState
from vecprep._ops.mirrored import MirroredArray
from vecprep.pickles import Lock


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
def test_steps(any_path, count, size, shape, dtype, repeats):
    random, put, get = np.random.default_rng(0), any_path.put, any_path.get
    memory = random.integers(3, size=(count * (size + 1) + 1, *shape)).astype(dtype)
    first = np.arange(count)[:, None] + count * np.arange(size)
    expected = [list(memory[own]) for own in first]
    ring = FrameRing(put(memory), put(first), repeats)
    state = FrameState({"": ring}, MirroredArray(np.zeros(count, bool)), False, True, Lock())
    for step in range(size + 3):
        frames = random.integers(3, size=(count, *shape)).astype(dtype)
        started = random.random(count) < 0.3 * step % 1
        before, args = get(ring.stacks()), (put(frames), put(started), put(np.zeros(count, bool)))
        steps = implementation_for(ring.frames).frames.bind(state, args)
        previewed = get(steps.preview({"": args[0]}, None)[""])
        assert_array_equal(previewed, np.concatenate([before[:, 1:], frames[:, None]], 1))
        assert_array_equal(get(ring.stacks()), before)
        assert steps.step(put(frames[None]), *args[1:]) is None
        other_dtype = {"": put(frames.astype(np.int16))}
        assert steps.preview(other_dtype, None) is steps.restart(other_dtype, args[1]) is None
        stacks = get(steps.step(*args))
        for env, frame in enumerate(frames):
            padding = [frame if repeats else memory[-1]] * (size - 1)
            expected[env] = [*(padding if started[env] else expected[env][1:]), frame]
        assert_array_equal(stacks, np.array(expected), strict=True)
        assert_array_equal(get(ring.stacks()), stacks)
