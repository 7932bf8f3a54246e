"""The one module that reads the call stack.

Another library's wrapper, adapter or algorithm holds a stack, and tells it nothing. So a mistake
that involves what is *outside* a wrapper shows only in who calls that wrapper.
"""

import sys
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
