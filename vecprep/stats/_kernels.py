"""The old name of `_ops.numba.moment_kernels`."""

from vecprep._ops.numba.moment_kernels import *  # noqa: F403
