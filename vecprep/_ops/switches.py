"""Switches such as `frozen`, copied to devices, where a replayed CUDA graph sees them change."""

import sys
from typing import Any, Protocol
from weakref import WeakKeyDictionary


class Switched(Protocol):
    def is_on(self) -> bool: ...


_flags: "WeakKeyDictionary[Switched, dict[Any, list[Any]]]" = WeakKeyDictionary()


def flag_of(owner: Switched, device: Any) -> Any:
    """Return a boolean tensor that follows `owner.is_on()`. Ask first outside a capture."""
    flags = _flags.setdefault(owner, {})
    if device not in flags:
        torch, is_on = sys.modules["torch"], owner.is_on()
        with torch.inference_mode(False):
            flags[device] = [torch.tensor(is_on, device=device), is_on]
    return flags[device][0]


def send_switches() -> None:
    """Call this after any change that some `is_on` depends on. It waits for no device."""
    for reference in _flags.keyrefs():
        if (owner := reference()) is not None:
            for entry in list(_flags[owner].values()):
                if entry[1] != (is_on := owner.is_on()):
                    entry[:] = entry[0].fill_(is_on), is_on
