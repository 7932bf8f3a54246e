"""Checks of the `Normalizer` arguments that are nested as the batch is."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from vecprep._batch import tree
from vecprep._batch.backend import to_numpy
from vecprep.stats._entry import Entries, Entry


def describe(paths: Any) -> str:
    """Say in an error message what a batch with these paths is."""
    return "a plain array" if list(paths) == [""] else f"a batch with the keys {list(paths)}"


def pick_features(
    entries: Entries, features: Any, prefix: str = ""
) -> list[tuple[Entry, np.ndarray]]:
    """Turn the argument of `freeze` into a flag for each feature of the entries it names."""
    if isinstance(features, Mapping):
        return [
            pick
            for key, child in features.items()
            for pick in pick_features(entries, child, tree.join(prefix, key))
        ]
    if not prefix and "" not in entries:
        raise ValueError(f"features must be a dict by key; the keys are {list(entries)}")
    picks = []
    for path in tree.select(entries, [prefix]):
        flags = np.zeros(entries[path].stats.shape, np.bool_)
        index = to_numpy(features) if hasattr(features, "device") else features
        if _repeats_an_index(index):
            raise ValueError(
                f"features={features!r}{tree.where(path)} repeats an index; a mask must be boolean"
            )
        try:
            flags[... if index is None else index] = True
        except (IndexError, TypeError) as error:
            raise ValueError(
                f"features={features!r}{tree.where(path)} does not index statistics of shape "
                f"{flags.shape}: {error}"
            ) from None
        picks.append((entries[path], flags))
    return picks


def _repeats_an_index(index: Any) -> bool:
    if not isinstance(index, list | np.ndarray):
        return False
    values = np.asarray(index)
    return values.dtype.kind in "iu" and len(np.unique(values)) < values.size
