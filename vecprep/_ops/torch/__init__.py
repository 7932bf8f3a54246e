"""The reference: any device, gradients, and all that `torch.compile` sees."""

from vecprep._ops.torch import (  # noqa: F401
    advantages,
    frames,
    images,
    moments,
    priorities,
    replay,
    returns,
    rollouts,
    writing,
)
