"""The rule for CUDA streams: the calls on one object run on its device in the order they were made.

A lock orders only the launches. So a call on another stream than the last waits for that one.
"""

import sys
from typing import Any

from vecprep._arrays.backend import refuse_in_capture


class StreamOrder:
    """The stream on which some state was last used.

    Attributes:
        is_captured: Whether a CUDA graph uses the state, which must then stay where it is.
        is_capturing: Whether the last call was being captured.
    """

    def __init__(self) -> None:
        self.is_captured = self.is_capturing = False
        self._stream: Any = None
        self._handle: tuple[int, int] | None = None

    def join(self, state: Any) -> bool:
        """Call this under the lock, before using a tensor. Return whether a graph is captured."""
        torch = sys.modules["torch"]
        is_capturing = torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
        if is_capturing != self.is_capturing:
            self.is_capturing, self.is_captured = is_capturing, True
        if not state.is_cuda:
            return is_capturing
        index = state.get_device()
        if (handle := (index, torch._C._cuda_getCurrentRawStream(index))) != self._handle:  # noqa: SLF001
            stream = torch.cuda.current_stream(state.device)
            if self._stream is not None:
                with torch.cuda.stream(self._stream):
                    # No wait may enter or leave a capture, and torch has waited before it.
                    can_wait = torch.cuda.is_current_stream_capturing() == is_capturing
                if can_wait:
                    stream.wait_stream(self._stream)
            self._stream, self._handle = stream, handle
        return is_capturing

    def join_host(self, state: Any) -> None:
        """Call this before a copy to or from the host. A graph may be replayed on any stream."""
        refuse_in_capture("reading or setting state on the host", "do that between replays")
        self.join(state)
        if self.is_captured and state.is_cuda:
            sys.modules["torch"].cuda.synchronize(state.device)

    def refuse_change(self, what: str, advice: str) -> None:
        """Raise for a change that a captured graph could not follow."""
        if self.is_captured:
            raise RuntimeError(f"a captured CUDA graph could not follow {what}: {advice}")
