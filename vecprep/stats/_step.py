"""A normaliser's step, bound to the keys and the implementation of a batch that was checked."""

import operator
from collections.abc import Collection, Sequence
from typing import Any

from vecprep._arrays import tree
from vecprep._arrays.backend import Array, Batch, is_compiling
from vecprep._ops.contract import Job
from vecprep._persistence.interrupts import run_atomically
from vecprep.pickles import Lock
from vecprep.stats._entry import Entries


def run_jobs(jobs: Sequence[Job], entries: Entries) -> None:
    """Make an update of all entries or of none, and then warn of skipped values."""
    if is_compiling():
        for job in jobs:
            job()
    else:
        _run_eagerly(jobs, entries)


def _run_eagerly(jobs: Sequence[Job], entries: Entries) -> None:
    results: list[object] = []
    try:  # Ctrl-C finds no Python between a kernel and the note that it has run
        results.extend(map(operator.call, jobs))
    except BaseException:
        run_atomically(lambda: results.extend(map(operator.call, jobs[len(results) :])))
        raise
    if True in results:
        for entry in entries.values():
            entry.stats.warn_of_skipped()


class BoundStep:
    """Does what the checked route does. It gives None, and does nothing, for any other batch.

    Attributes:
        run: Takes a batch and whether to learn.
    """

    def __init__(self, kind: Any, entries: Entries, paths: Collection[str], lock: Lock) -> None:
        self.kind, self.paths, self._entries, self._lock = kind, set(paths), entries, lock
        self._steps = {}
        for path, entry in entries.items():
            stats, settings = entry.stats, (entry.shape, entry.form, entry.scaling)
            self._steps[path] = kind(
                stats.table, *settings, stats.fading, lock, stats.warn_of_skipped
            )
        plain = self._steps.get("")
        self.run = plain.run if plain else self._run_nested
        self._with_finals = plain.run_with_finals if plain else self._nested_with_finals

    def _run_nested(self, batch: Batch, learn: bool) -> Batch | None:
        if is_compiling():
            return None
        is_flat = type(batch) is dict and batch.keys() == self.paths
        leaves = batch if is_flat else tree.flatten(batch)
        if not is_flat and leaves.keys() != self.paths:
            return None
        jobs: list[Job] = []
        results, length = {}, None
        with self._lock:
            for path, step in self._steps.items():
                result = results[path] = step.run(leaves[path], learn, jobs)
                if result is None or (length and len(result) != length):
                    return None
                length = len(result)
            _run_eagerly(jobs, self._entries)
        return batch | results if is_flat else tree.replace_leaves(batch, results)

    def run_with_finals(
        self, batch: Batch, finals: Batch, mask: Array | None
    ) -> tuple[Batch, Batch] | None:
        """Learn from a batch and the flagged rows of `finals`, and normalise both."""
        if is_compiling():
            return None
        jobs: list[Job] = []
        with self._lock:
            if both := self._with_finals(batch, finals, mask, jobs):
                _run_eagerly(jobs, self._entries)
        return both

    def _nested_with_finals(
        self, batch: Batch, finals: Batch, mask: Array | None, jobs: list[Job]
    ) -> tuple[Batch, Batch] | None:
        leaves, ended = tree.flatten(batch), tree.flatten(finals)
        if not (leaves.keys() == ended.keys() == self.paths):
            return None
        results, last, lengths = {}, {}, set()
        for path, step in self._steps.items():
            both = step.run_with_finals(leaves[path], ended[path], mask, jobs)
            lengths.add(both and (both[0].shape[0], both[1].shape[0]))
            if both is None or len(lengths) > 1:
                return None
            results[path], last[path] = both
        return tree.replace_leaves(batch, results), tree.replace_leaves(finals, last)
