"""What `RecordTransitions` takes from a step's `info`, as batches with a row for every env."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from vecprep._arrays import tree
from vecprep._arrays.backend import Array, Batch
from vecprep._arrays.checks import leaves_of
from vecprep._arrays.rows import pick_rows
from vecprep._ops.binding import signature
from vecprep._ops.frame_ring import cast_like
from vecprep._ops.recorder import Leaves, nest
from vecprep.wrappers._finals import FINAL_KEYS, find_finals, with_rows


def final_batch(
    info: Any, keys: tuple[str, ...] | None, obs: Batch, like: Leaves, *ends: Array
) -> tuple[Array | None, Batch]:
    """Return which envs have a final observation, and a batch that holds those in their rows.

    It has the nesting of `obs`, and the shapes, dtypes and device of `like`.
    """
    for key in FINAL_KEYS:  # a simulator's whole batch serves as it is
        if key in info and signature(batch := tree.pruned(info[key], keys)) == signature(obs):
            return info.get(f"_{key}"), batch
    if (finals := find_finals(info, *ends)) is None:
        return None, None
    name, envs, count = f"info[{finals.key!r}]", finals.envs, len(ends[0])
    batch = tree.pruned(finals.batch, keys)
    leaves = leaves_of(name, batch, (count if envs is None else len(envs),))
    for path, own in like.items():
        if path not in leaves or leaves[path].shape[1:] != own.shape[1:]:
            raise ValueError(
                f"{name} must hold observations of shape {tuple(own.shape[1:])}"
                f"{tree.where(path)}, as the env's others are"
            )
    if envs is None:
        return finals.mask, nest(obs, {path: cast_like(leaves[path], like[path]) for path in like})
    has_final = np.zeros(count, np.bool_)
    has_final[envs] = True
    return has_final, nest(obs, with_rows(like, envs, leaves))


def info_entries(info: Any, keys: tuple[str, ...], resets_same_step: bool, *ends: Array) -> Any:
    """Return those entries of a step's own info that it has.

    Where SAME_STEP has reset an env, `info` is the reset's, and the step's is in `"final_info"`.
    """
    own, final = tree.pruned(info, keys), info.get("final_info")
    if not (resets_same_step and isinstance(final, Mapping)):
        return _merged(own, {}, None)
    return _merged(own, tree.pruned(final, keys), (ends[0] != 0) | (ends[1] != 0))


def _merged(own: Any, final: Any, ended: Array) -> Any:
    """Take the entries of the envs that ended from `final`, and leave out Gymnasium's masks."""
    if isinstance(own, Mapping) or isinstance(final, Mapping):
        own, final = own or {}, final or {}
        masks = {f"_{key}" for key in (*own, *final)}
        keys = [key for key in {**own, **final} if key not in masks]
        return {key: _merged(own.get(key), final.get(key), ended) for key in keys}
    return own if final is None else final if own is None else pick_rows(ended, final, own)
