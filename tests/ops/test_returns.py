"""The operations on rewards, on every implementation, against loops over plain numbers."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from vecprep import RewardNormalizer, RunningMeanStd
from vecprep._batch.resident import Resident
from vecprep._ops import implementation_for
from vecprep._ops.table import VAR


def operations(path):
    return implementation_for(path.put([0.0])).returns


def draw(seed, shape, dtype="float64"):
    """Give rewards of which some are not finite, and three kinds of flag."""
    rng = np.random.default_rng(seed)
    rewards = rng.normal(1, 3, shape).astype(dtype)
    spoilt = rng.random(shape) < 0.1
    rewards[spoilt] = rng.choice([np.nan, np.inf, -np.inf], spoilt.sum())
    return rewards, rng.random(shape) < 0.2, rng.random(shape) < 0.2, rng.random(shape) < 0.8


def plain_returns(rewards, firsts, dones, real, gamma, start):
    sums, running = np.zeros(rewards.shape), np.array(start)
    for index in np.ndindex(rewards.shape):
        lane, reward = index[1:], float(rewards[index])
        value = 0.0 if firsts[index] else running[lane]
        if real[index]:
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
def test_advance(any_path, steps, envs, seed):
    scaler, running = RewardNormalizer(envs, gamma=0.9999)._scaler, np.zeros(envs)
    for turn in range(2):
        rewards, *flags = drawn = draw([seed, turn], (steps, envs), "float32")
        expected, running = plain_returns(rewards, *flags, 0.9999, running)
        sums = any_path.get(operations(any_path).advance(scaler, *any_path.put(drawn)))
        assert_allclose(sums, np.where(np.isfinite(rewards), expected, np.nan), atol=1e-12)
        assert_allclose(scaler.returns.read(), running, atol=1e-12)


@given(features=st.sampled_from([1, 3, 16, 21]), samples=st.integers(0, 9))
def test_scale(any_path, features, samples):
    normalizer = RewardNormalizer(features, per_env=True, clip=2.0, epsilon=0.5, dtype="float64")
    normalizer.stats.var = var = np.linspace(3, 0, features)
    rewards, divisor = draw(0, (samples, features))[0], np.where(var > 0.5, (var + 0.5) ** 0.5, 1)
    for inverse, expected in [(False, (rewards / divisor).clip(-2, 2)), (True, rewards * divisor)]:
        scaled = operations(any_path).scale(normalizer._scaler, any_path.put(rewards), inverse)
        assert_allclose(any_path.get(scaled), expected, rtol=1e-14)


@given(
    envs=st.sampled_from([1, 16, 37]),
    dtype=st.sampled_from(["float32", "float64"]),
    per_env=st.booleans(),
    restarts=st.booleans(),
    decay=st.sampled_from([None, None, "update", "sample"]),
    skips=st.sampled_from([None, "idle", "real"]),
    seed=st.integers(0, 99),
)
def test_the_bound_step_does_what_the_checked_route_does(
    any_path, envs, dtype, per_env, restarts, decay, skips, seed
):
    bound, checked = pair = [
        RewardNormalizer(envs, gamma=0.9, clip=2.0, per_env=per_env, reset_on_done=restarts)
        for _ in range(2)
    ]
    for normalizer in pair if decay else []:
        normalizer.replace_stats(RunningMeanStd(bound.stats.shape, decay=0.9, decay_per=decay))
    idle = Resident(np.zeros(envs, bool)) if skips == "idle" else None
    step, ended = bound.bind_step(any_path.put(np.zeros(envs, dtype)), idle), np.zeros(envs, bool)
    width = bound.stats.table.read().shape[1]
    for turn in range(4):
        rewards, ends, cuts, real = draw([seed, turn], envs, dtype)
        real, learn = {None: None, "idle": ~ended, "real": real}[skips], turn != 2
        mask = any_path.put(real) if skips == "real" else None
        stepped = step(*any_path.put((rewards, ends, cuts)), mask, learn)
        if stepped is None:
            assert any_path.name == "device" or any_path.name == "fused" or per_env or decay
            return
        ended, (scaled, raw, present) = ends | cuts, any_path.get(stepped)
        assert_allclose(scaled, checked.take_step(rewards, ended, real, learn), rtol=1e-6)
        assert_array_equal(raw, rewards, strict=True)
        assert_array_equal(present, np.ones(envs, bool), strict=True)
        assert_allclose(bound.returns, checked.returns, atol=1e-12)
        found, expected = (np.delete(x.stats.table.read(), (VAR + 1) * width - 1) for x in pair)
        assert_allclose(found, expected, atol=1e-12)  # the count's column has no variance
        assert idle is None or (idle.read() == ended).all()


def test_the_bound_step_leaves_what_does_not_suit_it(any_path):
    normalizer, rewards, flags = RewardNormalizer(3), np.ones(3), np.zeros(3, bool)
    step, before = normalizer.bind_step(any_path.put(rewards), None), normalizer.state_dict()
    for unsuited in [
        (rewards[:2], flags, flags),
        (rewards, flags[:2], flags),
        (rewards, flags, flags[:, None]),
        (rewards.astype(complex), flags, flags),
    ]:
        assert step(*any_path.put(unsuited), None, True) is None
    assert step([1.0] * 3, None, "no", None, True) is None
    assert normalizer.state_dict() == before
