"""The compiled test of arguments, on which unchecked kernels rely, and the copies of rows."""

import itertools
import pickle

import numpy as np
import pytest
import torch

from vecprep._ops.numba.direct import matcher
from vecprep._ops.numba.rows import gather
from vecprep.replay import ReplayBuffer, RolloutBuffer


def read_only(array):
    array.flags.writeable = False
    return array


def unlike_values():
    """Make values of which no two may stand in for each other."""
    return [
        *(np.zeros((4, 6), dtype) for dtype in ("f4", ">f4", "i4", "u4", "f8", "f2", "?", "u1")),
        *(np.zeros(shape, "f4") for shape in ((), 4, 24, (6, 4), (4, 5), (3, 6), (4, 6, 1), 0)),
        np.zeros((4, 6), "f4", order="F"),
        np.zeros((4, 12), "f4")[:, ::2],
        np.zeros((4, 6), "f4")[::-1],
        np.zeros(97, "u1")[1:].view("f4").reshape(4, 6),
        read_only(np.zeros((4, 6), "f4")),
        *(np.ma.zeros(shape, "f4") for shape in ((4, 6), (4, 7))),
        *(None, 1.0, 1, True, np.float32(1), [0.0], {}, (), torch.zeros(4, 6)),
    ]


def test_only_values_like_the_example_match():
    examples, values = unlike_values(), unlike_values()
    for (i, example), (j, value) in itertools.product(enumerate(examples), enumerate(values)):
        assert matcher(example)((value,)) == (i == j), (example, value)
        assert matcher(examples[0], example, None)((values[0], value, None)) == (i == j)


def test_the_number_of_values_must_match():
    accepts = matcher(None, None)
    assert [accepts((None,) * count) for count in range(4)] == [False, False, True, False]


def test_an_unpickled_array_or_a_view_matches():
    example = np.zeros((4, 6), "f4")
    for value in pickle.loads(pickle.dumps(example)), np.ones((3, 4, 6), "f4")[1]:
        assert matcher(example)((value,))


def test_the_native_byte_order_matches_however_it_is_spelled():
    plain = np.zeros((4, 6), "f4")
    spelled = plain.view(plain.dtype.newbyteorder().newbyteorder())  # as h5py gives it
    assert spelled.dtype.byteorder != plain.dtype.byteorder
    assert matcher(plain)((spelled,))
    assert matcher(spelled)((plain,))


def test_changing_the_example_later_does_not_change_what_matches():
    accepts = matcher(example := np.zeros((4, 6)))
    example.resize((2, 3), refcheck=False)
    assert not accepts((example,))
    assert accepts((np.zeros((4, 6)),))


@pytest.mark.parametrize("kind", [ReplayBuffer, RolloutBuffer])
def test_steps_in_changing_layouts_are_stored_as_given(kind):
    random, envs, steps = np.random.default_rng(0), 3, 60
    layouts = [
        np.copy,
        np.asfortranarray,
        lambda x: x.repeat(2, 0)[::2],
        lambda x: read_only(x.copy()),
        lambda x: x.astype(np.longlong) if x.dtype == np.int64 else x,
        torch.tensor,
    ]
    obs = random.random((steps + 1, envs, 5), np.float32)
    actions, no = np.arange(steps * envs).reshape(steps, envs), np.zeros(envs, bool)
    buffer = kind(envs, steps)
    for t in range(steps):
        step = [obs[t], actions[t], actions[t] / 2, obs[t + 1], no, no]
        if t:
            changed = random.integers(len(step))
            step[changed] = layouts[random.integers(len(layouts))](step[changed])
        buffer.add(*step, **({"mask": ~no} if t % 3 == 2 else {}))
    if kind is ReplayBuffer:
        found = buffer.sample(2000)
    else:
        found = {name: getattr(buffer, name) for name in ("obs", "action", "reward", "next_obs")}
    t, env = np.divmod(found["action"], envs)
    assert len(np.unique(found["action"])) == steps * envs
    np.testing.assert_array_equal(found["obs"], obs[t, env])
    np.testing.assert_array_equal(found["next_obs"], obs[t + 1, env])
    np.testing.assert_array_equal(found["reward"], found["action"] / 2)


def test_a_row_of_any_length_is_copied_whole_and_no_further():
    random = np.random.default_rng(0)
    for width in [*range(200), 4095, 4096, 4097]:
        store, out = random.integers(1, 256, (3, width), np.uint8), np.zeros(3 * width, np.uint8)
        gather(out, store, np.array([0, 2, 0]), 1, 2)
        np.testing.assert_array_equal(out, np.pad(store[2], width))
