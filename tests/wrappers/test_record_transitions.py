import copy

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorWrapper
from hypothesis import given
from hypothesis import strategies as st

import vecprep
from testing.paths import TENSORS
from testing.scripted_env import MODES, Simulator
from tests.replay.reference import Episode, expected_windows, sampled_windows, windows_in
from vecprep.replay import ReplayBuffer
from vecprep.wrappers import NormalizeObservation, RecordTransitions


class Diary(gym.Env):
    """Ends its episodes by a script of (length, terminated), and writes down what happened."""

    observation_space = gym.spaces.Box(0, np.inf, (1,), np.float32)
    action_space = gym.spaces.Discrete(3)

    def __init__(self, script, start=0):
        self.script, self.code, self.episodes = script, start, []

    def observe(self):
        return np.array([self.code], np.float64)  # not the space's dtype, as in many envs

    def reset(self, *, seed=None, options=None):
        self.code += 1
        self.episodes.append(Episode([self.code]))
        return self.observe(), {}

    def step(self, action):
        length, terminates = self.script[(len(self.episodes) - 1) % len(self.script)]
        ends = len(self.episodes[-1].rewards) + 1 == length
        self.code += 1
        flags = ends and terminates, ends and not terminates
        self.episodes[-1].step(int(action), self.code % 5, self.code, *flags)
        return self.observe(), float(self.code % 5), *flags, {}


def diaries(scripts, mode, kind=SyncVectorEnv, wrap=lambda env: env, **options):
    makers = [lambda i=i, s=s: wrap(Diary(s, 1000 * i)) for i, s in enumerate(scripts)]
    return kind(makers, autoreset_mode=mode, **options)


def recorded(envs, device=None):
    buffer = ReplayBuffer(envs.num_envs, 200, n_step=3, gamma=0.5, device=device, seed=0)
    return RecordTransitions(envs, buffer)


def run(envs, resets):
    """Step once for each entry, and then reset the envs that it lists."""
    for t, outside in enumerate(resets):
        _, _, terminated, truncated, _ = envs.step((np.arange(envs.num_envs) + t) % 3)
        mask = np.isin(range(envs.num_envs), outside)
        if envs.unwrapped.autoreset_mode is AutoresetMode.DISABLED:
            mask |= np.asarray(terminated | truncated)
        if mask.any():
            envs.reset(options=None if mask.all() else {"reset_mask": mask})


def written_down(envs):
    episodes = [episode for log in envs.unwrapped.get_attr("episodes") for episode in log]
    return expected_windows(episodes, n_step=3)


SCRIPT = st.lists(st.tuples(st.integers(1, 5), st.booleans()), min_size=1, max_size=3)
RESETS = st.lists(st.sampled_from([[], [], [], [], [0], [1], [0, 1]]), min_size=1, max_size=14)


@pytest.mark.parametrize("mode", MODES)
@given(st.tuples(SCRIPT, SCRIPT), RESETS, st.booleans())
def test_the_buffer_holds_what_the_envs_wrote_down(path, mode, scripts, resets, simulator):
    envs = diaries(scripts, mode, copy=False)
    envs = recorded(
        Simulator(envs, TENSORS, "final_observation") if simulator else envs, path.device
    )
    envs.reset()
    run(envs, resets)
    assert sampled_windows(envs.buffer) == written_down(envs)
    assert len(envs.buffer) == len(written_down(envs))


@pytest.mark.parametrize("mode", MODES)
def test_async_envs_with_nested_observations(mode):
    def nested(env):
        spaces = {"actor": env.observation_space, "critic": gym.spaces.Discrete(10_000)}
        return gym.wrappers.TransformObservation(
            env, lambda x: {"actor": x.astype("f"), "critic": int(x[0])}, gym.spaces.Dict(spaces)
        )

    envs = recorded(diaries([[(2, True)], [(3, False)]], mode, AsyncVectorEnv, nested))
    try:
        envs.reset()
        run(envs, [[], [], [], [0], [], [], [], []])
        batch = envs.buffer.sample(500)
        for key in ("actor", "critic"):
            plain = {**batch, "obs": batch["obs"][key], "next_obs": batch["next_obs"][key]}
            assert windows_in(plain) == written_down(envs)
    finally:
        envs.close()


