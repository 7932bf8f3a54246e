"""Reading the single numbers that a training loop hands to a schedule."""

from typing import Any


def unwrap_scalar(value: Any) -> Any:
    """Give an array or tensor of no axes as a Python number, and anything else as it is."""
    return value.item() if getattr(value, "shape", None) == () else value
