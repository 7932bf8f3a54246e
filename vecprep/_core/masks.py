"""Which samples count: a `mask` argument, and the mask of NumPy's masked arrays."""

from collections.abc import Callable
from typing import Any

import numpy as np

from vecprep._arrays.backend import Array, to_numpy
from vecprep._arrays.checks import check_mask, check_numbers, check_one_device


def check_samples(
    name: str, value: Any, shape: tuple[int, ...], mask: Any
) -> tuple[Array, Array | None, tuple[int, ...]]:
    """Require samples of a shape and a mask for them. Return both, and the sample axes."""
    batch = unmasked(name, value)
    cut = batch.ndim - len(shape)
    if cut < 0 or batch.shape[cut:] != shape:
        raise ValueError(
            f"{name} must hold samples of shape {shape}, got shape {tuple(batch.shape)}"
        )
    axes = tuple(batch.shape[:cut])
    if mask is not None:
        mask = check_numbers("mask", mask.filled(False) if _is_masked_array(mask) else mask)
        if mask.ndim < cut or mask.shape != batch.shape[: mask.ndim]:
            more = f", or more axes of {name}, {tuple(batch.shape)}" if shape else ""
            raise ValueError(f"mask must have shape {axes}{more}, got {tuple(mask.shape)}")
        check_one_device({name: batch, "mask": mask})
        mask = check_mask("mask", mask, mask.shape)
    if _is_masked_array(value) and np.ma.is_masked(value):
        mask = ~value.mask if mask is None else (~value.mask.T & to_numpy(mask).T).T
    return batch, mask, axes


def check_reward_flags(
    check: Callable[..., Array], name: str, value: Any, rewards: Any, axes: int
) -> Array | None:
    """Check optional flags, whose shape is the first `axes` or more axes of the rewards'."""
    if value is None:
        return None
    flags = check_numbers(name, value)
    longer = tuple(rewards.shape[: max(flags.ndim, axes)])
    return check(name, flags, longer if flags.shape == longer else tuple(rewards.shape[:axes]))


def unmasked(name: str, value: Any) -> Array:
    """Require numbers, and return those of a masked array without its mask."""
    return check_numbers(name, value.data if _is_masked_array(value) else value)


def masked_like(given: Any, result: Array) -> Array:
    """Return a result with the mask of its input, if that was a masked array."""
    return np.ma.MaskedArray(result, given.mask.copy()) if _is_masked_array(given) else result


def _is_masked_array(value: object) -> bool:
    # In this order, so that a plain array does not cause the import of `np.ma`.
    if type(value) is np.ndarray or not isinstance(value, np.ndarray):
        return False
    return isinstance(value, np.ma.MaskedArray)
