import numpy as np
import pytest

from tests.replay.reference import sampled_windows
from tests.replay.test_buffer import add
from vecprep.replay import ReplayBuffer, mix


def test_sequences_start_anywhere_and_end_at_the_newest_step(path):
    buffer = ReplayBuffer(1, 4, n_step=2, device=path.device, seed=0)
    for t in range(6):
        add(buffer, path, t, t)
    batch = path.get(buffer.sample_sequences(20, 3))
    assert set(map(tuple, batch["reward"].tolist())) == {(2, 3, 4), (3, 4, 5), (4, 5, 0), (5, 0, 0)}
    assert (batch["mask"] == (batch["reward"] > 0)).all()
    assert (batch["next_obs"] == (batch["obs"] + 1) * batch["mask"]).all()
    dtypes = [batch[key].dtype for key in ("reward", "terminated", "truncated", "mask")]
    assert dtypes == [np.float32, bool, bool, bool]


def test_short_episodes_are_padded_and_drawn_uniformly(path):
    buffer = ReplayBuffer(1, 20, device=path.device, seed=0)
    for t, ending in [(1, 0), (2, 1), (3, 2), (4, 0), (9, 0), (10, 0)]:  # a reset before 9
        add(buffer, path, t, 1, ending == 1, ending == 2)
    batch = path.get(buffer.sample_sequences(6000, 200))
    starts, counts = np.unique(batch["action"][:, :2], axis=0, return_counts=True)
    assert starts.tolist() == [[1, 2], [2, 0], [3, 0], [4, 0], [9, 10], [10, 0]]
    assert counts == pytest.approx([1000] * 6, rel=0.1)
    assert not any(values[:, 2:].any() for values in batch.values())
    assert (batch["terminated"] == (batch["action"] == 2)).all()
    assert (batch["truncated"] == (batch["action"] == 3)).all()


def test_n_step_can_be_set_and_is_then_saved(path):
    buffer, loaded = (ReplayBuffer(1, 9, n_step=n, device=path.device, seed=0) for n in (1, 2))
    for t in range(4):
        add(buffer, path, t)
    loaded.load_state_dict(buffer.state_dict())
    assert loaded.n_step == 2
    buffer.n_step = 3
    assert sorted(w.steps for w in sampled_windows(buffer)) == [1, 2, 3, 3]
    loaded.load_state_dict(buffer.state_dict())
    with pytest.raises(ValueError, match="n_step must be at least 1"):
        loaded.n_step = 0
    assert loaded.n_step == 3


@pytest.mark.parametrize("axes", [(1,), (2, 3)])
def test_rewards_keep_their_axes(path, axes):
    buffer, plain = (ReplayBuffer(1, 9, n_step=2, gamma=0.5, device=path.device) for _ in range(2))
    reward = np.arange(1.0, 1 + np.prod(axes)).reshape(1, *axes)
    for t in range(2):
        buffer.add([t], [t], path.put(reward), [t + 1], [0], [0])
    batch = path.get(buffer.sample(40))
    np.testing.assert_array_equal(batch["reward"][batch["steps"] == 2][:1], 1.5 * reward)
    assert batch["discount"].shape == (40,)
    assert buffer.sample_sequences(4, 5)["reward"].shape == (4, 5, *axes)
    with pytest.raises(ValueError, match=r"reward must have shape \(1, "):
        buffer.add([2], [2], [0.0], [3], [0], [0])
    with pytest.raises(ValueError, match="got inf for env 0"):
        buffer.add([2], [2], np.where(reward == reward.max(), np.inf, 0), [3], [0], [0])
    plain.add([0], [0], [0], [1], [0], [0])
    with pytest.raises(ValueError, match=r"a reward of buffer 1 has shape \(\)"):
        mix([buffer, plain], [1, 1], 2)


@pytest.mark.parametrize("sizes", [(0, 2), (2, 0), (2, 1.5)])
def test_bad_sizes_move_no_random_number(sizes):
    buffer = ReplayBuffer(1, 9)
    buffer.add([0], [0], [0], [1], [0], [0])
    before = buffer.state_dict()
    with pytest.raises((TypeError, ValueError), match=r"(batch_size|length) must be"):
        buffer.sample_sequences(*sizes)
    assert buffer.state_dict() == before
