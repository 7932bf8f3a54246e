"""Arrays and CPU tensors, in kernels that Numba compiles."""

from vecprep._ops.numba import (  # noqa: F401
    advantages,
    buffers,
    frames,
    images,
    moments,
    resizing,
    returns,
)
