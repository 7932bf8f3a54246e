"""The reference: any device, gradients, and all that `torch.compile` sees."""

from vecprep._ops.torch import (  # noqa: F401
    advantages,
    buffers,
    frames,
    images,
    moments,
    resizing,
    returns,
)
