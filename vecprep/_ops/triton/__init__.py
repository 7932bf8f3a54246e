"""Fused kernels for CUDA and ROCm, in Triton."""

from vecprep._ops.triton import advantages, frames, images, moments, priorities, replay, returns

__all__ = ["advantages", "frames", "images", "moments", "priorities", "replay", "returns"]
