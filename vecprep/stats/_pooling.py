"""The old name of `pooling`."""

from vecprep.stats.pooling import *  # noqa: F403
