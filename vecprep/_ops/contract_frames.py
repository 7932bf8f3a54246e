"""Part of the contract."""

from typing import Protocol

from vecprep._arrays.backend import Array


class Frames(Protocol):
    """Stacks of frames, kept as rows of a ring so that no frame is ever shifted.

    For stacks of `size`, the ring holds `size + 1` batches of frames, and then a blank frame.
    """

    def push(
        self, ring: Array, rows: Array, frames: Array, started: Array | None, repeats: bool
    ) -> tuple[Array, Array]:
        """Give the stacks that end in `frames`, as [env, size, ...], and their rows.

        `rows` are the int64 [env, size] of the stacks so far, for all envs or some. A frame goes to
        the batch after its env's newest, where no stack has a row, so the old `rows` stay valid.
        Where `started`, the older frames are that one if `repeats`, and else the blank.
        """
