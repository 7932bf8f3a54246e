"""A case's kernels against the host path: call by call, and replayed from a graph."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from testing.gpu.case import Case
from testing.gpu.watching import captured, fused_path, tensors_in
from testing.timing import Contest

_CALLS, _WARM_UP = 5, 2

Results = list[list[torch.Tensor]]


@contextmanager
def no_fallback(device: str) -> Iterator[None]:
    """Take the kernels, and fail where the torch path would serve in their place."""
    with fused_path(device), warnings.catch_warnings():
        warnings.filterwarnings("error", "vecprep's fused kernel")
        yield


def _results(case: Case, contest: Contest, calls: list[Callable[[], object]]) -> Results:
    results = [[x.to("cpu", copy=True) for x in tensors_in(call())] for call in calls]
    if case.shows:
        results.append([x.cpu() for x in tensors_in(case.shows(contest))])
    if not any(results):
        raise AssertionError(f"{case} returns nothing to compare")
    return results


def _eager(case: Case, device: str, tiny: bool) -> Results:
    contest = case.build(device, tiny)
    return _results(case, contest, [contest.ours] * _CALLS)


def _with_graph(case: Case, device: str, tiny: bool) -> Results:
    """Warm up, replay a graph, and end with a plain call that must go on from the replays."""
    contest, graph = case.build(device, tiny), []

    def replay() -> object:
        if not graph:
            graph.append(captured(contest.ours, device))
        return graph[0]()

    calls = [contest.ours] * _WARM_UP + [replay] * (_CALLS - _WARM_UP - 1) + [contest.ours]
    return _results(case, contest, calls)


def check(case: Case, device: str, tiny: bool) -> None:
    """Require the host's results from the kernels, and the same bits again from a graph."""
    on_host = _eager(case, "cpu", tiny)
    with no_fallback(device):
        fused, replayed = _eager(case, device, tiny), _with_graph(case, device, tiny)
    for call in zip(fused, on_host, strict=True):
        for found, expected in zip(*call, strict=True):
            if expected.dtype is torch.uint8:
                # A colour that lies between two levels may round either way, but only a few do.
                torch.testing.assert_close(found, expected, atol=1, rtol=0)
                share = (found != expected).float().mean().item()
                torch.testing.assert_close(share, 0.0, atol=0.01, rtol=0)
            else:
                torch.testing.assert_close(found, expected, equal_nan=True)
    torch.testing.assert_close(replayed, fused, atol=0, rtol=0, equal_nan=True)
