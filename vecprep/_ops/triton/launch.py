"""Launching a kernel, and trying it against the torch path before it is trusted."""

import contextlib
import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vecprep._arrays.backend import refuse_in_capture

Trial = Callable[[], Sequence[Tensor]]

_verdicts: dict[tuple[str, torch.device, Hashable], bool] = {}
_reported: set[tuple[torch.device, str]] = set()
_on_trial: ContextVar[bool | None] = ContextVar("vecprep_trial", default=None)


def launch(kernel: Any, programs: tuple[int, ...], *args: Any, **constants: Any) -> Any:
    """Run a kernel on the device of its first argument, which need not be the current one."""
    if 0 in programs:
        return None
    constants.setdefault("enable_fp_fusion", True)  # Triton's own default changes with 3.10
    # The interpreter computes in NumPy, which would warn of NaN in lanes that are masked off.
    with torch.cuda.device(args[0].device) if args[0].is_cuda else np.errstate(all="ignore"):
        return kernel[programs](*args, **constants)


class Launcher:
    """Launches a kernel again and again on tensors of the same dtypes, sizes and device.

    After the first time it calls the compiled code, and spares Triton the search for it.
    """

    def __init__(
        self, kernel: Any, programs: Any, fixed: tuple[Any, ...], warps: int = 4, **options: Any
    ) -> None:
        """`programs` is a count or a pair. `fixed` follows the tensors, constants included."""
        self._kernel, self._fixed, self._options = kernel, fixed, {"num_warps": warps, **options}
        self._grid = (programs, 1, 1) if isinstance(programs, int) else (*programs, 1)
        self._compiled: Any = None

    def __call__(self, *tensors: Any) -> None:
        addresses = 0
        for tensor in tensors:
            addresses |= 0 if tensor is None else tensor.data_ptr()
        is_usual = (  # Triton compiles other code for memory that is not aligned
            tensors[0].is_cuda
            and addresses % 16 == 0
            and tensors[0].get_device() == torch.cuda.current_device()
        )
        if is_usual and self._compiled:
            self._compiled(*tensors, *self._fixed)
            return
        compiled = launch(self._kernel, self._grid, *tensors, *self._fixed, **self._options)
        if is_usual and compiled is not None:
            self._compiled = compiled[self._grid]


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
        for found, expected in zip(_run(trial, True), _run(trial, False), strict=True):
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


def _run(trial: Trial, fused: bool) -> Sequence[Tensor]:
    with deciding(fused=fused):
        return trial()


@contextlib.contextmanager
def deciding(*, fused: bool) -> Iterator[None]:
    """Give `trusted` its answer, with no trial."""
    token = _on_trial.set(fused)
    try:
        yield
    finally:
        _on_trial.reset(token)
