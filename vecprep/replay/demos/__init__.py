"""Demonstrations from HDF5 files."""

from vecprep.replay.demos._buffer import DemoBuffer
from vecprep.replay.demos._outline import outline

__all__ = ["DemoBuffer", "outline"]
