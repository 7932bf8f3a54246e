"""Part of the contract."""

from typing import Any, Protocol

from vecprep._ops.frame_ring import FrameState, FrameSteps


class Frames(Protocol):
    """Stacks of each env's last frames."""

    def bind(self, state: FrameState, example: tuple[Any, ...]) -> FrameSteps:
        """Return the operations on `state`. `example` has the arguments that `step` will accept."""
