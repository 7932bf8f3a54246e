import copy
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from vecprep import RewardNormalizer, backward_discounted_sum


def feed(path, scaler, rewards, dones):
    steps = zip(rewards, dones, strict=True)
    return [path.get(scaler(path.put([float(r)]), path.put([d])))[0] for r, d in steps]


def assert_took(stats, values):
    assert stats.feature_counts == len(values)
    assert_allclose([stats.mean, stats.var], [np.mean(values), np.var(values)], atol=1e-12)


@pytest.mark.parametrize(
    ("dones", "restart", "taken"),
    [
        ([False, False, True], True, [1, 1.5, 1.75]),
        ([False, True, False], True, [1, 1.5, 1]),
        ([False, True, False], False, [1, 1.5, 1.75]),
    ],
)
def test_what_the_statistics_take(path, dones, restart, taken):
    scaler = RewardNormalizer(1, gamma=0.5, reset_on_done=restart)
    feed(path, scaler, [1, 1, 1], dones)
    assert_took(scaler.stats, taken)


def test_first_rewards_are_not_blown_up(path):
    assert feed(path, RewardNormalizer(1), [1], [False]) == [1]
    assert feed(path, RewardNormalizer(1), [50], [False]) == [10]
    scaled = RewardNormalizer(3)(path.put([0.1] * 3), path.put([False] * 3))
    assert_array_equal(path.get(scaled), np.full(3, 0.1, np.float32))


@pytest.mark.parametrize(("bad", "comes_out"), [(np.nan, np.nan), (np.inf, 10), (-np.inf, -10)])
def test_a_reward_that_is_not_finite_adds_nothing(path, bad, comes_out):
    scaler = RewardNormalizer(1, gamma=0.5)
    assert_array_equal(feed(path, scaler, [1, bad, 1], [False] * 3)[1], comes_out)
    assert_took(scaler.stats, [1, 1.25])
    assert scaler.stats.skipped == 1


def plain_returns(rewards, dones, real, gamma):
    """List what the statistics take from each env after each step, and the returns left over."""
    running, taken, history = [0.0] * rewards.shape[1], [[] for _ in rewards.T], []
    for step in range(len(rewards)):
        for env, reward in enumerate(rewards[step].tolist()):
            if real[step, env]:
                running[env] *= gamma
                if np.isfinite(reward):
                    running[env] += reward
                    taken[env].append(running[env])
            if dones[step, env]:
                running[env] = 0.0
        history.append([list(values) for values in taken])
    return history, running


def plain_scaled(rewards, taken, per_env):
    groups = taken if per_env else [[value for values in taken for value in values]]
    var = np.array([np.var(values) if values else 1.0 for values in groups])
    return np.clip(rewards / np.where(var > 1e-8, np.sqrt(var + 1e-8), 1), -10, 10)


@given(
    steps=st.integers(1, 9),
    envs=st.sampled_from([1, 3, 16, 37]),
    gamma=st.sampled_from([0.0, 0.5, 0.99, 1.0]),
    per_env=st.booleans(),
    dtype=st.sampled_from(["float32", "float64"]),
    time_axis=st.sampled_from([0, 1]),
    seed=st.integers(0, 99),
)
def test_steps_and_rollouts_match_plain_lists(
    path, steps, envs, gamma, per_env, dtype, time_axis, seed
):
    rng = np.random.default_rng(seed)
    rewards = rng.normal(1, 3, (steps, envs)).astype(dtype)
    rewards[rng.random(rewards.shape) < 0.05] = np.nan
    dones, real = rng.random(rewards.shape) < 0.3, rng.random(rewards.shape) < 0.8
    history, running = plain_returns(rewards, dones, real, gamma)
    stepped, whole = (RewardNormalizer(envs, gamma=gamma, per_env=per_env) for _ in range(2))
    for step in range(steps):
        scaled = stepped(*path.put((rewards[step], dones[step], real[step])))
        expected = plain_scaled(rewards[step], history[step], per_env)
        assert_allclose(path.get(scaled), expected, rtol=1e-6)
    turn = np.transpose if time_axis else np.asarray
    scaled = whole.rollout(
        *path.put((turn(rewards), turn(dones))), mask=path.put(turn(real)), time_axis=time_axis
    )
    assert_allclose(turn(path.get(scaled)), plain_scaled(rewards, history[-1], per_env), rtol=1e-6)
    for scaler in (stepped, whole):
        assert_allclose(scaler.returns, running, atol=1e-12)
        assert scaler.stats.feature_counts.sum() == sum(map(len, history[-1]))
        assert scaler.stats.skipped == (np.isnan(rewards) & real).sum()


