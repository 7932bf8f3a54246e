import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from tests.state.sync_ranks import RANKS, SCENARIOS
from vecprep import RunningMeanStd, sync
from vecprep._core import core_of, pooling
from vecprep.state._sync import _sending_device


@pytest.fixture(scope="module")
def rank_logs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    env = os.environ | {
        "GLOO_SOCKET_IFNAME": loopback,
        "MASTER_ADDR": "127.0.0.1",
        "OMP_NUM_THREADS": "1",
    }
    processes = [
        subprocess.Popen(
            [sys.executable, "-m", "tests.state.sync_ranks", str(rank), folder / "meeting"],
            cwd=Path(__file__).parents[2],
            env=env,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        for rank in range(RANKS)
    ]
    try:
        return [process.communicate(timeout=400)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()


@pytest.mark.slow
@pytest.mark.parametrize("name", [scenario.__name__ for scenario in SCENARIOS])
def test_on_three_gloo_processes(rank_logs, name):
    assert all(f"passed {name}\n" in log for log in rank_logs), "\n".join(rank_logs)


@given(
    history=st.sampled_from([0, 10, 10**6, 10**12]),
    turns=st.lists(st.lists(st.integers(0, 4), min_size=3, max_size=3), min_size=1, max_size=6),
    seed=st.integers(0, 99),
)
def test_pooling_is_as_exact_as_one_process_however_heavy_the_past(history, turns, seed):
    rng, alone, ranks = np.random.default_rng(seed), RunningMeanStd(), []
    alone.update_from_moments(1e4, 1.0, history)
    for _ in range(3):
        ranks.append(RunningMeanStd())
        ranks[-1].load_state_dict(alone.state_dict())
    for turn, lengths in enumerate(turns):
        for stats, length in zip(ranks, lengths, strict=True):
            batch = rng.normal(1e4 + turn, 2, length)
            stats.update(batch)
            alone.update(batch)
        histories = [pooling.history(core_of(stats)) for stats in ranks]
        for stats in map(core_of, ranks):
            pooling.adopt(stats, pooling.pool(stats, histories))
    for stats in ranks:
        assert stats.count == alone.count
        assert_allclose([stats.mean, stats.var], [alone.mean, alone.var], rtol=1e-10, atol=1e-11)


def test_ranks_with_unrelated_pasts_are_refused():
    ranks = [RunningMeanStd(), RunningMeanStd()]
    for value, stats in enumerate(ranks):
        stats.update([value])
        pooling.mark_synced(core_of(stats))
    with pytest.raises(ValueError, match="different statistics"):
        pooling.pool(core_of(ranks[0]), [pooling.history(core_of(stats)) for stats in ranks])


def test_a_lone_process_changes_nothing_but_a_launched_one_must_have_joined(monkeypatch):
    stats = RunningMeanStd()
    stats.update([1.0, 3.0])
    sync(stats)
    assert (stats.mean, stats.count) == (2, 2)
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(ValueError, match="init_process_group"):
        sync(stats)
    with pytest.raises(TypeError, match="Linear"):
        sync(torch.nn.Linear(1, 1))


@pytest.mark.parametrize(
    ("backend", "devices", "expected"),
    [
        ("gloo", [None, "cuda:1"], "cpu"),
        ("cpu:gloo,cuda:nccl", ["cuda:3"], "cpu"),
        ("nccl", [None, None], "cuda"),  # also what no named backend gives on a machine with a GPU
        ("nccl", ["cuda:3", "cuda:1"], "cuda:3"),
        ("nccl", [None, None, "cpu", "cuda:2"], "cuda:2"),
        ("xpu:xccl", [None], "xpu"),
    ],
)
def test_the_numbers_travel_on_the_groups_device_or_the_statistics(backend, devices, expected):
    backends = str(torch.distributed.BackendConfig(backend))
    assert (
        str(_sending_device(backends, [name and torch.device(name) for name in devices]))
        == expected
    )
