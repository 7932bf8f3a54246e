"""A checkpoint makes no second copy of a buffer, unless a load replaces the buffer's data."""

import copy
import tracemalloc

import numpy as np
import pytest

import vecprep
from vecprep import replay
from vecprep.replay._storage import memory

ENVS, STEPS = 4, 200
FRAMES, NO = np.ones((ENVS, 4, 64, 64), np.uint8), np.zeros(ENVS, bool)
SIZE = STEPS * FRAMES.nbytes


def add(buffer, steps):
    for _ in range(steps):
        buffer.add(FRAMES, NO, np.ones(ENVS), FRAMES, NO, NO)


def add_rollouts(buffer, steps):
    for _ in range(steps // 20):
        buffer.add(np.broadcast_to(FRAMES, (20, *FRAMES.shape)), np.ones((20, ENVS)))


BUFFERS = {
    "replay": (lambda **options: replay.ReplayBuffer(ENVS, STEPS, **options), add),
    "prioritised": (lambda **options: replay.PrioritizedReplayBuffer(ENVS, STEPS, **options), add),
    "rollout": (lambda **options: replay.RolloutBuffer(ENVS, STEPS, **options), add),
    "phasic": (lambda **options: replay.PhasicBuffer(STEPS // 20, **options), add_rollouts),
}


def peak(call, *args):
    """Return the most that a call allocates, touched or not, over the size of a buffer's frames."""
    tracemalloc.start()
    try:
        call(*args)
        return tracemalloc.get_traced_memory()[1] / SIZE
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("fill", "device"),
    [
        (0.95, None),
        *(pytest.param(*case, marks=pytest.mark.slow) for case in [(0.5, "cpu"), (1, None)]),
    ],
)
@pytest.mark.parametrize("name", BUFFERS)
def test_saving_and_loading_add_less_than_a_tenth(tmp_path, name, fill, device):
    make, fill_up = BUFFERS[name]
    buffer, fresh, file = make(device=device), make(device=device), tmp_path / "state"
    own_size = peak(fill_up, buffer, int(fill * STEPS))
    assert peak(vecprep.save, buffer, file) < 0.1
    assert peak(vecprep.load, buffer, file) < own_size + 0.1  # staged, since it replaces data
    assert peak(vecprep.load, fresh, file) < own_size + 0.1
    assert peak(vecprep.load_state_dict, fresh, vecprep.state_dict(buffer)) < 0.1
    if empty := getattr(fresh, "clear", getattr(fresh, "end_phase", None)):
        empty()
        assert peak(vecprep.load, fresh, file) < 0.1


@pytest.mark.parametrize("name", BUFFERS)
def test_a_load_is_refused_if_all_that_it_stages_cannot_fit(tmp_path, monkeypatch, name):
    make, fill_up = BUFFERS[name]
    run, file = {"a": make(), "b": make()}, tmp_path / "state"
    for buffer in run.values():
        fill_up(buffer, 20)
    vecprep.save(run, file)
    saved = vecprep.state_dict(run)
    fill_up(run["a"], 20)
    before = vecprep.state_dict(run)
    (tmp_path / "memory.max").write_text(f"{SIZE + file.stat().st_size * 3 // 4}\n")
    monkeypatch.setattr(memory, "_CONTAINER_LIMITS", [tmp_path / "memory.max"])
    monkeypatch.setattr(memory, "_resident_bytes", lambda: SIZE)
    with pytest.raises(MemoryError, match="load into a new one"):
        vecprep.load(run, file)
    assert vecprep.state_dict(run) == before
    vecprep.load({"a": run["a"]}, file)
    assert vecprep.state_dict(run) == saved


@pytest.mark.parametrize("name", ["PrioritizedReplayBuffer", "RolloutBuffer"])
def test_a_load_adds_little_where_observations_are_small(tmp_path, name):
    kind, obs, no = getattr(replay, name), np.ones((500, 2), np.float32), np.zeros(500, bool)
    buffer = kind(500, 3000)
    for _ in range(3000):
        buffer.add(obs, no, no, obs, no, no)
    if kind is replay.RolloutBuffer:
        buffer.finish(lambda obs: obs[:, 0])
    vecprep.save(buffer, tmp_path / "state")
    tracemalloc.start()
    try:
        vecprep.load(loaded := kind(500, 3000), tmp_path / "state")
        kept, most = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert most < 1.1 * kept
    assert loaded.state_dict() == buffer.state_dict()


def test_a_shallow_copy_of_a_rollout_has_its_own_estimates():
    add(rollout := replay.RolloutBuffer(ENVS, 2), 2)
    rollout.finish(lambda obs: np.zeros(len(obs)), gamma=1.0, lambda_=1.0)
    copy.copy(rollout).advantages[:] = 0
    assert rollout.advantages[:, 0].tolist() == [2, 1]


def test_a_normaliser_is_read_without_the_buffer_beside_it(tmp_path):
    add(buffer := replay.ReplayBuffer(ENVS, STEPS), STEPS)
    vecprep.save({"buffer": buffer, "normalizer": vecprep.Normalizer(2)}, tmp_path / "state")
    assert peak(vecprep.load_normalizer, tmp_path / "state") < 0.1
