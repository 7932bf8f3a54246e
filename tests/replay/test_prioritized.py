import numpy as np
import pytest
import torch

import vecprep
from vecprep.replay import PrioritizedReplayBuffer, ReplayBuffer, mix


def add(buffer, t):
    """Add a step whose observation is its serial number, through all envs."""
    obs, no = t * buffer.num_envs + np.arange(buffer.num_envs), np.zeros(buffer.num_envs, bool)
    buffer.add(obs, obs, no, obs + buffer.num_envs, no, no)


def filled(path, steps, capacity=9, num_envs=1, **options):
    options = {"alpha": 1, "epsilon": 0, "device": path.device, "seed": 0, **options}
    buffer = PrioritizedReplayBuffer(num_envs, capacity, **options)
    for t in range(steps):
        add(buffer, t)
    return buffer


def indices(path, buffer):
    """Return the index of each transition, oldest first."""
    batch = path.get(buffer.sample(50 * len(buffer)))
    return batch["index"][np.unique(batch["obs"], return_index=True)[1]]


def masses(path, buffer):
    """Return each transition's mass over the least, oldest first."""
    batch = path.get(buffer.sample(300 * len(buffer), beta=1.0))
    return pytest.approx(1 / batch["weight"][np.unique(batch["obs"], return_index=True)[1]], 1e-5)


def test_draws_and_weights_follow_the_priorities(path):
    buffer = filled(path, 3, alpha=0.5)
    buffer.update_priorities(path.put(indices(path, buffer)), path.put([1.0, -4.0, 9.0]))
    batch = path.get(buffer.sample(60_000, beta=1.0))
    assert np.bincount(batch["obs"]) / 60_000 == pytest.approx([1 / 6, 2 / 6, 3 / 6], abs=0.006)
    np.testing.assert_allclose(batch["weight"], 1 / (batch["obs"] + 1), rtol=1e-6)
    assert (batch["weight"].dtype, batch["index"].dtype) == (np.float32, np.int64)
    assert buffer.sample(1)["weight"].item() == 1  # the largest of its batch


def test_a_deep_tree_draws_in_proportion(path):
    buffer = filled(path, 40, capacity=700, num_envs=7, epsilon=0.5)
    index, priorities = indices(path, buffer), np.arange(280) % 5
    buffer.update_priorities(index, priorities)
    expected = 200_000 * (priorities + 0.5) / (priorities + 0.5).sum()
    counts = np.bincount(path.get(buffer.sample(200_000))["obs"])
    assert 200 < ((counts - expected) ** 2 / expected).sum() < 370  # 279 degrees of freedom


@pytest.mark.parametrize(("alpha", "priorities"), [(0, [0, 1e30, 5]), (0.6, [0, 0, 0])])
def test_equal_masses_are_uniform(path, alpha, priorities):
    buffer = filled(path, 3, alpha=alpha)
    buffer.update_priorities(indices(path, buffer), priorities)
    batch = path.get(buffer.sample(30_000))
    assert np.bincount(batch["obs"]) == pytest.approx([10_000] * 3, rel=0.04)
    assert (batch["weight"] == 1).all()


def test_a_new_transition_gets_the_largest_priority_so_far(path):
    buffer = filled(path, 2)
    first, second = indices(path, buffer)
    buffer.update_priorities([first], [0.25])
    add(buffer, 2)
    buffer.update_priorities([second], [2.0])
    buffer.update_priorities([second], [0.5])
    add(buffer, 3)
    assert masses(path, buffer) == [1, 2, 1, 8]


def test_an_overwritten_transition_is_passed_over_and_the_last_repeat_wins(path):
    buffer = filled(path, 2, capacity=2)
    gone, kept = indices(path, buffer)
    add(buffer, 2)
    buffer.update_priorities(path.put([kept, kept, gone, kept, gone]), path.put([3, 5, 9, 2.0, 7]))
    assert masses(path, buffer) == [2, 1]


@pytest.mark.slow
def test_ten_million_updates_leave_no_trace_in_empty_rows(path):
    buffer, random = filled(path, 1, capacity=300, num_envs=3), np.random.default_rng(0)
    rounds = 100 if path.name == "device" else 500  # of a fifth the updates, on the slow path
    for t in range(1, rounds + 1):
        obs, ended = 3 * t + np.arange(3), random.random(3) < 0.2
        buffer.add(obs, obs, ended, obs + 3, ended, ended, mask=np.array([True, True, t < 5]))
        newest = path.get(buffer.sample(2000))
        assert (newest["obs"] == newest["action"]).all()
        assert (newest["next_obs"] == newest["obs"] + 3).all()
        assert {3 * t, 3 * t + 1} & set(newest["obs"])
        index = np.tile(newest["index"], 10)
        buffer.update_priorities(index, 10 ** random.uniform(-6, 6, 20_000))


