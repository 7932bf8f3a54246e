"""Arrays and CPU tensors, in kernels that Numba compiles."""

from vecprep._ops.numba import advantages, frames, images, moments, replay, returns

__all__ = ["advantages", "frames", "images", "moments", "replay", "returns"]
