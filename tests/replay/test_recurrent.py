"""What a rollout gives a recurrent policy, several agents and several streams of reward."""

import copy
import tracemalloc
from unittest import mock

import gymnasium as gym
import numpy as np
import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)
from numpy.testing import assert_allclose, assert_array_equal

from testing.teams import MODES, Teams, play
from vecprep.replay import PrioritizedReplayBuffer, ReplayBuffer, RolloutBuffer, mix
from vecprep.replay._storage import steps as storage
from vecprep.wrappers import RecordTransitions, TransformAction

NO, YES = np.zeros(1, bool), np.ones(1, bool)
TABLE = {  # obs, mask and first
    "SameStep": ([0, 1, 100, 101, 200], [1, 1, 1, 1, 1], [1, 0, 1, 0, 1]),
    "NextStep": ([0, 1, 2, 100, 101], [1, 1, 0, 1, 1], [1, 0, 0, 1, 0]),
}
TABLE["Disabled"] = TABLE["SameStep"]


class TwoSteps(gym.Env):
    """Shows 0, 1 and 2, where it is truncated; then 100, 101 and 102."""

    observation_space, action_space = gym.spaces.Box(0, 1e4, ()), gym.spaces.Discrete(2)
    shown = -100

    def reset(self, *, seed=None, options=None):
        self.shown += 100 - self.shown % 100
        return np.array(self.shown, "f"), {"other": 0}

    def step(self, action):
        self.shown += 1
        info = {"cost": self.shown / 2, "deep": {"is_success": self.shown % 100 == 2}}
        return np.array(self.shown, "f"), 1.0, False, self.shown % 100 == 2, info


def two_steps(buffer, mode, **options):
    env = gym.vector.SyncVectorEnv([TwoSteps], autoreset_mode=mode)
    envs = RecordTransitions(env, buffer, **options)
    envs.reset()
    return envs


def act(envs, steps):
    """Take steps, and list the flags that the acting loop saw."""
    firsts = []
    for _ in range(steps):
        firsts.append(envs.first)
        if envs.step(np.zeros(1, int))[3][0] and envs.autoreset_mode.value == "Disabled":
            envs.reset(options={"reset_mask": YES})
    return [first.item() for first in firsts]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("parts", [(5,), (2, 1, 2)])
def test_first_in_every_mode_and_across_clear(any_path, mode, parts):
    envs, seen, found = (
        two_steps(rollout := RolloutBuffer(1, 5, device=any_path.device), mode),
        [],
        [],
    )
    for steps in parts:
        rollout.clear()
        seen += act(envs, steps)
        found.append(np.stack(any_path.get((rollout.obs, rollout.mask, rollout.first))))
    assert_array_equal(np.concatenate(found, 1)[..., 0], TABLE[mode])
    assert seen == TABLE[mode][2]


@pytest.mark.parametrize("mode", MODES[:2])
@pytest.mark.parametrize("cut", range(5))
def test_first_follows_from_steps_that_are_added_by_hand(path, mode, cut):
    rollout, found = RolloutBuffer(1, 5, device=path.device), []
    for t, (obs, mask, _) in enumerate(zip(*TABLE[mode], strict=True)):
        if t == cut > 0:
            found += rollout.first.tolist()
            rollout.clear()
            rollout = copy.copy(rollout)
        step = [obs], NO, [1.0], [obs + 1 if mask else 100], [obs % 100 == 1], NO
        rollout.add(*path.put(step), mask=[mask])
    assert_array_equal(np.ravel(found + rollout.first.tolist()), TABLE[mode][2])


@pytest.mark.parametrize("mode", MODES)
def test_the_values_of_the_following_rows_serve_where_they_are_this_episodes(any_path, mode):
    act(two_steps(rollout := RolloutBuffer(1, 5, device=any_path.device), mode), 5)
    last = any_path.put([102.0 if mode == "NextStep" else 201.0])
    rollout.finish(values=rollout.obs, next_values=last, gamma=0.5, lambda_=1)
    expected = [2, 2, 0, 27, 52] if mode == "NextStep" else [1.5, 0, 51.5, 0, 101.5]
    assert rollout.returns[:, 0].tolist() == expected
    assert rollout.mask[:, 0].tolist() == [x > 0 for x in expected]
    rollout.finish(values=rollout.obs, next_values=rollout.next_obs, gamma=0.5, lambda_=1)
    assert rollout.mask[:, 0].tolist() == TABLE[mode][1]
    assert rollout.returns[:2, 0].tolist() == [2, 2]


