"""Long and hostile use. `make stress` runs these at full length, and the tests run them shorter."""

import itertools
import multiprocessing
import os
import subprocess
import sys
import tempfile
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction

import numpy as np

import vecprep
from testing import failing_reads
from testing.free_env import FreeEnv
from testing.interrupts.subjects import SUBJECTS
from testing.interrupts.trials import TRIALS, faults
from vecprep.augment import Crop
from vecprep.wrappers import AugmentObservation, NormalizeObservation, NormalizeReward

_GRID = 1024  # every float32 from 8192 to 16384 is a whole number of 1024ths


def drift_error(samples: int, batch_size: int) -> float:
    """Return the larger relative error of mean and variance, against exact integer arithmetic."""
    rng, stats = np.random.default_rng(0), vecprep.RunningMeanStd()
    total = squares = 0
    for start in range(0, samples, 100 * batch_size):
        block = rng.standard_normal((100, batch_size), np.float32)
        block += np.float32(10_000 + 20 * start / samples)
        for batch in block:
            stats.update(batch)
        whole = ((block.ravel() - np.float32(10_000)) * _GRID).astype(np.int64)
        total, squares = total + int(whole.sum()), squares + int(whole @ whole)
    shift = Fraction(total, samples * _GRID)
    mean, var = 10_000 + shift, Fraction(squares, samples * _GRID**2) - shift**2
    if stats.count != samples:
        raise RuntimeError(f"counted {stats.count} of {samples} samples")
    pairs = [(stats.mean, mean), (stats.var, var)]
    return float(max(abs(Fraction(float(got)) / exact - 1) for got, exact in pairs))


def memory_growth(steps: int) -> int:
    """Return the bytes that a wrapper stack gains over `steps`, in which episodes end."""
    env = FreeEnv(np.random.default_rng(0).integers(0, 256, (4, 8, 8, 3), np.uint8), ending=1)
    stack = NormalizeReward(NormalizeObservation(AugmentObservation(env, Crop(2))))
    stack.reset()
    stack.step(None)
    tracemalloc.start()  # sees NumPy's and Numba's allocations too
    held = []
    for length in (3000, steps):
        for _ in range(length):
            stack.step(None)
        held.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    return held[1] - held[0]


def threaded_work(seed: int) -> bytes:
    """Run kernels on a batch that is large enough to be split."""
    frames = np.random.default_rng(seed).integers(0, 256, (768, 64, 64, 3), np.uint8)
    return vecprep.Normalizer()(Crop(seed=seed)(frames))[::111].tobytes()


def concurrency_faults(rounds: int) -> int:
    """Count the wrong results from several threads at once, and from children forked after."""
    before, seeds = vecprep.get_num_threads(), list(range(4))
    try:
        vecprep.set_num_threads(1)
        expected = [threaded_work(seed) for seed in seeds] * rounds
        vecprep.set_num_threads(3)
        with ThreadPoolExecutor(4) as threads:
            results = list(threads.map(threaded_work, seeds * rounds))
        with multiprocessing.get_context("fork").Pool(2) as children:
            results += children.map_async(threaded_work, seeds * rounds).get(timeout=300)
    finally:
        vecprep.set_num_threads(before)
    return sum(got != wanted for got, wanted in zip(results, expected * 2, strict=True))


_FIRST_CALLS = """
import sys, numpy as np, vecprep
for dtype in sys.argv[1:]:
    result = vecprep.Normalizer()(np.array([[0, 8], [4, 2]], dtype))
    if not np.allclose(result, [[-1, 1], [1, -1]]):
        sys.exit(f"{dtype} gave {result}")
"""


def cold_cache_faults(processes: int) -> int:
    """Count failures among processes that fill one empty kernel cache at once, and one after."""
    dtypes = ["float32", "uint8", "float64"]
    with tempfile.TemporaryDirectory() as cache:
        env = os.environ | {"NUMBA_CACHE_DIR": cache}
        command = [sys.executable, "-c", _FIRST_CALLS]
        racing = [subprocess.Popen([*command, dtypes[i % 3]], env=env) for i in range(processes)]
        codes = [process.wait() for process in racing]
        codes.append(subprocess.run([*command, *dtypes], env=env).returncode)
    return sum(code != 0 for code in codes)


def torn_states(trials: int) -> int:
    """Count the changes, loads and saves that Ctrl-C or another thread cut in half."""
    counts, found = dict.fromkeys(TRIALS, trials), 0
    for name, device in itertools.product(SUBJECTS, (None, "cpu")):
        for fault in faults(name, device, counts):
            print(fault, file=sys.stderr)
            found += 1
    return found


def failed_loads(trials: int) -> int:
    """Count the loads that a read which fails at a random place left neither done nor undone."""
    found = 0
    for name, device in itertools.product(failing_reads.BUFFERS, (None, "cpu")):
        for fault in failing_reads.faults(name, device, trials):
            print(fault, file=sys.stderr)
            found += 1
    return found
