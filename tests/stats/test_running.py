import copy
import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from vecprep import RunningMeanStd


def weighted_moments(values, weights):
    """Two passes in float64 over [sample, ...], leaving out what is not finite."""
    values = np.asarray(values, np.float64)
    finite = np.isfinite(values)
    weights = finite * np.reshape(weights, (-1,) + (1,) * (values.ndim - 1))
    values, total = np.where(finite, values, 0.0), weights.sum(0)
    divisor = np.where(total > 0, total, 1)
    mean = (weights * values).sum(0) / divisor
    var = (weights * (values - mean) ** 2).sum(0) / divisor
    return total, mean, np.where(total > 0, var, 1.0)


def test_before_any_data():
    stats = RunningMeanStd(2)
    assert [stats.mean.tolist(), stats.var.tolist(), stats.std.tolist()] == [[0, 0], [1, 1], [1, 1]]
    assert (stats.count, stats.skipped) == (0, 0)


def test_four_zeros_then_four_tens(path):
    stats = RunningMeanStd()
    stats.update(path.put([0.0] * 4))
    stats.update(path.put([10.0] * 4))
    assert (stats.mean, stats.var, stats.std, stats.count) == (5, 25, 5, 8)


def test_one_sample_has_no_variance(path):
    stats = RunningMeanStd(2)
    stats.update(path.put([[0.1, -3.0]]))
    assert (stats.mean.tolist(), stats.var.tolist()) == ([0.1, -3.0], [0, 0])


def test_count_is_exact_beyond_float32(path):
    stats = RunningMeanStd()
    stats.update_from_moments(0.0, 1.0, 2**27)
    stats.update(path.put(np.ones(8, np.float32)))
    assert stats.count == stats.feature_counts == 2**27 + 8


@pytest.mark.parametrize("decay", [None, 0.99])
def test_float32_stream_far_from_zero(path, decay):
    data = np.random.default_rng(0).normal(10_000, 1, (100, 32, 3)).astype(np.float32)
    stats = RunningMeanStd(3, decay=decay)
    for batch in data:
        stats.update(path.put(batch))
    weights = np.repeat((decay or 1.0) ** np.arange(99, -1, -1), 32)
    _, mean, var = weighted_moments(data.reshape(-1, 3), weights)
    assert_allclose(stats.mean, mean, rtol=1e-13)
    assert_allclose(stats.var, var, rtol=1e-9)
    assert_allclose(stats.var, 1, atol=0.1)


@pytest.mark.parametrize(("per", "expected"), [("update", (4, 8, 3)), ("sample", (4.8, 5.76, 2.5))])
def test_decay(path, per, expected):
    stats = RunningMeanStd(decay=0.5, decay_per=per)
    stats.update(path.put([0.0, 0.0]))
    stats.update(path.put([6.0, 6.0]))
    assert_allclose((stats.mean, stats.var, stats.count), expected)


def test_nan_is_left_out_by_feature(path):
    stats = RunningMeanStd(2)
    stats.update(path.put([[1, 1], [np.nan, 2], [3, 3]]))
    assert (stats.mean.tolist(), stats.feature_counts.tolist()) == ([2, 2], [2, 3])
    assert (stats.count, stats.skipped) == (3, 1)


@pytest.mark.parametrize("bad", [np.inf, -np.inf, 1e200])
def test_a_feature_that_is_never_finite(path, bad):
    stats = RunningMeanStd(2)
    for value in (1.0, 3.0):
        stats.update(path.put([[bad, value]]))
    assert (stats.mean.tolist(), stats.var.tolist()) == ([0, 2], [1, 1])
    assert (stats.feature_counts.tolist(), stats.skipped) == ([0, 2], 2)


def test_no_samples_change_nothing(path):
    stats = RunningMeanStd(2, decay=0.5)
    stats.update(path.put([[1.0, 2.0], [3.0, 5.0]]))
    before = stats.state_dict()
    stats.update(path.put(np.zeros((0, 2))))
    stats.update(path.put([[9.0, np.nan]]), mask=path.put([False]))
    stats.update_from_moments([1, 1], [1, 1], 0)
    assert stats.state_dict() == before