def test_the_worked_case_of_two_agents(any_path):
    rollout, no = RolloutBuffer(1, 2, device=any_path.device), np.zeros((1, 2), bool)
    rollout.add(*any_path.put(([0], NO, [[1.0, 1]], [1], [[True, False]], no)))
    last = any_path.put(([1], NO, [[np.nan, 1]], [2], [[False, True]], no))
    rollout.add(*last, mask=any_path.put([[False, True]]))
    rollout.finish(lambda obs: np.full((len(obs), 2), 10), gamma=0.5, lambda_=1)
    assert rollout.advantages.tolist() == [[[-9, -8.5]], [[0, -9]]]
    batch = next(rollout.minibatches(1))
    assert batch["mask"][batch["obs"].argsort()].tolist() == [[True, True], [False, True]]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("length", [None, 3])
def test_a_gru_replays_what_it_gave_when_acting(path, mode, length):
    rollout = RolloutBuffer(3, 8, device=path.device, seed=0)
    envs = RecordTransitions(Teams(path, mode, "env", 1), rollout)
    cell, state = torch.nn.GRUCell(1, 4).requires_grad_(False), torch.zeros(3, 4)

    def remember(obs, first, state):
        obs, first = (torch.as_tensor(x).cpu() for x in (obs, first))
        return cell(obs.sin(), torch.as_tensor(state).cpu() * ~first[:, None])

    envs.reset()
    for _ in range(2):
        rollout.clear()
        states = [state]
        while not rollout.full:
            states.append(state := remember(envs.unwrapped.show(envs.obs), envs.first, state))
            play(envs, 1)
        rollout.finish(lambda obs: obs)
        extras = {"before": torch.stack(states[:-1]), "after": torch.stack(states[1:])}
        for batch in map(path.get, rollout.sequences(2, length=length, extras=extras)):
            replayed = batch["before"][0]
            for t, mask in enumerate(batch["mask"]):
                replayed = remember(batch["obs"][t], batch["first"][t], replayed)
                assert_allclose(replayed[mask], batch["after"][t][mask], atol=1e-6)


