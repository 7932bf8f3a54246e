"""The reference: any device, gradients, and all that `torch.compile` sees."""

from vecprep._ops.torch import advantages, buffers, frames, images, moments, returns  # noqa: F401
