"""The array behind statistics, which users and torch modules can see and edit."""

import sys
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from vecprep._arrays.backend import has_float64, is_compiling
from vecprep._ops.mirrored import MirroredArray


class ExposedArray(MirroredArray):
    """A `MirroredArray` that can be lent to a user, or shared with a module's `state_dict`."""

    def __init__(self, array: np.ndarray) -> None:
        self._is_shared = False
        self._may_change_unseen = False  # through a shared tensor, or compiled code
        self._cached: tuple[Any, Hashable, Any] | None = None
        # While shared: the copy that a user was lent, and a second one to find their edits by.
        self._lent: np.ndarray | None = None
        super().__init__(array)

    def read(self) -> np.ndarray:
        self._apply_edits()
        return super().read()

    def write(self) -> np.ndarray:
        if self.writable is not None:
            return self._array
        self.order.refuse_change("a step on the host", "pass tensors on the graph's device")
        return super().write()

    def lend(self) -> np.ndarray:
        """Return the values for a user. Edits count until the next update, which leaves them be."""
        if self._tensor_is_newer or self.order.is_captured:
            copy = self.read().copy()
            copy.flags.writeable = False  # an edit could not reach the device
            return copy
        self.writable = None  # so the next write moves to new memory
        self._make_host_current()
        if not self._is_shared:
            return self._array
        values = self.read()
        if self._lent is None or not np.array_equal(self._lent[0], values):
            self._lent = np.stack([values, values])
        return self._lent[0]

    def share(self, device: Any) -> Any:
        """Return a tensor that from now on is the values: updates show in it, and edits count."""
        torch, self._may_change_unseen = sys.modules["torch"], True
        self._apply_edits()
        if self.order.is_captured or (device.type != "cpu" and has_float64(device)):
            return self.on(self.device if self.order.is_captured else device, write=True)
        if not (self._is_shared and self._tensor is self._view):
            with torch.inference_mode(False):
                view = torch.from_numpy(self.write())
            self._tensor, self._view, self._uploaded, self._is_shared = view, view, None, True
        return self._tensor

    def move_to(self, device: Any) -> None:
        """Follow a module's `to`. A move to the CPU frees the device's memory."""
        if self.order.is_captured and device == self.device:
            return
        if self.order.is_captured:
            self.read()
            self.order.is_captured = False  # a graph has lost the module's parameters too
        if device.type != "cpu":
            self.on(device)
        elif self._tensor is not self._view:
            self.write()
            self._tensor = self._uploaded = self._cached = None

    def cached(self, device: Any, key: Hashable, compute: Callable[[Any], Any]) -> Any:
        """Return `compute(tensor)`, kept under `key` until the values change."""
        torch, tensor = sys.modules["torch"], self.on(device)
        is_watched = is_compiling() or torch.jit.is_tracing()
        if is_watched or self._may_change_unseen or self.order.is_captured:
            return compute(tensor)
        cached = self._cached
        if cached is None or cached[0] is not tensor or cached[1] != key:
            with torch.inference_mode(False):  # or autograd could not save the result
                cached = self._cached = tensor, key, compute(tensor)
            self._ready = self._ready[0], None  # so that the next write drops it
        return cached[2]

    def _is_settled(self) -> bool:
        return self._lent is None

    def _apply_edits(self) -> None:
        if self._lent is not None:
            copy, original = self._lent
            np.copyto(self._array, copy, where=copy != original)
            original[...] = copy

    def _store(self, values: np.ndarray) -> None:
        if not self._is_shared:
            super()._store(values)
            return
        self.writable = None
        self._array[...], self._lent = values, None

    def _make_tensor_current(self) -> None:
        self._tensor_is_newer, self._cached, self._lent = True, None, None
        self._may_change_unseen = self._may_change_unseen or is_compiling()

    def _upload(self) -> None:
        self._cached = None
        super()._upload()

    def _eager_tensor(self, device: Any) -> Any:
        self._apply_edits()
        return super()._eager_tensor(device)
