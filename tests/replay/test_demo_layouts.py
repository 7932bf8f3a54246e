"""Files as their writers really lay them out, against plain lists of episodes."""

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.replay.reference import expected_windows, sampled_windows
from tests.replay.test_demos import (
    SCRIPTS,
    entries_of,
    make_episodes,
    without_final_observations,
    write,
)
from vecprep.replay import DemoBuffer
from vecprep.replay.demos import _loader

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def steps(count):
    return np.arange(count, dtype=np.float32)[:, None]


def under(group, entries):
    return {f"{group}/{key}": value for key, value in entries.items()}


def rows(demos, *names):
    return {tuple(getattr(window, name) for name in names) for window in sampled_windows(demos)}


@given(SCRIPTS, st.booleans())
def test_d3rlpy_ends_episodes_at_episode_terminals(tmp_path, script, flags_two_rows):
    episodes = make_episodes([(3, False), *script, (2, True)])
    entries = entries_of("d4rl", episodes)
    terminals = entries["terminals"].ravel()
    entries["episode_terminals"] = terminals + entries.pop("timeouts")
    if flags_two_rows:
        terminals = terminals + np.roll(terminals, -1) * (1 - entries["episode_terminals"])
    entries |= {"terminals": terminals, "discrete_action": False, "version": "1.0"}
    demos = DemoBuffer(write(tmp_path / "d.h5", entries), n_step=3, gamma=0.5)
    without_final_observations(episodes)
    assert sampled_windows(demos) == expected_windows(episodes, 3)


@given(st.lists(st.integers(1, 4) | st.none(), max_size=5))
def test_max_episode_steps_counts_from_each_end(tmp_path, lengths):
    episodes = make_episodes([(n or 4, n is not None) for n in (None, *lengths)])
    entries = entries_of("d4rl", episodes)
    flagged = write(tmp_path / "flagged.h5", entries)
    del entries["timeouts"]
    bare = write(tmp_path / "bare.h5", entries)
    without_final_observations(episodes)
    for file, limit in ((bare, 4), (flagged, 2)):  # a file's own flags come first
        demos = DemoBuffer(file, n_step=3, gamma=0.5, max_episode_steps=limit)
        assert sampled_windows(demos) == expected_windows(episodes, 3)
    with pytest.raises(ValueError, match=r"bare\.h5.*max_episode_steps"):
        DemoBuffer([flagged, bare])


def robomimic(file, mode, successes, rewards=lambda success: 1.0 * success):
    """Write demos of four steps, each successful in as many last steps as `successes` says."""
    entries = {}
    for number, count in enumerate(successes):
        success, last = np.arange(4) >= 4 - count, np.arange(4) == 3
        dones = {0: success, 1: last, 2: success | last}[mode].astype(int)
        obs = steps(4) + 10 * number
        demo = {"obs/q": obs, "next_obs/q": obs + 1, "actions": obs, "dones": dones}
        entries |= under(f"data/demo_{number}", {**demo, "rewards": rewards(success)})
    return write(file, entries | {"mask/first": [b"demo_0"]})