def test_same_step_without_final_observations(path):
    script = [(2, True), (3, False), (1, False), (9, True)]
    envs = recorded(
        Simulator(diaries([script], AutoresetMode.SAME_STEP), TENSORS, None), path.device
    )
    envs.reset()
    run(envs, [[]] * 7)
    found = {(w.obs, w.next_obs, w.terminated, w.truncated) for w in sampled_windows(envs.buffer)}
    terminated = {(1, 2, True, False), (2, 2, True, False)}
    truncated_early = {(4, 6, False, True), (5, 6, False, True)}
    assert found == terminated | truncated_early | {(10, 11, False, False)}


def test_a_reset_to_the_same_observation_still_ends_the_window():
    def blind(env):
        return gym.wrappers.TransformObservation(env, np.zeros_like, env.observation_space)

    envs = recorded(diaries([[(9, True)]], AutoresetMode.NEXT_STEP, wrap=blind))
    envs.reset()
    run(envs, [[], [0], []])
    assert {(w.action, w.steps) for w in sampled_windows(envs.buffer)} == {(0, 2), (1, 1), (2, 1)}


def test_a_native_vector_env_inside_a_normaliser_is_stored_raw():
    inner = recorded(gym.make_vec("CartPole-v1", 4, vectorization_mode="vector_entry_point"))
    envs = NormalizeObservation(inner)
    envs.reset(seed=0)
    real = sum(envs.step(np.ones(4, int))[1].sum() for _ in range(50))
    batch = inner.buffer.sample(2000)
    assert len(inner.buffer) == real < 200
    assert np.abs(batch["obs"][:, 2]).max() < 0.21 < np.abs(batch["next_obs"][:, 2]).max()


def test_procgen_frames_from_envpool():
    from vecprep.envs import make_procgen

    envs = recorded(make_procgen("starpilot", 2))
    frames = [envs.reset()[0].copy(), envs.step(np.array([0, 1]))[0]]
    batch = envs.buffer.sample(8)
    np.testing.assert_array_equal(batch["obs"], frames[0][batch["action"]], strict=True)
    np.testing.assert_array_equal(batch["next_obs"], frames[1][batch["action"]], strict=True)
    envs.close()


@pytest.mark.parametrize("resets", [False, True])
def test_a_loaded_stack_carries_on(path, tmp_path, resets):
    envs = recorded(diaries([[(2, True)], [(5, False)]], AutoresetMode.NEXT_STEP), path.device)
    envs.reset()
    run(envs, [[]] * 2)
    vecprep.save(envs, tmp_path / "run.safetensors")
    resumed = recorded(copy.deepcopy(envs.env), path.device)
    if resets:
        resumed.reset()
    vecprep.load(resumed, tmp_path / "run.safetensors")
    run(resumed, [[]] * 5)
    assert sampled_windows(resumed.buffer) == written_down(resumed)


def test_recording_goes_on_after_a_refused_step():
    def faulty(env):
        return gym.wrappers.TransformReward(env, lambda reward: np.nan if reward == 3 else reward)

    envs = recorded(diaries([[(9, True)]], AutoresetMode.NEXT_STEP, wrap=faulty))
    envs.reset()
    envs.step([0])
    with pytest.raises(ValueError, match="reward must be finite"):
        envs.step([0])
    envs.step((0,))
    assert {(w.obs, w.next_obs) for w in sampled_windows(envs.buffer)} == {(1, 2), (3, 4)}


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("finals", [False, True])
def test_a_step_on_a_device_reads_nothing_back(mode, finals):
    class Meta(VectorWrapper):
        def reset(self, **_):
            return torch.empty(2, 1, device="meta"), {}

        def step(self, actions):
            obs = self.reset()[0]
            return obs, obs[:, 0], actions > 0, actions > 1, {"final_obs": obs} if finals else {}

    envs = recorded(Meta(diaries([[], []], mode)), "meta")
    envs.reset()
    envs.step(torch.empty(2, device="meta"))
    envs.reset(options={"reset_mask": torch.empty(2, dtype=torch.bool, device="meta")})
    assert envs.buffer.sample(3)["obs"].shape == (3, 1)


