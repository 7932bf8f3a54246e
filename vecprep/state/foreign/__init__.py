"""Statistics from other libraries' checkpoints."""

from vecprep.state.foreign._import import import_normalizer

__all__ = ["import_normalizer"]
