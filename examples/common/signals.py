"""Letting an iteration finish after Ctrl-C or SIGTERM, so that it can be saved."""

import signal
import sys
from typing import Self


class StopRequest:
    """Within its block, notes a signal in `received`. A second Ctrl-C stops at once."""

    received = 0

    def __enter__(self) -> Self:
        numbers = signal.SIGINT, signal.SIGTERM
        self._before = {number: signal.signal(number, self._note) for number in numbers}
        return self

    def __exit__(self, *error: object) -> None:
        for number, handler in self._before.items():
            signal.signal(number, handler)

    def _note(self, number: int, frame: object) -> None:
        if self.received == number == signal.SIGINT:
            raise KeyboardInterrupt
        self.received = number


def exit_if_stopped(number: int) -> None:
    if number:
        print("Interrupted; add --resume to carry on.", file=sys.stderr)
        sys.exit(128 + number)
