"""`RolloutBuffer`, against episodes that are kept in plain lists."""

import copy
import pickle
import sys
from collections import namedtuple
from contextlib import nullcontext

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorWrapper
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import vecprep
from vecprep._core import core_of
from vecprep.replay import PhasicBuffer, RolloutBuffer
from vecprep.wrappers import NormalizeObservation, NormalizeReward, RecordTransitions

HALVES = {"gamma": 0.5, "lambda_": 0.5}
NO, YES = np.zeros(2, bool), np.ones(2, bool)


class Counting(gym.Env):
    """Plays (length, terminates) episodes in turn. Shows 10 x the episode + its steps so far."""

    observation_space, action_space = gym.spaces.Box(0, 1e4, ()), gym.spaces.Discrete(2)

    def __init__(self, episodes, offset=0):
        self.episodes, self.offset, self.episode, self.log = episodes, offset, -1, []

    def show(self):
        return np.array(self.offset + 10 * self.episode + self.count, np.float32)

    def reset(self, *, seed=None, options=None):
        self.episode, self.count = self.episode + 1, 0
        return self.show(), {}

    def step(self, action):
        length, terminates = self.episodes[self.episode % len(self.episodes)]
        before, self.count = float(self.show()), self.count + 1
        ends = self.count == length
        self.log.append((before, ends and terminates))
        return self.show(), 1.0, ends and terminates, ends and not terminates, {}


class WithoutFinals(VectorWrapper):
    def step(self, actions):
        return *self.env.step(actions)[:4], {}


def recorded(path, mode, steps, *scripts, wrap=lambda envs: envs):
    makers = [lambda i=i: Counting(scripts[i], 1000 * i) for i in range(len(scripts))]
    rollout = RolloutBuffer(len(scripts), steps, device=path.device, seed=0)
    envs = RecordTransitions(wrap(SyncVectorEnv(makers, autoreset_mode=mode)), rollout)
    envs.reset()
    return envs, rollout


def fill(envs):
    envs.buffer.clear()
    while not envs.buffer.full:
        _, _, terminated, truncated, _ = envs.step(np.zeros(envs.num_envs, int))
        ended = terminated | truncated
        if envs.metadata["autoreset_mode"] is AutoresetMode.DISABLED and ended.any():
            envs.reset(options={"reset_mask": ended})


def epoch_advantages(path, rollout, count=1):
    """Return the advantage of each observation that an epoch holds."""
    batches = [path.get(batch) for batch in rollout.minibatches(count)]
    pairs = [pair for b in batches for pair in zip(b["obs"].tolist(), b["advantage"], strict=True)]
    assert len(dict(pairs)) == len(pairs)
    return dict(pairs)


def expected_advantages(log):
    """With reward 1 and an observation as its own value; the next is always 1 more."""
    found = {}
    for obs, terminated in reversed(log):
        found[obs] = 1 + (0 if terminated else 0.5 * (obs + 1)) - obs + 0.25 * found.get(obs + 1, 0)
    return found


scripts = st.lists(st.tuples(st.integers(1, 4), st.booleans()), min_size=1, max_size=3)


@pytest.mark.parametrize("mode", AutoresetMode)
@settings(max_examples=15)
@given(st.lists(scripts, min_size=1, max_size=3), st.integers(1, 7), st.booleans())
def test_every_mode_gives_the_transitions_that_the_envs_took(path, mode, episodes, steps, resets):
    envs, rollout = recorded(path, mode, steps, *episodes)
    for _ in range(3):
        if resets and mode is not AutoresetMode.DISABLED:
            envs.reset()
        fill(envs)
        rollout.finish(lambda obs: obs, **HALVES)
        expected = {}
        for env in envs.unwrapped.envs:
            expected |= expected_advantages(env.log)
            env.log.clear()
        assert epoch_advantages(path, rollout, min(steps, 3)) == pytest.approx(expected)
        mask, obs, advantages, returns = path.get(
            (rollout.mask, rollout.obs, rollout.advantages, rollout.returns)
        )
        assert sorted(obs[mask]) == sorted(expected)
        assert_allclose(returns, np.where(mask, advantages + obs, 0))
        assert not advantages[~mask].any()


