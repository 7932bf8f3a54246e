"""Arrays and CPU tensors, in kernels that Numba compiles."""

from vecprep._ops.numba import (  # noqa: F401
    advantages,
    frames,
    images,
    moments,
    priorities,
    replay,
    returns,
    rollouts,
    writing,
)
