"""Demonstrations from HDF5 files."""

from vecprep.pickles import keep_loadable
from vecprep.replay.demos._buffer import DemoBuffer

__all__ = ["DemoBuffer"]

keep_loadable("vecprep.replay._demos", DemoBuffer=DemoBuffer)
