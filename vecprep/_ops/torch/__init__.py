"""The reference: any device, gradients, and all that `torch.compile` sees."""

from vecprep._ops.torch import advantages, frames, images, moments, priorities, replay, returns

__all__ = ["advantages", "frames", "images", "moments", "priorities", "replay", "returns"]
