"""Saving, loading, syncing and importing statistics and other state."""

from vecprep.state._import import import_normalizer
from vecprep.state._save import load, load_normalizer, save
from vecprep.state._sync import sync

__all__ = ["import_normalizer", "load", "load_normalizer", "save", "sync"]
