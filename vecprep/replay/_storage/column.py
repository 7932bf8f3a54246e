"""The rows of one array of a buffer, on the host or on a device."""

import math
import sys
from typing import Any, NamedTuple

import numpy as np

from vecprep._arrays.backend import Array, dtype_name, is_tensor, to_numpy, to_tensor
from vecprep._arrays.checks import require
from vecprep._ops import host
from vecprep.replay._storage.memory import is_host, zeros
from vecprep.replay._storage.stacks import SINGLE, Stack

BYTE = np.dtype(np.uint8)
_WORDS = {1: "uint8", 2: "int16", 4: "int32", 8: "int64"}


def check_device(device: Any) -> Any:
    """Give None, which stands for NumPy, or a torch device that exists."""
    if device is None:
        return None
    torch = require("torch", "torch")
    try:
        return torch.empty(0, device=device).device
    except (AssertionError, ImportError, RuntimeError, TypeError) as error:
        reason = str(error).partition("\n")[0]
        raise ValueError(
            f"device must be None (NumPy) or a usable torch device, got {device!r}: {reason}"
        ) from None


def as_tensor(data: Array, device: Any) -> Any:
    """View what `zeros` gave as a tensor, or give None to a buffer that has no device."""
    if device is None:
        return None
    with sys.modules["torch"].inference_mode(False):
        return to_tensor(data, device)


class Spec(NamedTuple):
    """The shape and dtype of one row."""

    shape: tuple[int, ...]
    dtype: str

    @property
    def host_dtype(self) -> np.dtype:
        """The dtype, or for bfloat16, which NumPy lacks, integers of its size."""
        return np.dtype("int16" if self.dtype == "bfloat16" else self.dtype)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.host_dtype.itemsize


class Column:
    """Rows of one shape and dtype, held as the bits that `ring` describes.

    Attributes:
        shape: That of a row as it comes and goes. Of a stack, a row holds only the newest frame.
        data: An array on the host, for CPU tensors too, and a tensor on any other device.
        words: The same memory as a tensor, if there is a device.
    """

    def __init__(
        self, spec: Spec, rows: int, device: Any, values: Any = None, stack: Stack = SINGLE
    ) -> None:
        """Make `rows` rows of zeros, or take over `values`, which lie where `zeros` would."""
        self.spec, self.device, self.stack = spec, device, stack
        self.shape, self.host_dtype = spec.shape, spec.host_dtype
        self.held_shape, self.width = stack.frame_shape(spec.shape), spec.nbytes // stack.frames
        self._is_bfloat16 = spec.dtype == "bfloat16"
        # A frame lies in this many runs within its stack, between those of the other frames.
        self._runs = math.prod(spec.shape[: stack.axis]) if self.width else 1
        shape, word = (rows, math.prod(self.held_shape)), _WORDS[self.host_dtype.itemsize]
        if not is_host(device):
            self.data = self.words = zeros(shape, word, device) if values is None else values
            return
        bits = (rows, self.width)
        self.data = zeros(bits, "uint8", None) if values is None else np.ndarray(bits, BYTE, values)
        self.words = as_tensor(np.ndarray(shape, word, self.data), device)

    def values(self) -> Array:
        """View all rows in their own shape and dtype, as the kind that the buffer returns."""
        return self._viewed(self.data, (len(self.data), *self.held_shape))

    def fetch(self, ops: Any, rows: Array, padded: bool) -> Array:
        """Copy out the bits of some rows."""
        frames, _, slots = self.stack
        bits = ops.replay.fetch(
            self.data if ops is host else self.words, rows, frames, slots, padded
        )
        return bits if self._runs == 1 else self.regroup(ops, bits, apart=False)

    def regroup(self, ops: Any, bits: Array, *, apart: bool) -> Array:
        """Give the bits of stacks frame by frame, or undo that."""
        if self._runs == 1:
            return bits
        width = self.width if ops is host else self.words.shape[1]
        return ops.replay.regroup(bits, self.stack.frames, self._runs, width // self._runs, apart)

    def typed(self, bits: Array, leading: tuple[int, ...]) -> Array:
        """View bits as values, of the kind that the buffer returns."""
        return self._viewed(bits, leading + self.shape)

    def halves(self, bits: Array, leading: tuple[int, ...]) -> tuple[Array, Array]:
        """View each half of some bits as values."""
        if type(bits) is not np.ndarray:
            return self.typed(bits, (2, *leading)).unbind()
        both = np.ndarray((2, *leading, *self.shape), self.host_dtype, bits)
        return self._returned(both[0]), self._returned(both[1])

    def _viewed(self, bits: Array, shape: tuple[int, ...]) -> Array:
        if type(bits) is np.ndarray:
            return self._returned(np.ndarray(shape, self.host_dtype, bits))
        return bits.view(getattr(sys.modules["torch"], self.spec.dtype)).view(shape)

    def _returned(self, array: np.ndarray) -> Array:
        if self.device is None:
            return array
        torch = sys.modules["torch"]
        tensor = torch.from_numpy(array)
        return tensor.view(torch.bfloat16) if self._is_bfloat16 else tensor

    def convert(self, value: Array) -> Array:
        """Give checked values in this column's kind and dtype."""
        if self.device is None:
            return to_numpy(value).astype(self.host_dtype, copy=False)
        if not is_tensor(value) and not value.dtype.isnative:
            value = value.astype(dtype_name(value.dtype))
        plain = value.detach() if is_tensor(value) else value
        return to_tensor(plain, self.device, getattr(sys.modules["torch"], self.spec.dtype))

    def view_bytes(self, value: Any, leading: tuple[int]) -> np.ndarray | None:
        """Do what `to_bytes` does if `value` is fit as it is, or give None."""
        if type(value) is not np.ndarray:
            if not is_tensor(value):
                return None
            value = to_numpy(value)
        if (
            value.dtype == self.host_dtype
            and value.shape == leading + self.shape
            and value.flags.carray
            and not self._is_bfloat16
        ):
            return np.frombuffer(value, BYTE)
        return None

    def to_bytes(self, value: Array) -> np.ndarray:
        """Give checked values as the flat bytes that kernels read."""
        if self._is_bfloat16:
            array = self.to_words(value).numpy()
        else:
            array = to_numpy(value).astype(self.host_dtype, copy=False)
        # Read-only memory would compile the kernels once more.
        return np.frombuffer(array if array.flags.carray else array.copy(), BYTE)

    def to_words(self, value: Array) -> Any:
        """Give checked values, [row, ...], in the form of `words`."""
        return self.convert(value).reshape(len(value), math.prod(self.shape)).view(self.words.dtype)
