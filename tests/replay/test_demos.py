import copy
import multiprocessing
import pickle
import tracemalloc
import warnings

import gymnasium as gym
import h5py
import minari
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from minari.data_collector import EpisodeBuffer

from tests.replay.reference import Episode, expected_windows, sampled_windows
from vecprep.replay import DemoBuffer, ReplayBuffer, mix
from vecprep.replay.demos import _buffer as _demos
from vecprep.replay.demos import _loader

pytestmark = pytest.mark.filterwarnings("ignore:no rewards in")


def write(file, entries):
    """Write arrays by path; "path@name" is an attribute, and None an empty group."""
    with h5py.File(file, "w") as root:
        for path, value in entries.items():
            if "@" in path:
                group, name = path.split("@")
                root.require_group(group).attrs[name] = value
            elif value is None:
                root.require_group(path)
            else:
                root[path] = value
    return file


def make_episodes(script):
    episodes = []
    for number, (length, terminated) in enumerate(script):
        episodes.append(Episode([100 * number]))
        for t in range(1, length + 1):
            ends = t == length
            flags = ends and terminated, ends and not terminated
            episodes[-1].step(100 * number - t, t + 1, 100 * number + t, *flags)
    return episodes


def entries_of(layout, episodes, with_next=False):
    """Lay episodes out as each library does."""
    entries = {}
    for number, episode in enumerate(episodes):
        obs = np.float32(episode.observations)[:, None].repeat(2, 1)
        actions, rewards = np.float32(episode.actions)[:, None], np.float64(episode.rewards)
        last = np.arange(len(rewards)) == len(rewards) - 1
        ends, cuts = last & episode.terminated, last & episode.truncated
        if layout == "keyed":
            name = f"data/take-{number}"
            own = {"obs/x": obs[:-1], "reward": rewards, "action/arm": actions}
            own |= {"next_obs/x": obs[1:]} if with_next else {}
            entries[f"{name}@success"] = episode.terminated
        elif layout == "robomimic":
            name, dones = f"data/demo_{number}", (ends | np.roll(ends, -1)).astype(int)
            own = {"obs/x": obs[:-1], "rewards": rewards, "actions": actions, "dones": dones}
            own |= {"next_obs/x": obs[1:]} if with_next else {}
        elif layout == "isaac":
            name, own = f"data/demo_{number}", {"obs": obs[:-1], "actions": actions}
            entries |= {f"{name}@success": episode.terminated, f"{name}@num_samples": len(last)}
        elif layout == "maniskill":
            name = f"traj_{number}"
            own = {"obs/agent/x": obs, "obs/extra": None, "actions": actions, "rewards": rewards}
            own |= {"terminated": ends, "truncated": cuts, "success": ends}
        else:
            own = {"observations": obs[:-1], "actions": actions, "rewards": rewards[:, None]}
            own |= {"terminals": ends[:, None].astype(np.float32)}
            own |= {"next_observations": obs[1:]} if with_next else {"timeouts": cuts}
            entries = {k: np.concatenate([entries.get(k, v[:0]), v]) for k, v in own.items()}
            continue
        entries |= {f"{name}/{key}": value for key, value in own.items()}
    return entries


def without_final_observations(episodes):
    for episode in episodes:
        episode.observations.pop()
        if episode.terminated:
            episode.observations.append(episode.observations[-1])
        else:
            episode.actions.pop()
            episode.rewards.pop()


KEYS = {
    "keyed": {"obs_keys": "x", "action_keys": ["arm"]},
    "robomimic": {"obs_keys": "x"},
    "isaac": {},
    "maniskill": {"obs_keys": "agent/x"},
    "d4rl": {},
}
SCRIPTS = st.lists(st.tuples(st.integers(1, 5), st.booleans()), max_size=3)


@given(st.sampled_from(list(KEYS)), SCRIPTS, st.booleans(), st.integers(1, 6), st.integers(1, 99))
def test_samples_equal_plain_lists(path, tmp_path, layout, script, with_next, n_step, block):
    episodes = make_episodes([*script, (3, False)])
    file = write(tmp_path / "demos.h5", entries_of(layout, episodes, with_next))
    if layout == "isaac":
        for episode in episodes:
            episode.rewards = [0] * (len(episode.rewards) - 1) + [episode.terminated]
    if layout == "isaac" or (layout != "maniskill" and not with_next):
        without_final_observations(episodes)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_loader, "_BLOCK_BYTES", block)
        demos = DemoBuffer(file, n_step=n_step, gamma=0.5, device=path.device, **KEYS[layout])
    assert sampled_windows(demos) == expected_windows(episodes, n_step)
    assert len(demos) == sum(len(episode.rewards) for episode in episodes)
    assert demos.num_episodes == sum(bool(episode.rewards) for episode in episodes)


