"""Images on a GPU."""

from vecprep._ops.torch.images import bind, bind_draw

__all__ = ["bind", "bind_draw"]
