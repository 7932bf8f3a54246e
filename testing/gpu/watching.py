"""Seeing the kernels and torch operations that a call launches."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

import vecprep

_ALLOCATIONS = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}


def tensors_in(value: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(value) if torch.is_tensor(leaf)]


def name_of(operation: Any) -> str:
    return operation.overloadpacket.__name__


def is_launch(operation: Any) -> bool:
    """Tell an operation that runs on the device from a view or an allocation."""
    return not operation.is_view and name_of(operation) not in {*_ALLOCATIONS, "_unsafe_view"}


def fused_path(device: str) -> Any:
    """Return the context in which tensors on `device` take the kernels."""
    return vecprep.use_device_path(fused=True) if device == "cpu" else ExitStack()


def interpreter_replaced(run: Callable[..., None]) -> Any:
    """Return the context in which `run(kernel, ...)` takes each interpreted launch."""
    from triton.runtime.interpreter import InterpretedFunction

    if inspect.isfunction(vars(InterpretedFunction).get("run")):
        return mock.patch.object(InterpretedFunction, "run", run)
    # In Triton 3.3 each kernel has a `run` of its own, which only a property can hide.
    hiding = property(run.__get__, lambda kernel, own: vars(kernel).update(run=own))
    return mock.patch.object(InterpretedFunction, "run", hiding, create=True)


@contextmanager
def kernel_launches(handle: Callable[..., object]) -> Iterator[None]:
    """Call `handle(kernel, grid, args, constants)` in place of each launch."""
    from triton.runtime.jit import JITFunction

    def launch(kernel: Any, *args: Any, grid: Any, warmup: bool, **constants: Any) -> None:
        with _disable_current_modes():
            handle(kernel, grid, args, constants)

    with mock.patch.object(JITFunction, "run", launch), interpreter_replaced(launch):
        yield


@contextmanager
def torch_operations(handle: Callable[..., object]) -> Iterator[None]:
    """Call `handle(operation, args, kwargs)` in place of each of torch's operations."""

    class Mode(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            return handle(operation, args, kwargs or {})

    with Mode():
        yield


@contextmanager
def dry_run(handle: Callable[..., object]) -> Iterator[None]:
    """Send CPU tensors to the kernels, untried, and hand each launch to `handle` and no further."""
    from vecprep._ops.triton.launch import deciding

    with fused_path("cpu"), deciding(fused=True), kernel_launches(handle):
        yield


def count(call: Callable[[], object]) -> tuple[list[str], float | None]:
    """Return a warm call's launches by name, and what it allocates over what it returns.

    No kernel runs, so any size is quick and needs no GPU.
    """
    launches, allocated = [], []

    def note_operation(operation: Any, args: Any, kwargs: Any) -> Any:
        result = operation(*args, **kwargs)
        if is_launch(operation):
            launches.append(name_of(operation))
        given = {x.untyped_storage().data_ptr() for x in tensors_in((args, kwargs))}
        storages = (x.untyped_storage() for x in tensors_in(result))
        allocated.extend(s.nbytes() for s in storages if s.data_ptr() not in given)
        return result

    with dry_run(lambda kernel, *_: launches.append(kernel.fn.__name__)):
        call()
        launches.clear()
        with torch_operations(note_operation):
            returned = sum(x.nbytes for x in tensors_in(call()))
    return launches, sum(allocated) / returned if returned else None


@contextmanager
def recording(steps: list[Callable[[], object]]) -> Iterator[None]:
    """Do on the CPU what capturing a CUDA graph does: list the device's work, and keep its memory.

    Calling the steps in order is a replay, in which none of the host's code runs.
    """
    with (
        mock.patch("torch.cuda.is_initialized", return_value=True),
        mock.patch("torch.cuda.is_current_stream_capturing", return_value=True),
        deferred(steps),
    ):
        yield


def captured(call: Callable[[], object], device: str) -> Callable[[], Any]:
    """Capture a call, in a CUDA graph or its imitation. Return a replay, which gives its result."""
    if device == "cpu":
        with recording(steps := []):
            result = call()
    else:
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            result = call()
        steps = [graph.replay]

    @torch.no_grad()  # a graph knows nothing of autograd
    def replay() -> object:
        for step in steps:
            step()
        return result

    return replay


@contextmanager
def deferred(steps: list[Callable[[], object]]) -> Iterator[None]:
    """List the device's work in place of doing it."""

    def note_launch(kernel: Any, grid: Any, args: Any, constants: Any) -> None:
        steps.append(lambda: kernel.run(*args, grid=grid, warmup=False, **constants))

    def note_operation(operation: Any, args: Any, kwargs: Any) -> Any:
        if name_of(operation) in ("_local_scalar_dense", "nonzero", "lift_fresh"):
            raise RuntimeError(f"{operation} involves the host, so a GPU could not capture it")
        if not is_launch(operation):
            return operation(*args, **kwargs)
        if operation._schema.is_mutable:
            steps.append(partial(operation, *args, **kwargs))
            return kwargs.get("out", args[0]) if operation._schema.returns else None
        result = _shaped_like(operation, args, kwargs)
        copies = [x.zero_() for x in tensors_in(result)]
        steps.append(lambda: torch._foreach_copy_(copies, tensors_in(operation(*args, **kwargs))))
        return result

    with kernel_launches(note_launch), torch_operations(note_operation):
        yield


def _shaped_like(operation: Any, args: Any, kwargs: Any) -> Any:
    """Allocate an operation's result without running it, since its inputs hold nothing yet."""
    on_meta, on_cpu = (partial(torch.empty_like, device=device) for device in ("meta", "cpu"))
    args, kwargs = tree_map_only(torch.Tensor, on_meta, (args, kwargs))
    return tree_map_only(torch.Tensor, on_cpu, operation(*args, **kwargs))