def kept(file, **options):
    demos = DemoBuffer(file, obs_keys="q", success_only=True, **options)
    return {obs // 10 for (obs,) in rows(demos, "obs")}


def dense(success):
    return np.where(success, 1.0, [0.1, 0.2, 0.3, 0.4])


@pytest.mark.parametrize("mode", [0, 1, 2])
@pytest.mark.parametrize(("scale", "shift"), [(1, 0), (2.25, 0), (1, -1)])
def test_robomimics_sparse_rewards_tell_success_in_every_mode(tmp_path, mode, scale, shift):
    file = robomimic(tmp_path / "d.h5", mode, [1, 0, 3, 0], lambda s: scale * s + shift)
    assert kept(file) == {0, 2}


@pytest.mark.parametrize("mode", [0, 1, 2])
def test_a_failed_demo_ends_truncated_in_every_mode(tmp_path, mode):
    demos = DemoBuffer(robomimic(tmp_path / "d.h5", mode, [1, 0, 3]), obs_keys="q")
    found = rows(demos, "obs", "terminated", "truncated")
    assert {row for row in found if any(row[1:])} == {(3, 1, 0), (13, 0, 1), (23, 1, 0)}


def test_with_dense_rewards_dones_tell_success_only_where_they_can(tmp_path):
    file = tmp_path / "d.h5"
    assert kept(robomimic(file, 0, [1, 0, 3], dense)) == {0, 2}
    assert kept(file, split="first") == {0}
    assert kept(robomimic(file, 2, [2, 3], dense)) == {0, 1}
    for mode, rewards in ((1, dense), (2, dense), (1, lambda success: 0.0 * success)):
        with pytest.raises(ValueError, match="cannot tell success"):
            kept(robomimic(file, mode, [2, 0], rewards))
        assert DemoBuffer(file).num_episodes == 2


def test_a_success_that_is_paid_once_still_counts(tmp_path):
    file = robomimic(tmp_path / "d.h5", 0, [3, 1, 0], lambda s: np.diff(1.0 * s, prepend=0))
    assert kept(file) == {0, 1}


def test_demos_without_observations_give_their_states(tmp_path):
    demo = {"states": steps(3), "actions": steps(3), "rewards": np.zeros(3), "dones": np.zeros(3)}
    rollouts = write(tmp_path / "a.h5", under("data/demo_0", demo))
    demo = {"obs": None, "env_states/actors/cube": steps(3), "actions": steps(2)}
    demo |= {"terminated": [False, True], "rewards": [0, 1]}
    maniskill = write(tmp_path / "b.h5", under("traj_0", demo))
    for file, key in ((rollouts, "states"), (maniskill, "env_states/actors/cube")):
        assert rows(DemoBuffer(file, obs_keys=key), "obs", "next_obs") == {(0, 1), (1, 2)}
        with pytest.raises(ValueError, match=f"obs_keys='{key.partition('/')[0]}'"):
            DemoBuffer(file)
    assert list(DemoBuffer(rollouts, obs_keys=["states"]).sample(1)["obs"]) == ["states"]


def test_mimicgen_records_neither_rewards_nor_success(tmp_path):
    demo = {"obs/q": steps(3), "actions": steps(3), "states": steps(3), "src_demo_inds": [0]}
    file = write(tmp_path / "d.h5", under("data/demo_0", demo))
    with pytest.warns(UserWarning, match="no record of success: every reward is 0"):
        demos = DemoBuffer(file, obs_keys="q")
    assert rows(demos, "obs", "reward", "terminated") == {(0, 0, False), (1, 0, False)}
    with pytest.raises(ValueError, match="does not record success"):
        DemoBuffer(file, success_only=True)


@given(st.sampled_from(["libero", "robomimic", "d4rl"]), SCRIPTS, st.integers(1, 60))
def test_observations_after_the_action_go_with_the_next_step(tmp_path, layout, script, block):
    episodes = make_episodes([*script, (3, False)])
    for episode in episodes:  # so that the writer's obs[t] is the one after action t
        episode.observations = [*episode.observations[1:], None]
        episode.observations[-1] = episode.observations[-2]
    entries = entries_of(layout.replace("libero", "robomimic"), episodes)
    options = {} if layout == "d4rl" else {"obs_keys": "x"}
    if layout == "libero":
        entries["data@bddl_file_name"] = "task.bddl"
    else:
        options["obs_after_action"] = True
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_loader, "_BLOCK_BYTES", block)
        demos = DemoBuffer(write(tmp_path / "d.h5", entries), n_step=2, gamma=0.5, **options)
    for episode in episodes:
        del episode.observations[-1], episode.actions[0], episode.rewards[0]
    assert sampled_windows(demos) == expected_windows(episodes, 2)


def libero(file):
    last = np.uint8([0, 0, 1])
    demo = {"obs/q": steps(3) + 1, "actions/arm": steps(3), "rewards": last, "dones": last}
    return write(file, {**under("data/demo_0", demo), "data@bddl_file_name": "task.bddl"})


def test_obs_after_action_overrides_the_attribute_and_is_checked(tmp_path):
    file, keys = libero(tmp_path / "d.h5"), {"obs_keys": "q", "action_keys": ["arm"]}
    assert rows(DemoBuffer(file, **keys), "obs", "action", "reward") == {(1, 1, 0), (2, 2, 1)}
    plain = DemoBuffer(file, obs_after_action=False, **keys)
    assert rows(plain, "obs", "action") == {(1, 0), (2, 1), (3, 2)}
    with pytest.raises(ValueError, match="both before and after"):
        DemoBuffer(robomimic(tmp_path / "r.h5", 0, [1]), obs_after_action=True)
    with pytest.raises(TypeError, match="obs_after_action must be True or False"):
        DemoBuffer(file, obs_after_action="yes")
    with pytest.raises(ValueError, match="max_episode_steps must be at least 1"):
        DemoBuffer(file, max_episode_steps=0)


