"""The operations on rewards."""

from vecprep._ops.torch.returns import accumulate, advance, bind_step, scale

__all__ = ["accumulate", "advance", "bind_step", "scale"]
