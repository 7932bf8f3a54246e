"""Flags for each agent, through the wrappers that follow episodes."""

import copy

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_equal

import vecprep
from testing.teams import MODES, Teams, play
from vecprep import wrappers
from vecprep._arrays.tree import map_leaves
from vecprep.augment import Crop


def stack(env):
    envs = wrappers.AugmentObservation(env, Crop(1, seed=0), redraw="episode")
    envs = wrappers.FrameStack(wrappers.DtypeObservation(envs, np.float32), 2)
    return wrappers.TransformReward(wrappers.NormalizeObservation(envs), lambda x: x - 1)


def as_arrays(results):
    return map_leaves(lambda _, leaf: np.array(leaf.tolist()), tuple(results))


@pytest.mark.parametrize("mode", MODES)
def test_an_env_ends_when_all_its_agents_have(path, mode):
    found = []
    for flags in ("env", "once", "held"):
        envs = stack(Teams(path, mode, flags, images=True))
        envs.reset()
        found.append(as_arrays((*result[:2], result[-1]) for result in play(envs, 7)))
    assert any(step.ended and not step.alive.all() for row in envs.unwrapped.log for step in row)
    for own in found[1:]:
        assert_equal(own, found[0])


@pytest.mark.parametrize("flags", ["once", "held"])
@pytest.mark.parametrize("mode", MODES)
def test_an_agent_that_has_ended_adds_to_no_return(path, mode, flags):
    scaled = wrappers.NormalizeReward(env := Teams(path, mode, flags), gamma=0.5)
    envs = wrappers.RecordEpisodeStatistics(scaled)
    envs.reset()
    play(envs, 12)
    (running, totals), discounted, returns = np.zeros((2, 3, 2)), [], []
    for row in env.log:
        for i, step in enumerate(row):
            running[i] = running[i] * 0.5 * (not step.first) + step.reward
            totals[i] = totals[i] * (not step.first) + step.reward * step.alive
            discounted.append(np.where(step.alive, running[i], np.nan))
            returns += [totals[i].tolist()] * int(step.ended)
    assert np.array(envs.return_queue).tolist() == returns
    assert_allclose(scaled.return_rms.var, np.nanvar(discounted, 0))


@pytest.mark.parametrize("mode", MODES)
def test_copies_and_loads_know_which_agents_have_ended(path, mode):
    def build(env):
        envs = wrappers.AugmentObservation(env, Crop(1, seed=0), redraw="episode")
        envs = wrappers.TransformReward(wrappers.FrameStack(envs, 2), abs)
        return wrappers.RecordEpisodeStatistics(wrappers.NormalizeReward(envs))

    envs = build(env := Teams(path, mode, images=True))
    envs.reset()
    play(envs, 2)
    assert (env.ends.any(1).sum(1) == 1).any()
    vecprep.load_state_dict(loaded := build(copy.deepcopy(env)), vecprep.state_dict(envs))
    twins = copy.deepcopy(envs), loaded, envs
    found = [(as_arrays(x[0] for x in play(twin, 6)), list(twin.length_queue)) for twin in twins]
    assert_equal(found[:2], found[2:] * 2)
    assert_allclose([twin.env.return_rms.var for twin in twins], [envs.env.return_rms.var] * 3)


def test_flags_that_fit_no_agents_are_refused(path):
    class Odd(Teams):
        def step(self, actions):
            obs, rewards, *rest = super().step(actions)
            return obs, rewards[:, :2], *rest

    envs = wrappers.NormalizeReward(Odd(path, "NextStep", agents=3))
    envs.reset()
    with pytest.raises(ValueError, match=r"shape of the flags, \(3, 3\); got \(3, 2\)"):
        play(envs, 1)
