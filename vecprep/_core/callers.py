"""The one module that reads the call stack.

Other libraries' wrappers, adapters and algorithms hold our wrappers and callbacks, and pass them no
reference to themselves. So what is *outside* one of ours shows only in who calls it.
"""

import sys
import traceback
from types import FunctionType
from typing import Any


def callers(*methods: str) -> list[dict[str, Any]]:
    """List the local variables of the calls that led here, as long as each is of these methods.

    It starts with the caller of the function that asks. No other frame is read, since reading one
    keeps its variables alive.
    """
    frame: Any = sys._getframe(2)  # noqa: SLF001
    found = []
    while frame is not None and frame.f_code.co_name in methods:
        found.append(frame.f_locals)
        frame = frame.f_back
    return found


def running_call(function: FunctionType) -> dict[str, Any] | None:
    """Return the local variables of the innermost call of `function` that led here, or None."""
    frames = (frame for frame, _ in traceback.walk_stack(None))
    return next((frame.f_locals for frame in frames if frame.f_code is function.__code__), None)
