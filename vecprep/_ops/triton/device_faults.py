"""Counting faults from inside a kernel. `_ops/device_faults.py` has the host's side."""

# mypy: allow-untyped-defs

import triton
import triton.language as tl


@triton.jit
def report(counts, kind, flags):
    """Count a block's flags that are set. With none, host memory is not touched."""
    found = tl.sum(flags.to(tl.int32))
    if found > 0:
        tl.atomic_add(counts + kind, found, sem="relaxed")
