import io
import os
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
import torch

import vecprep
import vecprep.state
from tests.replay.reference import Window, sampled_windows
from vecprep.replay import ReplayBuffer
from vecprep.replay._storage import memory as _memory


def add(buffer, path, t, reward=0.0, terminated=False, truncated=False, **options):
    """Add the step from observation t to t + 1 of one env."""
    step = [float(t)], [t], [float(reward)], [t + 1.0], [terminated], [truncated]
    buffer.add(*map(path.put, step), **options)


def random_step(random, obs, ending=0.1):
    count = len(obs)
    return {
        "obs": obs,
        "action": random.normal(size=(count, 2)).astype(np.float32),
        "reward": random.normal(size=count),
        "next_obs": random.normal(size=obs.shape).astype(np.float32),
        "terminated": random.random(count) < ending,
        "truncated": random.random(count) < ending,
    }


def fill(buffer, steps, width=3):
    random, obs = np.random.default_rng(0), np.zeros((buffer.num_envs, width), np.float32)
    for _ in range(steps):
        step = random_step(random, obs)
        buffer.add(**step)
        obs = step["next_obs"]
    return buffer


def test_windows_end_at_the_newest_step_after_a_wrap_around(path):
    buffer = ReplayBuffer(1, 4, n_step=3, gamma=1.0, device=path.device, seed=0)
    for t in range(6):
        add(buffer, path, t, 10**t)
    found = sorted((w.obs, w.reward, w.steps) for w in sampled_windows(buffer))
    assert found == [(2, 11100, 3), (3, 111000, 3), (4, 110000, 2), (5, 100000, 1)]


@pytest.mark.parametrize(("terminated", "discount"), [(False, 0.25), (True, 0.0)])
def test_windows_end_with_the_episode(path, terminated, discount):
    buffer = ReplayBuffer(1, 10, n_step=3, gamma=0.5, device=path.device, seed=0)
    add(buffer, path, 0, 1)
    add(buffer, path, 1, 2, terminated, not terminated)
    add(buffer, path, 50, 100)
    assert min(sampled_windows(buffer)) == Window(
        0, 0, 2, 2, terminated, not terminated, discount, 2
    )


def test_first_overrules_the_comparison(path):
    buffer = ReplayBuffer(1, 10, n_step=3, device=path.device, seed=0)
    add(buffer, path, 0)
    add(buffer, path, 1, first=[True])  # a reset that happens to look like the last observation
    add(buffer, path, 9, first=[False])
    assert {(w.obs, w.steps) for w in sampled_windows(buffer)} == {(0, 1), (1, 2), (2, 1)}


def test_the_comparison_is_bitwise(path):
    buffer = ReplayBuffer(1, 10, n_step=3, device=path.device, seed=0)
    for action, (obs, next_obs) in enumerate([(1.0, np.nan), (np.nan, 0.0), (-0.0, 2.0)]):
        buffer.add(*map(path.put, ([obs], [action], [0], [next_obs], [False], [False])))
    assert {(w.action, w.steps) for w in sampled_windows(buffer)} == {(0, 2), (1, 1), (2, 1)}


