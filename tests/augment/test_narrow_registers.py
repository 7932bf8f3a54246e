import os
import subprocess
import sys

import numpy as np
import pytest

from vecprep.augment import RandomConv

CONVOLVE = """
import sys, numpy as np
from vecprep._ops.numba.simd import HAS_WIDE_REGISTERS
from vecprep.augment import RandomConv
assert not HAS_WIDE_REGISTERS
np.save(sys.argv[1], RandomConv(seed=0)(np.load(sys.argv[1])))
"""


@pytest.mark.slow
def test_the_convolution_is_the_same_without_avx512(tmp_path):
    """It takes another number of rows at once there."""
    images = np.random.default_rng(0).integers(256, size=(3, 19, 37, 3), dtype=np.uint8)
    np.save(file := tmp_path / "images.npy", images)
    plain_cpu = os.environ | {"NUMBA_CPU_NAME": "generic", "NUMBA_CPU_FEATURES": ""}
    subprocess.run([sys.executable, "-c", CONVOLVE, file], env=plain_cpu, check=True)
    # Without fused multiply-adds, a sum may round to the next level.
    np.testing.assert_allclose(np.load(file), RandomConv(seed=0)(images).astype(int), atol=1)
