"""The contract of moments on every implementation, against two passes in extended precision."""

import math

import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from testing.paths import FUSED, PATHS
from vecprep import Normalizer
from vecprep._core import core_of
from vecprep._ops import implementation_for
from vecprep._ops.exposed import ExposedArray
from vecprep._ops.normalization import Leaf, Normalization, Scaling
from vecprep._ops.table import FROZEN, MEAN, SKIPPED, VAR, WEIGHT, Decay, FeatureLayout, empty_table
from vecprep.pickles import Lock

interpreted = [pytest.param(path, marks=pytest.mark.slow) for path in FUSED]
pytestmark = pytest.mark.parametrize("any_path", [*PATHS, *interpreted], ids=str, indirect=True)

# A sample as [outer, feature, inner].
samples = st.sampled_from([(1, 1, 1), (1, 17, 1), (1, 70, 1), (10, 3, 1), (1, 3, 35), (2, 5, 3)])
lengths = st.sampled_from([1, 2, 9, 67, 300])
dtypes = st.sampled_from(["float32", "float64", "uint8", "float16", "int64", "bool"])
decays = st.sampled_from([None, Decay(0.9, False), Decay(0.999, True)])
seeds = st.integers(0, 99)


@pytest.fixture(autouse=True)
def untried(any_path):
    """Spare each example the trial of its kernels, which the reference here outdoes."""
    from vecprep._ops.triton.launch import deciding

    with deciding(fused=True):
        yield


def run(table, sample, decay, scaling, learns, output, *args):
    leaves = {"": Leaf(table, sample, layout_of(sample), decay)}
    state = Normalization(leaves, scaling, learns, output, Lock())
    return implementation_for(args[0]).moments.bind(state, *args)(*args)


def layout_of(sample):
    return FeatureLayout(math.prod(sample), sample[1], sample[2])


def draw(rng, shape, dtype, holes=False):
    values = rng.uniform(0, 256, shape)
    values = (values > 100 if dtype == "bool" else values).astype(dtype)
    if holes and "float" in dtype:
        values[rng.random(shape) < 0.1] = rng.choice([np.nan, np.inf, -np.inf])
    return values


@settings(max_examples=25, phases=[Phase.generate])
@given(samples, lengths, dtypes, decays, st.sampled_from([None, 1, 3, 4]), st.booleans(), seeds)
def test_update(any_path, sample, length, dtype, decay, mask_axes, holes, seed):
    rng, layout = np.random.default_rng(seed), layout_of(sample)
    table, shape = ExposedArray(empty_table(layout.features)), (length, *sample)
    frozen = table.write()[FROZEN, :-1] = rng.random(layout.features) < 0.2
    seen, weights, count, skipped = np.zeros((0, *sample)), np.zeros((0, *sample)), 0.0, 0
    for number in (2, 1):  # of the parts of one update
        batches = [draw(rng, shape, dtype, holes) for _ in range(number)]
        flags = rng.random((number, *shape[: mask_axes or 1])) < (0.7 if mask_axes else 1)
        flags[:-1] = True  # beside final observations, the mask is theirs alone
        x, *finals = map(any_path.put, batches)
        mask, scaling = (
            any_path.put(flags[-1]) if mask_axes else None,
            Scaling(9, 1, "var", True, None),
        )
        output = "normalized" if seed % 2 else None
        run(table, sample, decay, scaling, True, output, x, mask, None, *finals or [None])

        values = np.concatenate(batches).astype(np.longdouble)
        flags = np.concatenate(flags)
        flags = np.broadcast_to(flags[(..., *[None] * (4 - flags.ndim))], values.shape)
        offered = np.append(flags.mean((1, 3)).sum(0), flags.any((1, 2, 3)).sum())
        factor = np.ones(offered.shape)
        if decay:
            factor = decay.rate ** (offered if decay.per_sample else offered > 0)
        taken = flags & np.isfinite(values) & ~frozen[:, None]
        seen = np.concatenate([seen, np.where(taken, values, 0)])
        weights = np.concatenate([weights * factor[:-1, None], taken])
        count, skipped = count * factor[-1] + offered[-1], skipped + (flags & ~taken).sum((0, 1, 3))
    total = weights.sum((0, 1, 3))
    mean = (weights * seen).sum((0, 1, 3)) / np.where(total, total, 1)
    var = (weights * (seen - mean[:, None]) ** 2).sum((0, 1, 3)) / np.where(total, total, 1)
    found = table.read()
    assert_allclose(found[WEIGHT], [*total, count], rtol=1e-12)
    assert_allclose(found[MEAN, :-1], mean, rtol=1e-12, atol=1e-13)
    assert_allclose(found[VAR, :-1], np.where(total, var, 1), rtol=1e-11, atol=1e-12)
    assert_array_equal(found[SKIPPED, :-1], skipped * ~frozen)