class Rollouts(RuleBasedStateMachine):
    """A recorded rollout, against the env's own log."""

    path = None

    @initialize(
        mode=st.sampled_from(MODES), flags=st.sampled_from(["once", "held", "env"]),
        finals=st.booleans(), seed=st.integers(0, 99),
    )  # fmt: skip
    def begin(self, mode, flags, finals, seed):
        self.has_agents, self.drops = flags != "env", mode == "SameStep" and not finals
        env = Teams(self.path, mode, flags, 1 + self.has_agents, finals=finals, seed=seed)
        self.envs = RecordTransitions(env, self.new(), info_keys="cost")
        self.envs.reset()
        self.steps(2)

    def new(self):
        return RolloutBuffer(3, 7, device=self.path.device, seed=0)

    def logged(self, name):
        return np.array([[getattr(step, name) for step in row] for row in self.envs.log])

    def mask(self):
        alive = self.logged("alive")
        is_cut = self.logged("ended") & (alive & ~self.logged("terminated")).any(2)
        return alive & ~(is_cut & self.drops)[..., None]

    @rule(count=st.integers(1, 4))
    def steps(self, count):
        for _ in range(count):
            if self.envs.buffer.full:
                self.envs.buffer.clear()
                self.envs.log.clear()
            self.envs.step(self.path.put(np.zeros(3, int)))

    @rule(mask=st.tuples(*[st.booleans()] * 3).filter(any))
    def reset(self, mask):
        self.envs.reset(options={"reset_mask": np.array(mask)})

    @rule(by_state=st.booleans())
    def resume(self, by_state):
        old, self.envs = self.envs, copy.deepcopy(self.envs)
        if by_state:
            self.envs = RecordTransitions(old.env, self.new(), info_keys="cost")
            self.envs.load_state_dict(old.state_dict())

    @invariant()
    def holds_the_log(self):
        rollout, get, mask = self.envs.buffer, self.path.get, self.mask()
        assert get(self.envs.first).tolist() == self.envs.env.first
        assert_array_equal(get(rollout.first), self.logged("first"))
        assert_array_equal(get(rollout.obs)[..., 0], self.logged("obs"))
        real = mask.any(2)
        known = real & ~(self.logged("ended") & self.drops)
        assert_array_equal(get(rollout.next_obs)[known, 0], self.logged("next_obs")[known])
        assert_array_equal(get(rollout.info)["cost"][real], -self.logged("obs")[real])
        assert_array_equal(get(rollout.reward)[mask], self.logged("reward")[mask])
        terminated = get(rollout.terminated).reshape(mask.shape)
        assert_array_equal(terminated[mask], self.logged("terminated")[mask])

    def expected(self, rewards, gamma, episodic, only_last):
        """Return the mask and the advantages, if an observation is its own value."""
        mask, advantages = self.mask(), np.zeros(rewards.shape)
        obs, next_obs, first = (self.logged(name) for name in ("obs", "next_obs", "first"))
        terminated, truncated = self.logged("terminated"), self.logged("truncated")
        next_obs = np.where(self.logged("ended") & self.drops, obs, next_obs)
        restarts = np.concatenate([first[1:], [self.envs.env.first]])
        if only_last and episodic:
            mask &= ~(restarts & (mask & ~terminated).any(2))[..., None]
        for env, agent, stream in np.ndindex(rewards.shape[1:]):
            times = np.flatnonzero(mask[:, env, agent]).tolist()
            for t, after in reversed(list(zip(times, [*times[1:], None], strict=False))):
                at, next_value, later = (t, env, agent), next_obs[t, env], 0
                goes_on = t + 1 < len(obs) and mask[t + 1, env].any() and not restarts[t, env]
                if not episodic and only_last and not goes_on:
                    next_value = self.envs.obs[env]
                ends = terminated[at] or truncated[at] or not goes_on
                if after and not (episodic and ends):
                    next_value, later = obs[after, env], advantages[after, env, agent, stream]
                next_value *= not (episodic and terminated[at])
                total = rewards[*at, stream] + gamma[stream] * (next_value + 0.5 * later)
                advantages[*at, stream] = total - obs[t, env]
        return mask, advantages

    @precondition(lambda self: self.envs.log)
    @rule(
        source=st.sampled_from(["critic", "all", "last"]), episodic=st.booleans(),
        length=st.sampled_from([None, 1, 2, 3]),
    )  # fmt: skip
    def finish(self, source, episodic, length):
        rollout, get, gamma = self.envs.buffer, self.path.get, np.array([0.5, 0.25])
        rewards = self.logged("reward")[..., None] * [1, -2]

        def critic(obs):
            return np.array(obs.tolist())[..., None] * np.ones(rewards.shape[2:])

        following = self.envs.env.show(self.envs.obs) if source == "last" else rollout.next_obs
        given = {"values": critic(rollout.obs), "next_values": critic(following)}
        given = {"critic": critic} if source == "critic" else self.path.put(given)
        rollout.finish(**given, rewards=rewards, gamma=gamma, lambda_=0.5, episodic=episodic)
        mask, advantages = self.expected(rewards, gamma, episodic, source == "last")
        for twin in rollout, copy.copy(rollout):
            assert_array_equal(get(twin.mask).reshape(mask.shape), mask)
            assert_allclose(get(twin.advantages), advantages, atol=1e-4)
            assert_array_equal(get(twin.values), critic(twin.obs) * mask[..., None])

        obs, dealt = self.logged("obs"), []
        for batch in map(get, twin.sequences(2, length=length)):
            assert len(batch["obs"]) == (length or len(obs))
            for column in range(batch["obs"].shape[1]):
                own = {name: x[:, column] for name, x in batch.items() if name != "info"}
                own_mask = own["mask"].reshape(len(own["obs"]), -1)
                real = np.flatnonzero(own_mask.any(1))
                ((t, env),) = np.argwhere((obs == own["obs"][real[0], 0]) & mask.any(2))
                at = slice(t - real[0], t - real[0] + len(own_mask)), env
                count = len(obs[at])
                assert_array_equal(own["obs"][:count, 0], obs[at])
                assert_array_equal(own["first"][:count], self.logged("first")[at])
                assert_array_equal(own_mask[:count], mask[at])
                assert_allclose(own["advantage"][:count], advantages[at], atol=1e-4)
                assert not any(own[name][count:].any() for name in ("mask", "first", "return"))
                assert_array_equal(batch["info"]["cost"][real, column], -own["obs"][real, 0])
                dealt += own["obs"][real, 0].tolist()
        assert sorted(dealt) == sorted(obs[mask.any(2)])


def test_all_options_together_against_a_list(any_path):
    examples = 2 if any_path.name == "fused" else 25
    with (
        mock.patch.object(Rollouts, "path", any_path),
        mock.patch.object(storage, "_RECENT_BYTES", 36),
    ):
        run_state_machine_as_test(
            Rollouts, settings=settings(max_examples=examples, stateful_step_count=8)
        )


@pytest.mark.parametrize("device", [None, "cpu"])
def test_the_host_holds_each_observation_once(device):
    frames = np.random.default_rng(0).integers(256, size=(66, 2, 1 << 16), dtype=np.uint8)
    rollout, no = RolloutBuffer(2, 64, device=device), np.zeros(2, bool)
    next_obs = frames[1:-1].copy()
    next_obs[20, 1] = frames[-1, 0]  # a final observation
    RolloutBuffer(2, 1, device=device).add(frames[0], no, no, frames[1], no, no)  # compiles
    tracemalloc.start()
    try:
        for t in range(64):
            rollout.add(frames[t], no, no, next_obs[t], no, no)
        assert tracemalloc.get_traced_memory()[1] < 1.1 * next_obs.nbytes
    finally:
        tracemalloc.stop()
    rollout.next_obs[...] = 0
    for twin in rollout, copy.copy(rollout):
        assert np.array_equal(twin.next_obs, next_obs)
        assert np.argwhere(np.array(twin.first.tolist())).tolist() == [[0, 0], [0, 1], [21, 1]]