@pytest.mark.parametrize("mode", AutoresetMode)
def test_a_truncation_bootstraps_from_the_final_observation(any_path, mode):
    envs, rollout = recorded(any_path, mode, 2, [(2, True)], [(2, False)])
    fill(envs)
    rollout.finish(lambda obs: 4 * (obs % 1000), **HALVES)
    # From 0 the error is 1 + 0.5 x 4 - 0 = 3. From 1 it is 1 - 4 = -3 if the episode terminates,
    # and 1 + 0.5 x 8 - 4 = 1 if it is cut off. Each passes back 0.5 x 0.5 of itself.
    assert any_path.get(rollout.advantages).T.tolist() == [[3 - 0.75, -3], [3 + 0.25, 1]]


def test_a_reset_step_that_opens_a_rollout_is_left_out_and_the_very_first_step_is_kept(path):
    envs, rollout = recorded(path, AutoresetMode.NEXT_STEP, 2, [(2, True)])
    for mask, observations in (([True, True], {0, 1}), ([False, True], {10})):
        fill(envs)
        rollout.finish(lambda obs: obs)
        assert path.get(rollout.mask).ravel().tolist() == mask
        assert epoch_advantages(path, rollout, 2).keys() == observations


def test_a_truncation_with_no_final_observation_is_left_out(path):
    script = [(3, False), (1, True)]
    envs, rollout = recorded(path, AutoresetMode.SAME_STEP, 5, script, wrap=WithoutFinals)
    fill(envs)
    rollout.finish(lambda obs: obs, **HALVES)
    assert epoch_advantages(path, rollout) == {0: 1.5 + 0.25, 1: 1, 10: -9, 20: -8.5}


def test_an_outside_reset_ends_the_sum_even_if_it_shows_the_same(path):
    envs, rollout = recorded(path, AutoresetMode.SAME_STEP, 2, [(9, True)], [(9, True)])
    envs.step(np.zeros(2, int))
    envs.unwrapped.envs[0].offset -= 9
    envs.reset(options={"reset_mask": np.array([True, False])})
    envs.step(np.zeros(2, int))
    rollout.finish(lambda obs: obs % 1000, **HALVES)
    assert path.get(rollout.advantages).T.tolist() == [[1.5, 1], [1.5 + 0.25, 1]]


@pytest.mark.filterwarnings("error")
def test_it_holds_what_the_policy_saw_with_no_warning():
    rollout = RolloutBuffer(2, 40)
    envs = NormalizeReward(NormalizeObservation(gym.make_vec("CartPole-v1", num_envs=2)))
    envs = RecordTransitions(envs, rollout)
    seen, asked = [envs.reset(seed=0)[0]], []
    while not rollout.full:
        seen.append(envs.step(np.zeros(2, int))[0])
    rollout.finish(lambda obs: asked.append(len(obs)) or obs[:, 0])
    assert_array_equal(rollout.obs, seen[:-1])
    assert 0 < rollout.mask.sum() == asked[0] < 80
    assert sum(asked[1:]) <= 2


def test_it_holds_the_rows_that_a_partial_reset_normalised_anew_and_their_sums_go_on(path):
    scripts = [(2, True)], [(9, True)]
    envs, rollout = recorded(path, AutoresetMode.DISABLED, 3, *scripts, wrap=NormalizeObservation)
    envs.step(np.zeros(2, int))
    stepped = envs.step(np.zeros(2, int))[0]
    seen, _ = envs.reset(options={"reset_mask": np.array([True, False])})
    envs.step(np.zeros(2, int))
    rollout.finish(lambda obs: 0 * obs, gamma=1, lambda_=1)
    assert stepped[1] != seen[1]
    assert_array_equal(path.get(rollout.obs)[2], seen)
    assert path.get(rollout.returns).T.tolist() == [[2, 1, 1], [3, 2, 1]]


def add_steps(rollout, path, *pairs, **options):
    for obs, next_obs in pairs:
        obs, next_obs = np.full((2, 2), [[obs], [next_obs]], np.float32)
        rollout.add(*path.put((obs, np.arange(2), np.ones(2), next_obs, NO, NO)), **options)
    return rollout


def filled(path, steps=3):
    return add_steps(
        RolloutBuffer(2, steps, device=path.device, seed=0), path, (2, 4), (4, 6), (6, 8)
    )


