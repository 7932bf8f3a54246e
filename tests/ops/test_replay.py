"""Replay's operations on every implementation, against plain lists and Python's integers."""

import numpy as np
import pytest

from testing.paths import FUSED, PATHS
from tests.ops.splitmix import splitmix
from tests.replay.reference import Episode, held
from vecprep._ops import implementation_for, sum_tree
from vecprep._ops import ring as at


@pytest.fixture(
    params=[
        *(path for path in PATHS if path.name != "tensor"),  # the host's operations take arrays
        *(pytest.param(path, marks=pytest.mark.slow) for path in FUSED),
    ],
    ids=str,
)
def path(request):
    with request.param.active():
        yield request.param


class Filled:
    """Rings, a tree and plain episodes, after the same random steps. A frame is `width` bytes."""

    def __init__(self, path, num_envs, capacity, frames, width, steps):
        self.path, self.frames, self.width, slots = path, frames, width, capacity + frames
        self.ring = at.Ring(
            path.put(np.zeros((at.CURSORS, num_envs), np.int64)),
            path.put(np.zeros((num_envs, capacity, at.FIELDS), np.int32)),
            path.put(np.zeros((at.NOTES, num_envs), np.int64)),
            slots,
            [path.put(np.zeros((num_envs * slots, width), np.uint8))],
            [path.put(np.zeros((num_envs * capacity, 1), np.uint8))],
            [frames],
        )
        levels, first, size = sum_tree.measure(num_envs * capacity)
        floats, counts = (np.zeros(size, "f4"), np.zeros(1, "f4")), np.zeros(num_envs + 2, "i8")
        memory = map(path.put, (*floats, counts[2:], counts[:2]))
        self.tree = sum_tree.SumTree(*memory, levels, first, 1.0, 0.0, 1.0)
        self.ops, self.random = implementation_for(self.ring.cursors), np.random.default_rng(0)
        self.episodes = [[] for _ in range(num_envs)]
        for _ in range(steps):
            self.step()
        self.held = [start for own in self.episodes for start in held(own, capacity, frames)]

    def bits(self, rows):
        array = np.frombuffer(b"".join(rows), np.uint8)
        return self.path.put(array if self.path.device is None else array.reshape(len(rows), -1))

    def step(self):
        random, count, rows = self.random, len(self.episodes), []
        mask, ends, cuts, resets = random.random((4, count)) < [[0.9], [0.1], [0.1], [0.1]]
        for env, own in enumerate(self.episodes):
            own = own if mask[env] else []
            if resets[env] or not own or own[-1].terminated or own[-1].truncated:
                own.append(Episode([random.bytes(self.frames * self.width)]))
            obs = own[-1].observations[-1]
            row = random.bytes(1), random.integers(9), obs[self.width :] + random.bytes(self.width)
            own[-1].step(*row, ends[env], cuts[env])
            rows.append((obs, *row))
        obs, action, reward, next_obs = zip(*rows, strict=True)
        obs, action, next_obs = ([self.bits(part)] for part in (obs, action, next_obs))
        reward, *flags = map(self.path.put, (np.float64(reward), ends, cuts, mask))
        self.ops.replay.write(self.ring, at.Step(obs, action, reward, next_obs, *flags, None))
        self.ops.priorities.admit(self.tree, self.ring)

    def fetch(self, store, rows, frames=1):
        bits = self.path.get(self.ops.replay.fetch(store, rows, frames, self.ring.slots, True))
        return [row.tobytes() for row in bits.reshape(len(rows), -1)]

    def fetch_steps(self, obs_rows, action_rows):
        both = self.fetch(self.ring.observations[0], obs_rows, self.frames)
        half = len(action_rows)
        return both[:half], self.fetch(self.ring.actions[0], action_rows), both[half:]

    def lists(self, arrays):
        return [self.path.get(array).tolist() for array in arrays]


SIZES = [(1, 1, 1, 5, 3), (3, 7, 3, 9, 10), (131, 3, 2, 7, 5), (2, 2, 2, 4100, 3)]
each_size = pytest.mark.parametrize(("num_envs", "capacity", "frames", "width", "steps"), SIZES)


