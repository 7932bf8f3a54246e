"""Fused kernels for CUDA and ROCm, in Triton."""

from vecprep._ops.triton import (  # noqa: F401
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
