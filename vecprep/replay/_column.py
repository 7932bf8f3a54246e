"""The rows of one array of a buffer, on the host or on a device."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from vecprep._batch.backend import Array, dtype_name, is_tensor, to_numpy, to_tensor
from vecprep._batch.checks import require
from vecprep._ops.numba import threads
from vecprep.replay._rows import gather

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


def is_host(device: Any) -> bool:
    """Tell whether kernels can see the memory of `device`."""
    return device is None or device.type == "cpu"


def to_kind(value: Array, device: Any) -> Array:
    """Give an array for no device and otherwise a tensor there, with no gradient."""
    if device is None:
        return to_numpy(value)
    return to_tensor(value.detach() if is_tensor(value) else value, device)


@contextlib.contextmanager
def lasting_tensors() -> Iterator[Any]:
    """Give torch, set to make tensors that can be written outside `inference_mode` too."""
    torch = require("torch", "torch")
    with torch.inference_mode(False):
        yield torch


def zeros(shape: tuple[int, ...], dtype: str, device: Any) -> Array:
    """Allocate where a buffer keeps its data. Host memory is only claimed as it is written."""
    if is_host(device):
        return np.zeros(shape, dtype)
    with lasting_tensors() as torch:
        return torch.zeros(shape, dtype=getattr(torch, dtype), device=device)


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
    """Rows of one shape and dtype.

    `data` holds them as bits, so that neither path needs code for each dtype and NaN equals
    itself: on the host, for CPU tensors too, it is an array of bytes, [row, byte]; on a device it
    is a tensor of integers as wide as the dtype, [row, element].
    """

    def __init__(self, spec: Spec, rows: int, device: Any, values: Any = None) -> None:
        """Make `rows` rows of zeros, or take over the host array `values` as the rows."""
        self.spec, self.device = spec, device
        self.shape, self.host_dtype, self.width = spec.shape, spec.host_dtype, spec.nbytes
        self._word = _WORDS[self.host_dtype.itemsize]
        self._is_bfloat16 = spec.dtype == "bfloat16"
        if values is not None:
            self.data = values.reshape(rows, math.prod(spec.shape)).view(BYTE)
        elif is_host(device):
            self.data = zeros((rows, self.width), "uint8", device)
        else:
            self.data = zeros((rows, math.prod(spec.shape)), self._word, device)

    def values(self) -> Array:
        """View all rows in their own shape and dtype, as the kind that the buffer returns."""
        if is_tensor(self.data):
            return self.from_words(self.data)
        return self._typed(np.ndarray((len(self.data), *self.shape), self.host_dtype, self.data))

    def _typed(self, array: np.ndarray) -> Array:
        if self.device is None:
            return array
        import torch

        tensor = torch.from_numpy(array)
        return tensor.view(torch.bfloat16) if self._is_bfloat16 else tensor

    def take(self, rows: np.ndarray) -> Array:
        """Copy out some rows, by a kernel."""
        return self._typed(self._gather(rows))

    def take_halves(self, rows: np.ndarray) -> tuple[Array, Array]:
        """Copy out the first and the second half of `rows`, in one allocation and one call."""
        both, half = self._gather(rows), len(rows) // 2
        return self._typed(both[:half]), self._typed(both[half:])

    def _gather(self, rows: np.ndarray) -> np.ndarray:
        count = len(rows)
        size = count * self.width
        out = np.empty(size, BYTE)
        if size < threads.MIN_BYTES_PER_THREAD:
            gather(out, self.data, rows, 0, count)
        else:
            threads.split(gather, count, size, out, self.data, rows)
        return np.ndarray((count, *self.shape), self.host_dtype, out)

    def select(self, rows: Any) -> Any:
        """Copy out some rows, by torch operations."""
        return self.from_words(self.words().index_select(0, rows))

    def convert(self, value: Array) -> Array:
        """Give checked values in this column's kind and dtype."""
        if self.device is None:
            return to_numpy(value).astype(self.host_dtype, copy=False)
        import torch

        if not is_tensor(value) and not value.dtype.isnative:
            value = value.astype(dtype_name(value.dtype))
        return to_kind(value, self.device).to(getattr(torch, self.spec.dtype))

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

    def words(self) -> Any:
        """View all rows as a tensor of integers, [row, element]."""
        if is_tensor(self.data):
            return self.data
        shape = (len(self.data), math.prod(self.shape))
        return to_tensor(np.ndarray(shape, self._word, self.data), self.device)

    def to_words(self, value: Array) -> Any:
        """Give checked values, [row, ...], in the form of `words`."""
        import torch

        flat = self.convert(value).reshape(len(value), math.prod(self.shape))
        return flat.view(getattr(torch, self._word))

    def from_words(self, words: Any) -> Any:
        """Undo `to_words`."""
        import torch

        return words.view(getattr(torch, self.spec.dtype)).view(len(words), *self.shape)