def test_rollouts_by_firsts_carry_on_from_the_last(path):
    scaler = RewardNormalizer(1, gamma=0.5)
    for firsts in ([[True], [False]], [[False], [True]]):
        scaler.rollout(path.put([[1], [1]]), firsts=path.put(firsts))
    scaler.rollout(path.put(np.zeros((0, 1))))
    assert_took(scaler.stats, [1, 1.5, 1.75, 1])


@given(
    shape=st.sampled_from([(0,), (1,), (7,), (5, 19), (3, 4, 2)]),
    last=st.booleans(),
    seed=st.integers(0, 99),
)
def test_backward_discounted_sum(path, shape, last, seed):
    rng = np.random.default_rng(seed)
    rewards, firsts = rng.normal(size=shape), rng.random(shape) < 0.3
    initial = running = rng.normal(size=shape[1:])
    expected = np.zeros(shape)
    for step in range(shape[0]):
        running = expected[step] = rewards[step] + 0.9 * running * ~firsts[step]
    axis = -1 if last else 0
    given_rewards, given_firsts = (path.put(np.moveaxis(x, 0, axis)) for x in (rewards, firsts))
    sums = backward_discounted_sum(
        given_rewards, given_firsts, 0.9, initial=path.put(initial), time_axis=axis
    )
    assert_allclose(path.get(sums), np.moveaxis(expected, 0, axis), atol=1e-12)


def test_reset_gamma_freeze_and_the_inverse(path):
    scaler, going = RewardNormalizer(2, gamma=0.5), path.put([False, False])
    scaler(path.put([2.0, 6.0]), going)
    scaler.reset(path.put([True, False]))
    scaler.gamma = 1.0
    scaler.freeze()
    assert_allclose(path.get(scaler(path.put([1.0, 1.0]), going)), [0.5, 0.5])
    assert (scaler.returns.tolist(), scaler.stats.count) == ([1, 7], 2)
    assert_allclose(path.get(scaler.normalize(path.put([[[4.0, 400.0]]]))), [[[2, 10]]])
    assert_allclose(path.get(scaler.denormalize(path.put(100.0))), 200)
    scaler.unfreeze()
    scaler.reset()
    scaler(path.put([0.0, 0.0]), going)
    assert_took(scaler.stats, [2, 6, 0, 0])


def test_state_resumes_and_moves_between_env_counts(path):
    running, same, wider = RewardNormalizer(1, gamma=0.5), RewardNormalizer(1), RewardNormalizer(3)
    feed(path, running, [1, 2], [False, False])
    same.load_state_dict(running.state_dict())
    wider.load_state_dict(running.state_dict())
    assert (wider.returns.tolist(), wider.gamma) == ([0, 0, 0], 0.5)
    assert_took(wider.stats, [1, 2.5])
    assert feed(path, same, [3], [False]) == feed(path, running, [3], [False])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda s: s([1.0], [False]), r"rewards must have shape \(2,\)"),
        (lambda s: s([[1.0], [1.0]], [False] * 2), r"got \(2, 1\)"),
        (lambda s: s([1.0, 1.0], [False]), "dones"),
        (lambda s: s([1.0, 1.0], [False] * 2, [True]), "mask"),
        (lambda s: s.rollout(np.ones((2, 5))), r"\(time, 2\)"),
        (lambda s: s.rollout(np.ones((5, 2)), np.ones((5, 2)), firsts=np.ones((5, 2))), "not both"),
        (lambda s: s.rollout(np.ones((5, 2)), time_axis=2), "time_axis"),
        (lambda s: s.reset([True]), "mask"),
        (lambda s: s.normalize(np.ones(3)), "per_env"),
        (lambda s: setattr(s, "gamma", 1.1), "gamma"),
        (lambda s: s.load_state_dict(RewardNormalizer(3, per_env=True).state_dict()), "3 envs"),
        (lambda s: RewardNormalizer(0), "num_envs"),
        (lambda s: backward_discounted_sum([1.0], [True, False], 0.5), "firsts"),
        (lambda s: backward_discounted_sum([[1.0]], [[True]], 0.5, initial=[0, 0]), "initial"),
    ],
)
def test_bad_input_changes_nothing(call, message):
    scaler = RewardNormalizer(2, per_env=True)
    scaler([1.0, 2.0], [False, False])
    before = scaler.state_dict()
    with pytest.raises(ValueError, match=message):
        call(scaler)
    assert scaler.state_dict() == before


