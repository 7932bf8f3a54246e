"""Check once, bind, reuse: how a call that a training loop repeats gets to its kernels quickly.

A *bound step* is a function that an implementation has specialised to one object's state and to an
example of its arguments. For arguments that it cannot vouch for, it changes nothing and returns
None. It always accepts arguments with its example's `signature`, and may accept more.
"""

import sys
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import numpy as np

from vecprep._arrays.backend import is_compiling, is_tensor
from vecprep._ops.dispatch import implementation_name

BoundStep: TypeAlias = Callable[..., Any]

_MAX_STEPS = 64


def signature(value: Any) -> object:
    """Describe the nesting of arguments, and each leaf's shape, dtype, strides and device."""
    if type(value) is np.ndarray:
        return value.shape, value.dtype, value.strides, value.flags.num
    if value is None:
        return None
    if isinstance(value, tuple):
        return type(value), *map(signature, value)
    if is_tensor(value):
        if value.is_nested or value.layout is not sys.modules["torch"].strided:  # has no strides
            return type(value), value.layout, None if value.is_nested else value.shape
        memory = value.shape, value.dtype, value.device, value.stride()
        return type(value), memory, value.requires_grad, implementation_name(value)
    if isinstance(value, Mapping):
        return type(value), *value.keys(), *map(signature, value.values())
    return type(value), getattr(value, "shape", None), getattr(value, "dtype", None)


def guarded(
    function: Callable[..., Any], *example: Any, describe: Callable[[Any], object] = signature
) -> BoundStep:
    """Make a bound step of a function that trusts its arguments to be like the example."""
    if is_compiling():  # such a step is used once
        return function
    expected = describe(example)
    return lambda *args: None if is_compiling() or describe(args) != expected else function(*args)


def _accept_nothing(*args: Any) -> None:
    return None


class StepCache:
    """The steps that one object has bound for one operation.

    Every caller goes the same way:

        result = steps.last(*args)
        if result is None and (result := steps.lookup(*args)) is None:
            result = steps.bind(make_step, *check(*args))

    Attributes:
        last: The step that ran last, which nearly always accepts the next call too.
    """

    def __init__(self) -> None:
        self.last: BoundStep = _accept_nothing
        self._steps: dict[object, BoundStep] = {}

    def lookup(self, *args: Any) -> Any:
        """Run the step that was bound to unchecked arguments like these, or return None."""
        step = None if is_compiling() else self._steps.get(signature(args))
        if step is None:
            return None
        self.last = step
        return step(*args)

    def bind(self, make_step: Callable[..., BoundStep], *args: Any) -> Any:
        """Run a step on checked arguments. If none accepts them, `make_step(*args)` makes one."""
        if is_compiling():  # torch.compile keeps what it traces
            return make_step(*args)(*args)
        if (result := self.lookup(*args)) is not None:
            return result
        if len(self._steps) >= _MAX_STEPS:
            self._steps.clear()
        step = self.last = self._steps[signature(args)] = make_step(*args)
        return step(*args)
