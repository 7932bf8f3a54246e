import pytest

from tests.rllib.cluster import local_cluster


def pytest_itemcollected(item):
    item.add_marker(pytest.mark.slow)  # each needs Ray


@pytest.fixture(scope="package", autouse=True)
def cluster():
    with local_cluster():
        yield


@pytest.fixture
def build():
    """Build algorithms that stop with the test."""
    built = []

    def build(config, checkpoint=None):
        built.append(config.from_checkpoint(checkpoint) if checkpoint else config.build_algo())
        return built[-1]

    yield build
    for algorithm in built:
        algorithm.stop()