def test_steady_mismatches_are_refused_and_rare_resets_never(any_path):
    buffer = ReplayBuffer(1, 100, n_step=3, device=any_path.device)
    for t in range(18):
        add(buffer, any_path, t + t // 2)
    for t in range(9):
        add(buffer, any_path, 2 * t, first=[True])
    for t in range(7):
        add(buffer, any_path, 2 * t)
    with pytest.raises(ValueError, match=r"differing from the previous next_obs.*reuses.*first="):  # noqa: PT012
        add(buffer, any_path, 50)
        len(buffer)  # a device tells of it later
    assert len(buffer) == 18 + 9 + 7
    add(buffer, any_path, 60), add(buffer, any_path, 61)
    assert len(buffer) == 18 + 9 + 7 + 2


def test_an_empty_buffer_cannot_be_sampled(path):
    buffer = ReplayBuffer(1, 4, device=path.device)
    for _ in range(2):
        with pytest.raises(ValueError, match="empty buffer"):
            buffer.sample(1)
        add(buffer, path, 0, mask=[False])


def test_sampling_is_uniform_over_unequal_envs_and_changes_nothing(path):
    buffer = ReplayBuffer(5, 40, n_step=3, device=path.device, seed=1)
    for t in range(60):
        obs = np.arange(5) * 100.0 + t
        mask, ends = t < np.array([0, 1, 7, 60, 60]), np.array([0, 0, 0, 1, 0])
        buffer.add(obs, obs, obs, obs + 1, ends, np.zeros(5), mask=mask)
    before = buffer.state_dict()
    counts = np.unique(path.get(buffer.sample(200_000))["obs"], return_counts=True)[1]
    assert len(counts) == len(buffer) == 1 + 7 + 20 + 40
    chi_square = ((counts - counts.mean()) ** 2 / counts.mean()).sum()
    assert 35 < chi_square < 110  # 67 degrees of freedom
    assert {**buffer.state_dict(), "draw": 0} == {**before, "draw": 0}


def test_a_seed_gives_the_same_samples_on_every_path(path):
    def samples(device, seed):
        buffer = fill(ReplayBuffer(7, 30, n_step=4, gamma=0.97, device=device, seed=seed), 50)
        return buffer.sample(100), buffer.sample(100)

    first, second = samples(None, 3)
    for batch, expected in zip(path.get(samples(path.device, 3)), (first, second), strict=True):
        for key, values in expected.items():
            assert batch[key].dtype == values.dtype
            np.testing.assert_allclose(batch[key], values, rtol=1e-6)
    assert (first["obs"] != second["obs"]).any()
    assert (first["obs"] != samples(None, 4)[0]["obs"]).any()


@pytest.mark.parametrize("dtype", ["bool", "uint8", "uint16", "int64", "float16", "float64"])
@pytest.mark.parametrize("shape", [(), (0,), (2, 3)])
def test_dtypes_are_kept_whatever_the_memory_order(path, dtype, shape):
    values = (np.arange(np.prod(shape, dtype=int)) % 3).reshape(shape).astype(dtype)
    strided = np.stack([values, values], -1).T.copy().T[None, ..., 1]
    read_only = np.broadcast_to(values, (1, *shape))
    buffer = ReplayBuffer(1, 4, device=path.device)
    buffer.add(strided, read_only, [1], path.put(read_only), [0], [0])
    batch = path.get(buffer.sample(2))
    for key in ("obs", "action", "next_obs"):
        np.testing.assert_array_equal(batch[key], np.stack([values] * 2), strict=True)


def test_bfloat16_and_gradients(path):
    obs = torch.tensor([[1.5, -3.0]], dtype=torch.bfloat16, requires_grad=True)
    buffer, loaded = (ReplayBuffer(1, 1, device=path.device) for _ in range(2))
    buffer.add(obs, obs, obs[:, 0], obs * 2, [False], [False])
    loaded.load_state_dict(buffer.state_dict())
    next_obs = loaded.sample(1)["next_obs"]
    assert next_obs.dtype == (torch.bfloat16 if path.device else np.float32)
    assert next_obs.tolist() == [[3.0, -6.0]]
    assert not getattr(buffer.sample(1)["reward"], "requires_grad", False)


def test_a_buffer_first_filled_in_inference_mode_can_be_filled_outside(path):
    with torch.inference_mode():
        buffer = ReplayBuffer(1, 4, device=path.device)
        add(buffer, path, 0)
    add(buffer, path, 1)
    assert len(buffer) == 2


def test_samples_and_inputs_share_no_memory_with_the_buffer(path):
    buffer, obs = ReplayBuffer(1, 4, device=path.device), path.put([[1.0]])
    buffer.add(obs, obs, [0], obs, [0], [0])
    obs[...] = 5
    first = buffer.sample(1)
    first["obs"][...] = 7
    assert buffer.sample(1)["obs"].item() == first["next_obs"].item() == 1
    assert first["obs"].item() == 7


def test_threads_do_not_change_samples(set_threads, monkeypatch):
    monkeypatch.setattr("vecprep._ops.threads.MIN_BYTES_PER_THREAD", 1)
    batches = []
    for count in (1, 3):
        set_threads(count)
        batches.append(fill(ReplayBuffer(2, 9, seed=0), 9, width=2000).sample(301))
    np.testing.assert_equal(*batches)


def test_meta_tensors_prove_that_nothing_is_read_back():
    buffer = ReplayBuffer(4, 10, n_step=3, device="meta")
    obs = {"pixels": torch.empty(4, 8, 8, dtype=torch.uint8, device="meta")}
    numbers = torch.empty(4, device="meta")
    for options in ({}, {"mask": numbers > 0, "first": numbers > 0}):
        buffer.add(obs, numbers, numbers, obs, numbers, numbers > 0, **options)
    batch = buffer.sample(6)
    assert batch["next_obs"]["pixels"].shape == (6, 8, 8)
    assert batch["discount"].is_meta


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"obs": np.zeros((3, 3), np.float32)}, ValueError, r"obs must have shape \(2, \.\.\.\)"),
        ({"next_obs": np.zeros((2, 4), np.float32)}, ValueError, r"next_obs .*\(2, 3\).*\(2, 4\)"),
        ({"next_obs": np.zeros((2, 3))}, TypeError, "dtype float32.*got float64"),
        ({"next_obs": {"a": np.zeros(2)}}, ValueError, r"a plain array.*the keys \['a'\]"),
        ({"action": ["left", "right"]}, TypeError, "action must hold real numbers"),
        ({"action": {}}, ValueError, "at least one array"),
        ({"reward": np.zeros(3)}, ValueError, r"reward must have shape \(2,\)"),
        ({"reward": np.zeros((2, 0))}, ValueError, "reward must"),
        ({"reward": np.array([0, np.nan])}, ValueError, "got nan for env 1"),
        ({"reward": np.array([1e300, 0])}, ValueError, "finite in float32"),
        ({"truncated": False}, ValueError, r"truncated must have shape \(2,\)"),
        ({"mask": [0, 2]}, ValueError, "not indices"),
        ({"first": [True]}, ValueError, r"first must have shape \(2,\)"),
    ],
)
@pytest.mark.parametrize("steps", [0, 6])
def test_a_refused_add_stores_nothing(path, steps, change, error, message):
    buffer = fill(ReplayBuffer(2, 4, device=path.device), steps)
    before = buffer.state_dict()
    step = random_step(np.random.default_rng(1), np.ones((2, 3), np.float32))
    with pytest.raises(error, match=message):
        buffer.add(**{**step, **change})
    assert buffer.state_dict() == before


