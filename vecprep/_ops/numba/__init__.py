"""Arrays and CPU tensors, in kernels that Numba compiles."""

from vecprep._ops.numba import advantages, buffers, frames, images, moments, returns  # noqa: F401
