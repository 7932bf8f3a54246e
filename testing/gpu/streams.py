"""A second CUDA stream that lags far behind, or its imitation on the CPU."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import torch

from testing.gpu.watching import deferred


class _Stream:
    """It does the work that it was given only when another waits for it."""

    def __init__(self, handle: int) -> None:
        self.cuda_stream, self.work = handle, []

    def wait_stream(self, other: "_Stream") -> None:
        while other.work:
            other.work.pop(0)()


@contextmanager
def lagging_stream(device: str) -> Iterator[Callable[[Callable[[], Any]], Any]]:
    """Give a function that makes a call on another stream, and returns before that is done."""
    if device != "cpu":

        def on_gpu(call: Callable[[], Any]) -> Any:
            (side := torch.cuda.Stream()).wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(side):
                torch.cuda._sleep(10**8)
                return call()

        yield on_gpu
        return
    streams, side = [_Stream(0)], _Stream(1)

    @contextmanager
    def using(stream: _Stream) -> Iterator[None]:
        streams.append(stream)
        try:
            yield
        finally:
            streams.pop()

    def imitated(call: Callable[[], Any]) -> Any:
        with using(side), deferred(side.work):
            return call()

    patches = {
        "torch.Tensor.is_cuda": True,
        "torch._C._cuda_getCurrentRawStream": lambda index: streams[-1].cuda_stream,
        "torch.cuda.current_stream": lambda device=None: streams[-1],
        "torch.cuda.is_current_stream_capturing": lambda: False,
        "torch.cuda.stream": using,
    }
    with ExitStack() as stack:
        for name, value in patches.items():
            stack.enter_context(mock.patch(name, value, create=True))
        yield imitated
