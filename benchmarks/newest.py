"""The reward rows again, and the suite. `make bench` runs these with the newest Gymnasium."""

from dataclasses import replace

import gymnasium as gym

from benchmarks import rewards, suite
from testing.timing import Contest, Row


def _against_gymnasium(row: Row) -> Contest:
    contest = row.build()
    return replace(contest, peers={f"Gymnasium {gym.__version__}": contest.peers["Gymnasium"]})


def rows(device: str) -> list[Row]:
    again = [
        replace(row, build=lambda row=row: _against_gymnasium(row))
        for row in rewards.rows(device)
        if row.name.startswith("rewards, ")
    ]
    return [*again, *suite.rows(device)]
