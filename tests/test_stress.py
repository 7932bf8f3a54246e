import pytest

from testing import stress


def test_a_long_drifting_stream_stays_exact():
    assert stress.drift_error(10**7, 500) < 1e-9


def test_memory_is_flat():
    assert stress.memory_growth(10_000) < 20_000


@pytest.mark.slow
def test_threads_and_forks():
    assert stress.concurrency_faults(2) == 0


@pytest.mark.slow
def test_processes_fill_a_cold_cache_at_once():
    assert stress.cold_cache_faults(3) == 0


def test_a_failing_read_changes_every_object_or_none():
    assert stress.failed_loads(12) == 0