@pytest.mark.parametrize("per_env", [False, True])
@pytest.mark.parametrize("agents", [1, 3])
def test_each_agent_is_scaled_as_if_alone(path, agents, per_env):
    rng = np.random.default_rng(0)
    rewards = rng.normal(1, 3, (6, 4, agents)) * 10.0 ** np.arange(agents)
    dones, alive = rng.random((6, 4)) < 0.3, rng.random(rewards.shape) < 0.8
    stepped, whole = (RewardNormalizer(4, gamma=0.5, per_env=per_env) for _ in range(2))
    for step in zip(rewards, dones, alive, strict=True):
        last = path.get(stepped(*path.put(step)))
    given_rewards, given_dones, mask = (path.put(x.swapaxes(0, 1)) for x in (rewards, dones, alive))
    scaled = path.get(whole.rollout(given_rewards, given_dones, mask=mask, time_axis=1))
    assert scaled.shape == (4, 6, agents)
    for agent in range(agents):
        history, running = plain_returns(rewards[..., agent], dones, alive[..., agent], 0.5)
        expected = plain_scaled(rewards[..., agent], history[-1], per_env)
        assert_allclose(scaled[..., agent].T, expected, rtol=1e-6)
        assert_allclose(last[:, agent], expected[-1], rtol=1e-6)
        assert_allclose([stepped.returns[:, agent], whole.returns[:, agent]], [running] * 2)
    assert_allclose(path.get(whole.normalize(path.put(rewards[-1]))), last, rtol=1e-6)


def test_agents_end_and_reset_apart_or_together(path):
    scaler = RewardNormalizer(2, gamma=1.0)
    scaler(path.put(np.ones((2, 2))), path.put([[True, False], [False, False]]))
    assert scaler.returns.tolist() == [[0, 1], [1, 1]]
    scaler.reset(path.put([False, True]))
    assert scaler.returns.tolist() == [[0, 1], [0, 0]]
    scaler.reset(path.put([[False, True], [False, False]]))
    assert not scaler.returns.any()


def test_a_state_brings_its_agents_along():
    scaler, rewards, dones = RewardNormalizer(2), np.array([[1.0, 10], [3, 70]]), np.zeros(2, bool)
    blank = scaler.state_dict()
    scaler(rewards, dones)
    loaded, wider, copied = RewardNormalizer(2), RewardNormalizer(3), copy.deepcopy(scaler)
    loaded.load_state_dict(scaler.state_dict()), wider.load_state_dict(scaler.state_dict())
    assert (wider.stats.var.tolist(), wider.returns.shape) == ([1, 900], (3, 2))
    expected = scaler(rewards, dones)
    assert_array_equal([loaded(rewards, dones), copied(rewards, dones)], [expected] * 2)
    with pytest.raises(ValueError, match=r"shape \(2,\), expected \(\)"):
        RewardNormalizer(2, shape=()).load_state_dict(scaler.state_dict())
    scaler.load_state_dict(blank)
    assert (scaler.stats.count, scaler.returns.tolist()) == (0, [[0, 0], [0, 0]])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda s: s(np.ones((2, 3)), [False] * 3), r"dones must have shape \(2,\)"),
        (lambda s: s(np.ones((2, 3)), [False] * 2, np.ones((2, 2), bool)), "mask"),
        (lambda s: s(np.ones((2, 0)), [False] * 2), "rewards"),
        (lambda s: s.rollout(np.ones((2, 2, 3)), time_axis=-1), "0 or 1"),
        (lambda s: RewardNormalizer(2, shape=3)([1.0, 1.0], [False] * 2), r"shape \(2, 3\)"),
        (lambda s: RewardNormalizer(2, shape=3).normalize([1.0]), "agent or objective"),
        (lambda s: RewardNormalizer(2, shape=0), "shape"),
    ],
)
def test_a_refused_first_step_fixes_no_shape(call, message):
    scaler = RewardNormalizer(2)
    with pytest.raises(ValueError, match=message):
        call(scaler)
    assert scaler([1.0, 3.0], [False] * 2).tolist() == [1, 3]


def test_gradients_reach_the_rewards():
    rewards = torch.tensor([0.0, 4.0], requires_grad=True)
    RewardNormalizer(2)(rewards, [False, False]).sum().backward()
    assert rewards.grad.tolist() == [0.5, 0.5]


def test_a_scaler_that_arrives_in_read_only_memory():
    scaler, buffers, step = RewardNormalizer(2), [], (np.array([1.0, 5.0]), np.zeros(2, bool))
    scaler(*step)
    data = pickle.dumps(scaler, 5, buffer_callback=buffers.append)
    arrived = pickle.loads(data, buffers=[bytes(buffer.raw()) for buffer in buffers])
    assert_array_equal(arrived(*step), scaler(*step))


def test_masked_rewards_are_no_steps_and_stay_masked():
    rewards = np.ma.masked_equal([[1.0, 999], [999, 3], [5, 7]], 999)
    stepped, whole = RewardNormalizer(2, gamma=0.5), RewardNormalizer(2, gamma=0.5)
    results = np.ma.stack([stepped(step, [False, False]) for step in rewards])
    for scaled in (results, whole.rollout(rewards), whole.normalize(rewards)):
        assert_array_equal(scaled.mask, rewards.mask)
    for scaler in (stepped, whole):
        assert_took(scaler.stats, [1, 3, 5.5, 8.5])
