"""Timing a race: call by call, and replayed from a CUDA graph, which leaves out the host's time."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial

import torch

from testing.gpu.agreement import no_fallback
from testing.gpu.case import Race
from testing.gpu.watching import captured
from testing.timing import Call, Contest, measure

OURS, FLOOR = "vecprep", "a copy"
Seconds = dict[str, float]


@dataclass
class Filling(Contest):
    """A contest whose calls fill something."""

    clears: Mapping[str, Call] = field(default_factory=dict)
    """What must come before a contender's call, outside any graph."""


def _calls(contest: Contest) -> dict[str, Call]:
    calls = {OURS: contest.ours, **contest.peers, FLOOR: contest.floor}
    return {name: call for name, call in calls.items() if call}


def _in_turn(*calls: Call) -> None:
    for call in calls:
        call()


def _cleared(contest: Contest, calls: dict[str, Call]) -> dict[str, Call]:
    clears = getattr(contest, "clears", {})
    return {
        name: partial(_in_turn, clears[name], call) if name in clears else call
        for name, call in calls.items()
    }


def warm_up(race: Race, device: str) -> None:
    """Make each call, which leaves its compiled code in the caches on disk."""
    torch.compiler.reset()  # it compiles one function for eight shapes at most
    with no_fallback(device):
        contest = race.build(device, device == "cpu")
        _in_turn(*_cleared(contest, _calls(contest)).values())


def time_race(race: Race, device: str) -> tuple[Seconds, Seconds]:
    """Return each contender's seconds for an eager call, and for one in a graph."""
    torch.compiler.reset()
    timed = partial(measure, device=device, rounds=9)
    if device == "cpu":  # only to show that all of this runs
        timed = partial(measure, rounds=1, slice_seconds=0)
    with no_fallback(device):
        contest = race.build(device, device == "cpu")
        calls, clears = _calls(contest), getattr(contest, "clears", {})
        eager = timed(_cleared(contest, calls))
        if OURS in race.eager_only:
            return eager, {}
        # One short call would take less time than the launch of its graph.
        copies = 1 if clears or device == "cpu" else 10
        _in_turn(*clears.values())
        replays = {
            name: captured(partial(_in_turn, *[call] * copies), device)
            for name, call in calls.items()
            if not name.startswith(race.eager_only)
        }
        return eager, {name: s / copies for name, s in timed(_cleared(contest, replays)).items()}
