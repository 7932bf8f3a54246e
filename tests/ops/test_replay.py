"""Replay's operations on every implementation, against plain lists and Python's integers."""

import numpy as np
import pytest
import torch

from testing.paths import FUSED, PATHS
from tests.ops.splitmix import splitmix
from tests.replay.reference import Episode, held
from vecprep._ops import faults, implementation_for, sum_tree
from vecprep._ops import ring as at
from vecprep._ops.columns import Column, Columns, Stack
from vecprep._ops.device_faults import DeviceFaults
from vecprep._ops.generator import Generator
from vecprep._ops.numba import rows as host_rows
from vecprep._ops.replay_state import ReplayState
from vecprep._ops.torch import buffers as torch_buffers


@pytest.fixture(
    params=[*PATHS, *(pytest.param(path, marks=pytest.mark.slow) for path in FUSED)], ids=str
)
def path(request):
    with request.param.active():
        yield request.param


def empty_state(path, num_envs, capacity, frames, width, action):
    slots = capacity + frames
    obs = Column(path.put(np.zeros((num_envs * slots, width), np.uint8)), Stack(frames))
    return ReplayState(
        path.put(np.zeros((at.CURSORS, num_envs), np.int64)),
        path.put(np.zeros((num_envs, capacity, at.FIELDS), np.int32)),
        path.put(np.zeros((at.SCRATCH_ROWS, num_envs), np.int64)),
        slots,
        Columns(None, {"": obs}),
        Columns(None, {"": Column(path.put(action))}),
        reward_shape=(),
        tree=None,
        generator=Generator(0, counts_draws=True),
        gamma=path.put([0.5]),
        n_step=path.put([1]),
        fixed_n_steps=set(),
        faults=path.device and DeviceFaults(faults.KINDS, torch.device(path.device)),
    )


def sample(state, draw, count, n_step=1, length=None, beta=None):
    state.generator.state, state.n_step[:] = draw, n_step
    step = implementation_for(state.cursors).buffers.bind_sample(state)
    batch = step(count, n_step, length, beta)
    assert state.generator.state == draw + count
    return batch


class Filled:
    """Rings, a tree and plain episodes, after the same random steps. A frame is `width` bytes."""

    def __init__(self, path, num_envs, capacity, frames, width, steps):
        self.path, self.frames, self.width = path, frames, width
        levels, first, size = sum_tree.tree_size(num_envs * capacity)
        memory = map(path.put, (np.zeros(size, "f4"), np.zeros(1, "f4"), np.zeros(num_envs, "i8")))
        tree = sum_tree.MassTree(*memory, levels, first, 1.0, 0.0, 1.0)
        action = np.zeros((num_envs * capacity, 1), np.uint8)
        self.state = empty_state(path, num_envs, capacity, frames, width, action)._replace(
            tree=tree
        )
        self.ops, self.random = implementation_for(self.state.cursors), np.random.default_rng(0)
        self.episodes = [[] for _ in range(num_envs)]
        for _ in range(steps):
            self.step()
        self.held = [start for own in self.episodes for start in held(own, capacity, frames)]

    def bits(self, rows):
        array = np.frombuffer(b"".join(rows), np.uint8)
        return self.path.put(array.reshape(len(rows), -1))

    def step(self):
        random, count, rows = self.random, len(self.episodes), []
        mask, terminated, truncated, resets = random.random((4, count)) < [
            [0.9],
            [0.1],
            [0.1],
            [0.1],
        ]
        for env, own in enumerate(self.episodes):
            own = own if mask[env] else []
            if resets[env] or not own or own[-1].terminated or own[-1].truncated:
                own.append(Episode([random.bytes(self.frames * self.width)]))
            obs = own[-1].observations[-1]
            row = random.bytes(1), random.integers(9), obs[self.width :] + random.bytes(self.width)
            own[-1].step(*row, terminated[env], truncated[env])
            rows.append((obs, *row))
        obs, action, reward, next_obs = zip(*rows, strict=True)
        obs, action, next_obs = map(self.bits, (obs, action, next_obs))
        reward, *flags = map(self.path.put, (np.float64(reward), terminated, truncated, mask))
        step = obs, action, reward, next_obs, *flags, None
        assert self.ops.buffers.bind_add(self.state, *step)(*step) is True

    def steps_in(self, batch):
        """List a sample's steps as tuples, with observations and actions as bytes."""
        columns = [
            [row.tobytes() for row in array.reshape(-1, array.shape[-1])]
            if name in ("obs", "action", "next_obs")
            else array.ravel().tolist()
            for name, array in self.path.get(batch).items()
        ]
        return list(zip(*columns, strict=True))