def test_actions_may_change_precision_but_not_lose_their_fractions(path):
    floats, integers = (ReplayBuffer(1, 4, device=path.device, seed=0) for _ in range(2))
    for action in (np.float32([0.5]), np.float64([0.25])):
        floats.add([0], path.put(action), [0], [0], [0], [0])
    assert {w.action for w in sampled_windows(floats)} == {0.5, 0.25}
    add(integers, path, 0)
    with pytest.raises(TypeError, match="action must have dtype int64"):
        integers.add([1.0], [0.5], [0], [2.0], [0], [0])


def test_a_device_leaves_out_the_rewards_that_it_cannot_refuse():
    buffer = ReplayBuffer(1, 9, n_step=3, gamma=1.0, device="cpu", seed=0)
    with vecprep.use_device_path():
        for t, reward in enumerate([1.0, np.inf, 2.0]):
            buffer.add([t], [t], torch.tensor([reward]), [t + 1], [0], [0], first=[False])
            if t == 1:
                with pytest.raises(ValueError, match=r"earlier call.*reward must be finite"):
                    len(buffer)
        assert len(buffer) == 2
        assert {(w.obs, w.reward) for w in sampled_windows(buffer)} == {(0, 1), (2, 2)}


@pytest.mark.parametrize(
    "options",
    [
        {"num_envs": 0},
        {"capacity": 1e6},
        {"n_step": 0},
        {"gamma": 1.5},
        {"seed": -1},
        {"device": "gpu"},
    ],
)
def test_bad_arguments(options):
    with pytest.raises((TypeError, ValueError), match=f"{next(iter(options))} must be"):
        ReplayBuffer(**{"num_envs": 1, "capacity": 1, **options})


def test_a_buffer_too_large_is_refused_with_its_size():
    with pytest.raises(ValueError, match=r"needs 10\.9 TiB"):
        ReplayBuffer(10**6, 10**6)
    buffer, frames = ReplayBuffer(1, 10**7), np.zeros((1, 1000, 1000), np.uint8)
    with pytest.raises(MemoryError, match=r"needs 9\.1 TiB.*lower capacity"):
        buffer.add(frames, [0], [0], frames, [0], [0])
    buffer.add([0], [0], [0], [0], [0], [0])
    assert len(buffer) == 1


def test_the_limit_of_a_container_counts(tmp_path, monkeypatch):
    (tmp_path / "memory.max").write_text("1048576\n")
    monkeypatch.setattr(_memory, "_CONTAINER_LIMITS", [tmp_path / "memory.max"])
    with pytest.raises(MemoryError, match=r"only 1\.0 MiB"):
        ReplayBuffer(1, 100_000)


