"""Merging statistics between processes, at no cost to a step.

Statistics remember their *baseline*: the table as it was last synced, loaded or assigned. What they
have seen since, their *delta*, is the present table with the baseline taken out again. That loses
digits of the delta when the baseline is much heavier, but no more than adding it back rounds away.
"""

from collections.abc import Sequence

import numpy as np

from vecprep._core.moments import MomentsCore
from vecprep._ops.table import FROZEN, MEAN, RETAINED, SKIPPED, VAR, WEIGHT, combine, empty_table
from vecprep._persistence.interrupts import run_atomically

_MOMENTS = slice(WEIGHT, VAR + 1)
_ROUNDING = 2.0**-50


def _subtract(table: np.ndarray, baseline: np.ndarray) -> np.ndarray:
    weight, mean, var = table[_MOMENTS]
    old_weight = baseline[WEIGHT] * table[RETAINED]  # what decay has left of it
    has_grown = weight - old_weight > weight * _ROUNDING
    rest = combine(weight, mean, var, -old_weight * has_grown, baseline[MEAN], baseline[VAR])
    delta = table[:FROZEN].copy()
    delta[_MOMENTS] = np.where(has_grown, rest, 0.0)
    delta[SKIPPED] -= baseline[SKIPPED]
    return delta


def _add(moments: MomentsCore, baseline: np.ndarray, deltas: Sequence[np.ndarray]) -> np.ndarray:
    table = baseline.copy()
    if deltas:
        # Processes update side by side. So with decay per update, the baseline decays as in the
        # process that made the most updates; with decay per sample, by the samples of all.
        join = np.prod if moments.decay and moments.decay.per_sample else np.min
        table[WEIGHT] *= join([delta[RETAINED] for delta in deltas], axis=0)
    for delta in deltas:
        merged = combine(*table[_MOMENTS], *delta[_MOMENTS])
        table[_MOMENTS] = np.where(delta[WEIGHT] > 0, merged, table[_MOMENTS])
        table[SKIPPED] += delta[SKIPPED]
    table[VAR] = np.maximum(table[VAR], 0.0)
    return table


def adopt(moments: MomentsCore, table: np.ndarray) -> None:
    """Take a merged table as the present one and as the baseline. Frozen features stay frozen."""
    own = moments.read()  # warns of NaN now, since afterwards no skipped value is new
    if table.shape != own.shape:
        raise ValueError(
            f"cannot adopt statistics of {table.shape[-1] - 1} features: "
            f"these have {own.shape[-1] - 1}"
        )
    table = np.array(table, order="C")
    table[RETAINED], table[FROZEN] = 1.0, own[FROZEN]

    def commit() -> None:
        moments.synced, moments.loaded = table, None
        moments.table.assign(table)

    with moments.lock:
        run_atomically(commit)


def mark_synced(moments: MomentsCore) -> None:
    """Make the present statistics the baseline."""
    adopt(moments, moments.table.read())


def delta(moments: MomentsCore) -> np.ndarray:
    """Return what has been seen since the baseline."""
    return _subtract(moments.table.read(), moments.baseline())


def add_deltas(moments: MomentsCore, deltas: Sequence[np.ndarray]) -> None:
    """Adopt the baseline plus these deltas. This process's own counts only if it is listed."""
    adopt(moments, _add(moments, moments.baseline(), deltas))


def history(moments: MomentsCore) -> np.ndarray:
    """Return what `pool` needs of one process: the last sync, what a load added, and the delta."""
    synced = empty_table(moments.features) if moments.synced is None else moments.synced
    return np.stack([synced[:FROZEN], _subtract(moments.baseline(), synced), delta(moments)])


def pool(moments: MomentsCore, histories: Sequence[np.ndarray]) -> np.ndarray:
    """Return the table of all that the processes have seen, with each sample counted once.

    Processes that loaded the same file have equal loaded parts, which count once. Those that each
    loaded a file of their own differ there, and all of those count.
    """
    synced, loaded, deltas = zip(*histories, strict=True)
    common = _distinct([part for part in synced if part[WEIGHT].any()])
    if len(common) > 1:
        raise ValueError(
            "the ranks were last synced to different statistics, so what they have in common is "
            "unknown: load the same checkpoint on all of them, and sync with one group"
        )
    table = empty_table(moments.features)
    if common:
        table[:FROZEN] = common[0]
    table = _add(moments, _add(moments, table, _distinct(loaded)), deltas)
    # A mean and variance that were assigned with no count are still the ones to use.
    return np.where(table[WEIGHT] + table[SKIPPED] > 0, table, moments.table.read())


def _distinct(arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
    return list({array.tobytes(): array for array in arrays}.values())
