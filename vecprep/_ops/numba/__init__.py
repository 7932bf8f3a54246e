"""Arrays and CPU tensors, in kernels that Numba compiles."""

from vecprep._ops.numba import advantages, frames, images, moments, priorities, replay, returns

__all__ = ["advantages", "frames", "images", "moments", "priorities", "replay", "returns"]
