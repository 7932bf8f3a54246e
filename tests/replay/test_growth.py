"""A saved buffer goes on in a larger one, or in one with priorities."""

import tracemalloc

import numpy as np
import pytest

import vecprep
from testing.failing_reads import load_failing
from vecprep._persistence import blocks
from vecprep.replay import PrioritizedReplayBuffer, ReplayBuffer

STACKS = {"frame_stack": 2, "n_step": 2, "seed": 0}
KINDS = [
    (ReplayBuffer, ReplayBuffer),
    (ReplayBuffer, PrioritizedReplayBuffer),
    (PrioritizedReplayBuffer, PrioritizedReplayBuffer),
]


def add(buffer, times, width=3):
    """Env 0 has episodes of 5, env 1 one without end, env 2 stops early and env 3 never starts."""
    for t in times:
        obs = np.float32(
            [[[100 * env + t] * width, [100 * env + t + 1] * width] for env in range(4)]
        )
        ends, mask = np.array([t % 5 == 4, 0, 0, 0]), np.array([1, 1, t < 3, t > 30])
        buffer.add(obs, obs[:, 0, 0], obs[:, 0, 0], obs + 1, ends, 0 * ends, mask=mask > 0)
    return buffer


def contents(buffer):
    """Map each transition held to all that a sample says of it."""
    batch = buffer.sample(40 * len(buffer))
    names = ("action", "obs", "next_obs", "reward", "steps", "terminated", "weight", "index")
    columns = [batch[name].tolist() for name in names if name in batch]
    return {action: others for action, *others in zip(*columns, strict=True)}


@pytest.mark.parametrize("block", [13, 100, 1000])  # rows, envs, everything
@pytest.mark.parametrize(("old_kind", "kind"), KINDS)
def test_a_larger_buffer_holds_the_same_and_then_more(
    path, tmp_path, monkeypatch, old_kind, kind, block
):
    monkeypatch.setattr(blocks, "BLOCK_ELEMENTS", block)
    old = add(old_kind(4, 7, **STACKS), range(18))
    if old_kind is PrioritizedReplayBuffer:
        batch = old.sample(99)
        old.update_priorities(batch["index"], 1 + batch["action"] % 2)
    vecprep.save(old, tmp_path / "state")
    before = contents(old)
    new, used = (kind(4, 30, device=path.device, **STACKS) for _ in range(2))
    for buffer in (new, add(used, range(35))):
        vecprep.load(buffer, tmp_path / "state")
        found = contents(buffer)
        assert found.keys() == before.keys()
        for action, row in before.items():
            assert found[action][:5] == row[:5]
            assert found[action][5:][: len(row) - 5] == pytest.approx(row[5:])
    assert new.state_dict() == used.state_dict()
    added = {100 * env + t for env in (0, 1) for t in range(18, 32)} | {331}
    found = contents(add(new, range(18, 32)))
    assert found.keys() == before.keys() | added
    assert all(row[0] == [[action] * 3, [action + 1] * 3] for action, row in found.items())
    assert found[117][3] == 2  # the episode went on


@pytest.mark.parametrize("steps", [0, 2, 18])
def test_a_plain_state_gives_every_transition_the_first_priority(path, steps):
    plain = add(ReplayBuffer(4, 7, **STACKS), range(steps))
    new = PrioritizedReplayBuffer(4, 7, alpha=1, epsilon=0, device=path.device, **STACKS)
    vecprep.load_state_dict(add(new, range(9)), vecprep.state_dict(plain))
    assert len(new) == len(plain)
    if steps:
        assert contents(new).keys() == contents(plain).keys()
        new.update_priorities(path.put([contents(new)[200][-1]]), path.put([0.25]))
        weights = {action: row[-2] for action, row in contents(new).items()}
        assert weights == pytest.approx(dict.fromkeys(weights, 0.25**0.4) | {200: 1})


@pytest.mark.parametrize("steps", [0, 9])
@pytest.mark.parametrize(("old_kind", "kind"), KINDS)
def test_a_file_that_fails_changes_nothing(tmp_path, monkeypatch, old_kind, kind, steps):
    monkeypatch.setattr(blocks, "BLOCK_ELEMENTS", 32)
    vecprep.save(add(old_kind(4, 7, **STACKS), range(18)), file := tmp_path / "state")
    for place in range(0, 1100, 150):
        buffer, twin = (add(kind(4, 9, **STACKS), range(steps)) for _ in range(2))
        assert not load_failing(buffer, file, "bit", place)
        assert add(buffer, [9]).state_dict() == add(twin, [9]).state_dict()


def test_rows_that_are_wider_than_a_block(monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK_ELEMENTS", 4)
    old, new = add(ReplayBuffer(4, 3, **STACKS), range(7), 9), ReplayBuffer(4, 4, **STACKS)
    new.load_state_dict(old.state_dict())
    assert contents(new) == contents(old)


def test_a_smaller_buffer_and_one_without_priorities_refuse():
    small = add(ReplayBuffer(4, 6, **STACKS), range(3))
    before = small.state_dict()
    with pytest.raises(ValueError, match=r"capacity=7.*at least the saved one"):
        small.load_state_dict(ReplayBuffer(4, 7, **STACKS).state_dict())
    with pytest.raises(ValueError, match="got that of a PrioritizedReplayBuffer"):
        small.load_state_dict(PrioritizedReplayBuffer(4, 6, **STACKS).state_dict())
    assert small.state_dict() == before


def test_loading_into_an_empty_larger_buffer_adds_under_a_tenth(tmp_path):
    vecprep.save(add(ReplayBuffer(4, 200, **STACKS), range(250), 8192), tmp_path / "state")
    buffer, size = PrioritizedReplayBuffer(4, 210, **STACKS), 4 * 212 * 8192 * 4
    tracemalloc.start()
    try:
        vecprep.load(buffer, tmp_path / "state")
        assert size < tracemalloc.get_traced_memory()[1] < 1.1 * size
    finally:
        tracemalloc.stop()
