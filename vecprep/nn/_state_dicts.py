"""Statistics as entries of a torch `state_dict`."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from vecprep._arrays import tree
from vecprep._arrays.backend import has_float64, to_numpy
from vecprep._core.moments import MomentsCore
from vecprep._core.normalizer import NormalizerCore
from vecprep._ops.table import MEAN, SKIPPED, VAR, WEIGHT, empty_table
from vecprep._persistence.interrupts import Commit, all_of
from vecprep._persistence.saved import State

MOMENTS = "running_moments"
"""The one entry that is a view of the statistics, so that writing into it takes effect.

Stable-Baselines3 copies the entries with "running_" in their name to its target networks. The
others are copies, or a Polyak average over all entries would move each number twice.
"""

# "ledger" holds the whole table and that of the last sync. The other entries repeat parts of it.
_REQUIRED = ("mean", "var", "count", "ledger")
_NAMES = (*_REQUIRED, "feature_counts", MOMENTS)


def live_moments(stats: MomentsCore, device: torch.device) -> Tensor:
    """Return the rows of weights, means and variances. Updates show in them, and edits count."""
    with torch.inference_mode(False):
        rows = stats.table.share(device)[:SKIPPED]
        # A storage of its own: safetensors refuses a view, and torch 2.7's export breaks on one.
        return rows if rows.is_meta else torch.from_dlpack(rows)


def save(normalizer: NormalizerCore, prefix: str, device: torch.device) -> dict[str, Tensor]:
    entries, place = {}, device if has_float64(device) else "cpu"
    for path, stats in normalizer.statistics().items():
        state = stats.get_state()
        synced = empty_table(stats.features) if state["shared"] is None else state["shared"]
        copies = _views(state["table"], stats) | {"ledger": np.stack([state["table"], synced])}
        for name, values in copies.items():
            entries[_key(prefix, path, name)] = torch.tensor(values, device=place)
        entries[_key(prefix, path, MOMENTS)] = live_moments(stats, device)
    return entries


def prepare_load(
    normalizer: NormalizerCore, prefix: str, state_dict: dict[str, Any], missing: list[str]
) -> Commit:
    """Take a module's entries out of `state_dict`, and add those that it lacks to `missing`."""
    means = {p: state_dict.get(_key(prefix, p, "mean")) for p in tree.flatten(normalizer.spec)}
    shapes = {path: mean.shape for path, mean in means.items() if mean is not None}
    entries, use_entries = normalizer.prepare_action_masks(shapes)
    commits, faults = [], []
    for path, entry in entries.items():
        keys = {name: _key(prefix, path, name) for name in _NAMES}
        found = {n: to_numpy(state_dict.pop(key)) for n, key in keys.items() if key in state_dict}
        missing += [keys[name] for name in _REQUIRED if name not in found]
        if found.keys() >= {"mean", "var", "count"}:
            try:
                commits.append(entry.moments.prepare_load(_from_arrays(entry.moments, found)))
            except ValueError as error:
                faults.append(f"{keys['mean']}: {error}")
    if faults:
        raise ValueError("; ".join(faults))
    return all_of(*commits, use_entries)


def _key(prefix: str, path: str, name: str) -> str:
    return f"{prefix}{path}.{name}" if path else f"{prefix}{name}"


def _views(table: np.ndarray, stats: MomentsCore) -> dict[str, np.ndarray]:
    """View the parts of a table that people look for."""
    return {
        "mean": table[MEAN, :-1].reshape(stats.shape),
        "var": table[VAR, :-1].reshape(stats.shape),
        "count": table[WEIGHT, -1:].reshape(()),
        "feature_counts": table[WEIGHT, :-1].reshape(stats.shape),
    }


def _from_arrays(stats: MomentsCore, arrays: dict[str, np.ndarray]) -> State:
    """Return the state in "ledger", overridden by `MOMENTS` and then by any entry that differs."""
    ledger = np.stack([empty_table(stats.features)] * 2)
    views = _views(ledger[0], stats)
    for name, place in {"ledger": ledger, MOMENTS: ledger[0, :SKIPPED], **views}.items():
        if (shape := arrays.get(name, place).shape) != place.shape:
            raise ValueError(f"the saved {name} has shape {shape}, expected {place.shape}")
    ledger[...] = arrays.get("ledger", ledger)
    edited = [name for name, view in views.items() if (arrays.get(name, view) != view).any()]
    table, synced = ledger
    table[:SKIPPED] = arrays.get(MOMENTS, table[:SKIPPED])
    for name in edited:
        views[name][...] = arrays[name]
    if "count" in edited and "feature_counts" not in edited:
        table[WEIGHT] = stats.check_row(WEIGHT, arrays["count"])
    return stats.get_state() | {"table": table, "shared": synced if synced[WEIGHT].any() else None}