@pytest.mark.parametrize(
    ("start", "first", "expected"), [(4, None, 0.75), (5, None, 1), (4, YES, 1), (4, NO, 0.75)]
)
def test_add_finds_outside_resets_as_replay_does(path, start, first, expected):
    rollout = RolloutBuffer(2, 5, device=path.device)
    add_steps(rollout, path, (2, 4), (start, 4), first=first).finish(lambda obs: obs, **HALVES)
    assert path.get(rollout.advantages)[0].tolist() == [expected] * 2


def test_observations_that_keep_differing_are_refused(path):
    rollout = add_steps(RolloutBuffer(2, 5, device=path.device), path, *[(0, 1)] * 5)
    with pytest.raises(ValueError, match="obs keeps differing"):
        rollout.finish(lambda obs: obs)
    rollout.clear()
    add_steps(rollout, path, *[(0, 1)] * 5, first=YES).finish(lambda obs: obs)


def test_mismatches_are_counted_across_short_rollouts(path):
    rollout = RolloutBuffer(2, 2, device=path.device)
    for start in [0] * 7 + [1] + [0] * 7:
        add_steps(rollout, path, (0, 1), (start, 2)).finish(lambda obs: obs)
        rollout.finish(lambda obs: obs)
        rollout.clear()
    with pytest.raises(ValueError, match="obs keeps differing"):
        add_steps(rollout, path, (0, 1), (0, 2)).finish(lambda obs: obs)


@pytest.mark.parametrize("reused", [False, True])
def test_one_env_that_reuses_its_array_is_refused_and_its_resets_are_not(path, reused):
    rollout, no = RolloutBuffer(3, 10, device=path.device), np.zeros(3, bool)
    for t in range(10):
        obs, next_obs = np.full((2, 3), [[t], [t + 1.0]])
        obs[0] += reused or t % 3 == 0
        rollout.add(*path.put((obs, no, no, next_obs, no, no)))
    with pytest.raises(ValueError, match="reuses its array") if reused else nullcontext():
        rollout.finish(lambda obs: obs)


def test_nested_steps_and_extras_stay_together(path):
    Action = namedtuple("Action", "move grip")
    rollout = RolloutBuffer(2, 5, device=path.device, seed=1)
    codes = np.arange(12).reshape(6, 2)
    views = [{"pixels": x[:, None].astype("u1"), 7: (np.full(2, np.nan),)} for x in codes]
    for t in range(5):
        step = views[t], Action(codes[t], -1.0 * codes[t]), codes[t], views[t + 1], NO, NO
        rollout.add(*path.put(step))
    rollout.finish(lambda obs: obs["pixels"][:, 0] * 1.0, gamma=1, lambda_=1)
    extras = {"state": {"h": codes[:5].T.copy().T}, "log_prob": torch.tensor(codes[:5] * 2.0)}
    batches = [path.get(batch) for batch in rollout.minibatches(4, extras=extras)]
    assert [len(batch["value"]) for batch in batches] == [3, 3, 2, 2]
    assert sorted(np.concatenate([batch["value"] for batch in batches])) == list(range(10))
    for batch in batches:
        assert list(batch) == ["obs", "action", "value", "advantage", "return", *extras]
        code = batch["action"].move
        assert batch["obs"]["pixels"].dtype == np.uint8
        assert_array_equal([batch["value"], batch["state"]["h"], batch["log_prob"] / 2], [code] * 3)
        assert batch["return"].tolist() == [sum(range(c, 12, 2)) for c in code]


@pytest.mark.parametrize("agents", [1, 3])
@pytest.mark.parametrize("own_flags", [False, True])
def test_each_agent_is_apart(path, agents, own_flags):
    random = np.random.default_rng(0)
    obs, rewards = random.normal(size=(2, 9, 2, agents)).astype("f")
    terminated, truncated = random.random((2, 8, 2, *[agents] * own_flags)) < 0.3
    rollout = RolloutBuffer(2, 8, device=path.device)
    for t in range(8):
        rollout.add(*path.put((obs[t], NO, rewards[t], obs[t + 1], terminated[t], truncated[t])))
    rollout.finish(lambda obs: obs)
    expected, _ = vecprep.gae(rewards[:8], obs[:8], obs[1:], terminated, truncated)
    found = path.get(rollout.advantages)
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
    assert_allclose(found, expected, atol=1e-6)
    assert next(rollout.minibatches(2))["return"].shape == (8, agents)


