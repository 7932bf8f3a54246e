"""The rule for Ctrl-C: a change is checked and prepared first, and then committed whole.

Preparing has no side effects, so an interrupt there loses nothing. The writes are *commits*, and
`run_atomically` runs them all. A bound step follows the same rule inside, so its callers need no
care of their own.
"""

import operator
from collections.abc import Callable
from contextlib import suppress
from typing import TypeAlias, TypeVar

from vecprep._arrays.backend import is_compiling

Result = TypeVar("Result")

Commit: TypeAlias = Callable[[], object]
"""Writes what has been checked. It is either one call of compiled code, or safe to repeat."""


def run_atomically(*commits: Commit, is_traced: bool | None = None) -> list[object]:
    """Run commits in order, and return their results.

    After an interrupt, the commits that have not finished are run, and then it is raised. A hot
    caller that knows whether torch is compiling may say so, which saves asking again.
    """
    if is_compiling() if is_traced is None else is_traced:
        return [commit() for commit in commits]
    results: list[object] = []
    try:
        # map runs in C, so KeyboardInterrupt cannot fall between a kernel and its result.
        results.extend(map(operator.call, commits))
    except BaseException:
        while len(results) < len(commits):
            with suppress(KeyboardInterrupt):
                results.extend(map(operator.call, commits[len(results) :]))
        raise
    return results


def run_or_repair(change: Callable[[], Result], repair: Commit) -> Result:
    """Run a change that cannot be prepared, such as an env's step. If it fails, commit `repair`."""
    try:
        return change()
    except BaseException:
        run_atomically(repair)
        raise


def all_of(*commits: Commit) -> Commit:
    """Join commits that are safe to repeat into one."""

    def commit() -> None:
        for each in commits:
            each()

    return commit
