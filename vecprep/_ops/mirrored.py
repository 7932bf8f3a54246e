"""An array of state that kernels update on the host, and torch on a device."""

import sys
from typing import Any

import numpy as np

from vecprep._arrays.backend import (
    CACHE_LINE,
    has_float64,
    is_compiling,
    refuse_in_capture,
    takes_device_path,
    to_numpy,
)
from vecprep._ops.streams import StreamOrder

_NOWHERE = None, None


def _aligned_copy(values: np.ndarray) -> np.ndarray:
    """Copy to the start of a cache line, so that no vector of a kernel straddles two."""
    memory = np.empty(values.nbytes + CACHE_LINE, np.uint8)
    start = -memory.ctypes.data % CACHE_LINE
    copy = memory[start : start + values.nbytes].view(values.dtype).reshape(values.shape)
    copy[...] = values
    return copy


class MirroredArray:
    """A NumPy array and a tensor with the same values, of which the last one written is current.

    Values are copied only when their users change sides, so a step on a device never waits for the
    host. The tensor is updated in place, so a captured CUDA graph stays valid.

    Attributes:
        writable: What `write` would return, to save that call; None if it would have to copy.
        order: Joined by every use of the tensor.
    """

    _is_float64: bool
    _ready: tuple[Any, Any]  # the device on which a read, and a write, need nothing done first

    def __init__(self, array: np.ndarray) -> None:
        self.shape, self.order = array.shape, StreamOrder()
        self._tensor: Any = None
        self._tensor_is_newer = False
        # The tensor's values while the host may be changing its own. If they stay, nothing is sent.
        self._uploaded: np.ndarray | None = None
        self._store(array)
        self.writable: np.ndarray | None = self._array

    @property
    def device(self) -> Any:
        """The device of the tensor, or None if there is none."""
        return None if self._tensor is None else self._tensor.device

    def read(self) -> np.ndarray:
        """Return the values on the host, not to be changed or kept."""
        if self.order.is_captured and self._tensor is not None:
            self.on(self.device, write=True)  # sends the host's changes, and expects a replay's
        if self._tensor_is_newer and not self._tensor.is_meta:
            if not is_compiling():
                self.order.join_host(self._tensor)
            return self._tensor.to("cpu", copy=True).numpy()
        return self._array

    def write(self) -> np.ndarray:
        """Return the values on the host, to be changed in place."""
        if self.writable is None:
            self._store(self.read())
            self._make_host_current()
            self.writable = None if self.order.is_captured else self._array
        return self._array

    def assign(self, values: np.ndarray) -> None:
        """Replace the values on both sides."""
        if self._tensor is not None:
            self.order.join_host(self._tensor)  # first, since it may refuse
        self._store(values)
        if self._tensor is not None:
            self._upload()

    def clear(self, mask: Any = None) -> None:
        """Zero all values, or those where `mask` is True, without waiting for a device."""
        if takes_device_path(mask):
            tensor = self.on(mask.device, write=True)
            tensor.masked_fill_(mask.to(tensor.device), 0)
        elif mask is None:
            self.assign(np.zeros_like(self._array))
        else:
            self.assign(np.where(to_numpy(mask), self._array.dtype.type(0), self.read()))

    def on(self, device: Any, *, write: bool = False) -> Any:
        """Return the values as a tensor on `device`; float64 stays on the CPU if that lacks it."""
        is_traced = sys.modules["torch"].compiler.is_compiling()
        if not is_traced and self._ready[write] == device and not self.order.join(self._tensor):
            return self._tensor
        if self._is_float64 and not has_float64(device):
            device = sys.modules["torch"].device("cpu")
        if not is_traced:
            tensor = self._eager_tensor(device)
            write = self.order.join(tensor) or write or self.order.is_captured
        elif self._tensor is None or self._tensor.device != device or self._uploaded is not None:
            from vecprep._arrays.exporting import is_exporting

            tensor = self._traced_source().to(device, copy=True)
            if not write or is_exporting():
                return tensor  # not kept, since an export would leave a fake tensor behind
            self._tensor, self._uploaded, self._ready = tensor, None, _NOWHERE
        else:
            tensor = self._tensor
        if write or not is_traced:  # a traced read needs no side effect, so it has none
            self.writable = None
        if write:
            self._make_tensor_current()
        if not is_traced:
            self._ready = (device, device if write else None) if self._is_settled() else _NOWHERE
        return tensor

    def _is_settled(self) -> bool:
        """Return whether the host's values can change only through a call of this object."""
        return True

    def _store(self, values: np.ndarray) -> None:
        """Keep a copy of the values as the host's."""
        self.writable = None
        self._ready = _NOWHERE
        torch = None if is_compiling() else sys.modules.get("torch")
        array = values.copy() if is_compiling() else _aligned_copy(values)
        # For torch.compile, whose own view of an array fails in inference mode.
        self._view = None if torch is None else torch.from_numpy(array)
        self._array: np.ndarray = array
        self._is_float64 = is_compiling() or array.dtype == np.float64

    def _make_host_current(self) -> None:
        """Record that the host's values, which now equal the tensor's, may change."""
        if self._tensor is not None and self._tensor is not self._view and self._uploaded is None:
            self._uploaded = self._array.copy()
        self._tensor_is_newer, self._ready = False, _NOWHERE

    def _make_tensor_current(self) -> None:
        self._tensor_is_newer = True

    def _upload(self) -> None:
        torch = sys.modules["torch"]
        with torch.inference_mode(self._tensor.is_inference()):
            self._tensor.copy_(torch.from_numpy(self._array))
        self._uploaded = None

    def _eager_tensor(self, device: Any) -> Any:
        torch, tensor = sys.modules["torch"], self._tensor
        # A tensor that compiled code made in inference mode takes no update outside that mode.
        if tensor is None or tensor.device != device or tensor.is_inference():
            self.order.refuse_change(f"its state to {device}", "use a copy of the object there")
            refuse_in_capture("a first step", "run the same step once before the capture")
            if self._tensor_is_newer:
                self._store(self.read())
            with torch.inference_mode(False):
                tensor = torch.tensor(self._array, device=device)
            self._tensor, self._uploaded = tensor, None
        elif self._uploaded is not None:
            if not np.array_equal(self._uploaded, self._array):  # a graph can capture no upload
                self.order.join_host(tensor)
                self._upload()
            self._uploaded = None
        return tensor

    def _traced_source(self) -> Any:
        """Return the current values as a tensor that `torch.compile` or `torch.export` can read."""
        from vecprep._arrays.exporting import as_constant, is_exporting

        if self._tensor is not None and not self._tensor.is_meta and self._uploaded is None:
            return self._tensor
        if is_exporting():
            return as_constant(id(self))
        return sys.modules["torch"].from_numpy(self._array) if self._view is None else self._view