def test_the_critic_gets_large_batches_and_no_gradients():
    rollout, frames, sizes = RolloutBuffer(2, 20, device="cpu"), np.zeros((2, 1 << 20), "u1"), []
    while not rollout.full:
        rollout.add(frames, NO, NO, frames, NO, NO)
    weight = torch.ones(1, dtype=torch.bfloat16, requires_grad=True)

    def critic(obs):
        sizes.append(len(obs))
        assert not torch.is_grad_enabled()
        return weight.expand(len(obs))

    rollout.finish(critic, gamma=0.999, lambda_=0.0)
    assert sizes == [16, 16, 8, 2]
    assert_allclose(rollout.returns, 0.999)


def test_tensors_from_inference_mode_can_be_learnt_from():
    with torch.inference_mode():
        rollout = RolloutBuffer(2, 2, device="cpu")
        rollout.add(torch.ones(2), NO, NO, torch.ones(2), NO, NO)
    rollout.add(torch.ones(2, requires_grad=True), NO, NO, torch.ones(2), NO, NO)
    with torch.inference_mode():
        rollout.finish(lambda obs: obs)
    batch, weight = next(rollout.minibatches(1)), torch.ones((), requires_grad=True)
    (weight * batch["obs"] * batch["advantage"]).sum().backward()
    assert weight.grad < 0


def test_add_never_reads_a_device():
    rollout, row = RolloutBuffer(2, 2, device="meta"), torch.empty(2, device="meta")
    rollout.add({"a": row}, row, row, {"a": row}, row, row, mask=row, first=row)
    core_of(rollout).end_episodes(row.bool(), truncated=False)
    assert rollout.obs["a"].is_meta


def test_a_reward_that_is_not_finite_is_refused_or_on_a_device_left_out(path):
    rollout = add_steps(RolloutBuffer(2, 4, device=path.device), path, (2, 4))
    obs = np.full(2, 4, "f")
    step = path.put((obs, NO, np.array([1, np.nan]), obs + 2, NO, NO))
    if path.name in ("numpy", "tensor"):
        with pytest.raises(ValueError, match="reward must be finite in float32, got nan for env 1"):
            rollout.add(*step)
        rollout.add(*step, mask=[True, False])
    else:
        rollout.add(*step)
        with pytest.raises(ValueError, match=r"reward must be finite in float32 \(1 left out"):
            rollout.finish(lambda obs: obs, **HALVES)
    rollout.finish(lambda obs: obs, **HALVES)
    assert path.get(rollout.advantages).tolist() == [[1, 1], [0, 0]]
    assert path.get(rollout.mask).tolist() == [[True, True], [True, False]]


def orders(rollout):
    return [[x for b in rollout.minibatches(2) for x in b["return"].tolist()] for _ in range(3)]


@pytest.mark.parametrize("finished", [False, True])
def test_copies_and_loads_carry_on_alike(path, tmp_path, finished):
    rollout = filled(path, 4)
    if finished:
        rollout.finish(lambda obs: obs)
        first, second, _ = orders(rollout)
        assert first != second
    vecprep.save(rollout, tmp_path / "rollout")
    twins = [RolloutBuffer(2, 4), RolloutBuffer(2, 4, device="cpu"), copy.copy(rollout)]
    twins[0].load_state_dict(rollout.state_dict())
    vecprep.load(twins[1], tmp_path / "rollout")
    buffers = []
    data = pickle.dumps(rollout, 5, buffer_callback=buffers.append)
    twins += pickle.loads(data, buffers=[bytes(buffer) for buffer in buffers]), rollout
    assert b"_rollout_buffer" not in data
    results = []
    for twin in twins:
        results.append(orders(twin) if finished else [])
        add_steps(twin, path, (8, 9)).finish(lambda obs: obs)
        results[-1] += orders(twin)
    assert_allclose([np.concatenate(x) for x in results], [np.concatenate(results[0])] * 5, 1e-5)


def test_a_state_that_does_not_fit_is_refused(path):
    rollout = filled(path)
    rollout.finish(lambda obs: obs)
    state = rollout.state_dict()
    swapped = state["stores"] | {"mask": state["stores"]["obs"]}
    for changes in ({"steps": 4}, {"held": 2}, {"stores": swapped}, {"real": [0, 99]}):
        with pytest.raises(ValueError, match=r"damaged|saved"):
            rollout.load_state_dict(state | changes)
    assert rollout.state_dict() == state