@pytest.mark.parametrize("mode", MODES)
def test_info_comes_back_from_every_buffer(any_path, mode):
    kinds = (ReplayBuffer, PrioritizedReplayBuffer, RolloutBuffer)
    for buffer in (kind(1, 9, device=any_path.device, seed=0) for kind in kinds):
        envs = two_steps(buffer, mode, info_keys=["cost", "deep"])
        assert act(envs, 5) == TABLE[mode][2]
        if isinstance(buffer, RolloutBuffer):
            buffer.finish(lambda obs: obs)
            batches = [next(buffer.minibatches(1))]
        else:
            batches = [buffer.sample(16), buffer.sample_sequences(16, 1)]
        for batch in any_path.get(
            (*batches, *([mix([buffer], [1], 4)] if type(buffer) is kinds[0] else []))
        ):
            assert batch["action"].shape == batch["obs"].shape
            assert_array_equal(batch["info"]["cost"], (batch["obs"] + 1) / 2)
            assert list(batch["info"]["deep"]) == ["is_success"]
            assert_array_equal(batch["info"]["deep"]["is_success"], batch["obs"] % 100 == 1)


@pytest.mark.parametrize("kind", [ReplayBuffer, RolloutBuffer])
def test_an_absent_info_key_is_named_and_nothing_is_stored(path, kind):
    envs = two_steps(buffer := kind(1, 9, device=path.device), "NextStep", info_keys="costs")
    before = buffer.state_dict()
    with pytest.raises(ValueError, match=r"info has no 'costs', only 'cost'.*correct info_keys"):
        act(envs, 1)
    assert buffer.state_dict() == before


def test_replay_refuses_flags_for_each_agent(path):
    envs = RecordTransitions(Teams(path, "NextStep"), ReplayBuffer(3, 9, device=path.device))
    envs.reset()
    with pytest.raises(ValueError, match="not for each agent: record in a RolloutBuffer"):
        play(envs, 1)
    assert len(envs.buffer) == 0


def test_a_state_rides_with_the_action_and_not_to_the_env():
    envs = TransformAction(two_steps(buffer := ReplayBuffer(1, 9), "NextStep"), lambda x: x["move"])
    envs.step({"move": np.zeros(1, int), "state": np.ones((1, 4))})
    assert buffer.sample(2)["action"]["state"].shape == (2, 4)


def test_bad_input_says_what_to_do_and_changes_nothing(path):
    act(two_steps(rollout := RolloutBuffer(1, 6, device=path.device), "NextStep"), 5)
    values, finish, sequences = np.zeros((5, 1)), rollout.finish, rollout.sequences
    finish(values=values, next_values=values)
    before, given = rollout.state_dict(), {"values": values, "next_values": values}
    obs = np.zeros(1, "f")
    for message, call in {
        "either a critic, or both": lambda: finish(lambda obs: obs, **given),
        "or both values= and next_values=": lambda: finish(values=values),
        "pass finish either": finish,
        r"values must.*\(5, 1\), but you gave \(6, 1\)": lambda: finish(
            **given | {"values": np.zeros((6, 1))}
        ),
        "so add .squeeze": lambda: finish(**given | {"values": values[..., None]}),
        r"next_values must.*\(5, 1\) or \(1,\)": lambda: finish(
            **given | {"next_values": values[:, 0]}
        ),
        r"rewards must have shape \(5, 1, ...\)": lambda: finish(**given, rewards=values.T),
        "rewards must be finite": lambda: finish(**given, rewards=values + np.nan),
        "gamma must broadcast": lambda: finish(**given, gamma=np.ones(5)),
        "episodic must be True or False": lambda: finish(**given, episodic=None),
        "at most the rollout's 6 steps": lambda: sequences(1, length=7),
        "length must be at least 1": lambda: sequences(1, length=0),
        "3 sequences of 2 steps cannot fill 4": lambda: sequences(4, length=2),
        "cannot use the name 'first'": lambda: sequences(1, extras={"first": values}),
        r"mask must have shape \(1,\)": lambda: rollout.add(
            obs, NO, NO, obs, NO, NO, mask=[[1, 1]]
        ),
    }.items():
        with pytest.raises((ValueError, TypeError), match=message):
            call()
    assert rollout.state_dict() == before
