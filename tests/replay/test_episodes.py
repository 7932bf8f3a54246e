"""`DemoBuffer.from_episodes`."""

import pickle

import numpy as np
import pytest

from tests.replay.reference import Episode, expected_windows, sampled_windows
from vecprep.replay import DemoBuffer

LISTED = [
    Episode([0, 1, 2, 3], [5, 6, 7], [1, 2, 4], terminated=True),
    Episode([10]),
    Episode([20, 21], [8], [-1], truncated=True),
    Episode([30, 31, 32], [9, 4], [0, 3], truncated=True),
]


def as_dict(episode):
    steps = len(episode.rewards)
    flags = (np.arange(steps) == steps - 1) & episode.terminated
    obs, action = np.float32(episode.observations), np.int64(episode.actions)
    return {"obs": obs, "action": action, "reward": episode.rewards, "terminated": flags}


def test_episodes_give_the_windows_of_plain_lists(path):
    given = (path.put(as_dict(episode)) for episode in LISTED)
    demos = DemoBuffer.from_episodes(given, n_step=2, gamma=0.5, device=path.device, seed=0)
    assert (len(demos), demos.num_episodes) == (6, 3)
    assert sampled_windows(demos) == expected_windows(LISTED, 2)
    twin = pickle.loads(pickle.dumps(demos))
    twin.load_state_dict(demos.state_dict())
    np.testing.assert_equal(path.get(twin.sample(9)), path.get(demos.sample(9)))


def test_nesting_is_kept_floats_widen_and_the_data_are_copied():
    def episode(dtype, start):
        obs = {"arm": np.arange(3, dtype=dtype) + start, "eyes": (np.ones((3, 2, 2), np.uint8),)}
        return {"obs": obs, "action": {"a": [1, 2]}, "reward": [[1], [2]], "terminated": True}

    episodes = [episode(np.float32, 0), episode(np.float64, 0.1)]
    demos = DemoBuffer.from_episodes(episodes, seed=0)
    episodes[0]["obs"]["arm"][:] = 99
    batch = demos.sample(99)
    assert set(batch["next_obs"]["arm"].tolist()) == {1, 2, 1.1, 2.1}
    assert batch["obs"]["eyes"][0].shape == (99, 2, 2)
    assert (batch["terminated"] == (batch["action"]["a"] == 2)).all()
    assert (batch["reward"] == batch["action"]["a"]).all()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"obs": np.zeros(3, "f4")}, r"episode 1: obs has shape \(3,\), and needs 4 rows.*final"),
        ({"action": [1, 2, 3, 4]}, "episode 1: action .* needs 3 rows"),
        ({"terminated": [0, 1]}, "episode 1: terminated .* needs 3 rows"),
        ({"terminated": [0, 1, 1]}, "episode 1 is terminated before its last step: split"),
        ({"truncated": [1, 0, 0]}, "episode 1 is truncated before"),
        ({"reward": [0, np.nan, 0]}, "reward of step 1 must be finite"),
        ({"reward": np.zeros((3, 2))}, "one number a step"),
        ({"reward": 1.0}, "one number a step"),
        ({"obs": np.zeros((4, 2), "f4")}, r"episode 1: obs has shape \(2,\), not \(\)"),
        ({"action": [0.5] * 3}, "has dtype float64, not int64"),
        ({"action": ["a"] * 3}, "must hold real numbers"),
    ],
)
def test_a_bad_episode_is_named(change, message):
    good = as_dict(LISTED[0])
    with pytest.raises((TypeError, ValueError), match=message):
        DemoBuffer.from_episodes([good, good | change])


@pytest.mark.parametrize(
    ("episodes", "message"),
    [
        ([], "from 1 to"),
        ([as_dict(LISTED[1])], "from 1 to"),
        (as_dict(LISTED[0]), "a list of dicts"),
        ([(1, 2)], "episode 0 must be a dict"),
        ([{"obs": [0, 1], "actions": [0], "reward": [0]}], "needs 'action', 'terminated' too"),
    ],
)
def test_what_is_no_list_of_episodes_is_refused(episodes, message):
    with pytest.raises((TypeError, ValueError), match=message):
        DemoBuffer.from_episodes(episodes)
