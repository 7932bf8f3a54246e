"""Fused kernels for CUDA and ROCm, in Triton."""

from vecprep._ops.torch import resizing  # noqa: F401
from vecprep._ops.triton import advantages, buffers, frames, images, moments, returns  # noqa: F401
