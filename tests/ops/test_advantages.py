"""`gae` on every implementation, against worked cases and the sums written out in float64."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import vecprep
from vecprep import gae

NAN = float("nan")
NO, SECOND = [False] * 3, [False, True, False]
HALVES = {"gamma": 0.5, "lambda_": 0.5}


def written_out(rewards, values, next_values, terminated, truncated, mask, gamma, lambda_):
    """Each advantage as its own sum over the steps that follow, along axis 0."""
    advantages = np.zeros(rewards.shape)
    for start, *rest in np.ndindex(rewards.shape):
        for step in range(start, len(rewards)):
            at = (step, *rest)
            if not mask[at]:
                break
            target = float(rewards[at]) + (0 if terminated[at] else gamma * float(next_values[at]))
            weight = (gamma * lambda_) ** (step - start)
            advantages[(start, *rest)] += weight * (target - float(values[at]))
            if terminated[at] or truncated[at]:
                break
    return advantages


def by_lists(rewards, values, next_values, terminated, truncated, mask, gamma, lambda_, episodic):
    """Each lane as a plain list, from which a sum that is not episodic drops masked steps."""
    advantages, gamma = np.zeros(rewards.shape), np.broadcast_to(gamma, rewards.shape)
    for lane in np.ndindex(rewards.shape[1:]):
        steps = [(t, *lane) for t in range(len(rewards)) if episodic or mask[t, *lane]]
        for at, after in reversed(list(zip(steps, [*steps[1:], None], strict=False))):
            ended, next_value = terminated[at] or truncated[at], next_values[at]
            later = advantages[after] if after and not (episodic and ended) else 0
            if episodic and terminated[at]:
                next_value = 0
            elif ended and after and not episodic:
                next_value = values[after]
            total = rewards[at] + gamma[at] * (next_value + lambda_ * later) - values[at]
            advantages[at] = total if mask[at] else 0
    return advantages


def random_rollout(shape, seed=0, dtype="float32"):
    random = np.random.default_rng(seed)
    return (*random.normal(size=(3, *shape)).astype(dtype), *(random.random((3, *shape)) < 0.1))


@pytest.mark.parametrize("envs", [(), (20,)])
@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, [0.9375, -0.25, -1]),
        ({"truncated": SECOND, "next_values": [4, 10, 8]}, [1.5, 2, -1]),
        ({"terminated": SECOND}, [0.25, -3, -1]),
        ({"terminated": SECOND, "truncated": SECOND}, [0.25, -3, -1]),
        ({"terminated": SECOND, "next_values": [4, NAN, 8]}, [0.25, -3, -1]),
        ({"terminated": SECOND, "rewards": [1, 1, NAN]}, [0.25, -3, NAN]),
        ({"truncated": SECOND, "rewards": [1, 1, np.inf]}, [1, 0, np.inf]),
        (
            {"mask": [True, False, True], "rewards": [1, NAN, 1], "values": [2, NAN, 6]},
            [1, 0, -1],
        ),
    ],
)
def test_the_worked_cases(any_path, changes, expected, envs):
    case = {"rewards": [1, 1, 1], "values": [2, 4, 6], "next_values": [4, 6, 8]}
    case |= {"terminated": NO, "truncated": NO} | changes
    case = {name: np.tile(x, (*envs, 1)).T if envs else np.array(x) for name, x in case.items()}
    advantages, returns = any_path.get(gae(**any_path.put(case), **HALVES))
    assert_array_equal(advantages.T, np.broadcast_to(expected, (*envs, 3)))
    assert_array_equal(returns, advantages + case["values"])


def test_a_gamma_for_each_step(any_path):
    ones, zeros, no, gamma = any_path.put(
        (np.ones(3), np.zeros(3), np.array(NO), np.array([0.5, 0.125, 0.25]))
    )
    advantages, _ = gae(ones, zeros, zeros, no, no, gamma=gamma, lambda_=1)
    assert advantages.tolist() == [1.5625, 1.125, 1]


@pytest.mark.parametrize(
    ("values", "next_values", "expected"),
    [
        ([0, 0, NAN, 0], [0, 0, NAN, 0], [1.75, 1.5, 0, 1]),
        ([2, 4, NAN, 8], [4, 100, NAN, 6], [0.5, -1, 0, -4]),
    ],
)
def test_a_sum_that_is_not_episodic(any_path, values, next_values, expected):
    steps = np.arange(4)
    given = *np.array([[1, 1, NAN, 1], values, next_values]), steps == 1, steps < 0, steps != 2
    *given, mask = any_path.put(given)
    advantages, _ = gae(*given, mask=mask, gamma=0.5, lambda_=1, episodic=False)
    assert advantages.tolist() == expected


@pytest.mark.parametrize(
    ("shape", "axis", "gamma_shape", "episodic", "masks"),
    [
        ((35, 3, 6), 0, (6,), False, 2),  # two tiles, with masked steps across their border
        ((3, 5, 2), 1, (5, 1), True, 3),
        ((3, 5, 2), 1, (), False, 0),
        ((6, 2), 0, (6, 2), True, 0),
    ],
)
def test_gammas_and_ends_against_lists(any_path, shape, axis, gamma_shape, episodic, masks):
    random = np.random.default_rng(1)
    *numbers, _, _, _ = random_rollout(shape, dtype="d")
    flags, gamma = random.random((2, *shape)) < 0.3, random.random(gamma_shape)
    mask = random.random(shape[:masks]) < 0.5 if masks else None
    spread = np.ones(shape, bool) if mask is None else (mask.T & np.ones(shape, bool).T).T
    *given, own_gamma = any_path.put((*numbers, *flags, np.array(gamma)))
    options = {"mask": mask, "time_axis": axis, "episodic": episodic, "lambda_": 0.9}
    advantages, returns = any_path.get(gae(*given, gamma=own_gamma, **options))
    arrays = *numbers, *flags, spread, np.broadcast_to(gamma, shape)
    expected = by_lists(*(np.moveaxis(x, axis, 0) for x in arrays), 0.9, episodic)
    assert_allclose(advantages, np.moveaxis(expected, 0, axis), atol=1e-13)
    assert_array_equal(returns, advantages + numbers[1])


@settings(max_examples=20)
@given(st.data())
def test_any_shape_axis_and_dtype(any_path, data):
    shape = tuple(data.draw(st.lists(st.sampled_from([1, 2, 3, 5]), min_size=1, max_size=3)))
    axis, dtype = data.draw(st.integers(0, len(shape) - 1)), data.draw(st.sampled_from("fd"))
    *numbers, terminated, truncated, skipped = random_rollout(
        shape, data.draw(st.integers(0)), dtype
    )
    gamma, lambda_ = (data.draw(st.sampled_from([0.0, 0.9, 0.9999, 1.0])) for _ in range(2))
    flags, spread = [], []
    for full in (terminated, truncated, ~skipped):
        missing = data.draw(st.integers(0, len(shape) - max(axis + 1, min(len(shape), 2))))
        flags.append(full[(..., *[0] * missing)])
        spread.append(np.broadcast_to(full[(..., *[slice(1)] * missing)], shape))
    *given, mask = any_path.put((*numbers, *flags))
    named = axis - data.draw(st.sampled_from([0, len(shape)]))
    found = gae(*given, mask=mask, gamma=gamma, lambda_=lambda_, time_axis=named)
    advantages, returns = any_path.get(found)
    expected = written_out(*(np.moveaxis(x, axis, 0) for x in (*numbers, *spread)), gamma, lambda_)
    assert advantages.dtype == returns.dtype == dtype
    assert advantages.shape == shape
    assert_allclose(
        advantages, np.moveaxis(expected, 0, axis), atol=1e-5 if dtype == "f" else 1e-13
    )
    assert_array_equal(returns, advantages + numbers[1])


@pytest.mark.parametrize(("shape", "axis"), [((35, 33), 0), ((2, 4, 17), 1), ((3, 300), 1)])
def test_sizes_that_span_tiles_and_vector_registers(any_path, shape, axis):
    *arrays, skipped = random_rollout(shape)
    *given, mask = any_path.put((*arrays, ~skipped))
    expected = written_out(*(np.moveaxis(x, axis, 0) for x in (*arrays, ~skipped)), 0.99, 0.95)
    advantages, _ = any_path.get(gae(*given, mask=mask, time_axis=axis))
    assert_allclose(advantages, np.moveaxis(expected, 0, axis), atol=1e-5)


def test_views_float_flags_and_mixed_precision(any_path):
    rewards, values, next_values, terminated, truncated, _ = random_rollout((4, 3))
    expected = gae(rewards, values, next_values, terminated, truncated)[0]
    given = rewards.astype("d"), values, next_values, 2.0 * terminated, truncated.astype("u1")
    views = [x.T for x in any_path.put(tuple(np.ascontiguousarray(x.T) for x in given))]
    advantages, _ = any_path.get(gae(*views))
    assert advantages.dtype == np.float32
    assert_allclose(advantages, expected, atol=1e-6)
    assert_array_equal(any_path.get(views[1]), values)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_low_precision_values_are_summed_in_float32(any_path, dtype):
    ones, no = torch.ones(200, 1, dtype=dtype, device=any_path.device), np.zeros((200, 1), bool)
    advantages, returns = gae(ones, ones, ones, no, no, gamma=0.999, lambda_=1.0)
    assert advantages.dtype == returns.dtype == torch.float32
    assert advantages[0].item() == pytest.approx(0.999 * (1 - 0.999**200) / 0.001, rel=1e-5)


@pytest.mark.parametrize("shape", [(0, 3), (3, 0), (3, 2, 0)])
def test_nothing_gives_nothing(any_path, shape):
    found = any_path.get(gae(*any_path.put(random_rollout(shape)[:5])))
    assert [x.shape for x in found] == [shape, shape]


def test_read_only_and_foreign_arrays():
    arrays = random_rollout((4, 2))[:5]
    frozen = [np.broadcast_to(x.astype(x.dtype.newbyteorder()), x.shape) for x in arrays]
    assert_array_equal(gae(*frozen), gae(*arrays))


def test_gradients_flow_and_skip_what_is_left_out():
    values = torch.tensor([2.0, 4.0, 6.0], requires_grad=True)
    next_values = torch.tensor([4.0, NAN, 8.0], requires_grad=True)
    gae([1, 1, 1], values, next_values, SECOND, NO, **HALVES)[0][0].backward()
    assert (values.grad.tolist(), next_values.grad.tolist()) == ([-1, -0.25, 0], [0.5, 0, 0])


def test_a_device_is_never_read():
    arrays = [torch.as_tensor(x, device="meta") for x in random_rollout((4, 2))]
    assert gae(*arrays[:4], np.zeros((4, 2)), mask=arrays[5].float())[1].is_meta


@pytest.mark.slow
def test_it_compiles_as_one_graph():
    tensors = [torch.from_numpy(x) for x in random_rollout((6, 2))[:5]]
    compiled = torch.compile(lambda *x: vecprep.gae(*x), fullgraph=True, backend="eager")
    torch.testing.assert_close(compiled(*tensors), gae(*tensors))


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"values": np.zeros((4, 2, 1))}, ValueError, r"values must have.*\(4, 2\).*squeeze"),
        ({"next_values": np.zeros(2)}, ValueError, "next_values must have the shape of rewards"),
        ({"terminated": np.zeros(4)}, ValueError, r"terminated must have shape \(4, 2\), got"),
        ({"truncated": np.zeros((4, 2, 1))}, ValueError, "truncated must have shape"),
        ({"mask": np.ones((2, 4), bool)}, ValueError, "mask must have shape"),
        ({"mask": np.full((4, 2), 0.5)}, ValueError, "not indices or weights"),
        ({"truncated": None}, TypeError, "truncated must hold real numbers"),
        ({"rewards": np.zeros((4, 2), complex)}, TypeError, "rewards must hold real numbers"),
        ({"gamma": 1.5}, ValueError, "gamma must be"),
        ({"gamma": [0.5, 1.5]}, ValueError, "gamma must be.*at most 1, got 1.5"),
        ({"gamma": [0.5, NAN]}, ValueError, "gamma must be finite"),
        ({"gamma": [0.5] * 4}, ValueError, r"gamma must broadcast.*\(4, 2\), got \(4,\)"),
        ({"gamma": np.ones((4, 2, 1))}, ValueError, "gamma must broadcast"),
        ({"episodic": 0}, TypeError, "episodic must be True or False"),
        ({"lambda_": NAN}, ValueError, "lambda_ must be"),
        ({"time_axis": 2}, ValueError, "time_axis=2 is no axis"),
        ({"time_axis": 0.0}, TypeError, "time_axis must be an integer"),
    ],
)
def test_bad_input_is_named(changes, error, message):
    names = "rewards", "values", "next_values", "terminated", "truncated"
    with pytest.raises(error, match=message):
        gae(**dict(zip(names, random_rollout((4, 2)), strict=False)) | changes)
