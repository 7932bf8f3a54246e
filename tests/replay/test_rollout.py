import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from vecprep.replay import flatten_rollout, unflatten_rollout


@given(st.integers(0, 4), st.integers(0, 4), st.booleans())
def test_order_and_round_trip(path, steps, num_envs, env_major):
    cells = [(t, e) for t in range(steps) for e in range(num_envs)]
    rollout = np.array(cells, int).reshape(steps, num_envs, 2)
    nested = path.put({"a": rollout, "b": (rollout[..., 0],)})
    flat = flatten_rollout(nested, env_major=env_major)
    expected = sorted(cells, key=lambda cell: cell[::-1]) if env_major else cells
    assert [tuple(row) for row in path.get(flat)["a"]] == expected
    back = path.get(unflatten_rollout(flat, steps, num_envs, env_major=env_major))
    np.testing.assert_array_equal(back["a"], rollout)
    np.testing.assert_array_equal(back["b"][0], rollout[..., 0])


def test_time_major_is_a_view_and_gradients_flow():
    rollout = np.zeros((3, 2, 5))
    assert np.shares_memory(flatten_rollout(rollout), rollout)
    values = torch.ones(3, 2, requires_grad=True)
    flatten_rollout(values, env_major=True)[1].backward()
    assert values.grad.tolist() == [[0, 0], [1, 0], [0, 0]]


def test_bad_shapes():
    with pytest.raises(ValueError, match=r"\(time, env, \.\.\.\), got \(3,\)"):
        flatten_rollout(np.zeros(3))
    with pytest.raises(ValueError, match=r"key 'b' must have shape \(3, 2, \.\.\.\), got \(2, 3\)"):
        flatten_rollout({"a": np.zeros((3, 2)), "b": np.zeros((2, 3))})
    with pytest.raises(ValueError, match=r"3 steps in 2 envs.*got \(12,\)"):
        unflatten_rollout(np.zeros(12), 3, 2)
