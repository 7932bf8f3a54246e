"""Saving, loading and importing statistics and other state."""

from vecprep.state._save import load, load_normalizer, save

__all__ = ["load", "load_normalizer", "save"]
