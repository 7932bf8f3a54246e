"""Fused kernels for CUDA and ROCm, in Triton."""

from vecprep._ops.triton import advantages, images, moments, replay, returns

__all__ = ["advantages", "images", "moments", "replay", "returns"]
