"""Saving, loading, syncing and importing statistics and other state."""

from vecprep.state._save import load, load_normalizer, load_state_dict, save, state_dict
from vecprep.state._sync import sync
from vecprep.state.foreign import import_normalizer

__all__ = [
    "import_normalizer",
    "load",
    "load_normalizer",
    "load_state_dict",
    "save",
    "state_dict",
    "sync",
]