def test_a_flat_file_takes_no_next_obs_from_the_following_episode(tmp_path):
    entries = {
        "observations": [0, 1, 10, 11, 12, 20, 21],
        "actions": np.zeros(7),
        "rewards": [1, 2, 3, 4, 5, 6, 7],
        "terminals": [0, 1, 0, 0, 0, 0, 0],
        "timeouts": [0, 0, 0, 0, 1, 0, 0],  # and the last episode is unfinished
    }
    demos = DemoBuffer(write(tmp_path / "flat.h5", entries), gamma=0.5)
    assert {
        (w.obs, w.reward, w.next_obs, w.truncated, w.discount) for w in sampled_windows(demos)
    } == {
        (0, 1, 1, False, 0.5),
        (1, 2, 1, False, 0),
        (10, 3, 11, False, 0.5),
        (11, 4, 12, True, 0.5),
        (20, 6, 21, True, 0.5),
    }


def test_a_next_obs_that_is_not_the_following_obs_is_kept(tmp_path):
    entries = {"obs": [0, 1, 2], "next_obs": [1, 7, 3], "actions": [0, 0, 0], "rewards": [1, 1, 1]}
    file = write(tmp_path / "a.h5", {f"data/demo_0/{key}": v for key, v in entries.items()})
    with pytest.warns(UserWarning, match="in 1 steps"):
        demos = DemoBuffer(file, n_step=3)
    found = {(w.obs, w.next_obs, w.truncated) for w in sampled_windows(demos)}
    assert found == {(0, 7, False), (1, 7, False), (2, 3, True)}


def minari_dataset(jpeg):
    """Have Minari write every kind of space that it stores differently. `clock` names the step."""
    observation_space = gym.spaces.Dict(
        clock=gym.spaces.Discrete(1000),
        colour=gym.spaces.Box(0, 255, (32, 40, 3), np.uint8),
        blank=gym.spaces.Box(0, 255, (32, 32), np.uint8),
        mission=gym.spaces.Text(9),
        pair=gym.spaces.Tuple([gym.spaces.Box(0, 255, (4,), np.uint8), gym.spaces.Discrete(2)]),
    )
    action_space = gym.spaces.Dict(arm=gym.spaces.Box(-1, 1, (2,)), grip=gym.spaces.Discrete(2))
    random, episodes = np.random.default_rng(0), []
    for clock in (np.arange(1, 5), np.arange(5, 10)):
        count = len(clock)
        observations = {
            "clock": clock,
            "colour": random.integers(256, size=(count, 32, 40, 3), dtype=np.uint8),
            "blank": np.zeros((count, 32, 32), np.uint8),  # JPEGs of one length are not ragged
            "mission": ["go"] * count,
            "pair": (random.integers(256, size=(count, 4), dtype=np.uint8), clock % 2),
        }
        episode = EpisodeBuffer(
            observations=observations,
            actions={"arm": random.random((count - 1, 2), np.float32), "grip": clock[1:] % 2},
            rewards=clock[1:] / 2,
            terminations=clock[1:] == 4,
            truncations=clock[1:] == 9,
            infos={"success": clock == 4},
        )
        episodes.append(episode)
    spaces = {"observation_space": observation_space, "action_space": action_space}
    return minari.create_dataset_from_buffers("gallery-v0", episodes, jpeg_encoding=jpeg, **spaces)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("jpeg", [True, False])
def test_a_dataset_that_minari_wrote_reads_as_minari_reads_it(tmp_path, monkeypatch, jpeg):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    dataset, folder = minari_dataset(jpeg), tmp_path / "gallery-v0"
    with h5py.File(folder / "data/main_data.hdf5") as root:
        assert root["episode_0/observations/colour"].ndim == (1 if jpeg else 4)

    keys = ["clock", "colour", "blank", "pair"]
    batch = DemoBuffer(folder, obs_keys=keys, action_keys=["grip", "arm"], seed=0).sample(100)
    assert set(batch["obs"]["clock"]) == {1, 2, 3, 5, 6, 7, 8}
    assert isinstance(batch["obs"]["pair"], tuple)
    for episode in dataset:
        own, actions = episode.observations, episode.actions
        for t in range(len(episode)):
            row = (batch["obs"]["clock"] == own["clock"][t]).argmax()
            for name, at in (("obs", t), ("next_obs", t + 1)):
                for key in keys[:3]:
                    np.testing.assert_array_equal(batch[name][key][row], own[key][at], strict=True)
                np.testing.assert_array_equal(batch[name]["pair"][0][row], own["pair"][0][at])
            assert batch["action"][row].tolist() == [actions["grip"][t], *actions["arm"][t]]
            assert batch["reward"][row] == episode.rewards[t]
            assert batch["terminated"][row] == episode.terminations[t]
            assert batch["truncated"][row] == episode.truncations[t]

    successful = DemoBuffer(folder, obs_keys="pair/0", success_only=True)
    assert (len(successful), successful.sample(2)["obs"].shape) == (3, (2, 4))
    assert list(successful.sample(2)["action"]) == ["arm", "grip"]
    with pytest.raises(ValueError, match=r"episode_0.*mission.*obs_keys"):
        DemoBuffer(folder)


