"""Whether to learn, copied to devices, where a replayed CUDA graph sees it change."""

import sys
from typing import Any
from weakref import WeakKeyDictionary

from vecprep._arrays.backend import forced_path, is_capturing, is_compiling, refuse_in_capture

_sent: "WeakKeyDictionary[Switch, bool]" = WeakKeyDictionary()  # what the devices were last told


class Switch:
    """One user of a normaliser's engine, which learns while it is `on` and that is not frozen."""

    def __init__(self, core: Any, on: bool = True) -> None:
        self.core, self.on = core, on
        self._flags: dict[Any, Any] = {}  # by device

    def set(self, on: bool) -> None:
        self.on, learns = on, on and not self.core.frozen
        for flag in list(self._flags.values()):
            flag.fill_(learns)
            _sent[self] = learns

    def flag(self, device: Any) -> Any:
        """Return a boolean tensor that follows the switch."""
        if device not in self._flags:
            refuse_in_capture("a first step", "run the same step once before the capture")
            torch, learns = sys.modules["torch"], self.on and not self.core.frozen
            with torch.inference_mode(False):
                self._flags[device] = torch.full((), learns, device=device)
            _sent[self] = learns
        return self._flags[device]

    def gate(self, learns: bool, batch: Any) -> Any:
        """Return `learns` or, while a graph is captured, the flag that stands for it."""
        if is_compiling() or not hasattr(batch, "is_cuda"):
            return learns
        flag = self.flag(batch.device) if batch.is_cuda or forced_path.get() else None
        return flag if flag is not None and is_capturing() else learns


def send_switches() -> None:
    """Call this after an engine's `frozen` has changed. It waits for no device."""
    for reference in _sent.keyrefs():  # a list, since another thread may add to them
        if (switch := reference()) and _sent[switch] != (switch.on and not switch.core.frozen):
            switch.set(switch.on)
