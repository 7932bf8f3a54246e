"""The fused kernels against the host path, in a CUDA graph, and beside their peers."""