@pytest.mark.parametrize(
    ("index", "priorities", "error", "message"),
    [
        ([0, 1], [2.0, np.nan], ValueError, "must be finite, got nan in place 1"),
        ([0, 1], [-np.inf, 2.0], ValueError, "must be finite"),
        ([0, 1], [[1.0], [2.0]], ValueError, r"shape of index, \(2,\), got \(2, 1\)"),
        ([0.0, 1.0], [1.0, 2.0], TypeError, "index must be the integers"),
        ([True, False], [1.0, 2.0], TypeError, "index must be the integers"),
        ([0, 3], [5.0, 2.0], ValueError, "index 3 names no transition"),
        ([0, -1], [5.0, 2.0], ValueError, "its own sample"),
        ([0, 2**62], [5.0, 2.0], ValueError, "its own sample"),
    ],
)
def test_a_refused_update_changes_nothing(path, index, priorities, error, message):
    buffer = filled(path, 3)
    before = buffer.state_dict()
    if path.name in ("device", "cuda") and message.startswith(("index 3", "its own")):
        buffer.update_priorities(index[1:], priorities[1:])
        with pytest.raises(ValueError, match=r"earlier call.*own sample"):
            len(buffer)
    else:
        with pytest.raises(error, match=message):
            buffer.update_priorities(index, priorities)
    assert buffer.state_dict() == before


@pytest.mark.parametrize("fused", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_device_leaves_out_the_priorities_that_it_cannot_refuse(fused):
    from testing.paths import KERNELS, Path

    path = KERNELS if fused else Path("device", "cpu")
    with path.active():
        buffer = filled(path, 2)
        given = torch.tensor([3, np.nan, np.inf], device=path.device, requires_grad=True)
        buffer.update_priorities(path.put([1, 1, 0]), given)
        with pytest.raises(ValueError, match=r"priorities must be finite \(2 left out"):
            len(buffer)
        batch = path.get(buffer.sample(40, beta=path.put(1.0, np.float32)))
    np.testing.assert_allclose(batch["weight"], np.where(batch["obs"], 1 / 3, 1), rtol=1e-6)


def test_the_same_draws_follow_a_load(path, tmp_path):
    buffer, loaded = (filled(path, steps, 400, 3, alpha=0.6) for steps in (50, 70))
    index = indices(path, buffer)
    buffer.update_priorities(index, 10 ** np.random.default_rng(0).uniform(-3, 3, len(index)))
    vecprep.save(buffer, tmp_path / "buffer")
    vecprep.load(loaded, tmp_path / "buffer")
    for each in (buffer, loaded):
        add(each, 50)
        each.update_priorities(index[:9], np.arange(9))
    np.testing.assert_equal(path.get(loaded.sample(50_000)), path.get(buffer.sample(50_000)))


def test_states_that_do_not_fit_change_nothing(path):
    buffer = filled(path, 3)
    before = buffer.state_dict()

    def with_masses(*values):
        array = {**before["masses"]["values"], "__array__": np.float32(values).tobytes()}
        return {"masses": {"dtype": "float32", "values": array}}

    for change, message in [
        (filled(path, 3, alpha=0.5).state_dict(), "alpha=0.5"),
        (ReplayBuffer(1, 999).state_dict(), "capacity=999"),
        (with_masses(1, np.nan, 1, 0), "priorities are damaged"),
        (with_masses(1, -1, 1, 0), "priorities are damaged"),
        (with_masses(0, 0, 0, 0), "priorities are damaged"),
        ({"largest": -1.0}, "largest priority"),
    ]:
        with pytest.raises(ValueError, match=message):
            buffer.load_state_dict({**before, **change})
        assert buffer.state_dict() == before


def test_meta_tensors_prove_that_nothing_is_read_back():
    buffer = PrioritizedReplayBuffer(4, 99, n_step=3, frame_stack=2, stack_axis=-1, device="meta")
    obs, numbers = torch.empty(4, 8, 6, device="meta"), torch.empty(4, device="meta")
    buffer.add(obs, numbers, obs[:, 0], obs, numbers, numbers)
    buffer.n_step, buffer.gamma = 2, 0.5
    for batch in (buffer.sample(5, numbers[0]), buffer.sample_sequences(5, 3)):
        buffer.update_priorities(batch["index"], batch["weight"])
    assert (batch["obs"].shape, batch["reward"].shape) == ((5, 3, 8, 6), (5, 3, 6))


def test_bad_use(path):
    for options in ({"alpha": -1}, {"epsilon": float("nan")}):
        with pytest.raises(ValueError, match=f"{next(iter(options))} must be"):
            PrioritizedReplayBuffer(1, 9, **options)
    with pytest.raises(TypeError, match="beta"):
        PrioritizedReplayBuffer(1, 9, beta=0.4)
    with pytest.raises(ValueError, match="empty buffer"):
        filled(path, 0).sample(1)
    buffer = filled(path, 2)
    before = buffer.state_dict()
    with pytest.raises(ValueError, match="beta must be"):
        buffer.sample(1, beta=1.5)
    with pytest.raises(TypeError, match="sample it yourself"):
        mix([buffer], [1], 4)
    buffer.update_priorities([], [])
    assert buffer.state_dict() == before