def test_bad_calls_say_what_to_do_and_change_nothing(path):
    rollout, two = filled(path, 4), np.zeros(2, "f")
    for call in (lambda: rollout.minibatches(1), lambda: rollout.advantages):
        with pytest.raises(ValueError, match=r"call finish\(critic\)"):
            call()
    rollout.finish(lambda obs: obs)
    before = rollout.state_dict()
    for message, call in {
        r"obs must have shape \(2,": lambda: rollout.add(two[:1], NO, two, two, NO, NO),
        "next_obs must have dtype": lambda: rollout.add(two, NO, two, NO, NO, NO),
        r"reward must have shape \(2,": lambda: rollout.add(two, NO, 1.0, two, NO, NO),
        "truncated must have shape": lambda: rollout.add(two, NO, two, two, NO, NO[:, None]),
        "not indices": lambda: rollout.add(two, NO, two, two, NO, NO, mask=[0, 2]),
        r"gave \(6, 1\), so add .squeeze": lambda: rollout.finish(lambda obs: obs[:, None]),
        r"shape \(2,\), but you gave \(6,\)": lambda: rollout.finish(lambda obs: np.zeros(6)),
        "the critic gave a tuple": lambda: rollout.finish(lambda obs: (obs, obs)),
        "critic must be a function": lambda: rollout.finish(two),
        "gamma must be": lambda: rollout.finish(lambda obs: obs, gamma=2),
        r"extras\['a'\] must have shape \(3, 2": lambda: rollout.minibatches(1, extras={"a": two}),
        "cannot use the name 'value'": lambda: rollout.minibatches(1, extras={"value": two}),
        "their number, not their size": lambda: rollout.minibatches(64),
    }.items():
        with pytest.raises((ValueError, TypeError), match=message):
            call()
    assert rollout.state_dict() == before


def test_a_full_rollout_refuses_a_step_before_the_envs_take_it(path):
    envs, rollout = recorded(path, AutoresetMode.NEXT_STEP, 2, [(9, True)], [(9, True)])
    fill(envs)
    for call in (lambda: envs.step(np.zeros(2, int)), lambda: add_steps(rollout, path, (0, 1))):
        with pytest.raises(ValueError, match=r"the rollout is full.*clear\(\)"):
            call()
    fill(envs)
    assert path.get(rollout.obs)[:, 0].tolist() == [2, 3]


def test_calls_out_of_order(path):
    rollout = filled(path)
    rollout.finish(lambda obs: obs)
    batches = rollout.minibatches(2)
    rollout.clear()
    with pytest.raises(ValueError, match="has changed since"):
        next(batches)
    with pytest.raises(ValueError, match="the rollout is empty"):
        rollout.finish(lambda obs: obs)
    with pytest.raises(MemoryError, match="lower steps"):
        filled(path, 10**13)


def interrupted(call, number):
    """Raise Ctrl-C at the so-manyth call or return within `call`; tell whether it came."""
    events = iter(range(number))

    def profile(frame, event, argument):
        if event != "c_call" and next(events, None) is None:
            raise KeyboardInterrupt

    try:
        sys.setprofile(profile)
        call()
        sys.setprofile(None)
    except KeyboardInterrupt:
        return True
    return False


NESTED = {"a": np.ones((2, 2)), "b": np.ones((2, 2), "u1")}


@pytest.mark.parametrize(
    ("make", "change"),
    [
        (lambda: RolloutBuffer(2, 3, seed=0), lambda b: b.add(NESTED, NESTED, YES, NESTED, NO, NO)),
        (lambda: PhasicBuffer(3, seed=0), lambda buffer: buffer.add(NESTED, NESTED)),
    ],
)
def test_ctrl_c_leaves_the_whole_step_or_none(make, change):
    buffer = make()
    change(buffer)
    before = buffer.state_dict()
    change(buffer)
    after, number = buffer.state_dict(), 0
    buffer.load_state_dict(before)
    while interrupted(lambda: change(buffer), number):
        assert buffer.state_dict() in (before, after)
        buffer.load_state_dict(before)
        number += 1
    assert number > 20
