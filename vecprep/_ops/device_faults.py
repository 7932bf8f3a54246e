"""Bad values that a device has met, which the host learns of without waiting for it."""

import sys
from typing import Any

import numpy as np

from vecprep._arrays.backend import refuse_in_capture


class DeviceFaults:
    """A count for each kind of fault, in pinned host memory that a GPU writes to by itself.

    So a step launches nothing for them, and a replayed graph counts too. The host only reads.

    Attributes:
        counts: int32 [kind], for `triton.device_faults.report`.
    """

    def __init__(self, kinds: int, device: Any) -> None:
        refuse_in_capture("a first step", "run the same step once before the capture")
        torch = sys.modules["torch"]
        with torch.inference_mode(False):
            pinned = device.type == "cuda"
            both = torch.zeros(2, kinds, dtype=torch.int32, device="cpu", pin_memory=pinned)
            # Kernels add to one row. Torch's totals are copied over the other.
            self.counts, self._copied = both
            # This copy also keeps torch from reusing the pinned memory while kernels are queued.
            self._on_device = self._copied.to(device, non_blocking=pinned)
        self._array = both.numpy()
        self._seen = self._array.tobytes()

    def report(self, kind: int, flags: Any) -> None:
        """Count the flags that are set, in torch operations."""
        own = self._on_device
        own[kind].add_(flags.sum())
        if not (own.is_cpu or own.is_meta):
            self._copied.copy_(own, non_blocking=True)

    def poll(self) -> np.ndarray | None:
        """Return the counts that have arrived since the last call, or None."""
        if (now := self._array.tobytes()) == self._seen:
            return None
        before, self._seen = self._seen, now
        new = np.frombuffer(now, np.int32) - np.frombuffer(before, np.int32)
        return new.reshape(2, -1).sum(0)
