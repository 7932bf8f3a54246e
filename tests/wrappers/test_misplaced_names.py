import gymnasium as gym
import numpy as np
import pytest

from testing.free_env import FreeEnv
from vecprep.augment import Flip
from vecprep.replay import ReplayBuffer
from vecprep.wrappers import (
    AugmentObservation,
    NormalizeObservation,
    NormalizeReward,
    RecordTransitions,
)


def recording(envs):
    return RecordTransitions(envs, ReplayBuffer(2, 4))


@pytest.mark.parametrize(
    ("wrap", "name", "advice"),
    [
        (NormalizeObservation, "training", "update_running_mean"),
        (NormalizeObservation, "return_rms", "NormalizeReward"),
        (NormalizeReward, "obs_rms", "NormalizeObservation"),
        (recording, "update_running_mean", "normalising wrapper"),
    ],
)
def test_an_assignment_that_would_change_nothing_is_refused(wrap, name, advice):
    envs = wrap(gym.make_vec("CartPole-v1", 2))
    with pytest.raises(AttributeError, match=f"has no {name}: .*{advice}"):
        setattr(envs, name, False)
    assert not hasattr(envs, name)


@pytest.mark.filterwarnings("ignore:RecordTransitions is outside")
@pytest.mark.parametrize("name", ["gamma", "clip", "channel_axis"])
def test_an_inner_wrappers_setting_cannot_be_assigned_on_an_outer_one(name):
    envs = recording(NormalizeReward(NormalizeObservation(gym.make_vec("CartPole-v1", 2))))
    with pytest.raises(AttributeError, match=f"{name} belongs to Normalize"):
        setattr(envs, name, 0.5)
    envs.note = "mine"
    assert envs.note == "mine"


def test_a_setting_that_a_wrapper_refuses_is_still_read_from_the_simulator():
    bare = FreeEnv(np.zeros((2, 8, 8, 3), np.uint8))
    bare.seed = "the simulator's"
    assert AugmentObservation(bare, Flip()).seed == "the simulator's"
