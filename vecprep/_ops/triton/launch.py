"""Launching a kernel, and trying it against the torch path before it is trusted."""

import contextlib
import functools
import hashlib
import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any, Literal

import torch
import triton
import triton.language as tl
from torch import Tensor

from vecprep._arrays.backend import refuse_in_capture
from vecprep._ops.torch.buffers import convert

Trial = Callable[[], Sequence[Tensor]]

MOST_LEAVES = 64  # a kernel's arguments must fit in 4 KB
_NO_HOOKS = None, None, None  # a profiler's data, and its calls before and after a launch
_verdicts: dict[tuple[str, torch.device, Hashable], bool] = {}
_reported: set[tuple[torch.device, str]] = set()
_on_trial: ContextVar[bool | None] = ContextVar("vecprep_trial", default=None)


class Constants:
    """Values that a kernel reads by name or position as it compiles: `SHAPE("rows")`.

    A call is what every Triton from 3.3 on can do with a constant; indexing a tuple is not.
    """

    def __init__(self, *listed: Any, **named: Any) -> None:
        self.values: dict[Any, Any] = {**dict(enumerate(listed)), "count": len(listed), **named}
        self._digest = hashlib.sha256(repr(self.values).encode()).hexdigest()[:32]

    def __call__(self, key: Any) -> Any:
        return tl.constexpr(self.values[getattr(key, "value", key)])

    def __repr__(self) -> str:  # by which Triton names the compiled kernel
        return self._digest

    def __hash__(self) -> int:
        return hash(self._digest)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Constants) and other._digest == self._digest


class Launcher:
    """Launches a kernel again and again on tensors of the same sizes, in one Python call.

    Triton finds or compiles the code once for each device, set of dtypes and alignment. Every
    launch, a trial's too, then calls that code directly.
    """

    def __init__(
        self, kernel: Any, programs: Any, fixed: tuple[Any, ...], warps: int = 4, **options: Any
    ) -> None:
        """`programs` is a count or a pair. `fixed` follows the tensors, constants included."""
        self._kernel, self._fixed = kernel, fixed
        self._grid = (programs, 1, 1) if isinstance(programs, int) else (*programs, 1)
        options.setdefault("enable_fp_fusion", True)  # Triton's own default changes with 3.10
        self._options = {"grid": self._grid, "warmup": False, "num_warps": warps, **options}
        self._is_empty = 0 in self._grid
        self._is_interpreted = not isinstance(kernel, triton.JITFunction)
        self._compiled: dict[Hashable, Any] = {}

    def __call__(self, *tensors: Any, kind: Hashable = None) -> None:
        """Each argument is a tensor, None, or a tuple of those. The very first names the device.

        A caller that knows all that may differ between its calls can give that as `kind`.
        """
        device = (tensors[0][0] if type(tensors[0]) is tuple else tensors[0]).get_device()
        if kind is None:
            kinds = [device]  # and each dtype, in a tuple if its memory is not aligned
            for each in tensors:
                for x in each if type(each) is tuple else (each,):
                    kinds.append(x if x is None else (x.dtype,) if x.data_ptr() % 16 else x.dtype)
            kind = tuple(kinds)
        code, args = self._compiled.get(kind), tensors + self._fixed
        if self._is_empty:
            return
        if device < 0 or self._is_interpreted:
            self._kernel.run(*args, **self._options)
        elif device != torch.cuda.current_device():
            with torch.cuda.device(device):
                self(*tensors, kind=kind)
        else:
            if code is None:
                options = self._options | {"warmup": True}  # which only compiles
                code = self._compiled[kind] = self._kernel.run(*args, **options)
            stream = torch._C._cuda_getCurrentRawStream(device)  # noqa: SLF001
            # Asking for `run` loads `function`.
            code.run(*self._grid, stream, code.function, code.packed_metadata, *_NO_HOOKS, *args)


def readable(device: torch.device, x: Any, dtype: torch.dtype | None = None) -> Any:
    """Return an argument as a kernel can read it, which is the very one if it can already."""
    if x is None:
        return None
    is_there = isinstance(x, Tensor) and x.device == device and dtype in (None, x.dtype)
    return (x if is_there else convert(x, device, dtype)).contiguous()


@functools.cache  # and never freed, since a captured graph may read it
def constant(device: torch.device, values: tuple[float, ...] | Literal[True]) -> Tensor:
    """Return float64 settings on a device, or a switch that is always on."""
    refuse_in_capture("a first step with these settings", "run the same step once before it")
    with torch.inference_mode(False):
        return torch.tensor(values, dtype=None if values is True else torch.double, device=device)


def trusted(name: str, device: torch.device, variant: Hashable, trial: Trial) -> bool:
    """Tell whether an operation may launch its kernels, or must leave the work to the torch path.

    Args:
        name: The operation, for the warning.
        device: Where it runs.
        variant: All that makes Triton compile other code, such as dtypes and constants.
        trial: Calls the operation in this variant on small new data, and gives all that it wrote.
            On first use it runs twice: once with this function saying True, and once False.
    """
    if (forced := _on_trial.get()) is not None:
        return forced
    verdict = _verdicts.get((name, device, variant))
    if verdict is None:
        refuse_in_capture(f"the first use of {name}", "run the same step once before the capture")
        verdict = _verdicts[name, device, variant] = _passes(name, device, trial)
    return verdict


def _passes(name: str, device: torch.device, trial: Trial) -> bool:
    try:
        with deciding(fused=True):
            by_kernels = trial()
        with deciding(fused=False):
            by_torch = trial()
        for found, expected in zip(by_kernels, by_torch, strict=True):
            # Rounding may differ by one level of a pixel; any other integer is exact.
            levels: Any = {"atol": 1, "rtol": 0} if expected.dtype is torch.uint8 else {}
            torch.testing.assert_close(found.cpu(), expected.cpu(), equal_nan=True, **levels)
    except Exception as error:  # a compiler, a linker or a driver can raise anything
        problem = "disagrees with torch" if isinstance(error, AssertionError) else "failed to build"
        if (device, problem) not in _reported:
            _reported.add((device, problem))
            warnings.warn(
                f"vecprep's fused kernel for {name} {problem} on {device}, so slower torch "
                f"operations serve. VECPREP_FUSED=0 turns the kernels off. The cause: {error!r}",
                RuntimeWarning,
                stacklevel=2,
            )
        return False
    return True


@contextlib.contextmanager
def deciding(*, fused: bool) -> Iterator[None]:
    """Give `trusted` its answer, with no trial."""
    token = _on_trial.set(fused)
    try:
        yield
    finally:
        _on_trial.reset(token)
