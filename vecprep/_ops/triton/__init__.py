"""Fused kernels for CUDA and ROCm, in Triton."""

from vecprep._ops.triton import advantages, buffers, frames, images, moments, returns  # noqa: F401
