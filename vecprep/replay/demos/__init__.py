"""Demonstrations from HDF5 files."""

from vecprep.replay.demos._buffer import DemoBuffer
from vecprep.replay.demos._reading import summarize_file

__all__ = ["DemoBuffer", "summarize_file"]