def robomimic(file, change=(), script=((3, True), (4, False), (2, True))):
    entries = entries_of("robomimic", make_episodes(script), with_next=True)
    entries |= {"mask/train": [b"demo_1", b"demo_2"], "mask/failed": [b"demo_1"], **dict(change)}
    return write(file, {key: value for key, value in entries.items() if value is not ...})


def test_filters_and_several_files(tmp_path):
    file, empty = robomimic(tmp_path / "a.h5"), write(tmp_path / "empty.h5", {"data": None})
    for options, starts in [
        ({"success_only": True}, {0, 1, 2, 200, 201}),
        ({"split": "train"}, {100, 101, 102, 103, 200, 201}),
        ({"split": "train", "success_only": True}, {200, 201}),
    ]:
        demos = DemoBuffer([empty, file], obs_keys="x", **options)
        assert {window.obs for window in sampled_windows(demos)} == starts

    precise = {"obs/x": np.full((1, 2), 0.1, ">f8"), "actions": [[0.5]], "dones": [1]}
    other = write(tmp_path / "b.h5", {f"data/demo_0/{key}": v for key, v in precise.items()})
    demos = DemoBuffer((path for path in (str(file), other)), obs_keys=["x"], seed=0)
    assert len(demos) == 10
    assert 0.1 in demos.sample(300)["obs"]["x"].ravel().tolist()


def test_demos_are_in_numerical_order(tmp_path):
    script = [(length, True) for length in range(1, 13)]
    flat = write(tmp_path / "flat.h5", entries_of("d4rl", make_episodes(script), with_next=True))
    numbered = DemoBuffer(robomimic(tmp_path / "a.h5", script=script), obs_keys="x", seed=0)
    np.testing.assert_equal(numbered.sample(50), DemoBuffer(flat, seed=0).sample(50))


def test_missing_rewards_are_reported_once(tmp_path):
    entries = entries_of("isaac", make_episodes([(3, True), (3, False)]))
    files = [write(tmp_path / name, {**entries, "data/demo_2@num_samples": 0}) for name in "ab"]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        DemoBuffer(files)
    assert ["(2 of 4)" in str(warning.message) for warning in caught] == [True]


def test_the_progress_bar_shows_only_on_long_loads(tmp_path, capsys, monkeypatch):
    file = robomimic(tmp_path / "a.h5")
    for delay, progress, shown in [(1e9, True, False), (0, False, False), (0, True, True)]:
        monkeypatch.setattr(_demos, "_PROGRESS_DELAY", delay)
        DemoBuffer(file, progress=progress)
        assert ("Loading demos" in capsys.readouterr().err) == shown


def test_demos_mix_with_live_replay(path, tmp_path):
    demos = DemoBuffer(robomimic(tmp_path / "a.h5"), device=path.device)
    live, obs = ReplayBuffer(1, 9, device=path.device), {"x": np.full((1, 2), -1, np.float32)}
    live.add(obs, np.zeros((1, 1), np.float32), [0], obs, [False], [False])
    assert (path.get(mix([demos, live], [0.25, 0.75], 16))["obs"]["x"][:, 0] >= 0).sum() == 4


def test_sampling_on_a_device_reads_nothing_back(tmp_path):
    batch = DemoBuffer(robomimic(tmp_path / "a.h5"), n_step=3, device="meta").sample(5)
    assert batch["next_obs"]["x"].is_meta
    assert batch["next_obs"]["x"].shape == (5, 2)


