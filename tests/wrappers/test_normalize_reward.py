import copy

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.vector import AutoresetMode, VectorWrapper
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import vecprep
from testing.scripted_env import MODES, OnPath, run, scripted
from vecprep import RewardNormalizer
from vecprep.wrappers import NormalizeObservation, NormalizeReward


def returns_of(envs, gamma):
    episodes = [rewards for env in envs.unwrapped.envs for rewards in env.rewards]
    return [
        sum(reward * gamma ** (end - step) for step, reward in enumerate(rewards[: end + 1]))
        for rewards in episodes
        for end in range(len(rewards))
    ]


@given(
    mode=st.sampled_from(MODES),
    lengths=st.lists(st.integers(1, 5), min_size=1, max_size=4),
    steps=st.integers(1, 12),
)
def test_every_real_reward_counts_once(path, mode, lengths, steps):
    envs = NormalizeReward(OnPath(scripted(lengths, mode), path), gamma=0.5)
    _, scaled, *_, info = run(envs, steps, path.put)[-1]
    returns, stats = returns_of(envs, 0.5), envs.return_rms
    assert stats.count == len(returns)
    assert_allclose([stats.mean, stats.var], [np.mean(returns), np.var(returns)], atol=1e-12)
    expected = path.get(info["raw_reward"]) / (np.std(returns) or 1)
    assert_allclose(path.get(scaled), expected.clip(-10, 10), rtol=1e-6)
    assert path.get(info["_raw_reward"]).all()


@pytest.mark.parametrize(
    ("mode", "lengths", "steps", "count"),
    [(AutoresetMode.NEXT_STEP, [2], 6, 4), (AutoresetMode.SAME_STEP, [2, 3], 12, 24)],
)
def test_counts(path, mode, lengths, steps, count):
    envs = NormalizeReward(OnPath(scripted(lengths, mode), path))
    run(envs, steps)
    assert envs.return_rms.count == count


@pytest.mark.parametrize("mode", MODES)
def test_a_partial_reset_restarts_only_its_envs(path, mode):
    envs = NormalizeReward(OnPath(scripted([2, 5], mode), path), gamma=1.0)
    run(envs, 1)
    envs.reset(options={"reset_mask": path.put([True, False])})
    assert envs.normalizer.returns.tolist() == [0, 6]


@pytest.mark.parametrize("partial", [True, False])
def test_a_reset_takes_the_place_of_a_pending_autoreset(path, partial):
    envs = NormalizeReward(OnPath(scripted([1, 1]), path))
    run(envs, 1)
    envs.reset(options={"reset_mask": path.put([True, False])} if partial else None)
    envs.step(np.zeros(2, int))
    assert envs.return_rms.count == len(returns_of(envs, 0.99)) == (3 if partial else 4)


class Odd(VectorWrapper):
    """Changes the rewards and flags of each step, and reuses one info dict."""

    def __init__(self, env, change):
        super().__init__(env)
        self.change, self.info = change, {}

    def step(self, actions):
        observations, *values, _ = self.env.step(actions)
        return observations, *map(self.change, values), self.info


@pytest.mark.parametrize(
    "change",
    [
        lambda x: x.astype(np.int32),
        lambda x: x.astype(np.float16),
        lambda x: x.astype(">f8") if x.dtype.kind == "f" else x,
        lambda x: np.repeat(x, 2)[::2],
        np.ndarray.tolist,
    ],
)
def test_other_dtypes_and_strides(change):
    plain, odd = NormalizeReward(scripted([2, 3])), NormalizeReward(Odd(scripted([2, 3]), change))
    plain.reset(), odd.reset()
    for _ in range(7):
        assert_allclose(odd.step(np.zeros(2, int))[1], plain.step(np.zeros(2, int))[1])
    assert odd.env.info == {}


@pytest.mark.parametrize("change", [lambda x: x[:1], lambda x: x[None]])
def test_a_wrong_shape_changes_nothing(change):
    envs = NormalizeReward(Odd(scripted([2, 3]), change))
    before = envs.state_dict()
    with pytest.raises(ValueError, match=r"rewards must have shape \(2,\)"):
        run(envs, 1)
    assert envs.state_dict() == before


