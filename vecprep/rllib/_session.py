"""Start Ray on this machine alone, or join the cluster that RAY_ADDRESS names."""

import os
import secrets
import site
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

import ray
from ray._private import ray_constants
from ray._raylet import AuthenticationTokenLoader  # type: ignore[attr-defined]


@contextmanager
def ray_session(**local_options: Any) -> Iterator[None]:
    """Start Ray on this machine alone, and stop it at the end of the `with` block.

    A plain `ray.init`, which building an algorithm calls, sends requests to the cloud providers'
    metadata addresses. This one sends none, and listens only on the loopback address. It joins
    the cluster that `RAY_ADDRESS` names, if any, and leaves a Ray that is connected as it is.

    Args:
        **local_options: For `ray.init`, such as `num_cpus`. Only a Ray that starts here gets them.
    """
    if ray.is_initialized():
        yield
        return
    if os.environ.get("RAY_ADDRESS", "local") not in ("", "local"):
        with ray.init():
            yield
        return
    with local_guard() as environment:
        with mock.patch.dict(os.environ, environment):
            context = _start(local_options)
        with context:
            yield


@contextmanager
def local_guard() -> Iterator[dict[str, str]]:
    """Keep Ray on this machine, and give the variables under which to start each of its nodes."""
    # Even with its dashboard and usage statistics off, Ray asks the cloud providers' metadata
    # services where it runs, unless a cluster file in the home folder tells it. So its processes
    # get a home of their own, and their token, which Ray would keep there, by the environment.
    os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))
    AuthenticationTokenLoader.instance().reset_cache()  # it may hold an earlier session's
    with tempfile.TemporaryDirectory(prefix="ray-home-") as home, _loopback_only():
        Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        yield {"HOME": home, "PYTHONUSERBASE": site.getuserbase()}


def _start(options: dict[str, Any], retries: int = 2) -> Any:
    try:
        return ray.init("local", **{"include_dashboard": False, **options})
    except Exception as error:
        # Ray gives its agents a fixed 15 seconds to come up, which a busy machine can miss.
        if not (retries and "timed out during startup" in str(error)):
            raise
    return _start(options, retries - 1)


@contextmanager
def _loopback_only() -> Iterator[None]:
    """Have Ray use the loopback address, not look for the one that other machines can reach."""
    switches = {"RAY_USAGE_STATS_ENABLED": "0", ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR: "0"}
    with (
        mock.patch.dict(os.environ, switches),
        mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False),  # read once, at import
    ):
        yield
