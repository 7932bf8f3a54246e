"""Calling a kernel of microseconds without paying more for the call than for the work.

Numba works out the types of a kernel's arguments in every call, and comparing shapes and dtypes in
Python costs as much again. `matcher` makes that comparison in compiled code. Arguments that
pass it may go straight to a kernel from `bind_kernel`, which checks nothing.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numba
import numpy as np
from numba.core import types
from numba.core.types.misc import Object
from numba.extending import intrinsic

from vecprep._ops.numba.jit import inline, lean_kernel

# Offsets in a tuple, an array and a dtype. C extensions are compiled against them, so they stay.
_WORD, _HEADER = np.dtype(np.intp).itemsize, object.__basicsize__
_TYPE, _LENGTH, _ITEMS = _HEADER - _WORD, _HEADER, tuple.__basicsize__
_DATA, _NDIM, _SHAPE, _STRIDES, _BASE, _DTYPE, _FLAGS = range(_HEADER, _HEADER + 7 * _WORD, _WORD)
_SCALAR_TYPE, _BYTE_ORDER = _HEADER, _HEADER + _WORD + 2  # in a dtype
_SWAPPED = ord(np.dtype(np.int16).newbyteorder().byteorder)  # the native order has several letters
_ALIGNED_AND_WRITEABLE = 0x500

TUPLE = Object(tuple)
"""In an example for `bind_kernel`, stands for a tuple that is passed on as a bare pointer."""


def bind_kernel(kernel: Any, fixed: Sequence[Any], example: Sequence[Any]) -> Callable[..., Any]:
    """Return a kernel with its leading arguments fixed. The others must be like the example."""
    kinds = (x if x is TUPLE else numba.typeof(x) for x in (*fixed, *example))
    return partial(kernel.compile(tuple(kinds)), *fixed)


def matcher(*example: Any) -> Callable[[tuple[Any, ...]], bool]:
    """Return a test of whether a tuple of as many values has the example's types.

    Arrays must also have its dtypes, shapes and strides, and be as aligned and writeable.
    """
    return bind_kernel(matches, [describe(*example)], [TUPLE])


def describe(*example: Any) -> np.ndarray:
    """Return the numbers that `matches` compares."""
    words = [len(example)]
    for value in example:
        words += id(type(value)), isinstance(value, np.ndarray)
        if words[-1]:
            words += id(value.dtype.type), ord(value.dtype.byteorder) == _SWAPPED, value.ndim
            words += value.flags.num & _ALIGNED_AND_WRITEABLE, *value.shape, *value.strides
    return np.array(words, np.intp)


@intrinsic
def _read(typing: Any, start: Any, offset: Any, dtype: Any) -> Any:
    """Read a number from so many bytes after a `TUPLE`'s start, or after an address."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        first = builder.ptrtoint(args[0], args[1].type) if start == TUPLE else args[0]
        pointer = context.get_value_type(signature.return_type).as_pointer()
        return builder.load(builder.inttoptr(builder.add(first, args[1]), pointer))

    return dtype.instance_type(start, types.intp, dtype), generate


@inline
def data_address(values: tuple[Any, ...], index: int) -> int:
    """Return where the data of an array in a `TUPLE` begin, or 0 for None."""
    value = _read(values, _ITEMS + index * _WORD, np.intp)
    return 0 if _is_none(value) else _read(value, _DATA, np.intp)


@intrinsic
def _is_none(typing: Any, address: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        none = context.get_python_api(builder).borrow_none()
        return builder.icmp_unsigned("==", args[0], builder.ptrtoint(none, args[0].type))

    return types.boolean(address), generate


@intrinsic
def array_at(typing: Any, address: Any, size: Any, dtype: Any) -> Any:
    """View the memory at an address as a flat array."""
    flat = dtype.dtype[::1]

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        view = context.make_array(flat)(context, builder)
        itemsize = args[1].type(context.get_abi_sizeof(context.get_data_type(flat.dtype)))
        data = builder.inttoptr(args[0], view.data.type)
        context.populate_array(
            view, data=data, shape=[args[1]], strides=[itemsize], itemsize=itemsize, meminfo=None
        )
        return view._getvalue()  # noqa: SLF001

    return flat(types.intp, types.intp, dtype), generate


@lean_kernel
def matches(words: np.ndarray, values: tuple[Any, ...]) -> bool:
    if _read(values, _LENGTH, np.intp) != words[0]:
        return False
    at = 1
    for index in range(words[0]):
        value = _read(values, _ITEMS + index * _WORD, np.intp)
        if _read(value, _TYPE, np.intp) != words[at]:
            return False
        at += 2
        if not words[at - 1]:
            continue
        dtype, ndim = _read(value, _DTYPE, np.intp), _read(value, _NDIM, np.intc)
        if (
            _read(dtype, _SCALAR_TYPE, np.intp) != words[at]
            or (_read(dtype, _BYTE_ORDER, np.uint8) == _SWAPPED) != words[at + 1]
            or ndim != words[at + 2]
            or _read(value, _FLAGS, np.intc) & _ALIGNED_AND_WRITEABLE != words[at + 3]
        ):
            return False
        at += 4
        for field in _SHAPE, _STRIDES:
            for axis in range(ndim):
                if _read(_read(value, field, np.intp), axis * _WORD, np.intp) != words[at]:
                    return False
                at += 1
    return True