def test_copies_and_loads_carry_on_alike(path, tmp_path):
    file = robomimic(tmp_path / "a.h5")
    demos, loaded = DemoBuffer(file, gamma=0.5, device=path.device), DemoBuffer(file)
    other = DemoBuffer(file, split="train")
    file.unlink()
    loaded.load_state_dict(demos.state_dict())
    expected = loaded.sample(20)
    for twin in (copy.deepcopy(demos), pickle.loads(pickle.dumps(demos)), demos):
        np.testing.assert_equal(path.get(twin.sample(20)), expected)
    with pytest.raises(ValueError, match="other demonstrations"):
        other.load_state_dict(demos.state_dict())


def actions_drawn(demos):
    return tuple(demos.sample(30)["action"].ravel().tolist())


class Batches(torch.utils.data.IterableDataset):
    def __init__(self, demos):
        self.demos = demos

    def __iter__(self):
        yield actions_drawn(self.demos)


@pytest.mark.slow
def test_workers_draw_their_own_samples(tmp_path):
    file = robomimic(tmp_path / "a.h5")
    seeded, unseeded = DemoBuffer(file, seed=0), DemoBuffer(file)
    actions_drawn(unseeded)

    def two_epochs():
        generator = torch.Generator().manual_seed(0)
        loader = torch.utils.data.DataLoader(
            Batches(seeded), batch_size=None, num_workers=2, generator=generator
        )
        return [tuple(batch) for _ in range(2) for batch in loader]

    assert len(set(two_epochs())) == 4
    assert two_epochs() == two_epochs()
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        batches = pool.map(unseeded.sample, [30, 30], chunksize=1)
        assert (batches[0]["action"] != batches[1]["action"]).any()
        np.testing.assert_equal(pool.apply(seeded.sample, [30]), seeded.sample(30))


DEMO = "data/demo_1"


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        ({f"{DEMO}/actions": ...}, {}, r"'demo_1': no key 'actions'.*\['dones', 'next_obs', 'obs'"),
        ({}, {"obs_keys": ["x", "y"]}, r"'demo_0'.*no key 'y': its keys are \['x'\]"),
        ({}, {"action_keys": ["arm"]}, r"no key 'arm': it is a plain array"),
        ({f"{DEMO}/obs/x": ..., f"{DEMO}/obs": None}, {}, r"'demo_1'.*obs' is empty"),
        ({f"{DEMO}/obs/x": np.zeros((3, 2))}, {}, r"'demo_1': unequal.*obs/x' has 3.*need 4"),
        ({f"{DEMO}/rewards": np.zeros(5)}, {}, r"'demo_1': unequal.*rewards' has 5"),
        ({f"{DEMO}/rewards": np.zeros((4, 2))}, {}, r"'demo_1'.*one number a step"),
        ({f"{DEMO}/rewards": ...}, {}, r"'demo_1': no rewards, though the others"),
        ({f"{DEMO}/rewards": 1.0}, {}, r"'demo_1'.*one entry for each step"),
        ({f"{DEMO}/rewards": [0, 0, np.nan, 0]}, {}, r"'demo_1': non-finite reward.*at step 2"),
        ({f"{DEMO}/actions": np.zeros((4, 3))}, {}, r"'demo_1': action has shape \(3,\).*demo_0"),
        ({f"{DEMO}/next_obs/x": np.zeros((4, 3))}, {}, r"'demo_1': the next observation has shape"),
        ({f"{DEMO}@num_samples": 9}, {}, r"'demo_1': num_samples is 9"),
        ({f"{DEMO}@success": "False"}, {}, r"'demo_1'.*must be True or False"),
        ({f"{DEMO}/dones": ...}, {"success_only": True}, r"'demo_1'.*does not record success"),
        ({}, {"split": "test"}, r"no split 'test'.*\['failed', 'train'\]"),
        ({"mask/train": [b"demo_7"]}, {"split": "train"}, r"lacks: \['demo_7'\]"),
        ({}, {"split": "failed", "success_only": True}, r"no demos left with split='failed' and"),
        ({}, {"max_bytes": 200}, r"needs 240 bytes, above max_bytes=200"),
        ({f"{DEMO}/obs/x": h5py.SoftLink(f"/{DEMO}/obs/x")}, {}, "goes in circles"),
        ({f"{DEMO}/obs/again": h5py.SoftLink(f"/{DEMO}/obs")}, {}, "nested too deeply"),
    ],
)
def test_errors_name_the_file_the_episode_and_the_cause(tmp_path, change, options, message):
    with pytest.raises(ValueError, match=message) as caught:
        DemoBuffer(robomimic(tmp_path / "faulty.h5", change), **options)
    assert "faulty.h5" in str(caught.value)


