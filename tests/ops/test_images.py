"""Every implementation's draws and stages, against SplitMix64 and frame-wise references."""

import numpy as np
import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from scipy import stats

from testing.gpu.watching import dry_run
from tests.augment import reference
from tests.augment.cases import ROUNDED, combinations, frames
from tests.ops.splitmix import STEP, mix
from vecprep import augment
from vecprep._core import core_of
from vecprep._core.augment.plan import make_rules
from vecprep._ops import implementation_for
from vecprep._ops.generator import Generator
from vecprep.augment import Compose, Crop, Cutout, Flip, Identity, OneOf, Param, ToFloat, Translate


def uniforms(state, count):
    found = [(mix(state + (i + 1) * STEP) >> 24) / 2**40 for i in range(count)]
    return (state + count * STEP) % 2**64, np.array(found)


@pytest.mark.parametrize("count", [0, 1, 333])
def test_draws_follow_their_rules(any_path, count):
    fields = (
        Param("side", 2, 9, "int64"),
        Param("real", -0.3, 1.7, shape=(2,)),
        Param("top", -1, 20, "int64", minus="side"),
        Param("die", 1, 4, "int64", weights=(1, 0, 2, 1)),
        Param("normal", 0, 4, normal=True),
    )
    like, generator = any_path.put(np.zeros(count)), Generator(count)
    draw = implementation_for(like).images.bind([], {"key": make_rules(fields)}, [like]).draw
    for _ in range(2):
        after, u = uniforms(generator.state, 6 * count)
        u = u.reshape(6, count)
        side = 2 + np.floor(u[0] * 8)
        die = 1 + np.searchsorted([0.25, 0.25, 0.75], u[4], "right")
        exact = [side, *(-0.3 + u[1:3] * 2.0), -1 + np.floor(u[3] * (22 - side)), die]
        drawn = np.array(draw(generator.array())["key"].tolist())
        drawn = drawn.reshape(count, 6).T
        np.testing.assert_array_equal(drawn[:5], np.float32(exact))
        np.testing.assert_allclose(drawn[5], 2 + stats.norm.ppf(u[5]).clip(-2, 2), 1e-7, 1e-12)
        assert generator.state == after


def check(path, transform, canonical, axis=-1, levels=0.0):
    """Compare one operation with the reference, on `[sample, stack, height, width, channel]`."""
    given = np.moveaxis(canonical, -1, axis).copy()
    transform = Compose(transform, channel_axis=axis, seed=given.size)
    bound, images = core_of(transform).bind(given)[0], path.put(given)
    (drawn,), params = bound.draw(given, Generator(given.size)).values(), transform.sample(given)
    steps = implementation_for(images).images.bind([bound.plans[""].stage], {}, [images])
    result = steps.apply[0](images, path.put(drawn), None)

    expected = reference.expected_batch(transform, canonical, params)
    tolerance = {"float16": 3e-3, "float32": 1e-5, "float64": 1e-5}.get(given.dtype.name, levels)
    result = np.moveaxis(path.get(result), axis, -1)
    assert result.dtype == given.dtype
    np.testing.assert_allclose(result, expected, rtol=0, atol=tolerance + 1e-9)
    np.testing.assert_array_equal(path.get(images), given)


MOVES = {
    "copy": Identity(),
    "crop": Crop(5),
    "edge": Crop(3, size=(7, 16), fill="edge"),
    "canvas": Translate((13, 20)),
    "flip": Flip(),
    "cutout": Cutout(0, 7),
    "fixed": Cutout(2, 7, color=(1, 0, 1)),
    "turn": augment.Rotate90(),
}
COLORS = {
    "gray": augment.Grayscale(),
    "intensity": augment.Intensity(0.3),
    "jitter": augment.ColorJitter(),
    "conv": augment.RandomConv(),
}


