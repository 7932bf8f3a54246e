"""Replay on GPUs."""

from vecprep._ops.torch.replay import expand, fetch, pick, write

__all__ = ["expand", "fetch", "pick", "write"]