@each_size
def test_write_pick_expand_unroll_and_fetch(path, num_envs, capacity, frames, width, steps):
    filled = Filled(path, num_envs, capacity, frames, width, steps)
    ring, ops, counter = filled.ring, filled.ops.replay, path.put([2**62 + 5])
    rows = ops.pick(ring, counter, 9)
    starts = [filled.held[(splitmix(2**62 + 5 + i) >> 1) % len(filled.held)] for i in range(9)]
    assert counter.tolist() == [2**62 + 14]

    obs_rows, *numbers = ops.expand(ring, rows, min(3, capacity), path.put([0.5]))
    (obs, action, next_obs), (reward, *rest) = (
        filled.fetch_steps(obs_rows, rows),
        filled.lists(numbers),
    )
    found = zip(obs, action, reward, next_obs, *rest, strict=True)
    assert list(found) == [episode.window(t, 3, 0.5) for episode, t in starts]

    obs_rows, action_rows, *numbers = ops.unroll(ring, rows, 4)
    obs, action, next_obs = filled.fetch_steps(obs_rows, action_rows)
    reward, *rest = filled.lists(numbers)
    nothing = (bytes(frames * width), bytes(1), 0, bytes(frames * width), False, False, False)
    padded = [[(*step, True) for step in e.sequence(t, 4)] + [nothing] * 4 for e, t in starts]
    found = zip(obs, action, reward, next_obs, *rest, strict=True)
    assert list(found) == [step for sequence in padded for step in sequence[:4]]


@each_size
def test_priorities(path, num_envs, capacity, frames, width, steps):
    filled = Filled(path, num_envs, capacity, frames, 4, steps)
    tree, ring, ops = filled.tree, filled.ring, filled.ops.priorities
    masses = {}  # by index
    for env, own in enumerate(filled.episodes):
        added = sum(len(episode.rewards) for episode in own)
        kept = range(added - len(held(own, capacity, frames)), added)
        masses |= {serial * num_envs + env: 1 for serial in kept}
    index = filled.random.choice([*masses, 0], 150)  # the first may be long gone
    given = filled.random.integers(1, 9, 150)
    assert ops.update(tree, ring, path.put(index), path.put(-given, np.float32)) == -1
    masses |= {i: mass for i, mass in zip(index, given, strict=True) if i in masses}

    sums = path.get(tree.sums)
    assert sorted(sums[tree.first :][sums[tree.first :] > 0]) == pytest.approx(
        sorted(masses.values())
    )
    nodes = sums.reshape(-1, sum_tree.FAN).sum(1)
    np.testing.assert_allclose(sums[: len(nodes) - 1], nodes[1:], rtol=1e-6)

    rows, index, weight = filled.lists(ops.pick(tree, ring, path.put([7]), 40, 1.0))
    drawn = np.array([masses[i] for i in index])
    np.testing.assert_allclose(weight, drawn.min() / drawn, rtol=1e-5)
    for i, row in enumerate(rows):
        node = 0
        for level in range(tree.levels):
            fraction = ((splitmix(7 + i + (level << 56)) >> 41) + 0.5) / 2**23
            ends = sums[16 * node : 16 * node + 16].cumsum(dtype=float)
            node = 16 * node + np.searchsorted(ends, fraction * ends[-1], "right") + 1
        assert row == node - 1 - tree.first


@pytest.mark.parametrize(("frames", "runs", "run"), [(4, 70, 1), (3, 5, 3), (2, 3, 17)])
def test_regroup(path, frames, runs, run):
    mixed = np.random.default_rng(0).integers(256, size=(2, runs, frames, run), dtype=np.uint8)
    bits = path.put(mixed.reshape(-1) if path.device is None else mixed.reshape(2, -1))
    regroup = implementation_for(bits).replay.regroup
    apart = regroup(bits, frames, runs, run, True)
    assert path.get(apart).tobytes() == mixed.swapaxes(1, 2).tobytes()
    assert path.get(regroup(apart, frames, runs, run, False)).tobytes() == mixed.tobytes()


def test_a_draw_crosses_blocks_of_envs_and_of_draws(path):
    counts = np.random.default_rng(0).integers(3, size=1500)
    cursors = np.zeros((at.CURSORS, 1500), np.int64)
    cursors[at.HELD] = cursors[at.NEXT] = counts
    memory = cursors, np.zeros((1500, 3, at.FIELDS), np.int32), np.zeros((at.NOTES, 1500), np.int64)
    ring = at.Ring(*map(path.put, memory), 4, [], [], [])
    rows = implementation_for(ring.cursors).replay.pick(ring, path.put([0]), 1100)
    listed = [3 * env + position for env in range(1500) for position in range(counts[env])]
    assert rows.tolist() == [listed[(splitmix(i) >> 1) % len(listed)] for i in range(1100)]
