"""What sequences do at the ends of episodes, against plain lists."""

import numpy as np
import pytest
from scipy.stats import chisquare

import vecprep
from testing.gpu.watching import captured, name_of, torch_operations
from testing.paths import KERNELS
from testing.scripted_env import MODES, OnPath, run, scripted
from tests.replay.reference import Episode, expected_sequences, held, sequences_in
from vecprep.replay import DemoBuffer, PrioritizedReplayBuffer, ReplayBuffer, mix
from vecprep.wrappers import RecordTransitions

ENDS = ("pad", "full", "cross")


def add(buffer, lengths, start=0):
    """Add whole episodes to a buffer of one env. An action is its step's number."""
    for length in lengths:
        for t in range(start, start := start + length):
            buffer.add([float(t)], [t], [1.0], [t + 1.0], [t == start - 1], [False])
    return buffer


def as_episodes(lengths, start=0):
    for length in lengths:
        steps = np.arange(start, start := start + length)
        obs = np.append(steps, start).astype(float)
        yield {"obs": obs, "action": steps, "reward": np.ones(length), "terminated": True}


def starts_of(batch):
    return batch["action"][:, 0].tolist()


def check(path, batch, expected):
    """The interpreter draws too few sequences to meet them all."""
    found = sequences_in(path.get(batch))
    assert found <= expected if path.name == "fused" else found == expected


@pytest.mark.parametrize("mode", MODES, ids=lambda mode: mode.name)
def test_every_kind_of_end_under_every_autoreset_mode(any_path, mode):
    buffer, inner = ReplayBuffer(2, 9, device=any_path.device, seed=0), scripted([2, 4], mode)
    run(RecordTransitions(OnPath(inner, any_path), buffer), 11, any_path.put)
    starts = []
    for env in inner.envs:
        episodes, observations = [], (float(obs[0]) for obs in env.observations)
        for number, rewards in enumerate(env.rewards):
            episodes.append(episode := Episode([next(observations)]))
            for t, reward in enumerate(rewards, 1):
                flags = (t == env.length and number % 2 == odd for odd in (0, 1))
                episode.step(0, reward, next(observations), *flags)
        starts.append(held([episode for episode in episodes if episode.rewards], 9))
    for ends in ENDS:
        batch = buffer.sample_sequences(6 if any_path.name == "fused" else 400, 3, ends=ends)
        check(any_path, batch, expected_sequences(starts, 3, ends))


@pytest.mark.parametrize("kind", [ReplayBuffer, PrioritizedReplayBuffer])
def test_draws_between_adds_follow_the_ring(any_path, kind):
    """The buffer is large enough that each draw goes through only the rows that have changed."""
    random, is_slow = np.random.default_rng(0), any_path.name == "fused"
    buffer = kind(2, 20, frame_stack=2, device=any_path.device, seed=0)
    episodes, time = [[], []], 0
    for burst in [7, 9, 2, 1, 3] if is_slow else [7, *random.integers(1, 5, 15), 25, 1]:
        for time in range(time + 1, time + 1 + burst):  # noqa: B020
            mask, ended = np.array([True, random.random() < 0.8]), [time % 6 == 0, time % 4 == 0]
            obs = np.zeros((2, 2))
            for env in np.flatnonzero(mask):
                if not episodes[env] or episodes[env][-1].terminated:
                    episodes[env].append(Episode([1000.0 * env + 10 * time]))
                code = episodes[env][-1].observations[-1]
                episodes[env][-1].step(time, 1, code + 1, ended[env])
                obs[env] = code, code + 1
            step = obs, [time] * 2, [1.0] * 2, obs + 1, ended, [False] * 2
            buffer.add(*map(any_path.put, step), mask=any_path.put(mask))
        for ends in ENDS[1:]:
            expected = expected_sequences([held(own, 20, 2) for own in episodes], 3, ends)
            batch = buffer.sample_sequences(2 if is_slow else 600, 3, ends=ends)
            check(any_path, batch, expected)
            starts = vecprep._core.core_of(buffer).rings.starts[3, ends].starts.tree
            assert float(starts.sums[:16].sum()) == pytest.approx(len(expected), 1e-4)


