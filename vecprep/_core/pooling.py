"""Merging statistics between processes, at no cost to a step.

Statistics remember their *base*: the table that was last agreed on, loaded or assigned. What they
have seen since, their *news*, is the present table with the base taken out again. That loses
digits of the news when the base is much heavier, but only as many as adding it back rounds away.
"""

from collections.abc import Sequence

import numpy as np

from vecprep._ops.table import (
    FROZEN,
    MEAN,
    RETAINED,
    SKIPPED,
    VAR,
    WEIGHT,
    combine,
)
from vecprep._persistence.interrupts import run_atomically
from vecprep.stats._running import RunningMeanStd

_MOMENTS = slice(WEIGHT, VAR + 1)
_ROUNDING = 2.0**-50


def _difference(table: np.ndarray, base: np.ndarray) -> np.ndarray:
    carried = base[WEIGHT] * table[RETAINED]
    grown = table[WEIGHT] - carried > table[WEIGHT] * _ROUNDING
    result = table[:FROZEN].copy()
    weight, mean, var = table[_MOMENTS]
    moments = combine(weight, mean, var, -carried * grown, base[MEAN], base[VAR])
    result[_MOMENTS] = np.where(grown, moments, 0.0)
    result[SKIPPED] -= base[SKIPPED]
    return result


def _sum(stats: RunningMeanStd, base: np.ndarray, parts: Sequence[np.ndarray]) -> np.ndarray:
    table = base.copy()
    if parts:
        # Processes update side by side, so per update the base has aged as in the busiest one.
        # Per sample it has aged by the samples of all.
        age = np.prod if stats.fading and stats.fading.per_sample else np.min
        table[WEIGHT] *= age([part[RETAINED] for part in parts], axis=0)
    for part in parts:
        merged = combine(*table[_MOMENTS], *part[_MOMENTS])
        table[_MOMENTS] = np.where(part[WEIGHT] > 0, merged, table[_MOMENTS])
        table[SKIPPED] += part[SKIPPED]
    table[VAR] = np.maximum(table[VAR], 0.0)
    return table


def has_base(stats: RunningMeanStd) -> bool:
    """Tell whether any data were synced, loaded or assigned."""
    return bool(stats.base()[WEIGHT].any())


def snapshot(stats: RunningMeanStd) -> np.ndarray:
    """Copy the present statistics, for `adopt`."""
    return stats.table.read().copy()


def adopt(stats: RunningMeanStd, table: np.ndarray) -> None:
    """Take agreed statistics as the present ones and as the base. Frozen features stay frozen."""
    own = stats.warn_of_skipped()  # warns now, since afterwards no skipped value is new
    if table.shape != own.shape:
        raise ValueError(
            f"cannot adopt statistics of {table.shape[-1] - 1} features: "
            f"these have {own.shape[-1] - 1}"
        )
    table = np.array(table, order="C")
    table[RETAINED], table[FROZEN] = 1.0, own[FROZEN]

    def commit() -> None:
        stats.shared, stats.inherited = table, None
        stats.table.assign(table)

    with stats.table_lock:
        run_atomically(commit)


def mark_shared(stats: RunningMeanStd) -> None:
    """Make the present statistics the base."""
    adopt(stats, snapshot(stats))


def news(stats: RunningMeanStd) -> np.ndarray:
    """Give what has been seen since the base."""
    return _difference(stats.table.read(), stats.base())


def add_news(stats: RunningMeanStd, parts: Sequence[np.ndarray]) -> None:
    """Adopt the base plus the given news; the statistics' own count only if they are listed."""
    adopt(stats, _sum(stats, stats.base(), parts))


def history(stats: RunningMeanStd) -> np.ndarray:
    """Give what `pool` needs of one process: what was shared, what was inherited, and the news."""
    shared = stats.blank_table() if stats.shared is None else stats.shared
    inherited = _difference(stats.base(), shared)
    return np.stack([shared[:FROZEN], inherited, news(stats)])


def pool(stats: RunningMeanStd, histories: Sequence[np.ndarray]) -> np.ndarray:
    """Give the table of all that the processes have seen, each sample counted once.

    Processes that loaded the same file inherited the same numbers, which count once. Those that
    each loaded their own file, or none, differ there, and all of that counts.
    """
    shared = _distinct([entry[0] for entry in histories if entry[0][WEIGHT].any()])
    if len(shared) > 1:
        raise ValueError(
            "the ranks were last synced to different statistics, so what they have in common is "
            "unknown: load the same checkpoint on all of them, and sync with one group"
        )
    table = stats.blank_table()
    if shared:
        table[:FROZEN] = shared[0]
    table = _sum(stats, table, _distinct([entry[1] for entry in histories]))
    table = _sum(stats, table, [entry[2] for entry in histories])
    # A mean and variance that were assigned with no count are still the ones to use.
    return np.where(table[WEIGHT] + table[SKIPPED] > 0, table, snapshot(stats))


def _distinct(arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
    return list({array.tobytes(): array for array in arrays}.values())
