"""State as a constant of an exported graph. Imported only while `torch.export` runs."""

from typing import Any

import torch


@torch.compiler.assume_constant_result
def as_constant(resident: Any) -> torch.Tensor:
    """Give host state as a tensor, untraced: a strict export drops the values of NumPy arrays."""
    return torch.from_numpy(resident.read().copy())
