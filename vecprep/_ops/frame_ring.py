"""The state of frame stacks, and the steps that every implementation builds from its `push`."""

import sys
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Self, TypeAlias

import numpy as np

from vecprep._arrays import tree
from vecprep._arrays.backend import Array, Batch, is_compiling, is_tensor, to_numpy, to_tensor
from vecprep._arrays.rows import pick_rows
from vecprep._ops.binding import BoundStep, guarded
from vecprep._ops.dispatch import implementation_name
from vecprep._ops.mirrored import MirroredArray
from vecprep._persistence.interrupts import run_atomically
from vecprep._persistence.stateful import locked
from vecprep.pickles import Lock

Leaves: TypeAlias = dict[str, Array]


class FrameRing(NamedTuple):
    """The last frames of every env, for one leaf. No frame is ever shifted.

    A new frame goes to the batch after its env's newest, which no stack uses. So the stacks only
    change when `rows` is written, which is done in place, for CUDA graphs.
    """

    frames: Array  # for stacks of `size`: `size + 1` batches of frames, then one padding frame
    rows: Array  # int64 [env, size]: the rows of `frames` that make up each stack, oldest first
    repeats: bool  # pad an episode's start with its first frame, and not with the padding frame

    @classmethod
    def holding(cls, stacks: Array, padding: np.ndarray | None) -> Self:
        """Return a ring with these [env, size, ...] stacks, and their device and dtype."""
        count, size, *shape = stacks.shape
        sizes = count * (size + 1) + 1, *shape
        rows = np.arange(count, dtype=np.int64)[:, None] + count * np.arange(size)
        if is_tensor(stacks):
            with sys.modules["torch"].inference_mode(False):  # or no step outside it could follow
                ring = cls(stacks.new_zeros(sizes), to_tensor(rows, stacks.device), padding is None)
            stacks = stacks.detach()
        else:
            ring = cls(np.zeros(sizes, stacks.dtype), rows, padding is None)
        ring.frames[: count * size] = stacks.swapaxes(0, 1).reshape(count * size, *shape)
        if padding is not None:
            ring.frames[-1] = cast_like(padding, ring.frames)
        return ring

    def fits(self, frames: Array) -> bool:
        """Return whether frames have the ring's type, device and dtype."""
        held = self.frames
        if isinstance(held, np.ndarray):
            return isinstance(frames, np.ndarray) and frames.dtype == held.dtype
        return is_tensor(frames) and (frames.dtype, frames.device) == (held.dtype, held.device)

    def stacks(self) -> Array:
        """Return a copy of the stacks."""
        return self.frames[self.rows]


class FrameState(NamedTuple):
    """All that the steps of one frame stack read and write."""

    rings: Mapping[str, FrameRing]  # by the path of their leaf
    needs_reset: MirroredArray  # if `resets_next_step`: the envs that ended in the last step
    resets_next_step: bool
    resets_same_step: bool
    lock: Lock  # held while the state is half written


class FrameSteps(NamedTuple):
    """The bound steps of a `FrameState`. The last two trust the shapes of their arguments."""

    step: BoundStep
    """`(batch, terminated, truncated)`: add frames, and return the batch with their stacks."""
    restart: BoundStep
    """`(frames, mask)`: begin new stacks for the envs of the mask, and return all stacks."""
    preview: BoundStep
    """`(frames, envs)`: return stacks that end in the frames of these envs, or all. Keep none."""


Push: TypeAlias = Callable[[FrameRing, Array, Array | None], tuple[Array, Array]]
"""`(ring, frames, started)`: store frames, and return the stacks that end in them and their rows.

It leaves `ring.rows` as they are, which may be those of only some envs. Where `started`, the older
frames of a stack are padding.
"""


def steps_from(
    push: Push, view: Callable[[Array], Array], state: FrameState, example: tuple[Any, ...]
) -> FrameSteps:
    """Return the steps over all leaves. `view` shows an array or tensor as `push` takes it."""
    rings = {
        path: FrameRing(view(ring.frames), view(ring.rows), ring.repeats)
        for path, ring in state.rings.items()
    }
    first, needs_reset = next(iter(rings.values())).rows, state.needs_reset
    device = first.device if is_tensor(first) else None
    leaves = tree.flatten(example[0])
    implementation = implementation_name(*(leaves[path] for path in rings))

    def accepts(frames: Leaves) -> bool:
        fit = all(ring.fits(frames[path]) for path, ring in state.rings.items())
        return fit and implementation_name(*frames.values()) == implementation

    def join() -> None:
        if device is not None and not is_compiling():
            needs_reset.order.join(first)

    def push_all(frames: Leaves, started: Array | None) -> tuple[Leaves, Leaves]:
        join()
        stacks, rows = {}, {}
        for path, ring in rings.items():
            flags = None if started is None else _beside(started, ring.rows)
            pushed, rows[path] = push(ring, view(frames[path]), flags)
            stacks[path] = _undo_view(pushed, frames[path])
        return stacks, rows

    def keep(rows: Leaves, ended: Array | None = None) -> None:
        def commit() -> None:
            for path, ring in rings.items():
                ring.rows[...] = rows[path]
            if ended is not None:
                own = needs_reset.write() if device is None else needs_reset.on(device, write=True)
                own[...] = ended

        with locked(state.lock):
            run_atomically(commit)

    def step(batch: Batch, terminated: Array, truncated: Array) -> Batch:
        ended = _beside(terminated, first) | _beside(truncated, first)
        started = ended if state.resets_same_step else None
        if state.resets_next_step:
            started = needs_reset.read() if device is None else needs_reset.on(device)
        stacks, rows = push_all(tree.flatten(batch), started)
        keep(rows, ended if state.resets_next_step else None)
        return tree.replace_leaves(batch, stacks)

    def restart(frames: Leaves, mask: Array) -> Leaves | None:
        if not accepts(frames):
            return None
        rows = push_all(frames, mask)[1]
        keep({path: pick_rows(mask, rows[path], ring.rows) for path, ring in rings.items()})
        return {path: _undo_view(ring.stacks(), frames[path]) for path, ring in rings.items()}

    def preview(frames: Leaves, envs: np.ndarray | None) -> Leaves | None:
        if not accepts(frames):
            return None
        join()
        stacks = {}
        for path, ring in rings.items():
            rows = ring.rows if envs is None else ring.rows[_beside(envs, ring.rows)]
            pushed = push(FrameRing(ring.frames, rows, ring.repeats), view(frames[path]), None)[0]
            stacks[path] = _undo_view(pushed, frames[path])
        return stacks

    return FrameSteps(guarded(step, *example), restart, preview)


def cast_like(values: Array, other: Array) -> Array:
    """Return `values` as an array or tensor with the device and dtype of `other`."""
    return _beside(values, other, other.dtype)


def _beside(values: Array, other: Array, dtype: Any = None) -> Array:
    if isinstance(other, np.ndarray):
        return np.asarray(to_numpy(values), dtype)
    return to_tensor(values, other.device, dtype)


def _undo_view(stacks: Array, frames: Array) -> Array:
    if isinstance(frames, np.ndarray):
        return stacks if isinstance(stacks, np.ndarray) else stacks.numpy().view(frames.dtype)
    if isinstance(stacks, np.ndarray):
        stacks = sys.modules["torch"].from_numpy(stacks)
    return stacks if stacks.dtype is frames.dtype else stacks.view(frames.dtype)
