"""State as a constant of an exported graph. Imported only while torch traces."""

from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes


@torch.compiler.assume_constant_result
def untraced(function: Any, argument: Any) -> bool:
    """Make a call once, while the graph is traced, and leave it out of the graph."""
    with _disable_current_modes():  # or it would see fake tensors
        function(argument)
    return True


@torch.compiler.assume_constant_result
def as_constant(mirrored: Any) -> torch.Tensor:
    """Return host state as a tensor, untraced: a strict export drops the values of NumPy arrays."""
    return torch.from_numpy(mirrored.read().copy())
