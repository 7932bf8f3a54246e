"""Where a buffer's random numbers come from.

Draw i is a hash of i (SplitMix64), so the whole generator is one integer: it costs nothing to
advance, is the same on every device, and is trivial to save.
"""

from typing import Any

from vecprep._batch.seeds import check_seed, entropy_in_new_process, first_state, this_process
from vecprep.replay._column import as_tensor
from vecprep.replay._memory import zeros


class Draws:
    """The number of the next draw, kept on `device` so that kernels move it on."""

    def __init__(self, seed: int | None, device: Any = None) -> None:
        self.is_seeded, self._process = check_seed(seed) is not None, this_process()
        self._counter = zeros((1,), "int64", device)
        self._tensor = as_tensor(self._counter, device)
        self.position = _first_draw(seed)

    @property
    def position(self) -> int:
        """On a GPU, reading this waits for the device."""
        return int(self._counter[0])

    @position.setter
    def position(self, position: int) -> None:
        self._counter[:] = position

    @property
    def place(self) -> tuple[int, int]:
        """The position, and the process that it was reached in: what a pickle keeps."""
        return self.position, self._process

    @place.setter
    def place(self, place: tuple[int, int]) -> None:
        self.position, self._process = place

    def counter(self, on_host: bool) -> Any:
        """Give the position as a kernel takes it. A copy in another process may start anew."""
        if self._process != this_process():
            entropy = entropy_in_new_process(self.position, self.is_seeded, self._process)
            if entropy is not None:
                self.position = _first_draw(entropy)
            self._process = this_process()
        return self._counter if on_host else self._tensor

    def advance(self, count: int) -> int:
        """Give the position, and move it on."""
        self.counter(on_host=True)[0] += count
        return self.position - count


def _first_draw(seed: int | None) -> int:
    return first_state(seed) >> 2  # room for an int64 to grow


def check_saved_count(name: str, value: Any, high: int = 3 << 61) -> int:
    """Require a saved counter from 0 to `high`, which by default leaves an int64 room to grow."""
    if type(value) is not int or not 0 <= value <= high:
        raise ValueError(f"the saved {name} must be an integer from 0 to {high}, got {value!r}")
    return value
