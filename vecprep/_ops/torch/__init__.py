"""The reference: any device, gradients, and all that `torch.compile` sees."""

from vecprep._ops.torch import advantages, frames, images, moments, replay, returns

__all__ = ["advantages", "frames", "images", "moments", "replay", "returns"]
