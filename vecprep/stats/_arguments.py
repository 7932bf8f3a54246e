"""Checks of the `Normalizer` arguments that are nested as the batch is."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from vecprep._batch import tree
from vecprep._batch.backend import Array, Batch, to_numpy
from vecprep.stats._entry import Entries, Entry


def describe(paths: Any) -> str:
    """Say in an error message what a batch with these paths is."""
    return "a plain array" if list(paths) == [""] else f"a batch with the keys {list(paths)}"


def check_out(entries: Entries, arrays: dict[str, Array], out: Batch) -> dict[str, Array]:
    """Require an `out` for each entry of a checked batch, and give them by path."""
    targets = tree.flatten(out)
    for path, entry in entries.items():
        if path not in targets:
            raise ValueError(f"out must be {describe(entries)}, got {describe(targets)}")
        entry.check_out(arrays[path], targets[path])
    return targets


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
        try:
            flags[... if index is None else index] = True
        except (IndexError, TypeError) as error:
            raise ValueError(
                f"features={features!r}{tree.where(path)} does not index statistics of shape "
                f"{flags.shape}: {error}"
            ) from None
        picks.append((entries[path], flags))
    return picks