def test_raw_rewards_outlive_an_env_that_reuses_its_array():
    reused = np.zeros(2)

    def reuse(values):
        return np.add(values, 0, out=reused) if values.dtype == np.float64 else values

    results = run(NormalizeReward(Odd(scripted([5, 6]), reuse)), 2)
    assert [result[-1]["raw_reward"].tolist() for result in results] == [[6, 7], [7, 8]]


def test_a_step_on_a_device_reads_nothing_back():
    inner = Odd(scripted([2, 3]), lambda values: torch.from_numpy(values).to("meta"))
    envs = NormalizeReward(inner)
    envs.reset()
    assert all(envs.step(np.zeros(2, int))[1].is_meta for _ in range(2))


def test_sharing_keeps_running_returns_apart():
    scaler = RewardNormalizer(2, gamma=0.5)
    training = NormalizeReward(scripted([5, 6]), normalizer=scaler)
    evaluation = NormalizeReward(scripted([8, 9]), normalizer=training.normalizer)
    evaluation.update_running_mean = False
    run(training, 2)
    scaled = run(evaluation, 1)[0][1]
    assert training.normalizer is scaler
    assert (scaler.returns.tolist(), scaler.stats.count, evaluation.gamma) == ([10, 11.5], 4, 0.5)
    assert_allclose(scaled, np.array([9, 10]) / np.std([6, 7, 10, 11.5]), rtol=1e-6)
    with pytest.raises(ValueError, match="leave out gamma"):
        NormalizeReward(scripted([2]), gamma=0.99, normalizer=scaler)
    other = NormalizeReward(scripted([2]), gamma=0.5, normalizer=scaler)
    scaler.freeze()
    run(other, 2)
    assert scaler.stats.count == 4


def test_gymnasiums_statistics_and_gamma_assign():
    theirs = gym.wrappers.vector.NormalizeReward(scripted([50, 60]))
    run(theirs, 5)
    ours = NormalizeReward(scripted([50, 60]))
    ours.return_rms, ours.gamma, ours.update_running_mean = theirs.return_rms, 0.5, False
    assert_allclose(run(ours, 2)[1][1], np.array([52, 62]) / np.sqrt(theirs.return_rms.var), 1e-6)
    assert ours.normalizer.returns.tolist() == [77.5, 92.5]


@pytest.mark.parametrize("mode", [AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP])
def test_a_resumed_stack_gives_the_same_numbers(path, mode, tmp_path):
    running = NormalizeObservation(NormalizeReward(OnPath(scripted([2, 3], mode), path), 0.9))
    run(running, 5)  # under NEXT_STEP, env 0 is now about to reset
    vecprep.save(running, tmp_path / "state.safetensors")
    resumed = NormalizeObservation(NormalizeReward(copy.deepcopy(running.env.env)))
    vecprep.load(resumed, tmp_path / "state.safetensors")
    for _ in range(6):
        steps = [path.get(envs.step(np.zeros(2, int))[:2]) for envs in (running, resumed)]
        np.testing.assert_equal(*steps)


def test_loading_does_not_switch_an_evaluation_env_back_on():
    training, evaluation = NormalizeReward(scripted([2, 3])), NormalizeReward(scripted([4]))
    run(training, 2)
    evaluation.update_running_mean = False
    evaluation.load_state_dict(training.state_dict())
    run(evaluation, 3)
    assert evaluation.return_rms.count == 4


class Objectives(VectorWrapper):
    def step(self, actions):
        observations, rewards, *rest = self.env.step(actions)
        return observations, rewards[:, None] * [1, 100], *rest


@pytest.mark.parametrize("mode", MODES)
def test_each_objective_has_its_scale(any_path, mode):
    envs = NormalizeReward(OnPath(Objectives(scripted([2, 3], mode)), any_path), gamma=0.5)
    sharer = NormalizeReward(Objectives(scripted([4])), update_running_mean=False)
    sharer.return_rms = envs.return_rms  # before any reward has shown its shape
    _, scaled, *_, info = run(envs, 5, any_path.put)[-1]
    returns, raw = returns_of(envs, 0.5), any_path.get(info["raw_reward"])
    assert envs.return_rms.count == len(returns)
    assert_allclose(envs.return_rms.std, np.std(returns) * np.array([1, 100]))
    assert_allclose(any_path.get(scaled), raw[:, [0, 0]] / np.std(returns), rtol=1e-6)
    assert any_path.get(info["_raw_reward"]).tolist() == [True, True]
    assert_allclose(run(sharer, 1)[0][1], [[5 / np.std(returns)] * 2], rtol=1e-6)
    assert envs.return_rms.count == len(returns)