@pytest.mark.parametrize("source", ["replay", "priorities", "demos"])
def test_full_is_uniform_over_windows(path, source):
    lengths, options = [3, 40, 1, 8, 7, 9, 2, 20], {"device": path.device, "seed": 0}
    if source == "demos":
        buffer = DemoBuffer.from_episodes(as_episodes(lengths), **options)
    else:
        kind = ReplayBuffer if source == "replay" else PrioritizedReplayBuffer
        buffer = add(kind(1, 300, **options), lengths)
    for ends, windows in [
        ("full", [*range(3, 36), 44, 59, 60, *range(70, 83)]),
        ("cross", range(83)),
    ]:
        batch = buffer.sample_sequences(20_000, 8, ends=ends)
        found, counts = np.unique(starts_of(batch), return_counts=True)
        assert found.tolist() == list(windows)
        assert chisquare(counts).pvalue > 0.001
        assert batch["mask"].all()


def test_short_episodes_fill_a_long_sequence_only_by_crossing(path):
    demos = DemoBuffer.from_episodes(as_episodes([5] * 40), device=path.device, seed=0)
    padded, crossing = (path.get(demos.sample_sequences(999, 50, ends=e)) for e in ENDS[::2])
    assert padded["mask"].mean() == pytest.approx(0.06, abs=0.003)
    assert crossing["mask"].all()
    assert (np.diff(crossing["action"]) == 1).all()
    assert (crossing["first"] == (crossing["action"] % 5 == 0)).all()


def test_a_full_window_trains_on_an_episodes_first_step_as_often_as_on_its_last(path):
    demos = DemoBuffer.from_episodes(as_episodes([100]), device=path.device, seed=0)
    for ends, ratio in [("pad", 64), ("full", 1)]:
        batch = path.get(demos.sample_sequences(9000, 64, ends=ends))
        counts = np.bincount(batch["action"][batch["mask"]])
        assert counts[99] / counts[0] == pytest.approx(ratio, rel=0.3)


def test_one_window_among_many_steps_is_always_found(path):
    episodes = as_episodes([2] * 1000 + [3] + [2] * 1000)
    demos = DemoBuffer.from_episodes(episodes, device=path.device)
    assert set(starts_of(demos.sample_sequences(99, 3, ends="full"))) == {2000}


@pytest.mark.parametrize(("ends", "starts"), [("full", [0, 1, 6]), ("cross", range(7))])
def test_priorities_count_among_the_starts(any_path, ends, starts):
    options = {"alpha": 1, "epsilon": 0, "device": any_path.device, "seed": 0}
    buffer = PrioritizedReplayBuffer(1, 20, **options)
    buffer.load_state_dict(add(ReplayBuffer(1, 20), [4, 2, 3]).state_dict())
    for priorities in (np.arange(1.0, 10), np.arange(9.0, 0, -1)):  # before a first draw, and after
        buffer.update_priorities(any_path.put(np.arange(9)), any_path.put(priorities))
        count = 6 if any_path.name == "fused" else 9000
        batch = any_path.get(buffer.sample_sequences(count, 3, 1.0, ends=ends))
        assert batch["index"].tolist() == starts_of(batch)
        assert set(batch["index"]) <= set(starts)
        drawn, masses = priorities[batch["index"]], priorities[starts]
        np.testing.assert_allclose(batch["weight"], drawn.min() / drawn, 1e-5)
        if count > 6:
            counts = np.bincount(batch["index"])[starts]
            assert chisquare(counts, count * masses / masses.sum()).pvalue > 0.001


@pytest.mark.parametrize("capacity", [1, 3])
def test_the_oldest_step_is_first_only_if_it_began_its_episode(any_path, capacity):
    buffer = ReplayBuffer(1, capacity, device=any_path.device, seed=0)
    for t in range(capacity + 2):
        buffer.add([t], [t], [0], [t + 1], [False], [False])
        if t >= capacity - 1:
            larger = ReplayBuffer(1, 4, device=any_path.device)
            larger.load_state_dict(buffer.state_dict())
            for each in (buffer, larger):
                batch = any_path.get(each.sample_sequences(1, capacity, ends="full"))
                assert (batch["first"] == (batch["action"] == 0)).all()


@pytest.mark.parametrize(
    ("length", "ends", "message"),
    [
        (4, "full", "no episode has 4 steps.*lower length"),
        (7, "cross", "no env has 7 steps"),
        (10**12, "full", "no episode has"),
        (2, "wrap", "ends must be one of 'pad', 'full', 'cross'"),
    ],
)
def test_a_sequence_that_is_not_held_is_refused(path, length, ends, message):
    good, bad = (add(ReplayBuffer(1, 20, device=path.device), n) for n in ([9], [3, 3]))
    before = good.state_dict(), bad.state_dict()
    with pytest.raises(ValueError, match=message):
        bad.sample_sequences(2, length, ends=ends)
    with pytest.raises(ValueError, match=message):
        mix([good, bad], [1, 1], 2, length=length, ends=ends)
    assert (good.state_dict(), bad.state_dict()) == before


