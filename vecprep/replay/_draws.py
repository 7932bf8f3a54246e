"""A buffer's view of its generator."""

from typing import Any

from vecprep._ops.generator import Generator, check_seed


class Draws(Generator):
    """A generator whose state goes to the buffer's device."""

    def __init__(self, seed: int | None, device: Any = None) -> None:
        super().__init__(check_seed(seed), counts_draws=True)
        self._device = device

    position: Any = Generator.state

    @property
    def place(self) -> tuple[int, int]:
        return self.state, self.pid

    @place.setter
    def place(self, place: tuple[int, int]) -> None:
        self.state, self.pid = place

    def counter(self, on_host: bool) -> Any:
        return self.array().write() if on_host else self.array().on(self._device, write=True)

    def advance(self, count: int) -> int:
        self.counter(on_host=True)[0] += count
        return self.state - count


def check_saved_count(name: str, value: Any, high: int = 3 << 61) -> int:
    """Require a saved counter from 0 to `high`, which by default leaves an int64 room to grow."""
    if type(value) is not int or not 0 <= value <= high:
        raise ValueError(f"the saved {name} must be an integer from 0 to {high}, got {value!r}")
    return value