def test_100_000_procgen_frames_take_little_more_than_one_copy():
    frames, flags = np.zeros((50, 64, 64, 3), np.uint8), np.zeros(50, bool)
    step = frames, np.zeros(50, np.int64), np.zeros(50), frames, flags, flags
    ReplayBuffer(50, 1).add(*step)
    tracemalloc.start()
    buffer = ReplayBuffer(50, 2000, n_step=3)
    for _ in range(3):
        buffer.add(*step)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert 1 <= peak / (100_000 * frames[0].nbytes) < 1.01


def test_saving_skips_unused_slots_and_does_not_copy_a_full_store(tmp_path):
    file = tmp_path / "buffer.safetensors"
    vecprep.state.save(fill(ReplayBuffer(4, 100_000), 10), file)
    assert file.stat().st_size < 10_000

    full, size = fill(ReplayBuffer(4, 50), 50, width=10_000), 4 * 51 * 40_000
    tracemalloc.start()
    full._get_state()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < size / 100


def test_state_passes_through_weights_only():
    buffer, loaded, file = fill(ReplayBuffer(2, 5, gamma=0.5), 9), ReplayBuffer(2, 5), io.BytesIO()
    torch.save(buffer.state_dict(), file)
    file.seek(0)
    loaded.load_state_dict(torch.load(file, weights_only=True))
    np.testing.assert_equal(loaded.sample(20), buffer.sample(20))


def test_states_that_do_not_fit_change_nothing():
    buffer = fill(ReplayBuffer(2, 5), 9)
    before = buffer.state_dict()

    def filled_with(name, byte):
        return {name: {**before[name], "__array__": byte * len(before[name]["__array__"])}}

    for change, message in [
        (ReplayBuffer(3, 5).state_dict(), "num_envs=3"),
        (ReplayBuffer(2, 6).state_dict(), "capacity=6"),
        (filled_with("cursors", b"\x01"), "points outside"),
        (filled_with("table", b"\xff"), "points outside"),
        ({"obs": None}, "damaged"),
        ({"obs": before["action"]}, "saved obs is damaged"),
        ({"draw": 2**64}, "random state"),
        ({"gamma": 2.0}, "gamma"),
    ]:
        with pytest.raises(ValueError, match=message):
            buffer.load_state_dict({**before, **change})
        assert buffer.state_dict() == before


BOUNDS_CHECKED = """
import sys
from contextlib import suppress
import numpy as np
from vecprep.replay import PrioritizedReplayBuffer, ReplayBuffer
from vecprep._ops.numba.rows import gather

random = np.random.default_rng(0)
for num_envs, capacity in [(1, 1), (4, 2), (5, 7)]:
    buffer = ReplayBuffer(num_envs, capacity, n_step=4)
    for _ in range(200):
        obs, flags = random.integers(2, size=(2, num_envs)), random.random((3, num_envs)) < 0.2
        with suppress(ValueError):  # for obs that keep differing
            buffer.add(tuple(obs), tuple(obs), obs[0], tuple(obs), *flags[:2], mask=~flags[2])
        if len(buffer):
            buffer.sample(40)
    assert len(buffer)
    buffer = PrioritizedReplayBuffer(num_envs, capacity, n_step=4, frame_stack=3)
    for _ in range(200):
        frames, flags = random.integers(2, size=(num_envs, 4)), random.random((3, num_envs)) < 0.2
        with suppress(ValueError):
            buffer.add(frames[:, :3], flags[0], frames, frames[:, 1:], *flags[:2], mask=~flags[2])
        if len(buffer):
            buffer.update_priorities(buffer.sample_sequences(9, 9)["index"], random.random(9))
    assert len(buffer)
assert "torch" not in sys.modules
try:
    gather(np.empty(4, np.uint8), np.zeros((2, 4), np.uint8), np.array([2]), 0, 1)
except IndexError:
    print("the check is on")
"""


@pytest.mark.slow
def test_kernels_stay_in_bounds_and_need_no_torch():
    environment = {**os.environ, "NUMBA_BOUNDSCHECK": "1"}
    command = [sys.executable, "-c", BOUNDS_CHECKED]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.stdout == "the check is on\n", result.stderr


def test_both_paths_leave_the_same_state():
    def state():
        buffer, random = ReplayBuffer(3, 5, device="cpu", seed=0), np.random.default_rng(0)
        obs = np.zeros((3, 2), np.float32)
        for _ in range(40):
            step = random_step(random, obs + (random.random((3, 1)) < 0.2))
            buffer.add(**step, mask=random.random(3) < 0.8)
            obs = step["next_obs"]
        return buffer.state_dict()

    on_host = state()
    with vecprep.use_device_path():
        assert state() == on_host