def test_maniskill_2_ends_by_success(tmp_path):
    entries = {}
    for number in range(2):
        demo = {"obs": steps(3) + 10 * number, "actions": steps(2), "env_states": steps(3)}
        entries |= under(f"traj_{number}", {**demo, "success": [False, number == 0]})
    with pytest.warns(UserWarning, match=r"\(1 of 2\)"):
        demos = DemoBuffer(write(tmp_path / "d.h5", entries))
    assert rows(demos, "next_obs", "reward", "terminated", "truncated") == {
        (1, 0, False, False),
        (2, 1, True, False),
        (11, 0, False, False),
        (12, 0, False, True),
    }


@pytest.mark.parametrize("compress", [False, True])
def test_aloha_keeps_one_episode_in_each_file(tmp_path, compress):
    frames = np.zeros((2, 3, 16, 24, 3), np.uint8)
    frames[..., 0], frames[:, 1, :8, :, 1] = 200, 90
    for number, stored in enumerate(frames.copy()):
        if compress:  # as Mobile ALOHA writes and reads them
            encoded = [cv2.imencode(".jpg", frame)[1].ravel() for frame in stored]
            stored = np.stack([np.pad(row, (0, 2000 - len(row))) for row in encoded])
            frames[number] = [cv2.imdecode(row, 1) for row in stored]
        observations = {"qpos": steps(3) + 3 * number, "images/top": stored}
        entries = {"action": steps(3), **under("observations", observations), "/@sim": True}
        write(tmp_path / f"episode_{number}.hdf5", entries)
    with pytest.warns(UserWarning, match="no rewards") as caught:
        demos = DemoBuffer(tmp_path, n_step=5, seed=0)
    assert (len(caught), len(demos), demos.num_episodes) == (1, 4, 2)
    batch = demos.sample(50)
    starts = batch["obs"]["qpos"].ravel().astype(int)
    assert set(zip(starts, batch["next_obs"]["qpos"].flat, strict=True)) == {
        (0, 2), (1, 2), (3, 5), (4, 5),
    }  # fmt: skip
    expected = frames.reshape(6, 16, 24, 3)[starts].astype(int)
    np.testing.assert_allclose(batch["obs"]["images"]["top"], expected, atol=2)


def test_a_file_is_taken_for_a_layout_only_with_its_keys(tmp_path):
    for entries in ({"observations": steps(3)}, {"observations": steps(3), "actions": steps(3)}):
        with pytest.raises(ValueError, match="no known layout"):
            DemoBuffer(write(tmp_path / "d.h5", entries))


def test_state_from_before_a_correction_loads_and_any_other_is_still_checked(tmp_path):
    entries = entries_of("d4rl", make_episodes([(3, False), (3, False)]))
    plain = DemoBuffer(write(tmp_path / "plain.h5", entries))
    ends = entries.pop("timeouts")
    corrected = [
        DemoBuffer(libero(tmp_path / "libero.h5")),
        DemoBuffer(write(tmp_path / "d3rlpy.h5", {**entries, "episode_terminals": ends})),
        DemoBuffer(write(tmp_path / "bare.h5", entries), max_episode_steps=3),
        DemoBuffer(robomimic(tmp_path / "modes.h5", 1, [1, 0]), success_only=True),
    ]
    released = {"format_version": 1, "kind": "DemoBuffer", "gamma": 0.25, "draw": 7}
    released |= {"transitions": 5, "fingerprint": 1}
    for demos in corrected:
        demos.load_state_dict(released)
        assert (demos.gamma, demos.state_dict()["draw"]) == (0.25, 7)
    with pytest.raises(ValueError, match="other demonstrations"):
        plain.load_state_dict(released)
    with pytest.raises(ValueError, match="other demonstrations"):
        corrected[0].load_state_dict(plain.state_dict())

    for demos in (corrected[2], DemoBuffer(tmp_path / "modes.h5")):  # which 0.2.0 read otherwise
        demos.load_state_dict(released | {"reader": 2, "gamma": 0.5})
        assert demos.gamma == 0.5
        with pytest.raises(ValueError, match="other demonstrations"):
            demos.load_state_dict(released | {"reader": 3})
    with pytest.raises(ValueError, match="other demonstrations"):
        corrected[0].load_state_dict(released | {"reader": 2})
