"""Bad values that a device has met, which the host learns of without waiting for it."""

import sys
from typing import Any

import numpy as np


class DeviceFaults:
    """A count for each kind of fault, in pinned host memory that a GPU writes to by itself.

    So a step launches nothing for them, and a replayed graph counts too. The host only reads.

    Attributes:
        counts: int32 [kind], for `triton.device_faults.report`.
    """

    def __init__(self, kinds: int, device: Any) -> None:
        torch = sys.modules["torch"]
        with torch.inference_mode(False):
            pinned = device.type == "cuda"
            self.counts = torch.zeros(kinds, dtype=torch.int32, device="cpu", pin_memory=pinned)
            # This copy also keeps torch from reusing the pinned memory while kernels are queued.
            self._on_device = self.counts.to(device, non_blocking=pinned)
        self._array = self.counts.numpy()
        self._seen = self._array.tobytes()

    def report(self, kind: int, flags: Any) -> None:
        """Count the flags that are set, in torch operations."""
        own = self._on_device
        own[kind].add_(flags.sum())
        if not (own.is_cpu or own.is_meta):
            self.counts.copy_(own, non_blocking=True)

    def poll(self) -> np.ndarray | None:
        """Return the counts that have arrived since the last call, or None."""
        if (now := self._array.tobytes()) == self._seen:
            return None
        before, self._seen = self._seen, now
        return np.frombuffer(now, np.int32) - np.frombuffer(before, np.int32)
