"""An array of state that stays on whichever side last wrote to it."""

import sys
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from vecprep._batch.backend import (
    CACHE_LINE,
    has_float64,
    is_capturing,
    is_compiling,
    takes_device_path,
    to_numpy,
)


def _aligned_copy(values: np.ndarray) -> np.ndarray:
    """Copy to the start of a cache line, so that no vector of a kernel straddles two."""
    memory = np.empty(values.nbytes + CACHE_LINE, np.uint8)
    start = -memory.ctypes.data % CACHE_LINE
    copy = memory[start : start + values.nbytes].view(values.dtype).reshape(values.shape)
    copy[...] = values
    return copy


class Resident:
    """State that kernels update as a NumPy array and the device path as a tensor.

    It is copied only when its users change sides, so a step on a device never waits for the host.
    The tensor is kept, and updated in place, so that a captured CUDA graph stays valid.

    Attributes:
        writable: What `write` would give, for callers that count nanoseconds; None if it would
            first have to copy.
    """

    def __init__(self, array: np.ndarray) -> None:
        self._tensor: Any = None
        self._tensor_is_newer = False
        self._sent: np.ndarray | None = None  # the tensor's values, while the host's may differ
        self._is_shared, self.shape = False, array.shape
        self._changes_unseen = False  # as in a graph, or through a shared tensor
        self._derived: tuple[Any, Hashable, Any] | None = None
        self._lent: np.ndarray | None = None  # a user's copy of shared values, and one to compare
        self._hold(array)
        self.writable: np.ndarray | None = self._array

    def __reduce__(self) -> tuple[Any, ...]:
        return Resident, (self.read().copy(),)

    def _hold(self, values: np.ndarray) -> None:
        """Keep a copy of the values as the host's."""
        self.writable = None
        if self._is_shared:
            self._array[...], self._lent = values, None
            return
        torch = None if is_compiling() else sys.modules.get("torch")
        array = values.copy() if is_compiling() else _aligned_copy(values)
        # For torch.compile, whose own view of an array fails in inference mode.
        self._view = None if torch is None else torch.from_numpy(array)
        self._array: np.ndarray = array

    def _leave_tensor(self) -> None:
        """Note that the host's values, which are the tensor's now, may change."""
        if self._tensor is not None and self._tensor is not self._view and self._sent is None:
            self._sent = self._array.copy()
        self._tensor_is_newer = False

    def _take_edits(self) -> None:
        if self._lent is not None:
            copy, seen = self._lent
            np.copyto(self._array, copy, where=copy != seen)
            seen[...] = copy

    def read(self) -> np.ndarray:
        """Give the values on the host, not to be changed or kept."""
        self._take_edits()
        if self._tensor_is_newer and not self._tensor.is_meta:
            return self._tensor.to("cpu", copy=True).numpy()
        return self._array

    def lend(self) -> np.ndarray:
        """Give the values to a user. Updates leave them alone; host edits until then count."""
        if self._tensor_is_newer:
            copy = self.read().copy()
            copy.flags.writeable = False  # an edit could not reach the device
            return copy
        self.writable = None
        self._leave_tensor()
        if not self._is_shared:
            return self._array
        values = self.read()
        if self._lent is None or not np.array_equal(self._lent[0], values):
            self._lent = np.stack([values, values])
        return self._lent[0]

    def write(self) -> np.ndarray:
        """Give the values on the host, to be changed in place."""
        if self.writable is None:
            self._hold(self.read())
            self._leave_tensor()
            self.writable = self._array
        return self._array

    def assign(self, values: np.ndarray) -> None:
        """Replace the values where they are."""
        self._hold(values)
        if self._tensor is not None:
            self._send()

    def _send(self) -> None:
        torch, self._derived = sys.modules["torch"], None
        with torch.inference_mode(self._tensor.is_inference()):
            self._tensor.copy_(torch.from_numpy(self._array))
        self._sent = None

    def clear(self, mask: Any = None) -> None:
        """Zero all values, or those where `mask` is True, without leaving a device."""
        if takes_device_path(mask):
            tensor = self.on(mask.device, write=True)
            tensor.masked_fill_(mask.to(tensor.device), 0)
        elif mask is None:
            self.assign(np.zeros_like(self._array))
        else:
            self.assign(np.where(to_numpy(mask), self._array.dtype.type(0), self.read()))

    def move_to(self, device: Any) -> None:
        """Follow a module's `to`. A move to the CPU frees the device's memory."""
        if device.type != "cpu":
            self.on(device)
        elif self._tensor is not self._view:
            self.write()
            self._tensor = self._sent = self._derived = None

    def share(self, device: Any) -> Any:
        """Give a tensor that from now on is the values: updates show in it, and edits count."""
        torch, self._changes_unseen = sys.modules["torch"], True
        self._take_edits()
        if device.type != "cpu" and has_float64(device):
            return self.on(device, write=True)
        if not (self._is_shared and self._tensor is self._view):
            with torch.inference_mode(False):
                view = torch.from_numpy(self.write())
            self._tensor, self._view, self._sent, self._is_shared = view, view, None, True
        return self._tensor

    def on(self, device: Any, *, write: bool = False) -> Any:
        """Give the values as a tensor on `device`, or on the CPU if that lacks float64."""
        torch, tensor = sys.modules["torch"], self._tensor
        if not has_float64(device):
            device = torch.device("cpu")
        if not is_compiling():
            self._take_edits()
        if is_compiling():
            if tensor is None or tensor.device != device or self._sent is not None:
                if tensor is None or tensor.is_meta or self._sent is not None:
                    tensor = self._traced_array()
                tensor = tensor.to(device, copy=True)
                if not write or torch.compiler.is_exporting():
                    return tensor  # an export would leave a fake tensor behind
                self._tensor, self._sent = tensor, None
        # One that a compiled call made in inference mode takes no update outside it.
        elif tensor is None or tensor.device != device or tensor.is_inference():
            if self._tensor_is_newer:
                self._hold(self.read())
            with torch.inference_mode(False):  # or no update outside that mode could follow
                tensor = torch.tensor(self._array, device=device)
            self._tensor, self._sent = tensor, None
        elif self._sent is not None:
            if not np.array_equal(self._sent, self._array):  # a capture takes no copy from the host
                self._send()
            self._sent = None
        self.writable = None
        if write:
            self._tensor_is_newer, self._derived, self._lent = True, None, None
            self._changes_unseen = self._changes_unseen or is_compiling() or is_capturing()
        return tensor

    def derive(self, device: Any, key: Hashable, compute: Callable[[Any], Any]) -> Any:
        """Give `compute` of the tensor, which `key` names, and keep it until the values change."""
        torch, tensor = sys.modules["torch"], self.on(device)
        if is_compiling() or self._changes_unseen or is_capturing() or torch.jit.is_tracing():
            return compute(tensor)
        derived = self._derived
        if derived is None or derived[0] is not tensor or derived[1] != key:
            with torch.inference_mode(False):  # or autograd could not save the result
                derived = self._derived = tensor, key, compute(tensor)
        return derived[2]

    def _traced_array(self) -> Any:
        torch = sys.modules["torch"]
        if torch.compiler.is_exporting():
            from vecprep._batch.exporting import as_constant

            return as_constant(self)
        return torch.from_numpy(self._array) if self._view is None else self._view