SIZES = [(1, 1, 1, 5, 3), (3, 7, 3, 9, 10), (131, 3, 2, 7, 5), (2, 2, 2, 4100, 3)]
each_size = pytest.mark.parametrize(("num_envs", "capacity", "frames", "width", "steps"), SIZES)


@each_size
def test_windows_and_sequences(path, num_envs, capacity, frames, width, steps):
    filled = Filled(path, num_envs, capacity, frames, width, steps)
    state = filled.state._replace(tree=None)
    starts = [filled.held[(splitmix(2**62 + 5 + i) >> 1) % len(filled.held)] for i in range(9)]

    found = filled.steps_in(sample(state, 2**62 + 5, 9, n_step=min(3, capacity)))
    assert found == [episode.window(t, 3, 0.5) for episode, t in starts]

    found = filled.steps_in(sample(state, 2**62 + 5, 9, length=4))
    nothing = (bytes(frames * width), bytes(1), 0, bytes(frames * width), *[False] * 4)
    padded = [
        [(*step, True, t + i == 0) for i, step in enumerate(e.sequence(t, 4))] + [nothing] * 4
        for e, t in starts
    ]
    assert found == [step for sequence in padded for step in sequence[:4]]


@each_size
def test_priorities(path, num_envs, capacity, frames, width, steps):
    filled = Filled(path, num_envs, capacity, frames, 4, steps)
    state, tree = filled.state, filled.state.tree
    masses = {}  # by index
    for env, own in enumerate(filled.episodes):
        added = sum(len(episode.rewards) for episode in own)
        kept = range(added - len(held(own, capacity, frames)), added)
        masses |= {serial * num_envs + env: 1 for serial in kept}
    index = filled.random.choice([*masses, 0], 150)  # the first may be long gone
    given = filled.random.integers(1, 9, 150)
    update = path.put(index), path.put(-given, np.float32)
    assert filled.ops.buffers.bind_update(state, *update)(*update)
    masses |= {i: mass for i, mass in zip(index, given, strict=True) if i in masses}

    sums = path.get(tree.sums)
    assert sorted(sums[tree.first :][sums[tree.first :] > 0]) == pytest.approx(
        sorted(masses.values())
    )
    nodes = sums.reshape(-1, sum_tree.FAN).sum(1)
    np.testing.assert_allclose(sums[: len(nodes) - 1], nodes[1:], rtol=1e-6)

    batch = path.get(sample(state, 7, 40, beta=1.0))
    index, weight = batch["index"], batch["weight"]
    rows = index % num_envs * capacity + index // num_envs % capacity
    drawn = np.array([masses[i] for i in index])
    np.testing.assert_allclose(weight, drawn.min() / drawn, rtol=1e-5)
    for i, row in enumerate(rows):
        node = 0
        for level in range(tree.levels):
            fraction = ((splitmix(7 + i + (level << 56)) >> 41) + 0.5) / 2**23
            totals = sums[16 * node : 16 * node + 16].cumsum(dtype=float)
            node = 16 * node + np.searchsorted(totals, fraction * totals[-1], "right") + 1
        assert row == node - 1 - tree.first


@pytest.mark.parametrize(("frames", "runs", "run"), [(4, 70, 1), (3, 5, 3), (2, 3, 17)])
def test_regroup(path, frames, runs, run):
    mixed = np.random.default_rng(0).integers(256, size=(2, runs, frames, run), dtype=np.uint8)
    bits = path.put(mixed.reshape(-1) if path.device is None else mixed.reshape(2, -1))
    regroup = (host_rows if path.device is None else torch_buffers).regroup
    apart = regroup(bits, frames, runs, run, True)
    assert path.get(apart).tobytes() == mixed.swapaxes(1, 2).tobytes()
    assert path.get(regroup(apart, frames, runs, run, False)).tobytes() == mixed.tobytes()


def test_a_draw_crosses_blocks_of_envs_and_of_draws(path):
    counts = np.random.default_rng(0).integers(3, size=1500)
    state = empty_state(path, 1500, 3, 1, 1, action=np.arange(4500))
    state.cursors[at.HELD] = state.cursors[at.NEXT] = path.put(counts)
    rows = sample(state, 0, 1100)["action"]
    listed = [3 * env + position for env in range(1500) for position in range(counts[env])]
    assert rows.tolist() == [listed[(splitmix(i) >> 1) % len(listed)] for i in range(1100)]
