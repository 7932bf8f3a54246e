"""How long a new process takes to import vecprep and step both normalising wrappers."""

import os
import statistics
import subprocess
import sys
import tempfile
import time

PROGRAM = """
import gymnasium as gym
from vecprep.wrappers import NormalizeObservation, NormalizeReward
envs = NormalizeReward(NormalizeObservation(gym.make_vec("CartPole-v1", num_envs=8)))
envs.reset(seed=0)
envs.step(envs.action_space.sample())
"""


def seconds() -> dict[str, float]:
    """Return the wall time of the whole process, with an empty kernel cache and then a full one."""
    with tempfile.TemporaryDirectory() as cache:
        times = []
        for _ in range(6):
            start = time.perf_counter()
            env = os.environ | {"NUMBA_CACHE_DIR": cache}
            subprocess.run([sys.executable, "-c", PROGRAM], env=env, check=True)
            times.append(time.perf_counter() - start)
    return {"cold kernel cache": times[0], "warm kernel cache": statistics.median(times[1:])}
