"""Moments on a GPU."""

from vecprep._ops.torch.moments import Step, apply, update

__all__ = ["Step", "apply", "update"]