def test_files_that_hold_no_demos_or_disagree(tmp_path):
    good = robomimic(tmp_path / "good.h5")
    flat = entries_of("d4rl", make_episodes([(2, True), (3, True)]))
    blind = {"traj_0/actions": [0], "traj_0/terminated": [False], "traj_0/truncated": [True]}
    (tmp_path / "cut").write_bytes(good.read_bytes()[:5000])
    (tmp_path / "text").write_text("obs,action\n")
    (tmp_path / "folder").mkdir()
    for paths, message in [
        (tmp_path / "cut", "cut: cut off"),
        (tmp_path / "text", "text: not an HDF5 file"),
        (tmp_path / "folder", "folder is neither"),
        (write(tmp_path / "weights", {"layer": [1]}), r"weights: no known layout.*\['layer'\]"),
        (write(tmp_path / "empty", {"data": None}), "no demos in .*empty"),
        (write(tmp_path / "blind", blind), "blind: episode 'traj_0': no key 'obs'"),
        (write(tmp_path / "short", entries_of("isaac", make_episodes([(1, False)]))), "one step"),
        (write(tmp_path / "inf", {**flat, "rewards": [0, 0, 0, np.inf, 0]}), "row 3, in episode 1"),
        ([good, write(tmp_path / "flat", flat)], r"flat: obs has a plain array.*good\.h5"),
        ([], "at least one file"),
    ]:
        with pytest.raises(ValueError, match=message):
            DemoBuffer(paths)
    with pytest.raises(FileNotFoundError, match="absent"):
        DemoBuffer(tmp_path / "absent")


@pytest.mark.parametrize("way", ["link", "soft link to a link", "virtual", "external storage"])
def test_nothing_is_read_from_outside_the_file(tmp_path, way):
    outside = write(tmp_path / "outside.h5", {"y": np.ones((4, 2))})
    file = robomimic(tmp_path / "a.h5")
    with h5py.File(file, "a") as root:
        group = root[f"{DEMO}/obs"]
        if way == "link":
            group["y"] = h5py.ExternalLink(outside, "y")
        elif way == "soft link to a link":
            root["door"], group["y"] = h5py.ExternalLink(outside, "/"), h5py.SoftLink("/door/y")
        elif way == "virtual":
            layout = h5py.VirtualLayout((4, 2), float)
            layout[:] = h5py.VirtualSource(outside, "y", (4, 2))
            group.create_virtual_dataset("y", layout)
        else:
            group.create_dataset("y", (4, 2), float, external=[(outside, 0, 64)])
    with pytest.raises(ValueError, match=r"'demo_1'.*another file, which is not followed"):
        DemoBuffer(file)
    assert len(DemoBuffer(file, obs_keys=["x"])) == 9


def test_the_size_is_refused_from_the_declared_shapes(tmp_path):
    with h5py.File(tmp_path / "huge.h5", "w") as root:
        root.create_dataset("observations", (10**9, 10**5), np.uint8, chunks=(1, 10**5))
        for name in ("actions", "rewards", "terminals"):
            root.create_dataset(name, (10**9,), np.float32, chunks=(1000,))
    with pytest.raises(MemoryError, match=r"huge\.h5 needs 91\.0 TiB"):
        DemoBuffer(tmp_path / "huge.h5", max_episode_steps=1000)


def test_a_flat_file_is_in_memory_once(tmp_path, monkeypatch):
    obs = np.random.default_rng(0).random((2001, 1000))
    entries = {"observations": obs[:-1], "next_observations": obs[1:], "actions": obs[1:, 0]}
    entries |= {"rewards": obs[1:, 0], "terminals": np.arange(2000) % 100 == 99}
    file = write(tmp_path / "flat.h5", entries)
    monkeypatch.setattr(_loader, "_BLOCK_BYTES", 100_000)
    DemoBuffer(file)
    tracemalloc.start()
    DemoBuffer(file)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1.1 * obs.nbytes


def test_damaged_files_load_or_give_a_value_error(tmp_path):
    whole = np.fromfile(robomimic(tmp_path / "a.h5", script=[(3, True)]), np.uint8)
    refusals = []
    for start in range(0, len(whole), 256):
        damaged = whole.copy()
        damaged[start : start + 256] = 0
        damaged.tofile(tmp_path / "damaged.h5")
        try:
            with warnings.catch_warnings(action="ignore"):
                DemoBuffer(tmp_path / "damaged.h5").sample(4)
        except ValueError as error:
            refusals.append(str(error))
    assert len(refusals) > 10
    assert all("damaged.h5" in message for message in refusals)