@settings(max_examples=25, phases=[Phase.generate])
@given(
    samples, lengths, dtypes, st.sampled_from(["var", "std", "floor"]),
    st.sampled_from([None, 1.5]), st.sampled_from(["float16", "float32", "float64"]),
    st.booleans(), st.booleans(), seeds,
)  # fmt: skip
def test_apply(any_path, sample, length, dtype, mode, clip, out_dtype, center, inverse, seed):
    rng, layout = np.random.default_rng(seed), layout_of(sample)
    table = empty_table(layout.features)
    table[MEAN], table[VAR] = rng.uniform(0, 200, (2, layout.features + 1))
    mean, var = table[MEAN, :-1, None] * center, table[VAR, :-1, None]
    spread = {"var": (var + 30) ** 0.5, "std": var**0.5 + 30, "floor": var.clip(30) ** 0.5}[mode]
    values = draw(rng, (length, *sample), dtype, holes=True)
    x, scaling = any_path.put(values), Scaling(clip, 30, mode, center, out_dtype)
    output = "denormalized" if inverse else "normalized"
    result = run(ExposedArray(table), sample, None, scaling, False, output, x, None, None, None)
    expected = ((values - mean) / spread).clip(-scaling.limit, scaling.limit)
    tolerance = 4 * np.finfo(out_dtype).eps
    assert any_path.get(result).dtype == out_dtype
    expected = values * spread + mean if inverse else expected
    assert_allclose(any_path.get(result), expected, rtol=tolerance, atol=tolerance)


@settings(max_examples=10, phases=[Phase.generate])
@given(samples, lengths, st.sampled_from(["float32", "uint8"]), decays, st.booleans(), seeds)
@pytest.mark.parametrize("nested", [False, True])
def test_one_kernel_does_what_an_update_and_a_normalisation_do(
    any_path, nested, sample, length, dtype, decay, by_channel, seed
):
    rng = np.random.default_rng(seed)
    options = {"channel_axis": 2 if by_channel else None, "on_nonfinite": "ignore"}
    if decay:
        options |= {"decay": decay.rate, "decay_per": "sample" if decay.per_sample else "update"}
    shape = {"a": sample, "b": 2} if nested else sample
    bound, checked = Normalizer(shape, **options), Normalizer(shape, **options)

    def batch(rows):
        values = draw(rng, (rows, *sample), dtype, holes=seed % 2)
        return {"a": values, "b": draw(rng, (rows, 2), "float32")} if nested else values

    def same(found, expected):
        found, expected = any_path.get(found), any_path.get(expected)
        for key in "ab" if nested else [...]:
            assert_allclose(found[key], expected[key], rtol=1e-6, atol=1e-6)

    x, finals, everything = batch(length), batch(3), np.ones(length + 3, bool)
    checked.update(any_path.put(x))
    same(bound(any_path.put(x)), checked.normalize(any_path.put(x)))
    mask = any_path.put(rng.random(length) < 0.5)
    checked.update(any_path.put(x), mask)
    out = checked.denormalize(any_path.put(x))
    bound(any_path.put(x), mask, out)
    same(out, checked.normalize(any_path.put(x)))
    results = core_of(bound).run_with_finals(any_path.put(x), True, any_path.put(finals), None)
    both = {k: np.vstack([x[k], finals[k]]) for k in x} if nested else np.vstack([x, finals])
    checked.update(any_path.put(both))
    checked.freeze()
    for result, raw, rows in zip(results, (x, finals), (length, 3), strict=True):
        same(result, checked(any_path.put(raw), any_path.put(everything[:rows])))
    for path, stats in core_of(checked).statistics().items():
        assert_allclose(
            core_of(bound).statistics()[path].table.read(), stats.table.read(), 1e-11, 1e-12
        )


def test_a_bound_step_leaves_other_memory_to_the_checks(any_path):
    normalizer, values = Normalizer(4, clip=None), np.arange(49, dtype=np.float32)
    normalizer.stats.mean, normalizer.stats.var = np.ones(4), np.full(4, 4)
    x = any_path.put(values)
    usual = x[:24].reshape(6, 4)
    others = (
        x[1:25].reshape(6, 4),
        x[:8].reshape(2, 4),
        x[:24].reshape(4, 6).T,
        x[:48:2].reshape(6, 4),
    )
    for other in *others, any_path.put(values[:24].reshape(6, 4), np.float16):
        normalizer.normalize(usual)
        assert_allclose(any_path.get(normalizer.normalize(other)), (any_path.get(other) - 1) / 2)
    with pytest.raises(ValueError, match="samples of shape"):
        normalizer.normalize(x[:24].reshape(4, 6))
