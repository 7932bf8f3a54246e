import gc
import os
from pathlib import Path

# The tests' tensors are small, and torch's idle threads would spin on the other workers' cores.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
# Or the tests that run beside Ray starve its workers.
os.environ.setdefault("RAY_worker_niceness", "0")
os.environ.setdefault("NO_ALBUMENTATIONS_UPDATE", "1")

import pytest
from hypothesis import HealthCheck, settings

import vecprep
from testing.paths import FUSED, PATHS

# The first example of a property test compiles kernels, so no deadline can hold.
settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=40,
    suppress_health_check=[HealthCheck.too_slow, HealthCheck.function_scoped_fixture],
)
settings.load_profile("seeded")

# These run in an environment or a process of their own, so the search for doctests skips them.
collect_ignore = ["compat", "gpu/direct_launch.py"]

LONGEST = (
    "tests/gpu/test_cases.py::test_every_kernel_compiles",
    "tests/augment/test_bounds.py",
    "tests/rllib/",
    "tests/examples/",
)


def pytest_configure():
    vecprep.set_num_threads(2)  # large batches are still split, whatever OMP_NUM_THREADS says
    paths = [os.environ.get("PYTHONPATH"), str(Path(__file__).with_name("startup"))]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))


def pytest_collection_modifyitems(config, items):
    """Under xdist, start the longest tests first, so that no worker is left alone with them."""

    def rank(item):
        matches = (index for index, name in enumerate(LONGEST) if item.nodeid.startswith(name))
        return next(matches, len(LONGEST))

    if hasattr(config, "workerinput"):
        items.sort(key=rank)


def pytest_collection_finish():
    gc.freeze()  # what has been imported stays, so later collections need not walk it


@pytest.fixture(params=PATHS, ids=str)
def path(request):
    """Run a test on arrays, on CPU tensors, on the device path, and on CUDA where there is one."""
    with request.param.active():
        yield request.param


@pytest.fixture(params=[*PATHS, *FUSED], ids=str)
def any_path(request):
    """Run a test as `path` does, and on the fused kernels. Their interpreter needs small sizes."""
    with request.param.active():
        yield request.param


@pytest.fixture
def set_threads():
    before = vecprep.get_num_threads()
    yield vecprep.set_num_threads
    vecprep.set_num_threads(before)


@pytest.fixture
def local_ray():
    from tests.rllib.cluster import local_cluster

    with local_cluster():
        yield
