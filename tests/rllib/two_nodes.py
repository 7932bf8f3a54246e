"""Joins the tests' cluster through RAY_ADDRESS, adds a node on loopback, trains, and loses it."""

import os
import sys
import time
from pathlib import Path
from unittest import mock

import ray
from ray._private.node import Node
from ray._private.parameter import RayParams

from tests.rllib.support import BATCH, PATIENCE, assert_pooled, logged, tiny
from vecprep.rllib import NormalizeCallback, ScheduleCallback, normalizer_of, ray_session
from vecprep.rllib._session import local_guard
from vecprep.schedules import Linear


def start_node(environment):
    ports = dict.fromkeys(("node_manager_port", "min_worker_port", "max_worker_port"), 0)
    settings = RayParams(
        gcs_address=os.environ["RAY_ADDRESS"],
        num_cpus=1,
        resources={"seat": 1},
        object_store_memory=100_000_000,
        include_log_monitor=False,
        dashboard_agent_listen_port=None,
        **ports,
    )
    with mock.patch.dict(os.environ, environment):
        return Node(settings, head=False, spawn_reaper=False)


def train(log, node):
    schedule = ScheduleCallback.of(lr=Linear(0.01, 0, 100 * BATCH))
    config = tiny("PPO", NormalizeCallback, schedule, runners=2, log=str(log))
    config.env_runners(custom_resources_per_env_runner={"seat": 1})
    algorithm = config.fault_tolerance(env_runner_health_probe_timeout_s=0.1).build_algo()
    actors = algorithm.env_runner_group._worker_manager.actors()
    where = lambda _: ray.get_runtime_context().get_node_id()  # noqa: E731
    nodes = {ray.get(actor.apply.remote(where)): index for index, actor in actors.items()}
    assert len(nodes) == 2
    assert {each["NodeManagerAddress"] for each in ray.nodes()} == {"127.0.0.1"}
    for _ in range(2):
        algorithm.train()
    merged, lost = logged(log), nodes[node.node_id]
    assert_pooled(normalizer_of(algorithm).stats, merged)

    ray.get(actors[lost].sample.remote(num_timesteps=4))  # which it will never report
    node.kill_all_processes(check_alive=False, allow_graceful=False, wait=True)
    deadline = time.monotonic() + PATIENCE
    while any(each["Alive"] and each["NodeID"] == node.node_id for each in ray.nodes()):
        assert time.monotonic() < deadline
        time.sleep(0.2)

    reported = {name: data for name, data in merged.items() if name.startswith(f"{lost}-")}
    for iteration in (3, 4, 5):
        result = algorithm.train()
        assert result["fault_tolerance"]["num_healthy_workers"] == 1
        assert result["num_env_steps_sampled_lifetime"] == iteration * BATCH
        assert result["vecprep"]["lr"] == Linear(0.01, 0, 100)(iteration)
        assert_pooled(normalizer_of(algorithm).stats, logged(log) | reported)
    algorithm.stop()


if __name__ == "__main__":
    with local_guard() as environment, ray_session():
        second = start_node(environment)
        try:
            train(Path(sys.argv[1]), second)
        finally:
            second.kill_all_processes(check_alive=False, wait=True)
    print("went on with one node")
