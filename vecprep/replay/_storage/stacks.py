"""Which leaves of an observation are stacks of frames, and where their frames lie."""

import copy
from collections.abc import Mapping
from typing import Any, TypeAlias

from vecprep._arrays import tree
from vecprep._arrays.checks import check_int
from vecprep._ops.columns import Shape, Stack

FrameCounts: TypeAlias = int | Mapping[Any, int]


class Stacking:
    """A buffer's `frame_stack` and `stack_axis`, and the size of the rings that follows."""

    def __init__(self, frame_stack: FrameCounts | None, stack_axis: int, capacity: int) -> None:
        self._counts: dict[str, int] | int | None = None
        if isinstance(frame_stack, Mapping):
            keys = tree.check_keys(list(frame_stack), "the keys of frame_stack") or ()
            counts = [check_int("each count in frame_stack", n, 1) for n in frame_stack.values()]
            self._counts, self.depth = dict(zip(keys, counts, strict=True)), max(counts)
        elif frame_stack is not None:
            self._counts = self.depth = check_int("frame_stack", frame_stack, 1)
        else:
            self.depth = 1
        self._axis = check_int("stack_axis", stack_axis)
        if not self._axis:
            raise ValueError("stack_axis must be an axis of the frames, and 0 is that of the envs")
        if frame_stack is None and self._axis != 1:
            raise ValueError("stack_axis has no effect without frame_stack: pass that too")
        self.capacity, self.slots = capacity, capacity + self.depth

    def settings(self) -> dict[str, Any]:
        return {"frame_stack": copy.copy(self._counts), "stack_axis": self._axis}

    def find(self, shapes: Mapping[str, Shape], *, whole: bool = True) -> dict[str, Stack]:
        """Find the stacks among leaves. `shapes` are of `whole` stacks, or else of one frame."""
        if isinstance(self._counts, dict):  # a longer path overrules its prefix
            by_depth = sorted(self._counts.items(), key=lambda item: len(item[0]))
            counts = {path: n for key, n in by_depth for path in tree.select(shapes, [key])}
        else:
            counts = dict.fromkeys(shapes, self.depth)
        stacks = {}
        for path, frames in counts.items():
            shape, axis = tuple(shapes[path]), self._axis - (self._axis > 0)
            if frames == 1:
                continue
            if not -len(shape) <= axis < len(shape) or (whole and shape[axis] % frames):
                sizes = ", ".join(map(str, ("env", *shape)))
                raise ValueError(
                    f"obs{tree.where(path)} has shape ({sizes}), whose axis {self._axis} does not "
                    f"divide into {frames} frames: set stack_axis to the axis that holds them, "
                    f"or name the stacks by key, as in frame_stack={{'camera': {frames}}}"
                )
            stacks[path] = Stack(frames, axis % len(shape))
        return stacks
