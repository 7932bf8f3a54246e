"""The old name of `_ops.table`."""

from vecprep._ops.table import *  # noqa: F403
