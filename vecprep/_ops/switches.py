"""Whether to learn, copied to devices, where a replayed CUDA graph sees it change."""

import sys
from typing import Any
from weakref import WeakKeyDictionary

from vecprep._arrays.backend import forced_path, is_capturing, is_compiling, refuse_in_capture

# What the devices were last told: `on`, and `frozen`.
_sent: "WeakKeyDictionary[Switch, tuple[bool, bool]]" = WeakKeyDictionary()


class Switch:
    """One user of a normaliser's engine, which learns while it is `on` and that is not frozen."""

    def __init__(self, core: Any, on: bool = True) -> None:
        self.core, self.on = core, on
        self._flags: dict[Any, Any] = {}  # by device: whether it learns, and whether it may

    def set(self, on: bool) -> None:
        self.on, frozen = on, self.core.frozen
        if not self._flags:
            return
        for learns, may_learn in list(self._flags.values()):
            if frozen != _sent[self][1]:
                may_learn.fill_(not frozen)
            if on:  # not a constant: a captured `train()` would then undo every later freeze
                learns.copy_(may_learn)
            else:
                learns.fill_(False)
        _sent[self] = on, frozen

    def flag(self, device: Any) -> Any:
        """Return a boolean tensor that follows the switch."""
        if device not in self._flags:
            refuse_in_capture("a first step", "run the same step once before the capture")
            torch, frozen = sys.modules["torch"], self.core.frozen
            _sent[self], values = (self.on, frozen), (self.on and not frozen, not frozen)
            with torch.inference_mode(False):
                self._flags[device] = [torch.full((), x, device=device) for x in values]
        return self._flags[device][0]

    def gate(self, learns: bool, batch: Any) -> Any:
        """Return `learns` or, while a graph is captured, the flag that stands for it."""
        if is_compiling() or not hasattr(batch, "is_cuda"):
            return learns
        flag = self.flag(batch.device) if batch.is_cuda or forced_path.get() else None
        return flag if flag is not None and is_capturing() else learns


def send_switches() -> None:
    """Call this after an engine's `frozen` has changed. It waits for no device."""
    for reference in _sent.keyrefs():  # a list, since another thread may add to them
        if (switch := reference()) and _sent[switch] != (switch.on, switch.core.frozen):
            switch.set(switch.on)