def test_bad_use():
    envs = gym.make_vec("CartPole-v1", 2)
    with pytest.raises(ValueError, match="num_envs=3, but the env has 2"):
        RecordTransitions(envs, ReplayBuffer(3, 9))
    with pytest.raises(TypeError, match="must be a ReplayBuffer"):
        RecordTransitions(envs, [])
    with pytest.raises(TypeError, match="Vectorise it"):
        RecordTransitions(gym.make("CartPole-v1"), ReplayBuffer(1, 9))
    with pytest.raises(gym.error.ResetNeeded):
        recorded(envs).step(np.zeros(2, int))


@pytest.mark.parametrize("mode", MODES)
def test_keys_leave_out_text_and_keep_the_nesting(mode):
    def with_mission(env):
        box, text = env.observation_space, gym.spaces.Text(9)
        space = gym.spaces.Dict(mission=text, robot=gym.spaces.Dict(arm=box, leg=box), eye=box)

        def observe(x):
            return {"mission": "go", "robot": {"arm": x, "leg": -x}, "eye": 0 * x}

        return gym.wrappers.TransformObservation(env, observe, space)

    bare = diaries([[(2, True)], [(3, False)]], mode, wrap=with_mission)
    with pytest.raises(TypeError, match=r"'mission/0'.*keys="):
        recorded(bare).reset()
    with pytest.raises(ValueError, match="no entry has the key 'robot/hand'"):
        RecordTransitions(bare, ReplayBuffer(2, 9), keys="robot/hand")
    buffer = ReplayBuffer(2, 99, n_step=3, gamma=0.5, seed=0)
    envs = copy.deepcopy(RecordTransitions(bare, buffer, keys=["robot/arm", "eye"]))
    assert envs.reset()[0]["mission"] == ("go", "go")
    run(envs, [[], [], [], [0], [], [], []])
    batch = envs.buffer.sample(500)
    assert {key: set(x) if key == "robot" else None for key, x in batch["obs"].items()} == {
        "eye": None,
        "robot": {"arm"},
    }
    arms = {key: batch[key]["robot"]["arm"] for key in ("obs", "next_obs")}
    assert windows_in(batch | arms) == written_down(envs)


def test_an_interrupt_that_loses_an_observation_makes_no_false_transition():
    class Interrupted(VectorWrapper):
        steps = 0

        def step(self, actions):
            result, self.steps = self.env.step(actions), self.steps + 1
            if self.steps == 2:
                raise KeyboardInterrupt
            return result

    envs = recorded(Interrupted(diaries([[(9, True)]], AutoresetMode.NEXT_STEP)))
    envs.reset()
    with pytest.raises(KeyboardInterrupt):
        run(envs, [[]] * 2)
    run(envs, [[]] * 2)
    assert {(w.obs, w.next_obs) for w in sampled_windows(envs.buffer)} == {(1, 2), (4, 5)}


@pytest.mark.parametrize("other", ["CartPole-v1", "Blackjack-v1"])
def test_a_loaded_observation_of_another_env_lasts_until_a_full_reset(other):
    saved = recorded(gym.make_vec(other, 2, "sync"))
    saved.reset(seed=0)
    envs = recorded(diaries([[(9, True)]] * 2, AutoresetMode.NEXT_STEP))
    envs.env.reset()  # beneath the wrapper, which so takes the saved observation
    vecprep.load_state_dict(envs, vecprep.state_dict(saved))
    with pytest.raises(ValueError, match=r"env gives \(2, 1\).*reset all envs"):
        envs.reset(env_ids=[0])
    envs.reset()
    run(envs, [[]] * 3)
    assert sampled_windows(envs.buffer) == written_down(envs)
