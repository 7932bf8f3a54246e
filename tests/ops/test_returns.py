"""The operations on rewards, on every implementation, against loops over plain numbers."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from vecprep import RewardNormalizer, RunningMeanStd
from vecprep._core import core_of
from vecprep._ops import implementation_for
from vecprep._ops.mirrored import MirroredArray
from vecprep._ops.table import VAR


def operations(path):
    return implementation_for(path.put([0.0])).returns


def draw(seed, shape, dtype="float64"):
    """Return rewards of which some are not finite, and three kinds of flag."""
    rng = np.random.default_rng(seed)
    rewards = rng.normal(1, 3, shape).astype(dtype)
    spoilt = rng.random(shape) < 0.1
    rewards[spoilt] = rng.choice([np.nan, np.inf, -np.inf], spoilt.sum())
    return rewards, rng.random(shape) < 0.2, rng.random(shape) < 0.2, rng.random(shape) < 0.8


def plain_returns(rewards, firsts, dones, valid, gamma, start):
    sums, running = np.zeros(rewards.shape), np.array(start)
    for index in np.ndindex(rewards.shape):
        lane, reward = index[1:], float(rewards[index])
        value = 0.0 if firsts[index] else running[lane]
        if valid[index]:
            value = gamma * value + (reward if np.isfinite(reward) else 0.0)
        sums[index], running[lane] = value, 0.0 if dones[index] else value
    return sums, running


@given(shape=st.sampled_from([(1,), (6, 1), (5, 19), (3, 4, 5)]), seed=st.integers(0, 99))
def test_accumulate(any_path, shape, seed):
    rewards, firsts, _, _ = draw(seed, shape)
    start, never = np.random.default_rng(seed).normal(size=shape[1:]), np.zeros(shape, bool)
    given_rewards, given_firsts, given_start = any_path.put((rewards, firsts, start))
    sums = operations(any_path).accumulate(given_rewards, given_firsts, 0.9, given_start)
    expected = plain_returns(rewards, firsts, never, ~never, 0.9, start)[0]
    assert_allclose(any_path.get(sums), expected, atol=1e-12)
    assert_array_equal(any_path.get(given_start), start)


@given(steps=st.integers(1, 7), envs=st.sampled_from([1, 16, 19]), seed=st.integers(0, 99))
def test_rollout(any_path, steps, envs, seed):
    normalizer, running, seen = RewardNormalizer(envs, gamma=0.9999), np.zeros(envs), []
    for turn in range(2):
        rewards, *flags = drawn = draw([seed, turn], (steps, envs), "float32")
        sums, running = plain_returns(rewards, *flags, 0.9999, running)
        operations(any_path).rollout(core_of(normalizer).scaler, *any_path.put(drawn), True)
        seen += [*sums[np.isfinite(rewards) & flags[2]]]
        assert_allclose(normalizer.returns, running, atol=1e-12)
        stats, expected = normalizer.stats, (np.mean(seen), np.var(seen)) if seen else (0, 1)
        assert_allclose([stats.mean, stats.var], expected, atol=1e-12)
        assert stats.feature_counts == len(seen)


@settings(max_examples=10)
@given(features=st.sampled_from([1, 3, 16, 21]), samples=st.integers(0, 9))
def test_scale(any_path, features, samples):
    normalizer = RewardNormalizer(features, per_env=True, clip=2.0, epsilon=0.5, dtype="float64")
    normalizer.stats.var = var = np.linspace(3, 0, features)
    rewards, divisor = draw(0, (samples, features))[0], np.where(var > 0.5, (var + 0.5) ** 0.5, 1)
    for inverse, expected in [(False, (rewards / divisor).clip(-2, 2)), (True, rewards * divisor)]:
        scaled = operations(any_path).scale(
            core_of(normalizer).scaler, any_path.put(rewards), inverse
        )
        assert_allclose(any_path.get(scaled), expected, rtol=1e-14)


def numbers_of(normalizer):
    table = core_of(normalizer.stats).table.read()
    # The count's column has no variance.
    return [*normalizer.returns.flat, *np.delete(table, (VAR + 1) * table.shape[1] - 1)]


def check_steps(path, envs, axes, dtype, per_env, restarts, decay, skips, seed):
    """Compare a step that is bound once with rollouts of one step on the host."""
    options = {"shape": axes, "gamma": 0.9, "clip": 2.0, "per_env": per_env}
    bound, host = scalers = [
        RewardNormalizer(envs, reset_on_done=restarts, **options) for _ in "ab"
    ]
    for scaler in scalers if decay else []:
        stats = RunningMeanStd(bound.stats.shape, decay=0.99, decay_per=decay)
        core_of(scaler).replace_statistics(stats)
    needs_reset = MirroredArray(np.zeros(envs, bool)) if skips == "resets" else None
    shape, ended, step = (envs, *axes), np.zeros(envs, bool), None
    for turn in range(4):
        rewards, _, _, each = draw([seed, turn], shape, dtype)
        _, terminated, truncated, valid = draw([turn, seed, 1], envs)
        valid = {None: None, "resets": ~ended, "envs": valid, "each": each}[skips]
        learn, ended = turn != 2, terminated | truncated
        host.unfreeze() if learn else host.freeze()
        expected = host.rollout(
            rewards[None], ended[None], mask=valid if valid is None else valid[None]
        )
        mask = path.put(valid) if skips in ("envs", "each") else None
        arguments = *path.put((rewards, terminated, truncated)), mask, learn
        step = step or core_of(bound).bind(needs_reset, *arguments)
        scaled, raw, present = path.get(step(*arguments))
        assert_allclose(scaled, expected[0], rtol=1e-6)
        assert_array_equal(raw, rewards, strict=True)
        assert_array_equal(present, np.ones(envs, bool), strict=True)
        assert_allclose(numbers_of(bound), numbers_of(host), rtol=1e-11, atol=1e-12)
        assert needs_reset is None or (needs_reset.read() == ended).all()


@settings(max_examples=15)
@given(
    envs=st.sampled_from([1, 16, 37]),
    axes=st.sampled_from([(), (), (1,), (3,), (2, 5)]),
    dtype=st.sampled_from(["float32", "float64"]),
    per_env=st.booleans(),
    restarts=st.booleans(),
    decay=st.sampled_from([None, None, "update", "sample"]),
    skips=st.sampled_from([None, "resets", "envs", "each"]),
    seed=st.integers(0, 99),
)
@pytest.mark.slow
def test_steps_do_what_a_rollout_does(
    any_path, envs, axes, dtype, per_env, restarts, decay, skips, seed
):
    check_steps(any_path, envs, axes, dtype, per_env, restarts, decay, skips, seed)


@pytest.mark.parametrize(
    ("envs", "axes", "per_env", "skips"),
    [
        (37, (), False, "resets"),
        pytest.param(2100, (), False, None, marks=pytest.mark.slow),
        pytest.param(8200, (), False, "resets", marks=pytest.mark.slow),
        pytest.param(600, (9,), False, "each", marks=pytest.mark.slow),
        pytest.param(100, (3,), True, "resets", marks=pytest.mark.slow),
    ],
)
def test_steps_of_one_tile_and_of_many(any_path, envs, axes, per_env, skips):
    check_steps(
        any_path, envs, axes, "float32", per_env, True, "sample" if axes else None, skips, 0
    )


@pytest.mark.parametrize("axes", [(), (2,)])
def test_equal_returns_have_no_variance_however_large(any_path, axes):
    scaler, rewards = RewardNormalizer(37, clip=None), np.full((37, *axes), 1e15 / 3)
    scaled = scaler(*any_path.put((rewards, np.zeros(37, bool))))
    assert_array_equal(any_path.get(scaled), rewards.astype(np.float32))
    assert not scaler.stats.var.any()


@pytest.mark.parametrize("dtype", ["bool", "uint8", "int64", "float16"])
def test_rewards_and_flags_of_any_dtype_and_stride(any_path, dtype):
    scaler, rewards = RewardNormalizer(3), any_path.put([1, 9, 0, 9, 1, 9], dtype)[::2]
    for _ in range(2):
        scaled = scaler(rewards, any_path.put([2.0, 1.0, 0.5]))
        assert_allclose(any_path.get(scaled), np.array([1, 0, 1]) / np.std([1, 0, 1]), rtol=1e-6)


def test_frozen_features_stay(any_path):
    scaler = RewardNormalizer(2)
    core_of(scaler.stats).freeze(np.ones(1))
    scaled = scaler(*any_path.put(([1.0, 9.0], [False, False])))
    assert_allclose(any_path.get(scaled), [1, 9])
    assert (scaler.stats.var, scaler.stats.feature_counts) == (1, 0)


def test_the_bound_step_leaves_what_does_not_suit_it(any_path):
    normalizer, rewards, flags = RewardNormalizer(3), np.ones(3), np.zeros(3, bool)
    step = core_of(normalizer).bind(None, *any_path.put((rewards, flags, flags)), None, True)
    before = normalizer.state_dict()
    for unsuited in [
        (rewards[:2], flags, flags),
        (rewards, flags[:2], flags),
        (rewards, flags, flags[:, None]),
        (rewards.astype(complex), flags, flags),
        (rewards, flags, flags.astype(complex)),
    ]:
        assert step(*any_path.put(unsuited), None, True) is None
    assert step(8, 8, 8, None, True) is None
    assert step([1.0] * 3, None, "no", None, True) is None
    assert normalizer.state_dict() == before
