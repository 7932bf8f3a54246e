"""Check once, bind, reuse: how a call that a training loop repeats gets to its kernels quickly.

A *bound step* is a function that an implementation has specialised to one object's state and to an
example of its arguments. For arguments that it cannot vouch for, it changes nothing and returns
None. It always accepts its example, and as a rule all arguments with the same `signature`.
"""

import sys
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import numpy as np

from vecprep._arrays.backend import forced_path, is_compiling

BoundStep: TypeAlias = Callable[..., Any]

_MAX_STEPS = 64


def signature(value: Any) -> object:
    """Describe the nesting of arguments, each leaf's memory, and what picks its implementation."""
    found: list[Any] = []
    pending, torch, has_tensors = [value], sys.modules.get("torch"), False
    for each in pending:  # which grows: a loop is far quicker than a call for each part
        if each is None:
            found.append(None)
        elif (kind := type(each)) is np.ndarray:
            found += each.shape, each.dtype, each.strides, each.flags.num
        elif kind is tuple or isinstance(each, tuple):
            found += kind, len(each)
            pending += each
        elif torch is not None and isinstance(each, torch.Tensor):
            has_tensors = True
            found.append(kind)
            try:
                found += each.shape, each.stride(), each.dtype, each.device, each.requires_grad
            except RuntimeError:  # a sparse or nested one
                found += each.layout, None if each.is_nested else each.shape
        elif kind is dict or isinstance(each, Mapping):
            found += kind, tuple(each.keys())
            pending += each.values()
        else:
            found += kind, getattr(each, "shape", None), getattr(each, "dtype", None)
    if has_tensors and torch is not None:
        is_watched = torch._C._is_tracing() or torch._C._are_functorch_transforms_active()  # noqa: SLF001
        found += is_watched, forced_path.get()
    return tuple(found)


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
