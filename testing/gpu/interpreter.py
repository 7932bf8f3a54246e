"""Faults that Triton's interpreter would hide: accesses out of bounds, and races.

It runs one program after another and each as one thread. So every access is logged, and two that
a GPU could run in either order must not touch the same byte unless both only read.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple
from unittest import mock

import numpy as np

from testing.gpu.watching import tensors_in

_WARP = 32


class _Access(NamedTuple):
    writes: bool
    addresses: np.ndarray
    """Of each lane that is not masked off."""
    width: int
    lanes: int

    def bytes(self) -> np.ndarray:
        return (self.addresses[:, None] + np.arange(self.width)).ravel()


class _Launch:
    def __init__(self, name: str, args: Any, constants: dict[str, Any]) -> None:
        self.name, self.warps = name, constants.get("num_warps", 4)
        spans = [_span(x) for x in tensors_in((args, constants)) if x.numel()]
        self.starts, self.stops = np.array(spans, np.int64).reshape(-1, 2).T
        self.programs: dict[Any, list[list[_Access]]] = {}  # each with its runs between barriers

    def note(self, program: Any, pointers: Any, mask: Any, *, writes: bool) -> None:
        width = max(pointers.get_element_ty().primitive_bitwidth // 8, 1)
        addresses = pointers.data[np.broadcast_to(mask.data, pointers.data.shape)].astype(np.int64)
        if not addresses.size:
            return
        if not ((self.starts <= addresses.min()) & (addresses.max() + width <= self.stops)).any():
            each = addresses[:, None]
            if not ((self.starts <= each) & (each + width <= self.stops)).any(1).all():
                raise IndexError(f"{self.name} {'writes' if writes else 'reads'} out of bounds")
        runs = self.programs.setdefault(program, [[]])
        runs[-1].append(_Access(writes, addresses, width, pointers.data.size))

    def check_order(self) -> None:
        programs = [[access for run in runs for access in run] for runs in self.programs.values()]
        if _conflict(programs):
            raise RuntimeError(f"in {self.name}, one program touches what another writes")
        for run in (run for runs in self.programs.values() for run in runs):
            if _conflict(self._by_thread_layout(run)):
                raise RuntimeError(
                    f"in {self.name}, a program's threads touch what another of them writes: "
                    "put tl.debug_barrier() between the two accesses"
                )

    def _by_thread_layout(self, run: list[_Access]) -> list[list[_Access]]:
        """Group the accesses in which each address belongs to one and the same thread.

        A block with fewer lanes than threads is held by several, of which all read and one writes.
        """
        groups: dict[Any, list[_Access]] = {}
        for index, access in enumerate(run):
            is_spread = self.warps == 1 or access.lanes >= 2 * _WARP * self.warps
            groups.setdefault(access.addresses.tobytes() if is_spread else index, []).append(access)
        return list(groups.values())


def _span(tensor: Any) -> tuple[int, int]:
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    last = sum((size - 1) * stride for size, stride in steps)
    return tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.itemsize


def _conflict(parties: list[list[_Access]]) -> bool:
    """Tell whether one party touches a byte that another writes."""
    writes = [(a.bytes(), index) for index, party in enumerate(parties) for a in party if a.writes]
    if len(parties) < 2 or not writes:
        return False
    written = np.concatenate([places for places, _ in writes])
    order = written.argsort(kind="stable")
    writers = np.concatenate([np.full(len(places), index) for places, index in writes])[order]
    written = written[order]
    for index, party in enumerate(parties):
        touched = np.concatenate([access.bytes() for access in party] or [written[:0]])
        found = np.searchsorted(written, touched).clip(max=len(written) - 1)
        if ((written[found] == touched) & (writers[found] != index)).any():
            return True
    return False


def _add_missing_booleans(builder: Any) -> None:
    """Add to the interpreter of Triton 3.3, which torch 2.7 brings, what only its compiler has."""
    from triton.language import int1

    if not hasattr(builder, "get_int1_ty"):
        all_ones = builder.get_all_ones_value
        builder.get_int1_ty = lambda: int1
        builder.get_all_ones_value = lambda x: builder.get_int1(True) if x == int1 else all_ones(x)


@contextmanager
def checked_accesses() -> Iterator[None]:
    """Make each interpreted launch raise if it leaves its tensors or depends on an order."""
    from triton.runtime.interpreter import GridExecutor, InterpretedFunction
    from triton.runtime.interpreter import interpreter_builder as builder

    _add_missing_booleans(builder)
    run, slow_call = GridExecutor.__call__, InterpretedFunction.__call__
    load, store = builder.create_masked_load, builder.create_masked_store
    launches: list[_Launch] = []
    patched: set[str] = set()
    # Outside its debug mode, Triton tests each integer operation for overflow and drops the answer.
    options = replace(builder.options, sanitize_overflow=builder.options.debug)

    def checked_run(executor: Any, *args: Any, **constants: Any) -> None:
        launches[:] = [_Launch(executor.fn.__name__, args, constants)]
        patched.clear()
        run(executor, *args, **constants)
        launches[0].check_order()

    def checked_load(pointers: Any, mask: Any, *more: Any) -> Any:
        launches[0].note(builder.grid_idx, pointers, mask, writes=False)
        return load(pointers, mask, *more)

    def checked_store(pointers: Any, value: Any, mask: Any, *more: Any) -> Any:
        launches[0].note(builder.grid_idx, pointers, mask, writes=True)
        return store(pointers, value, mask, *more)

    def call(function: Any, *args: Any, **constants: Any) -> Any:
        # Triton would patch its language anew for each helper, which doubles a test's time.
        module = function.fn.__module__
        if module.startswith("vecprep.") or module in patched:
            return function.rewrite()(*args, **constants)
        patched.add(module)
        return slow_call(function, *args, **constants)

    def barrier() -> None:
        launches[0].programs.setdefault(builder.grid_idx, []).append([])

    accesses = {"create_masked_load": checked_load, "create_masked_store": checked_store}
    with (
        mock.patch.object(GridExecutor, "__call__", checked_run),
        mock.patch.object(InterpretedFunction, "__call__", call),
        mock.patch.multiple(builder, create_barrier=barrier, options=options, **accesses),
    ):
        yield