def test_accumulated_reward_reads_and_assigns_as_in_gymnasium():
    ours = NormalizeReward(scripted([50, 60]), gamma=0.5)
    theirs = gym.wrappers.vector.NormalizeReward(scripted([50, 60]), gamma=0.5)
    for envs in (ours, theirs):
        run(envs, 2)
        kept = envs.accumulated_reward
        kept = kept if envs is ours else kept.copy()  # the newest Gymnasium updates it in place
        envs.step(np.zeros(2, int))
        envs.accumulated_reward[0] = 0
        envs.step(np.zeros(2, int))
        envs.accumulated_reward = envs.accumulated_reward + kept
        envs.step(np.zeros(2, int))
    assert_allclose(ours.accumulated_reward, theirs.accumulated_reward)
    for bad in (np.zeros(3), [0, np.nan]):
        with pytest.raises(ValueError, match=r"finite and have shape \(2,\)"):
            ours.accumulated_reward = bad


@pytest.mark.parametrize("kind", [gym.error.InvalidBound, ValueError])
@pytest.mark.parametrize("options", [{"gamma": 1.01}, {"gamma": -0.1}, {"epsilon": 0.0}])
def test_bounds_raise_gymnasiums_error_too(kind, options):
    with pytest.raises(kind, match=next(iter(options))):
        NormalizeReward(scripted([2]), **options)


def test_flags_on_another_device_are_refused():
    class Elsewhere(torch.Tensor):
        device = torch.device("cuda:1")

    def move(values):
        tensor = torch.from_numpy(values).to("meta")
        return tensor.as_subclass(Elsewhere) if values.dtype == bool else tensor

    with pytest.raises(ValueError, match="rewards is on meta, but terminated is on cuda:1"):
        run(NormalizeReward(Odd(scripted([2, 3]), move)), 1)


class CopiesItsAttributes(NormalizeReward):
    def __getstate__(self):
        return dict(vars(self))


def test_a_subclass_that_copies_its_attributes_leaves_the_original_alone():
    envs = CopiesItsAttributes(scripted([5, 6]))
    run(envs, 2)
    twin = copy.deepcopy(envs)
    twin.step(np.zeros(2, int))
    assert (envs.return_rms.count, twin.return_rms.count) == (4, 6)


def test_a_write_to_one_steps_mask_does_not_reach_the_next():
    envs = NormalizeReward(Odd(scripted([5, 6]), torch.from_numpy))
    with torch.inference_mode():
        run(envs, 2)[-1][-1]["_raw_reward"].zero_()
        assert envs.step(np.zeros(2, int))[-1]["_raw_reward"].all()


def test_tensors_of_other_strides_and_dtypes_may_follow_plain_ones():
    plain, odd = NormalizeReward(scripted([2, 3])), NormalizeReward(Odd(scripted([2, 3]), None))
    plain.reset(), odd.reset()
    for change in [np.copy, lambda x: np.repeat(x, 2)[::2], np.float32, np.copy, np.int16, np.copy]:
        odd.env.change = lambda x, change=change: torch.from_numpy(change(x))
        assert_allclose(odd.step(np.zeros(2, int))[1], plain.step(np.zeros(2, int))[1], rtol=1e-6)


@pytest.mark.parametrize("mode", MODES)
def test_masked_rewards_are_left_out_and_stay_masked(mode):
    class SecondIsMasked(VectorWrapper):
        def step(self, actions):
            observations, rewards, *rest = self.env.step(actions)
            return observations, np.ma.array([rewards[0], 1e9], mask=[False, True]), *rest

    envs = NormalizeReward(SecondIsMasked(scripted([3, 2], mode)), gamma=0.5)
    alone = NormalizeReward(scripted([3], mode), gamma=0.5)
    for step, expected in zip(run(envs, 9), run(alone, 9), strict=True):
        assert step[1].mask.tolist() == step[4]["raw_reward"].mask.tolist() == [False, True]
        assert_allclose(step[1][0], expected[1][0], rtol=1e-6)
    assert envs.return_rms.count == alone.return_rms.count