@given(
    shape=st.sampled_from([(), (1,), (3,), (16,), (17,), (2, 5), (530,)]),
    lengths=st.lists(st.sampled_from([1, 2, 7, 8, 9, 33, 256, 300, 600]), min_size=1, max_size=3),
    dtype=st.sampled_from(["float32", "float64", "uint8", "int64", "float16", "bool"]),
    decay=st.sampled_from([(None, "update"), (0.9, "update"), (0.999, "sample")]),
    masked=st.booleans(),
    holes=st.booleans(),
    seed=st.integers(0, 99),
)
def test_matches_two_passes(path, shape, lengths, dtype, decay, masked, holes, seed):
    rng = np.random.default_rng(seed)
    stats = RunningMeanStd(shape, decay=decay[0], decay_per=decay[1])
    seen, weights = np.zeros((0, *shape)), np.zeros(0)
    for length in lengths:
        batch = rng.uniform(0, 256, (length, *shape)) // (128 if dtype == "bool" else 1e-3)
        batch = (batch * (1 if dtype == "bool" else 1e-3)).astype(dtype)
        if holes and "float" in dtype:
            batch[rng.random(batch.shape) < 0.1] = rng.choice([np.nan, np.inf, -np.inf])
        mask = rng.random(length) < (0.7 if masked else 1)
        stats.update(path.put(batch), path.put(mask) if masked else None)
        if mask.any():
            weights *= (decay[0] or 1.0) ** (mask.sum() if decay[1] == "sample" else 1)
            seen, weights = np.concatenate([seen, batch[mask]]), np.append(weights, mask[mask])
    total, mean, var = weighted_moments(seen, weights)
    assert_allclose(stats.feature_counts, total, rtol=1e-12)
    assert_allclose(stats.mean, mean, rtol=1e-12, atol=1e-13)
    assert_allclose(stats.var, var, rtol=1e-11, atol=1e-12)
    assert stats.count == pytest.approx(weights.sum(), rel=1e-12)
    assert stats.skipped == (~np.isfinite(seen)).sum()


def test_all_leading_axes_are_samples(path):
    data = np.random.default_rng(0).normal(size=(4, 5, 3))
    mask = data[..., 0] > 0
    stats = RunningMeanStd(3)
    stats.update(path.put(data), mask=path.put(mask))
    assert_allclose(stats.var, data[mask].var(0))


def test_merge_gives_the_pooled_data():
    first, second = RunningMeanStd(), RunningMeanStd()
    first.update([0, 0])
    second.update([10, 10, np.nan])
    first.merge(second)
    first.merge(RunningMeanStd())
    assert (first.mean, first.var, first.count, first.skipped) == (5, 25, 5, 1)
    assert (second.mean, second.count) == (10, 3)


def test_what_was_read_stays_and_edits_count():
    stats = RunningMeanStd(2)
    stats.update([[1.0, 1.0]])
    before = stats.mean
    stats.update([[3.0, 3.0]])
    assert before.tolist() == [1, 1]
    stats.mean[0] = 5.0
    stats.update([[5.0, 2.0]])
    assert stats.mean.tolist() == [5, 2]


def test_copies_are_independent(path):
    stats = RunningMeanStd()
    stats.update(path.put([1.0, 3.0]))
    for other in (copy.deepcopy(stats), pickle.loads(pickle.dumps(stats))):
        other.update(path.put([8.0]))
        assert (other.mean, stats.mean) == (4, 2)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda s: s.update(np.zeros((4, 3))), ValueError, r"shape \(2,\), got shape \(4, 3\)"),
        (lambda s: s.update(np.zeros((4, 2), complex)), TypeError, "real numbers"),
        (lambda s: s.update([[1, 2], [3]]), ValueError, "rectangular"),
        (lambda s: s.update(np.zeros((4, 2)), [True]), ValueError, r"mask must have shape \(4,\)"),
        (lambda s: s.update(np.zeros((2, 2)), [0, 3]), ValueError, "not indices"),
        (lambda s: s.update_from_moments([0, np.nan], [1, 1], 2), ValueError, "mean must be"),
        (lambda s: s.update_from_moments([0, 0], [1, -1], 2), ValueError, "var must be"),
        (lambda s: s.update_from_moments([0, 0], [1, 1], -2), ValueError, "count must be"),
        (lambda s: s.merge(RunningMeanStd(3)), ValueError, r"shape \(3,\) into \(2,\)"),
        (lambda s: s.merge(None), TypeError, "NoneType"),
        (lambda s: setattr(s, "mean", [1.0]), ValueError, r"shape \(2,\)"),
        (lambda s: s.load_state_dict(RunningMeanStd(3).state_dict()), ValueError, r"\(3,\)"),
        (lambda s: s.load_state_dict({}), ValueError, "not from vecprep"),
    ],
)
def test_bad_input_changes_nothing(call, error, message):
    stats = RunningMeanStd(2)
    stats.update([[1, 2], [3, 4]])
    before = stats.state_dict()
    with pytest.raises(error, match=message):
        call(stats)
    assert stats.state_dict() == before
    assert_array_equal(stats.mean, [2, 3])


@pytest.mark.parametrize(
    "options", [{"decay": 0}, {"decay": 1.5}, {"decay_per": "step"}, {"shape": (-1,)}]
)
def test_bad_arguments(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        RunningMeanStd(**options)
