"""Ray for tests: on loopback, patient with a busy machine, and leaving no folder in the home."""

import os
import tempfile
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

from vecprep.rllib import ray_session


@contextmanager
def local_cluster():
    paths = [str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH")]
    settings = {
        "RAY_ADDRESS": "local",
        "PYTHONPATH": os.pathsep.join(filter(None, paths)),
        "OMP_NUM_THREADS": "1",
        "GLOO_SOCKET_IFNAME": "lo",
        "RAY_worker_register_timeout_seconds": "600",
        "RAY_health_check_timeout_ms": "60000",
        "RAY_health_check_period_ms": "1000",
        "RAY_enable_worker_prestart": "0",
        "RAY_prestart_worker_first_driver": "0",
    }
    with (
        tempfile.TemporaryDirectory() as results,
        mock.patch("ray.tune.trainable.trainable.DEFAULT_STORAGE_PATH", results),
        mock.patch.dict(os.environ, settings),
        # Its CPUs are only slots, and its one seat lets a test place a runner on this node.
        ray_session(num_cpus=8, resources={"seat": 1}, object_store_memory=200_000_000),
    ):
        yield
