"""The final observations that SAME_STEP envs put in `info`, as one batch."""

import sys
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from vecprep._arrays import tree
from vecprep._arrays.backend import Array, Batch, is_tensor, to_numpy
from vecprep._arrays.checks import check_flags
from vecprep._arrays.rows import copy_of
from vecprep._ops.frame_ring import cast_like

FINAL_KEYS = ("final_obs", "final_observation")  # the second is ManiSkill's


class FinalObservations(NamedTuple):
    """A step's final observations, in either of the two layouts that envs use.

    Gymnasium lists one observation for each env that ended, and None for the others. GPU
    simulators give a whole batch, of which only the rows of the envs that ended are final.
    """

    key: str  # where in `info` they are
    batch: Batch  # the listed observations stacked, or the whole batch
    envs: np.ndarray | None  # the env of each row of a stacked batch; None for a whole one
    mask: Array | None  # the final rows of a whole batch; None for a stacked one

    def replaced(self, info: dict[str, Any], batch: Batch) -> dict[str, Any]:
        """Return a copy of `info` that holds `batch` instead, in the layout that the env used."""
        if self.envs is None:
            return {**info, self.key: batch}
        listed = info[self.key].copy()
        if isinstance(batch, np.ndarray):
            for row, env in enumerate(self.envs.tolist()):
                listed[env] = batch[row]
        else:
            leaves = tree.flatten(batch)
            for row, env in enumerate(self.envs.tolist()):
                own = {path: leaf[row] for path, leaf in leaves.items()}
                listed[env] = tree.replace_leaves(listed[env], own)
        return {**info, self.key: listed}


def find_finals(
    info: dict[str, Any], terminated: Array, truncated: Array
) -> FinalObservations | None:
    """Return the final observations in a step's `info`, or None if it has none."""
    for key in FINAL_KEYS:
        given = info.get(key)
        if given is not None:
            break
    else:
        return None
    flags = info.get(f"_{key}")
    if flags is None:
        flags = (terminated != 0) | (truncated != 0)
    flags = check_flags("the mask of final observations", flags, (len(terminated),))
    if not (isinstance(given, list) or (isinstance(given, np.ndarray) and given.dtype.hasobject)):
        return FinalObservations(key, given, None, flags)
    envs = to_numpy(flags).nonzero()[0]
    samples = [sample for env in envs.tolist() if (sample := given[env]) is not None]
    if len(samples) < len(envs):
        raise ValueError(f"info[{key!r}] lacks an observation for one of the envs {envs.tolist()}")
    return FinalObservations(key, _stack(samples), envs, None) if samples else None


def with_rows(batch: Batch, envs: Any, rows: Batch) -> Batch:
    """Return a copy of a batch that has these rows, cast to its dtypes, in the places of `envs`."""
    if isinstance(rows, Mapping):
        return {key: with_rows(child, envs, rows[key]) for key, child in batch.items()}
    if isinstance(rows, tuple):
        return tuple(with_rows(child, envs, own) for child, own in zip(batch, rows, strict=True))
    if isinstance(batch, tuple):  # text
        return tuple((dict(enumerate(batch)) | dict(zip(envs, rows, strict=True))).values())
    result = copy_of(batch)
    result[envs] = cast_like(rows, batch)
    return result


def _stack(samples: list[Any]) -> Batch:
    if type(samples[0]) is np.ndarray:
        return np.array(samples)
    leaves = [tree.flatten(sample) for sample in samples]

    def stack(path: str, first: Any) -> Any:
        values = [sample[path] for sample in leaves]
        if is_tensor(first):
            return sys.modules["torch"].stack(values)
        # Text and the like stay as they are, so that they come back unchanged.
        return np.array(values) if isinstance(first, np.ndarray | np.number | float) else values

    return tree.map_leaves(stack, samples[0])