def test_windows_that_have_been_overwritten_are_never_made_up(any_path):
    buffer = add(PrioritizedReplayBuffer(1, 3, device=any_path.device), [2])
    assert buffer.sample_sequences(2, 2, ends="full")["mask"].all()
    add(buffer, [1], 2)
    if any_path.name not in ("numpy", "tensor"):  # a device is no longer asked
        batch = any_path.get(buffer.sample_sequences(2, 2, ends="full"))
        assert (batch.pop("weight") == 1).all()
        assert not any(values.any() for name, values in batch.items() if name != "index")
    with pytest.raises(ValueError, match="lower length"):
        buffer.sample_sequences(2, 2, ends="full")


@pytest.mark.parametrize("threads", [1, 3])
def test_a_large_batch_of_stacks_is_copied_whole(monkeypatch, threads):
    monkeypatch.setattr(vecprep._ops.threads, "_num_threads", threads)
    frames = np.random.default_rng(0).integers(256, size=(1, 33, 7000), dtype=np.uint8)
    buffer = ReplayBuffer(1, 40, frame_stack=3, seed=0)
    for t in range(30):
        buffer.add(frames[:, t : t + 3], [t], [0], frames[:, t + 1 : t + 4], [0], [0])
    batch = buffer.sample_sequences(47, 7)
    for name, later in (("obs", 0), ("next_obs", 1)):
        stacks = frames[0, batch["action"][..., None] + later + np.arange(3)]
        assert (batch[name] == stacks * batch["mask"][..., None, None]).all()


def test_mix_joins_sequences(path):
    demos = DemoBuffer.from_episodes(as_episodes([2, 3], 50), gamma=0.5, device=path.device)
    live = add(ReplayBuffer(1, 20, device=path.device), [3, 1])
    batch = path.get(mix([demos, live], [1, 2], 3, length=3, ends="full"))
    assert batch["action"].tolist() == [[52, 53, 54], [0, 1, 2], [0, 1, 2]]
    assert batch["first"].tolist() == [[True, False, False]] * 3
    with pytest.raises(ValueError, match="no effect without length"):
        mix([live], [1], 3, ends="full")


def test_only_a_few_lengths_keep_their_memory():
    buffer = add(ReplayBuffer(1, 20), [15])
    for length in [*range(1, 16), 1]:
        assert max(starts_of(buffer.sample_sequences(300, length, ends="full"))) == 15 - length
    assert len(vecprep._core.core_of(buffer).rings.starts) == 8


def test_the_torch_path_neither_waits_nor_goes_through_the_buffer_once_a_window_is_found():
    names, sizes = set(), []

    def note(operation, args, kwargs):
        result = operation(*args, **kwargs)
        names.add(name_of(operation))
        if not (operation.is_view or operation._schema.is_mutable):
            sizes.append(result.numel())
        return result

    with vecprep.use_device_path():
        buffer = add(PrioritizedReplayBuffer(1, 50_000, device="cpu"), [4])
        buffer.sample_sequences(2, 3, ends="full")
        add(buffer, [2], 4)
        with torch_operations(note):
            buffer.sample_sequences(2, 3, ends="full")
    assert not names & {"_local_scalar_dense", "nonzero"}
    assert max(sizes) < 200


@pytest.mark.parametrize("fused", [False, True])
def test_a_graph_follows_adds_and_loads(fused):
    with vecprep.use_device_path(fused=fused):
        buffer = add(PrioritizedReplayBuffer(1, 4, device=KERNELS.device), [3])
        state, index = buffer.state_dict(), buffer.sample_sequences(1, 3, ends="full")["index"]
        draw = captured(lambda: buffer.sample_sequences(1, 3, ends="full"), KERNELS.device)
        add(buffer, [3], 3)
        assert starts_of(draw()) == [3]
        buffer.load_state_dict(state)
        assert starts_of(draw()) == [0]
        priorities = index.float()
        buffer.update_priorities(index, priorities)
        captured(lambda: buffer.update_priorities(index, priorities), KERNELS.device)
        with pytest.raises(RuntimeError, match="sample one of each length before"):
            buffer.sample_sequences(1, 2, ends="full")
