"""What each release went on to give from what it stored."""

import lzma
import pickle
from functools import cache

import numpy as np

from tests.released import stored


@cache
def results(release, name="results"):
    file = stored(f"{name}.pickle*")[release, name]
    data = file.read_bytes()
    return pickle.loads(lzma.decompress(data) if file.suffix == ".xz" else data)


def write_results(folder, data, name="results"):
    (folder / f"{name}.pickle.xz").write_bytes(lzma.compress(pickle.dumps(data)))


def assert_same(result, expected, rtol=1e-6, atol=1e-7):
    if isinstance(expected, dict):
        assert result.keys() == expected.keys()
        result, expected = [result[key] for key in expected], list(expected.values())
    if isinstance(expected, list):
        for pair in zip(result, expected, strict=True):
            assert_same(*pair, rtol, atol)
    elif expected.dtype.kind == "f":  # the last digit depends on the CPU's fused multiply-add
        np.testing.assert_allclose(result, expected, rtol=rtol, atol=atol, strict=True)
    else:
        np.testing.assert_array_equal(result, expected, strict=True)
