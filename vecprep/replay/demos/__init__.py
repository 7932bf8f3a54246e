"""Demonstrations from HDF5 files."""

from vecprep.pickles import keep_loadable
from vecprep.replay.demos._buffer import DemoBuffer
from vecprep.replay.demos._outline import outline

__all__ = ["DemoBuffer", "outline"]

keep_loadable("vecprep.replay._demos", DemoBuffer=DemoBuffer)
