"""The types of public signatures. Torch is imported for type checkers alone."""

import os
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

import numpy as np
from numpy.typing import DTypeLike, NDArray

if TYPE_CHECKING:
    from torch import Tensor
    from torch import device as TorchDevice
    from torch import dtype as TorchDType
else:
    Tensor = TorchDevice = TorchDType = Any

AnyArray: TypeAlias = NDArray[Any] | Tensor
Numbers: TypeAlias = list[Any] | range | float | np.generic
"""Inputs that are converted to a NumPy array, so that the result is one too."""
ArrayLike: TypeAlias = AnyArray | Numbers | tuple[Any, ...]
Nest: TypeAlias = Mapping[Any, Any] | tuple[Any, ...]
AnyBatch: TypeAlias = AnyArray | Numbers | Nest

ArrayT = TypeVar("ArrayT", NDArray[Any], Tensor)
"""An array gives an array, perhaps of another dtype, and a tensor a tensor."""
NestT = TypeVar("NestT", bound=Nest)
BatchT = TypeVar("BatchT")

Device: TypeAlias = str | int | TorchDevice
DType: TypeAlias = DTypeLike | TorchDType
Keys: TypeAlias = str | int | Iterable[str | int]
"""A path such as `"camera/rgb"`, or several."""
FilePath: TypeAlias = str | os.PathLike[str]