@pytest.mark.parametrize(
    "name", [*MOVES, *[pytest.param(n, marks=pytest.mark.slow) for n in COLORS]]
)
@pytest.mark.parametrize(
    ("dtype", "axis", "side"), [("u1", -1, 12), ("u1", -3, 11), ("f4", -3, 12)]
)
def test_each_stage(any_path, name, dtype, axis, side):
    images = frames(3, 1, side, side, 6 if side == 11 else 3, dtype=dtype)
    check(any_path, (MOVES | COLORS)[name], images, axis, ROUNDED * (name in COLORS))


SAME_SIZE = [Crop(2), Crop(5, fill="edge"), Cutout(1, 1), Cutout(0, 1, color=1), Flip(), Identity()]


@pytest.mark.slow
@settings(max_examples=15, phases=[Phase.generate])
@given(combinations(SAME_SIZE), combinations(SAME_SIZE), st.data())
def test_combinations_of_moves(any_path, first, second, data):
    height, width = data.draw(st.tuples(*[st.sampled_from([1, 4, 7, 8, 20])] * 2))
    stack, channels = data.draw(st.tuples(st.integers(1, 2), st.sampled_from([1, 2, 3, 4, 6])))
    dtype = data.draw(st.sampled_from(["u1", "u1", "u1", "f2", "f4", "f8"]))
    resized = OneOf(Crop(9, size=(5, 12)), Compose(Translate(21), Crop(0, size=(5, 12))))
    images = frames(4, stack, height, width, channels, dtype=dtype)
    check(any_path, Compose(first, resized, second), images, data.draw(st.sampled_from([-1, -3])))


@pytest.mark.slow
@settings(max_examples=6, phases=[Phase.generate])
@given(
    st.lists(st.sampled_from([*COLORS, "crop", "cutout", "turn"]), min_size=2, max_size=4),
    st.data(),
)
def test_combinations_with_colours(any_path, names, data):
    parts = [(MOVES | COLORS)[name] for name in names]
    split = data.draw(st.integers(0, len(parts) - 1))
    transform = Compose(*parts[:split], OneOf(Compose(*parts[split:]), parts[0]))
    images = frames(4, 1, 9, 9, data.draw(st.sampled_from([3, 6])), dtype="f4")
    check(any_path, transform, images, data.draw(st.sampled_from([-1, -3])))


def test_a_bound_call_that_meets_other_images_gives_what_a_first_call_would(any_path):
    def make():
        return Compose(Crop(2), Cutout(1, 3), channel_axis=-1, seed=0)

    def shifted(batch):  # off by one item, and so not aligned
        return any_path.put(np.append(batch.flat[0], batch))[1:].reshape(batch.shape)

    images, put, bound = frames(3, 4, 8, 3), any_path.put, make()
    others = [
        shifted(images),
        put(images[:2]),
        put(frames(5, 4, 8, 3)),
        put(frames(3, 8, 4, 3)),
        put(images.astype("f4")),
        put(frames(6, 4, 8, 3))[::2],
        put(frames(3, 4, 16, 3))[:, :, ::2],
        images,
    ]
    for batch in (x for other in others for x in (put(images), other)):
        (fresh := make()).load_state_dict(bound.state_dict())
        expected = fresh(np.array(batch.tolist(), "f4" if batch.itemsize == 4 else "u1"))
        np.testing.assert_array_equal(bound(batch).tolist(), expected)


def test_new_batch_sizes_need_no_other_kernel():
    transform = Compose(Crop(2), augment.ColorJitter(), ToFloat(channels_first=True))

    def specialised(count):
        """List what Triton compiles for: all arguments but those that it is told to leave alone."""
        found = []

        def note(kernel, grid, args, constants):
            if kernel.fn.__name__ == "_draw":
                args = args[:3] + args[4:]  # `count`
            found.append([x.dtype if torch.is_tensor(x) else x for x in args])

        with dry_run(note):
            for each in (transform, transform.transforms[0]):
                each(torch.from_numpy(frames(count, 8, 8, 3)))
        return found

    assert len(specialised(1)) == 5
    assert specialised(1) == specialised(16) == specialised(333)
