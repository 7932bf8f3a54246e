"""An env's raw steps on every implementation, against plain lists."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal, assert_equal

from testing.free_env import FreeEnv
from testing.paths import FUSED, PATHS
from tests.replay.reference import Episode, expected_windows, windows_in
from vecprep._core import core_of
from vecprep.replay import PrioritizedReplayBuffer, ReplayBuffer, RolloutBuffer
from vecprep.wrappers import RecordTransitions

ENVS, STEPS = 3, 7
KINDS = {
    "next step": ("NextStep", None),
    "disabled": ("Disabled", None),
    "no finals": ("SameStep", None),
    "all finals": ("SameStep", "all"),
    "some finals": ("SameStep", "some"),
}


@pytest.fixture(
    params=[*PATHS, *(pytest.param(path, marks=pytest.mark.slow) for path in FUSED)], ids=str
)
def any_path(request):
    with request.param.active():
        yield request.param


def observe(stacks):
    """Each stack of two codes as frames on the last axis, and its newest code in other dtypes."""
    stacks = np.array(stacks)
    pixels = np.stack([stacks, stacks + 100, stacks], 1).astype(np.uint8)
    return {"pixels": pixels, "more": (stacks[:, 1].astype(np.float16), stacks[:, 1:] % 2 == 0)}


class Script(FreeEnv):
    """Plays random episodes into memory that it reuses, and lists what a buffer should hold."""

    def __init__(self, path, mode, finals):
        super().__init__(np.zeros((ENVS, 1)))
        self.metadata, self.path, self.finals = {"autoreset_mode": mode}, path, finals
        self.single_action_space = gym.spaces.Tuple([self.single_action_space] * 2)
        self.random, self.codes = np.random.default_rng(3), iter(range(1, 150))
        self.episodes, self.rows, self.waits = [[] for _ in range(ENVS)], [], [False] * ENVS
        self.stacks = [self.start(env) for env in range(ENVS)]
        self.shown = path.put(observe(self.stacks))

    def start(self, env):
        self.episodes[env].append(Episode([(next(self.codes), next(self.codes))]))
        return self.episodes[env][-1].observations[0]

    def reset(self, *, seed=None, options=None):
        return self.shown, {}

    def advance(self, env, action, terminated, truncated, has_final):
        """Return the final stack, and the row of a rollout or None."""
        obs, episode, mode = (
            self.stacks[env],
            self.episodes[env][-1],
            self.metadata["autoreset_mode"],
        )
        self.stacks[env] = final = next_obs = (obs[1], next(self.codes))
        if self.waits[env]:
            if mode == "NextStep":
                self.stacks[env], self.waits[env] = self.start(env), False
            return final, None
        self.waits[env] = (terminated or truncated) and mode != "SameStep"
        if (terminated or truncated) and mode == "SameStep":
            self.stacks[env] = self.start(env)
            if not (has_final or terminated):
                episode.truncated = True
                return final, None
            next_obs = final if has_final else None
        episode.step(action, obs[1], next_obs or (obs[1], obs[1]), terminated, truncated)
        return final, (obs, action, next_obs or obs, terminated, truncated)

    def step(self, actions):
        terminated, truncated = (self.random.random((2, ENVS)) < 0.2) & ~np.array(self.waits)
        has_final = self.random.random(ENVS) < {None: 0, "some": 0.5, "all": 1}[self.finals]
        reward = np.float64(self.stacks)[:, 1]
        given = zip(actions[0].tolist(), terminated, truncated, has_final, strict=True)
        finals, rows = zip(*(self.advance(env, *own) for env, own in enumerate(given)), strict=True)
        self.rows.append(rows)
        new = self.path.put(observe(self.stacks))
        for old, leaf in zip(*([x["pixels"], *x["more"]] for x in (self.shown, new)), strict=True):
            old[...] = leaf
        actions[0][...] = -1
        info = {"final_obs": self.path.put(observe(finals))} if self.finals else {}
        info |= {"_final_obs": self.path.put(has_final)} if self.finals == "some" else {}
        return self.shown, *self.path.put((reward, terminated.astype("i4"), truncated)), info


def play(path, kind, buffer, *, checked=False):
    envs = RecordTransitions(env := Script(path, *KINDS[kind]), buffer)
    envs.reset()
    for t in range(STEPS):
        envs.step(path.put((np.arange(ENVS) + 10 * t, np.ones((ENVS, 2), np.float32))))
        if checked:
            core = core_of(buffer)
            (core.slots if isinstance(buffer, RolloutBuffer) else core.rings).add_steps.__init__()
    return env


def stacks_in(obs):
    """Return the codes of each observation, and require that its other leaves fit."""
    stacks = obs["pixels"].reshape(-1, 3, 2)[:, 0]
    assert_array_equal(obs["pixels"].reshape(-1, 3, 2), observe(stacks)["pixels"])
    assert_array_equal(obs["more"][0].ravel(), stacks[:, 1])
    assert_array_equal(obs["more"][1].ravel(), stacks[:, 1] % 2 == 0)
    return [tuple(stack) for stack in stacks.tolist()]


def replay_buffer(path, kind=ReplayBuffer):
    stacks = {"frame_stack": {"pixels": 2}, "stack_axis": -1}
    return kind(ENVS, 6, n_step=3, gamma=0.5, device=path.device, seed=0, **stacks)


@pytest.mark.parametrize("kind", KINDS)
def test_replay(any_path, kind):
    buffer = replay_buffer(
        any_path, PrioritizedReplayBuffer if kind == "no finals" else ReplayBuffer
    )
    env, expected = play(any_path, kind, buffer), set()
    for episodes in env.episodes:
        begun = [episode for episode in episodes if episode.rewards]
        expected |= expected_windows(begun, 3, 0.5, capacity=6, depth=2)
    batch = any_path.get(buffer.sample(128))
    codes = {key: np.dot(stacks_in(batch[key]), [1000, 1]) for key in ("obs", "next_obs")}
    assert len(buffer) == len(expected)
    assert windows_in(batch | codes | {"action": batch["action"][0]}) == {
        w._replace(obs=np.dot(w.obs, [1000, 1]), next_obs=np.dot(w.next_obs, [1000, 1]))
        for w in expected
    }


@pytest.mark.parametrize("kind", KINDS)
def test_a_rollout(any_path, kind):
    rollout = RolloutBuffer(ENVS, STEPS, device=any_path.device, seed=0)
    expected = [row for rows in play(any_path, kind, rollout).rows for row in rows]
    names = "obs", "action", "next_obs", "terminated", "truncated", "reward", "mask"
    views = any_path.get(tuple(getattr(rollout, name) for name in names))
    obs, (action, _), next_obs, terminated, truncated, reward, mask = views
    columns = stacks_in(obs), action.flat, stacks_in(next_obs), terminated.flat, truncated.flat
    found = zip(zip(*columns, strict=True), mask.flat, strict=True)
    assert [row if is_real else None for row, is_real in found] == expected
    assert_array_equal(reward, obs["more"][0])

    rollout.finish(lambda obs: obs["pixels"][:, 0, 1] * 1.0)
    extras = {"own": any_path.put(action), "strided": any_path.put(action.T.copy()).T}
    batches, seen = any_path.get(tuple(rollout.minibatches(2, extras=extras))), []
    for batch in batches:
        assert_array_equal([batch["own"], batch["strided"]], [batch["action"][0]] * 2)
        assert_array_equal(batch["value"], batch["obs"]["more"][0])
        seen += zip(stacks_in(batch["obs"]), batch["own"].tolist(), strict=True)
    assert sorted(seen) == sorted(row[:2] for row in expected if row)


@pytest.mark.parametrize("is_rollout", [False, True])
def test_bound_steps_equal_checked_ones_and_a_subclasss_add(any_path, is_rollout):
    base, kept = RolloutBuffer if is_rollout else ReplayBuffer, []

    class Keeping(base):
        def add(self, obs, *step, **options):
            kept.append(obs)
            super().add(obs, *step, **options)

    states = []
    for kind, checked in ((base, False), (base, True), (Keeping, False)):
        buffer = kind(ENVS, STEPS, device=any_path.device, seed=0)
        env = play(any_path, "some finals", buffer, checked=checked)
        states.append(buffer.state_dict())
    assert states[0] == states[1] == states[2]
    for obs, rows in zip(kept, env.rows, strict=True):
        pairs = zip(stacks_in(any_path.get(obs)), rows, strict=True)
        assert all(row is None or stack == row[0] for stack, row in pairs)


@pytest.mark.parametrize("kind", [ReplayBuffer, RolloutBuffer])
def test_a_bound_step_meets_other_memory(any_path, kind):
    """Strides, alignment, dtypes and sides change from step to step, and nothing else does."""
    odd, plain = (kind(2, 9, device=device, seed=0) for device in (any_path.device, None))
    obs, no = np.arange(48, dtype=np.float32).reshape(6, 2, 4), np.zeros(2, bool)
    ways = [
        any_path.put,
        lambda x: any_path.put(np.stack([x, x], -1))[..., 0],
        lambda x: any_path.put(np.append(x.flat[0], x))[1:].reshape(x.shape),
        np.array,
        torch.tensor,
    ]
    for t, put in enumerate(ways):
        action = obs[t].astype(np.float64 if t % 2 else np.float32)
        step = obs[t], action, action[:, 0], obs[t + 1], no, no
        odd.add(*map(put, step)), plain.add(*step)
        for wrong in (obs[t][:, :3], obs[t][:1], obs[t].astype("i4"), {"a": obs[t]}):
            with pytest.raises((ValueError, TypeError), match="next_obs must have"):
                odd.add(*any_path.put((*step[:3], wrong, no, no)))
    assert_equal(odd.state_dict(), plain.state_dict())
