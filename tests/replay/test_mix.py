import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from vecprep.replay import ReplayBuffer, mix


def holding(reward, device=None, obs=None, **options):
    buffer = ReplayBuffer(1, 2, device=device, **options)
    obs = {"a": np.float32([[reward, 0]])} if obs is None else obs
    buffer.add(obs, [0], [reward], obs, [False], [False])
    return buffer


@given(st.lists(st.integers(0, 9), min_size=1, max_size=4).filter(any), st.integers(1, 50))
def test_shares_are_exact(path, weights, batch_size):
    buffers = [holding(index, path.device) for index in range(len(weights))]
    batch = path.get(mix(buffers, [weight / 10 for weight in weights], batch_size))
    counts = np.bincount(batch["reward"].astype(int), minlength=len(weights))
    assert counts.sum() == batch_size
    assert (abs(counts * sum(weights) - batch_size * np.array(weights)) < sum(weights)).all()
    np.testing.assert_array_equal(batch["obs"]["a"][:, 0], np.sort(batch["reward"]))


def test_the_largest_remainder_is_rounded_up():
    assert mix([holding(0), holding(1)], np.array([0.3, 0.7]), 4)["reward"].tolist() == [0, 1, 1, 1]


def test_an_empty_buffer_is_fine_at_weight_zero_and_precision_is_kept(path):
    precise = holding(1, path.device, {"a": np.array([[0.1, 0]])})
    batch = path.get(mix([holding(0, path.device), ReplayBuffer(1, 1), precise], [1, 0, 1], 2))
    assert batch["obs"]["a"][:, 0].tolist() == [0, 0.1]


@pytest.mark.parametrize(
    ("other", "weights", "message"),
    [
        (lambda: ReplayBuffer(1, 1), [1, 1], "buffer 1: cannot sample from an empty"),
        (lambda: holding(0, "cpu"), [1, 1], "device=cpu"),
        (lambda: holding(0, gamma=0.9), [1, 1], r"gamma=0\.9 and buffer 0 has gamma=0\.99"),
        (lambda: holding(0, obs=[[0.0, 0.0]]), [1, 1], r"a plain array, not the keys \['a'\]"),
        (lambda: holding(0, obs={"a": [[0.0]]}), [1, 1], r"\(1,\) under key 'a', not \(2,\)"),
        (lambda: holding(0, obs={"a": np.uint8([[0, 0]])}), [1, 1], "dtype uint8"),
        (lambda: holding(0), [1], "one weight for each of 2"),
        (lambda: holding(0), [0, 0], "above 0"),
        (lambda: holding(0), [1, -1], "at least 0"),
        (dict, [1, 1], "list of ReplayBuffers"),
    ],
)
def test_a_refused_mix_draws_nothing(other, weights, message):
    buffer = holding(0)
    before = buffer.state_dict()
    with pytest.raises((TypeError, ValueError), match=message):
        mix([buffer, other()], weights, 4)
    assert buffer.state_dict() == before
